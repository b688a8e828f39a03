from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import AtariWrapper

from sb3_lwm.common.validation import get_defaults


def get_atari_settings(env: gym.Env) -> dict[str, Any]:
    """:return: the arguments of a registered AtariEnv, defaults included"""
    from ale_py.env import AtariEnv

    if env.spec is None or not isinstance(env.unwrapped, AtariEnv):
        raise ValueError(f"Expected an Atari env from gym.make, but got {env}.")
    return get_defaults(AtariEnv) | env.spec.kwargs


def wrap_atari(env: gym.Env, **kwargs: Any) -> AtariWrapper:
    """
    SB3's AtariWrapper, without a second frame skip on an env that already skips frames, such as ``ALE/Pong-v5``.

    :param kwargs: for ``AtariWrapper``
    """
    frameskip = int(np.max(get_atari_settings(env)["frameskip"]))
    # noop_max counts the env's steps; the limit stays at 30 frames
    defaults: dict[str, Any] = {"frame_skip": 1, "noop_max": 30 // frameskip} if frameskip > 1 else {}
    return AtariWrapper(env, **defaults | kwargs)
