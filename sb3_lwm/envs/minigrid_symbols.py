from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# The numbers of MiniGrid's object types, colors and door states
_N_VALUES = (11, 6, 3)


class MiniGridSymbols(gym.ObservationWrapper):
    """
    MiniGrid's view as flat one-hots of each cell's object, color and state, for ``MlpPolicy``. The mission is dropped.

    Without it, SB3 rejects the mission's text space and scales the view's category indices as pixels.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if not (isinstance(env.observation_space, spaces.Dict) and "mission" in env.observation_space.spaces):
            raise ValueError(
                f"MiniGridSymbols needs the unwrapped observation space of a MiniGrid env, but got {env.observation_space}."
            )
        width, height, _ = env.observation_space["image"].shape or ()
        sizes = np.tile(_N_VALUES, width * height)
        self._offsets = sizes.cumsum() - sizes
        self._n_bits = int(sizes.sum())
        self.observation_space = spaces.MultiBinary(self._n_bits)

    def observation(self, observation: dict[str, Any]) -> np.ndarray:
        bits = np.zeros(self._n_bits, dtype=np.int8)
        bits[self._offsets + observation["image"].ravel()] = 1
        return bits
