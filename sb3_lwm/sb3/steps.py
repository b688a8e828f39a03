"""Reads and validates env steps, in the same way for collection and for on-policy and off-policy training."""

from functools import partial

from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_lwm.common.spaces import Tree
from sb3_lwm.data import Step
from sb3_lwm.data.step import check_finite


def _describe_location(venv: VecEnv, when: str) -> str:
    spec = venv.get_attr("spec", 0)[0] if venv.has_attr("spec") else None
    return f"({spec.id}) {when}" if spec else when


def check_initial_observations(venv: VecEnv, observations: Tree, activity: str) -> None:
    """Raise a ValueError if the observations before the first step hold NaN or infinity."""
    unnormalized = getattr(unwrap_vec_normalize(venv), "old_obs", observations)
    check_finite("observation", unnormalized, partial(_describe_location, venv, f"before {activity}"))


def validate_step(venv: VecEnv, step: Step, when: str) -> Step:
    """
    :return: the env's last step, with its rewards as they were before any VecNormalize
    :raises ValueError: if it holds NaN or infinity
    """
    get_location = partial(_describe_location, venv, when)
    if (normalizer := unwrap_vec_normalize(venv)) is not None:
        # First, because its statistics spread one env's NaN to all
        check_finite("observation", normalizer.old_obs, get_location)
        step = step._replace(rewards=normalizer.get_original_reward())
    step.check_finite(get_location)
    return step


def get_current_step(callback: BaseCallback) -> Step:
    """:return: in ``_on_step``, the ``validate_step`` just taken, with the actions that the env got"""
    variables, venv = callback.locals, callback.training_env
    policy, space = callback.model.policy, callback.model.action_space
    # Not the array that was passed to the env, which may have modified it
    actions = variables.get("buffer_actions", variables["actions"]).reshape(-1, *space.shape or ())
    if isinstance(space, spaces.Box):
        is_scaled = policy.squash_output or "buffer_actions" in variables
        actions = policy.unscale_action(actions) if is_scaled else actions.clip(space.low, space.high)
    step = Step(actions, variables["new_obs"], variables["rewards"], variables["dones"], variables["infos"])
    return validate_step(venv, step, f"at its step {callback.num_timesteps // venv.num_envs} of training")
