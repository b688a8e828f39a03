from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lwm.common.validation import validate_arguments
from sb3_lwm.envs.batched import BatchedSimulator, SimulatorEnv
from sb3_lwm.envs.maze_maps import MOVES, generate_maps
from sb3_lwm.sb3.base_vec_env import validate_actions

WALLS, GOAL, AGENT = range(3)
STEP_REWARD = -0.01
# Free cell, then one color for each plane
_PALETTE = np.array([(240, 240, 235), (50, 55, 65), (60, 175, 90), (225, 75, 55)], dtype=np.uint8)
_PIXELS_PER_CELL = 20


class MazeSimulator(BatchedSimulator):
    """A batch of mazes. See ``MazeEnv`` for the rules."""

    def __init__(self, n_envs: int, size: int) -> None:
        if size < 4:
            raise ValueError(f"size must be at least 4, but got {size}.")
        self.size = size
        self.observation_space = spaces.Box(0, 255, (3, size, size), dtype=np.uint8)
        self.action_space = spaces.Discrete(len(MOVES))
        self.walls = np.zeros((n_envs, size, size), dtype=bool)
        self.goals = np.zeros((n_envs, 2), dtype=np.int64)
        self.agents = np.zeros((n_envs, 2), dtype=np.int64)
        # The curriculum level of the next and of the current episode; 0 for no limit
        self.levels = np.zeros(n_envs, dtype=np.int64)
        self._start_levels = np.zeros(n_envs, dtype=np.int64)

    def set_level(self, level: int | None) -> None:
        """:param level: later episodes start at most this many moves from the goal; None for no limit"""
        if level is not None and (level < 1 or level % 1):
            raise ValueError(f"level must be None or an integer of at least 1, but got {level}.")
        self.levels[:] = level or 0

    def reset_envs(self, indices: np.ndarray, rngs: Sequence[np.random.Generator]) -> None:
        generate_maps(self.walls, self.goals, self.agents, indices, self.levels, rngs)
        self._start_levels[indices] = self.levels[indices]

    def apply_reset_options(self, index: int, options: dict[str, Any]) -> None:
        if set(options) != {"walls", "goal", "start"}:
            raise ValueError(f"A custom map needs the reset options 'walls', 'goal' and 'start', but got {sorted(options)}.")
        walls = np.asarray(options["walls"], dtype=bool)
        if walls.shape != self.walls.shape[1:]:
            raise ValueError(f"This maze is {self.size}x{self.size}, but 'walls' has shape {walls.shape}.")
        if not (walls[[0, -1]].all() and walls[:, [0, -1]].all()):
            raise ValueError("All border cells of 'walls' must be True.")
        for name in ("goal", "start"):
            row, column = options[name]
            if not (0 <= row < self.size and 0 <= column < self.size) or walls[row, column]:
                raise ValueError(f"'{name}' must be a free cell, but ({row}, {column}) is not.")
        self.walls[index], self.goals[index], self.agents[index] = walls, options["goal"], options["start"]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self.agents += MOVES[actions]
        is_collision = self.walls[np.arange(len(actions)), self.agents[:, 0], self.agents[:, 1]]
        is_success = (self.agents == self.goals).all(axis=1)
        terminated = is_collision | is_success
        rewards = np.where(terminated, np.where(is_success, 1.0, -1.0), STEP_REWARD)
        return rewards, terminated, is_success

    def observe(self, indices: np.ndarray) -> np.ndarray:
        return self._build_observations(indices, self.agents[indices])

    def peek(self, actions: np.ndarray) -> np.ndarray:
        """:return: the observations that these actions would lead to, without taking them"""
        actions = validate_actions(actions, self.action_space, len(self.agents))
        return self._build_observations(np.arange(len(actions)), self.agents + MOVES[actions])

    def _build_observations(self, indices: np.ndarray, agents: np.ndarray) -> np.ndarray:
        planes = np.zeros((len(indices), *self.observation_space.shape), dtype=np.uint8)
        rows, goals = np.arange(len(indices)), self.goals[indices]
        planes[:, WALLS] = self.walls[indices].view(np.uint8) * 255
        planes[rows, GOAL, goals[:, 0], goals[:, 1]] = 255
        planes[rows, AGENT, agents[:, 0], agents[:, 1]] = 255
        return planes

    def build_infos(self, success: np.ndarray) -> list[dict[str, Any]]:
        pairs = zip(success.tolist(), self._start_levels.tolist(), strict=True)
        return [{"is_success": is_success, "level": level or None} for is_success, level in pairs]

    def render(self, index: int) -> np.ndarray:
        planes = self.observe(np.array([index]))[0] > 0
        color_indices = (planes * np.arange(1, 4)[:, None, None]).max(axis=0)
        return _PALETTE[color_indices].repeat(_PIXELS_PER_CELL, axis=0).repeat(_PIXELS_PER_CELL, axis=1)


class MazeEnv(SimulatorEnv):
    """
    Reach the goal on a new random map each episode.

    The observation is three 0/255 planes: walls, goal, agent. Actions 0-7 move clockwise from north. The reward is -1 for
    a wall and +1 for the goal, which both terminate the episode, and -0.01 for any other move.
    ``reset(options={"walls": ..., "goal": ..., "start": ...})`` loads a custom map.

    :param size: side length of the grid, border included
    :param render_mode: None or "rgb_array"
    """

    simulator: MazeSimulator

    @validate_arguments
    def __init__(self, size: int = 16, render_mode: str | None = None) -> None:
        super().__init__(MazeSimulator(1, size), render_mode)

    @property
    def level(self) -> int | None:
        return int(self.simulator.levels[0]) or None

    def set_level(self, level: int | None) -> None:
        """See ``MazeSimulator.set_level``."""
        self.simulator.set_level(level)

    def peek(self, actions: np.ndarray) -> np.ndarray:
        """See ``MazeSimulator.peek``; this env is a batch of one."""
        return self.simulator.peek(actions)
