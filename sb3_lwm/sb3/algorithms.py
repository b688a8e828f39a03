"""Checks and operations on an SB3 algorithm that the callbacks share."""

from typing import TypeIs

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack
from torch import nn

from sb3_lwm.common.spaces import build_tree, get_leaves_by_key
from sb3_lwm.data.transitions import are_arrays_close
from sb3_lwm.models import WorldModel
from sb3_lwm.sb3.attributes import CURIOSITY
from sb3_lwm.sb3.monitors import reset_envs
from sb3_lwm.sb3.normalization import freeze_statistics, get_normalized_keys, get_statistics, has_other_statistics
from sb3_lwm.sb3.wrappers import iterate_wrappers


def is_off_policy(algorithm: object) -> TypeIs[OffPolicyAlgorithm]:
    return isinstance(algorithm, OffPolicyAlgorithm)


def get_leaf_shapes(space: spaces.Space) -> dict[str, tuple[int, ...]]:
    return {key: leaf.shape for key, leaf in get_leaves_by_key(space).items()}


def get_world_models(policy: object) -> list[WorldModel]:
    """:return: those whose encoders a policy network reads, or that of a LatentPlanner"""
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    candidates = [getattr(policy, "model", None), *(getattr(module, "world_model", None) for module in modules)]
    return [model for model in candidates if isinstance(model, WorldModel)]


def check_algorithm(algorithm: BaseAlgorithm, component: str) -> None:
    """Raise an error for an algorithm that ``component`` does not support, or whose wrappers SB3 handles incorrectly."""
    if not isinstance(algorithm, (OnPolicyAlgorithm, OffPolicyAlgorithm)):
        raise TypeError(
            f"{component} does not work with {type(algorithm).__name__}, which has no rollout or replay buffer. "
            "Use an on-policy or off-policy algorithm, such as PPO, DQN or SAC."
        )
    check_action_start(algorithm.action_space, component)
    normalizer = algorithm.get_vec_normalize_env()
    _check_stacked_dtype(algorithm.env)
    if is_off_policy(algorithm) and normalizer is not None:
        stored, expected = get_leaf_shapes(normalizer.observation_space), get_leaf_shapes(algorithm.observation_space)
        if stored != expected:
            raise ValueError(
                f"{type(algorithm).__name__} cannot train with VecNormalize inside a frame stack or transposition: its replay "
                f"buffer stores VecNormalize's input, of shape {build_tree(stored)}, but the policy reads "
                f"{build_tree(expected)}. Put VecNormalize outermost; in the Zoo, remove `normalize` or `frame_stack`."
            )


def _check_stacked_dtype(venv: VecEnv | None) -> None:
    """VecFrameStack stores frames in the space's dtype, which VecNormalize changes to float only for images."""
    for wrapper in iterate_wrappers(venv):
        if isinstance(wrapper, VecFrameStack):
            leaves = get_leaves_by_key(wrapper.observation_space)
            for key in get_normalized_keys(wrapper.venv) & leaves.keys():
                if leaves[key].dtype.kind != "f":
                    raise ValueError(
                        f"VecFrameStack would truncate VecNormalize's output to dtype={leaves[key].dtype}. Convert the env's "
                        "observations to float32 with gymnasium.wrappers.DtypeObservation, or put VecNormalize outermost."
                    )


def check_action_start(action_space: spaces.Space, component: str) -> None:
    if np.any(getattr(action_space, "start", 0)):
        raise ValueError(
            f"{component} needs an action space with start=0, but got {action_space}: SB3's policies count actions from 0, "
            "so the env would receive shifted actions. Map them with gymnasium.wrappers.TransformAction."
        )


def restart_episodes(algorithm: BaseAlgorithm) -> None:
    """Reset the training env, as ``learn`` does, after it was stepped or modified outside the algorithm."""
    assert algorithm.env is not None and algorithm._last_episode_starts is not None
    algorithm._last_obs = reset_envs(algorithm.env)
    algorithm._last_episode_starts[:] = True
    if algorithm._vec_normalize_env is not None:
        algorithm._last_original_obs = algorithm._vec_normalize_env.get_original_obs()


def _check_statistics_are_unused(algorithm: BaseAlgorithm, statistics: dict[str, np.ndarray]) -> None:
    """Refuse to freeze the env at ``statistics`` if a component of the agent depends on other statistics."""
    assert algorithm.env is not None
    models = get_world_models(algorithm.policy)
    is_plain = not models
    if (curiosity := CURIOSITY.get(algorithm)) is not None and curiosity.model.trained_with is not None:
        models.append(curiosity.model)
    if not all(are_arrays_close(model.normalization, statistics) for model in models):
        raise ValueError(
            "This agent uses world models that were pretrained under different VecNormalize statistics, and one env cannot "
            "apply both. Pretrain them on transitions from the same VecNormalize."
        )
    if is_plain and algorithm._n_updates and statistics and has_other_statistics(algorithm.env, statistics):
        raise ValueError(
            "The policy was trained under other VecNormalize statistics than the world model, and replacing them would change "
            "its inputs. Pretrain on collect_transitions(agent.get_env(), policy=agent), which keeps the agent's."
        )


def _widen_rollout_buffer(algorithm: OnPolicyAlgorithm, keys: set[str]) -> None:
    """SB3's rollout buffer has the space's dtype, which for an integer Box would truncate VecNormalize's floats."""
    buffer = algorithm.rollout_buffer
    leaves = get_leaves_by_key(buffer.observation_space)
    if integer_keys := [key for key in keys & leaves.keys() if leaves[key].dtype.kind != "f"]:
        leaves |= {key: spaces.Box(-np.inf, np.inf, leaves[key].shape) for key in integer_keys}
        buffer.observation_space = leaves[""] if "" in leaves else spaces.Dict(leaves)
        buffer.reset()


def apply_pretraining_normalization(algorithm: BaseAlgorithm, world_model: WorldModel) -> None:
    """Make the training env normalize observations as it did for ``world_model``'s data."""
    assert algorithm.env is not None
    _check_statistics_are_unused(algorithm, world_model.normalization)
    before = get_statistics(algorithm.env)
    freeze_statistics(algorithm.env, world_model.normalization)
    if isinstance(algorithm, OnPolicyAlgorithm):
        _widen_rollout_buffer(algorithm, get_normalized_keys(algorithm.env))
    if not are_arrays_close(before, world_model.normalization):
        restart_episodes(algorithm)
