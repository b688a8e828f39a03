"""A replay buffer for stacked frames. Saved agents and buffers pickle this module's path."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm.common.validation import PositiveFloat, PositiveInt, UnitInterval, validate_arguments


class _PlaneArray:
    """
    An array of shape (rows, envs, planes, height, width), in which equal planes of consecutive writes are one object.

    :param recent_planes: those of the last write, each mapped to itself. Arrays that share it share their planes.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any, recent_planes: dict[bytes, bytes]) -> None:
        self.shape, self.dtype, self.recent_planes = shape, dtype, recent_planes
        self.planes = np.empty(shape[:3], np.object_)
        self.planes.fill(np.zeros(shape[3:], dtype).tobytes())

    def __setitem__(self, row: int, observations: np.ndarray) -> None:
        written: dict[bytes, bytes] = {}
        for index in np.ndindex(self.shape[1:3]):
            plane = observations[index].astype(self.dtype, copy=False).tobytes()
            plane = self.recent_planes.get(plane, plane)
            self.planes[row, *index] = written.setdefault(plane, plane)
        self.recent_planes.clear()
        self.recent_planes.update(written)

    def __getitem__(self, index: Any) -> np.ndarray:
        planes = self.planes[index]
        return np.frombuffer(bytearray().join(planes.flat), self.dtype).reshape(*planes.shape, *self.shape[3:])


class FrameReplayBuffer(NStepReplayBuffer):
    """
    SB3's n-step replay buffer for channels-first images, which stores each frame once, however many stacks contain it.

    :param n_steps: of the returns
    :param gamma: the algorithm's. SB3 passes neither this nor ``n_steps`` to a custom buffer class.
    :param initial_n_steps: if given, the returns start at this length, and reach ``n_steps`` after ``annealing_steps``
        transitions. Long returns spread the first rewards quickly, and short ones are less biased by old policies.
    :param age_exponent: a sample's age, as a fraction of the buffer, is a uniform number to this power. Uniform sampling from
        a growing buffer draws the first transitions many times, and most of the last ones never.
    """

    @validate_arguments
    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: PositiveInt = 1,
        gamma: UnitInterval = 0.99,
        initial_n_steps: PositiveInt | None = None,
        annealing_steps: PositiveInt = 100_000,
        age_exponent: PositiveFloat = 1.0,
    ) -> None:
        shape = observation_space.shape
        if not isinstance(observation_space, spaces.Box) or shape is None or len(shape) != 3:
            raise ValueError(
                f"FrameReplayBuffer needs observations of shape (planes, height, width), but got {observation_space}."
            )
        if optimize_memory_usage:
            raise ValueError("FrameReplayBuffer already stores each frame once. Remove optimize_memory_usage=True.")
        # With a scalar space, so that SB3 does not allocate its arrays of observations
        arguments = buffer_size, spaces.Discrete(1), action_space, device, n_envs, False, handle_timeout_termination
        super().__init__(*arguments, n_steps=n_steps, gamma=gamma)
        self.observation_space, self.obs_shape = observation_space, shape
        self.final_n_steps, self.initial_n_steps = n_steps, initial_n_steps or n_steps
        self.annealing_steps, self.age_exponent, self.n_added = annealing_steps, age_exponent, 0
        array_shape, recent_planes = (self.buffer_size, n_envs, *shape), dict[bytes, bytes]()
        self.observations, self.next_observations = (  # type: ignore[assignment]
            _PlaneArray(array_shape, observation_space.dtype, recent_planes) for _ in range(2)
        )

    def add(self, *args: Any, **kwargs: Any) -> None:
        super().add(*args, **kwargs)
        self.n_added += self.n_envs

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        progress = min(self.n_added / self.annealing_steps, 1)
        self.n_steps = round(self.initial_n_steps * math.pow(self.final_n_steps / self.initial_n_steps, progress))
        ages = (np.random.random(batch_size) ** self.age_exponent * self.size()).astype(int)
        return self._get_samples((self.pos - 1 - ages) % self.buffer_size, env)
