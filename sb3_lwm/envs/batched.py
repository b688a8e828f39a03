"""One batched simulation behind both a Gymnasium env and a native VecEnv."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_lwm.sb3.base_vec_env import BatchedVecEnv, build_terminal_info, validate_actions

_FIRST_INDEX = np.zeros(1, dtype=np.int64)


class BatchedSimulator(ABC):
    """
    Many copies of one task, stepped together. Time limits and automatic resets belong to the envs below.

    All state, and each setting that does not change the spaces, is an array attribute with one row per env. The arrays
    are updated in place, because ``SimulatorVecEnv`` shares them with its envs.
    """

    observation_space: spaces.Box
    action_space: spaces.Discrete
    # Maintained by the envs. It is shared, so that a time limit restarts when one env alone is reset.
    elapsed_steps: np.ndarray

    @abstractmethod
    def reset_envs(self, indices: np.ndarray, rngs: Sequence[np.random.Generator]) -> None:
        """Start a new episode in the envs at ``indices``, each with its generator in ``rngs``."""

    def reset(self, indices: np.ndarray, rng: np.random.Generator) -> None:
        """Start a new episode in the envs at ``indices``, all with one generator."""
        self.reset_envs(indices, [rng] * len(indices))

    @abstractmethod
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """:return: reward, terminated and success for each env"""

    @abstractmethod
    def observe(self, indices: np.ndarray) -> np.ndarray:
        """:return: the observations of the envs at ``indices``, in a new array"""

    @abstractmethod
    def render(self, index: int) -> np.ndarray:
        """:return: an RGB frame of one env"""

    def apply_reset_options(self, index: int, options: dict[str, Any]) -> None:
        """Replace one env's episode by the one that the reset ``options`` describe."""
        raise ValueError(f"This env takes no reset options, but got {sorted(options)}.")

    def build_infos(self, success: np.ndarray) -> list[dict[str, Any]]:
        """:return: each env's info for the last step"""
        return [{"is_success": is_success} for is_success in success.tolist()]


class SimulatorEnv(gym.Env[np.ndarray, np.int64]):
    """A Gymnasium env over a simulator with a batch size of one. ``gym.make`` adds the render mode "human"."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, simulator: BatchedSimulator, render_mode: str | None = None) -> None:
        self.simulator = simulator
        simulator.elapsed_steps = np.zeros(1, dtype=np.int64)
        self.observation_space = self.simulator.observation_space
        self.action_space = self.simulator.action_space
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.simulator.reset(_FIRST_INDEX, self.np_random)
        self.simulator.elapsed_steps[0] = 0
        if options:
            self.simulator.apply_reset_options(0, options)
        return self.simulator.observe(_FIRST_INDEX)[0], {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        rewards, terminated, success = self.simulator.step(validate_actions(action, self.action_space, 1))
        self.simulator.elapsed_steps[0] += 1
        info = self.simulator.build_infos(success)[0]
        return self.simulator.observe(_FIRST_INDEX)[0], float(rewards[0]), bool(terminated[0]), False, info

    def render(self) -> Any:
        return self.simulator.render(0) if self.render_mode == "rgb_array" else None


class SimulatorVecEnv(BatchedVecEnv):
    """
    A VecEnv that steps the simulators of its envs as one batch. Each env keeps its settings and its random generator.

    :param envs: envs of one ``SimulatorEnv`` class, with equal spaces
    :param time_limits: for each env, the steps after which an episode is truncated
    """

    backend: BatchedSimulator

    def __init__(self, envs: Sequence[gym.Env], time_limits: Sequence[float]) -> None:
        super().__init__(envs)
        self.time_limits = np.array(time_limits)
        self._base_envs = [cast(SimulatorEnv, env.unwrapped) for env in envs]
        self._share_env_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle and deepcopy turn views into separate arrays
        vars(self).update(state)
        self._share_env_state()

    def _share_env_state(self) -> None:
        """Concatenate the simulators' arrays into ``backend``, and replace each by a view of its row."""
        simulators = [env.simulator for env in self._base_envs]
        self.backend = copy.copy(simulators[0])
        for name, value in vars(self.backend).items():
            if isinstance(value, np.ndarray):
                concatenated = np.concatenate([getattr(simulator, name) for simulator in simulators])
                setattr(self.backend, name, concatenated)
                for index, simulator in enumerate(simulators):
                    setattr(simulator, name, concatenated[index : index + 1])

    def reset(self) -> VecEnvObs:
        self.needs_reset = False
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        rewards, terminated, success = self.backend.step(self.actions)
        self.backend.elapsed_steps += 1
        dones = terminated | (self.backend.elapsed_steps >= self.time_limits)
        observations = self.backend.observe(np.arange(self.num_envs))
        infos = self.backend.build_infos(success)
        for info in infos:
            info["TimeLimit.truncated"] = False
        if len(done_indices := dones.nonzero()[0]):
            for index, terminal_observation in zip(done_indices.tolist(), observations[done_indices], strict=True):
                infos[index] |= build_terminal_info(terminal_observation, terminated[index])
            self.backend.reset_envs(done_indices, [self._base_envs[index].np_random for index in done_indices.tolist()])
            self.backend.elapsed_steps[done_indices] = 0
            observations[done_indices] = self.backend.observe(done_indices)
        self.update_monitors(rewards, dones, infos)
        return observations, rewards.astype(np.float32), dones, infos
