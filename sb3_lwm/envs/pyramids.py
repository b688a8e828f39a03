from collections.abc import Sequence

import cv2
import numpy as np
from gymnasium import spaces

from sb3_lwm.common.validation import validate_arguments
from sb3_lwm.envs import pyramids_physics as physics
from sb3_lwm.envs.batched import BatchedSimulator, SimulatorEnv

_ROOM_CENTERS = physics.ROOM_SPACING * np.array([(x, z) for x in (-1, 0, 1) for z in (-1, 0, 1)])
_INITIAL_OBJECT_TYPES = [physics.SWITCH_OFF, physics.ABSENT] + [physics.STONE] * 6
# Indexed by object type; the last is for rays that miss
_COLORS = [(190, 80, 50), (50, 55, 65), (240, 190, 30), (220, 40, 160), (60, 175, 90), (140, 140, 140), (205, 205, 205)]
_FLOOR_COLOR, _AGENT_COLOR = (240, 240, 235), (40, 100, 220)
_PIXELS_PER_UNIT = 5


class PyramidsSimulator(BatchedSimulator):
    """A batch of Pyramids arenas. See ``PyramidsEnv`` for the rules."""

    def __init__(self, n_envs: int, goal_reward: float, step_reward: float) -> None:
        self.goal_rewards = np.full(n_envs, goal_reward, dtype=np.float64)
        self.step_rewards = np.full(n_envs, step_reward, dtype=np.float64)
        self.observation_space = spaces.Box(-1.0, 1.0, (physics.OBSERVATION_SIZE,), dtype=np.float32)
        self.action_space = spaces.Discrete(5)
        self.agents = np.zeros((n_envs, 5))
        self.positions = np.zeros((n_envs, physics.N_SLOTS, 2))
        self.object_types = np.zeros((n_envs, physics.N_SLOTS), dtype=np.int64)
        self._drop_directions = np.zeros(n_envs)

    def reset_envs(self, indices: np.ndarray, rngs: Sequence[np.random.Generator]) -> None:
        for index, rng in zip(indices, rngs, strict=True):
            spawn_positions = rng.permutation(_ROOM_CENTERS) + rng.uniform(
                -physics.SPAWN_RANGE, physics.SPAWN_RANGE, _ROOM_CENTERS.shape
            )
            heading, self._drop_directions[index] = rng.uniform(0, 2 * np.pi, 2)
            self.agents[index] = (*spawn_positions[0], 0.0, 0.0, heading)
            self.positions[index] = spawn_positions[1:]
            self.object_types[index] = _INITIAL_OBJECT_TYPES

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        is_success = physics.step_agents(self.agents, self.positions, self.object_types, self._drop_directions, actions)
        return is_success * self.goal_rewards + self.step_rewards, is_success, is_success

    def observe(self, indices: np.ndarray) -> np.ndarray:
        return physics.compute_observations(self.agents, self.positions, self.object_types, indices)

    def render(self, index: int) -> np.ndarray:
        half_view = physics.ARENA_HALF_WIDTH + 1
        frame_size = round(2 * half_view * _PIXELS_PER_UNIT)
        frame = np.full((frame_size, frame_size, 3), _FLOOR_COLOR, dtype=np.uint8)

        def to_pixel(position: np.ndarray) -> tuple[int, int]:
            return round((half_view + position[0]) * _PIXELS_PER_UNIT), round((half_view - position[1]) * _PIXELS_PER_UNIT)

        def draw_box(center: np.ndarray, half_extent: np.ndarray | float, color: tuple[int, int, int]) -> None:
            cv2.rectangle(frame, to_pixel(center - half_extent), to_pixel(center + half_extent), color, cv2.FILLED)

        agent = self.agents[index, :2]
        rays = self.observe(np.array([index]))[0, :-4].reshape(-1, physics.RAY_SIZE)
        for ray, angle in zip(rays, self.agents[index, physics.HEADING] + physics.RAY_ANGLES, strict=True):
            end = agent + ray[-1] * physics.RAY_LENGTH * np.array([np.sin(angle), np.cos(angle)])
            cv2.line(frame, to_pixel(agent), to_pixel(end), _COLORS[ray[:-1].argmax()], lineType=cv2.LINE_AA)
        for wall in physics.WALLS:
            draw_box(wall[:2], wall[2:], _COLORS[physics.WALL])
        for position, object_type in zip(self.positions[index], self.object_types[index], strict=True):
            if object_type != physics.ABSENT:
                draw_box(position, physics.HALF_WIDTHS[object_type], _COLORS[object_type])
        draw_box(agent, physics.AGENT_HALF_WIDTH, _AGENT_COLOR)
        return frame


class PyramidsEnv(SimulatorEnv):
    """
    A two-dimensional version of Unity ML-Agents' Pyramids. Its scores are not comparable with Unity's.

    Touch the switch, run into the brick pyramid that then appears in another room, and touch the gold cube that falls
    from it. Actions are idle, forward, back, turn right and turn left. The observation is 21 rays of 8 values, the
    switch's state, and the local velocity as a fraction of top speed.

    :param goal_reward: reward for touching the cube (2 in Unity)
    :param step_reward: reward per step (-0.001 in Unity)
    :param render_mode: None or "rgb_array"
    """

    @validate_arguments
    def __init__(self, goal_reward: float = 1.0, step_reward: float = 0.0, render_mode: str | None = None) -> None:
        super().__init__(PyramidsSimulator(1, goal_reward, step_reward), render_mode)
