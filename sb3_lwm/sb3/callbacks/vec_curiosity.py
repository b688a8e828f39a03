"""Curiosity as a VecEnv wrapper, and the factory that adds its callback when ``learn`` starts."""

import sys
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper

from sb3_lwm.sb3.algorithms import is_off_policy
from sb3_lwm.sb3.callbacks.curiosity import CuriosityCallback
from sb3_lwm.sb3.replay_sampling import restore_original_class
from sb3_lwm.sb3.wrappers import iterate_wrappers


class VecCuriosity(VecEnvWrapper):
    """
    Gives any SB3 agent that trains on this env an intrinsic reward, as ``CuriosityCallback`` does.

    The intrinsic reward is added in the agent's buffer. The env is unchanged, so monitors, evaluation and ``enjoy``
    report the extrinsic reward at any position of this wrapper, and never train the module.

    :param options: of ``CuriosityCallback``
    """

    def __init__(self, venv: VecEnv, **options: Any) -> None:
        if not isinstance(venv, VecEnv):
            raise ValueError(f"VecCuriosity wraps a VecEnv, but got {venv!r}. Use make_vec_env, or in YAML vec_env_wrapper.")
        super().__init__(venv)
        self.options = options
        # Validates the options before training starts
        CuriosityCallback(**options)

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


def has_intrinsic_reward(algorithm: BaseAlgorithm, callbacks: list[BaseCallback]) -> bool:
    return any(isinstance(item, (VecCuriosity, CuriosityCallback)) for item in (*iterate_wrappers(algorithm.env), *callbacks))


def create_curiosity_callback(algorithm: BaseAlgorithm, callbacks: list[BaseCallback]) -> BaseCallback | None:
    """:return: the callback for a ``VecCuriosity`` around the training env, unless ``callbacks`` has one"""
    if is_off_policy(algorithm):
        # An interrupted `learn` leaves the augmented class in place
        restore_original_class(algorithm.replay_buffer)
    parallel_class = getattr(sys.modules.get("rl_zoo3.callbacks"), "ParallelTrainCallback", ())
    if any(isinstance(callback, parallel_class) for callback in callbacks) and has_intrinsic_reward(algorithm, callbacks):
        raise ValueError(
            "ParallelTrainCallback samples a copy of the replay buffer, which has no intrinsic rewards. Remove it."
        )
    wrappers = [item for item in enumerate(iterate_wrappers(algorithm.env)) if isinstance(item[1], VecCuriosity)]
    callback_count = sum(isinstance(callback, CuriosityCallback) for callback in callbacks)
    if len(wrappers) > 1 or callback_count > 1:
        raise ValueError("Curiosity is enabled twice. For several bonuses, give one entry a list: bonus=['rnd', 'e3b'].")
    if not wrappers:
        return None
    depth, wrapper = wrappers[0]
    for callback in callbacks:
        if isinstance(callback, EvalCallback):
            _wrap_evaluation_env(callback, depth)
    if callback_count and wrapper.options:
        raise ValueError(
            f"VecCuriosity has the options {sorted(wrapper.options)} in addition to a CuriosityCallback. "
            "Move them to the callback, or remove it."
        )
    return None if callback_count else CuriosityCallback(**wrapper.options)


def _wrap_evaluation_env(callback: EvalCallback, depth: int) -> None:
    """SB3 copies VecNormalize's statistics wrapper by wrapper, so the evaluation env needs one at the same ``depth``."""
    wrappers = list(iterate_wrappers(callback.eval_env))
    if any(isinstance(wrapper, VecCuriosity) for wrapper in wrappers) or depth > len(wrappers):
        return
    if depth == 0:
        callback.eval_env = VecCuriosity(callback.eval_env)
    else:
        wrappers[depth - 1].venv = VecCuriosity(wrappers[depth - 1].venv)
