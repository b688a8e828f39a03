"""Access to the wrappers of an env or a VecEnv, also in worker processes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper


def iterate_wrappers(env: gym.Env | VecEnv | None) -> Iterator[Any]:
    """:return: the wrappers of an env or the VecEnvWrappers of a VecEnv, outermost first"""
    while isinstance(env, (gym.Wrapper, VecEnvWrapper)):
        yield env
        env = env.env if isinstance(env, gym.Wrapper) else env.venv


class _RemoteCallSetup:
    """
    Passed as the class to ``env_is_wrapped``, the only command of SubprocVecEnv that hands the env itself to an argument
    (through ``isinstance``). It gives the outermost wrapper the method ``call_once``, which removes itself.
    """

    def __instancecheck__(self, env: Any) -> bool:
        env.call_once = partial(_call_once, env)
        return True


def _call_once[Result](env: Any, function: Callable[[gym.Env], Result]) -> Result:
    del env.call_once
    return function(env)


def call_on_envs[Result](venv: VecEnv, function: Callable[[gym.Env], Result]) -> list[Result | None]:
    """:return: ``function(env)`` for each env, run in the env's process; None for a remote env without wrappers"""
    if isinstance(base := venv.unwrapped, DummyVecEnv):
        return [function(env) for env in base.envs]
    is_wrapped = base.env_is_wrapped(_RemoteCallSetup())  # type: ignore[arg-type]
    return [base.env_method("call_once", function, indices=i)[0] if found else None for i, found in enumerate(is_wrapped)]
