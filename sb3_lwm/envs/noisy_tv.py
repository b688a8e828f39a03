from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_lwm.common.validation import PositiveInt, validate_arguments


class NoisyTV(gym.Wrapper):
    """
    Flattens the observation and appends random bits: the noisy-TV test of intrinsic rewards.

    :param mode: "always" resamples the bits at each step. "remote" adds a last action, and only that action resamples them.
    :param n_bits: number of random bits
    :param idle_action: passed to the env in place of the added action; by default the env's last action
    """

    @validate_arguments
    def __init__(
        self,
        env: gym.Env,
        mode: Literal["always", "remote"] = "always",
        n_bits: PositiveInt = 32,
        idle_action: int | None = None,
    ) -> None:
        super().__init__(env)
        self.n_bits = n_bits
        self._tuple_space = spaces.Tuple([env.observation_space, spaces.MultiBinary(n_bits)])
        self.observation_space = spaces.flatten_space(self._tuple_space)
        self.remote_action: int | None = None
        if mode == "always" and idle_action is not None:
            raise ValueError(f"idle_action={idle_action} has no effect with mode='always'. Remove it, or use mode='remote'.")
        if mode == "remote":
            if not isinstance(env.action_space, spaces.Discrete):
                raise ValueError(
                    f"mode='remote' needs Discrete actions, but the env has {env.action_space}. Use mode='always'."
                )
            self.remote_action = int(env.action_space.start + env.action_space.n)
            self.idle_action = self.remote_action - 1 if idle_action is None else idle_action
            if not env.action_space.contains(self.idle_action):
                raise ValueError(f"idle_action={idle_action} is outside the env's action space {env.action_space}.")
            self.action_space = spaces.Discrete(env.action_space.n + 1, start=env.action_space.start)
        # A separate generator, so that a seed gives the same episodes with and without this wrapper
        self._rng = np.random.default_rng()

    def _append_noise(self, observation: Any, resample: bool) -> Any:
        if resample:
            self._noise = self._rng.random(self.n_bits) < 0.5
        return spaces.flatten(self._tuple_space, (observation, self._noise))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._rng = np.random.default_rng([seed, self.n_bits])
        return self._append_noise(observation, resample=True), info

    def step(self, action: Any) -> Any:
        is_remote_action = self.remote_action is not None and action == self.remote_action
        observation, *outcome = self.env.step(self.idle_action if is_remote_action else action)
        return self._append_noise(observation, resample=is_remote_action or self.remote_action is None), *outcome
