"""The device on which a world model trains."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import get_device

from sb3_lwm.common.spaces import get_leaves_by_key, is_planar


def select_device(device: th.device | str, observation_space: spaces.Space) -> th.device:
    """
    SB3's ``get_device``, except that "auto" is the CPU for observations without images or grids.

    Their networks are so small that kernel launches would dominate, which is why SB3 recommends the CPU for ``MlpPolicy``.
    """
    has_planes = any(map(is_planar, get_leaves_by_key(observation_space).values()))
    return get_device("cpu" if device == "auto" and not has_planes else device)
