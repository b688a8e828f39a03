"""Action selection during collection: by a random or a given policy, within the env's action masks."""

import copy
import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_lwm.common.actions import build_actions, remove_extreme_bounds
from sb3_lwm.common.spaces import Tree, get_choice_sizes
from sb3_lwm.data.transitions import are_arrays_close
from sb3_lwm.sb3.algorithms import check_action_start, get_leaf_shapes, get_world_models, is_off_policy
from sb3_lwm.sb3.normalization import apply_model_statistics, get_observation_normalizer, get_statistics

_ACTIONS_PER_DRAW = 256
# For a gSDE policy that is passed without its algorithm
_DEFAULT_NOISE_INTERVAL = 64

# Of repeating a random action. Sustained pushes reach states that independent actions do not.
REPEAT_PROBABILITY = 0.7


def _split_by_entry(values: np.ndarray, space: spaces.Space) -> list[np.ndarray]:
    """:param values: (envs, choices), laid out as MaskablePPO reads ``action_masks``"""
    return np.split(values, np.cumsum(get_choice_sizes(space))[:-1], axis=1)


def are_actions_allowed(actions: np.ndarray, masks: np.ndarray, space: spaces.Space) -> np.ndarray:
    """:return: for each env, whether its mask allows every entry of its action"""
    choices = (actions - getattr(space, "start", 0)).reshape(len(actions), -1).astype(int).T
    entries = zip(_split_by_entry(masks, space), choices, strict=True)
    return np.all([mask[np.arange(len(mask)), choice] for mask, choice in entries], axis=0)


def _get_action_layout(space: spaces.Space) -> int | list[int]:
    return spaces.flatdim(space) if isinstance(space, spaces.Box) else get_choice_sizes(space)


class RandomActions:
    def __init__(self, venv: VecEnv, rng: np.random.Generator) -> None:
        self.space, self.rng = venv.action_space, rng
        self._samples = self._generate_samples(venv.num_envs, int(rng.integers(2**31)))

    def _generate_samples(self, n_envs: int, seed: int) -> Iterator[np.ndarray]:
        # Batched over many steps, since one call of sample() takes as long as a step of a cheap env
        step_count = math.ceil(_ACTIONS_PER_DRAW / n_envs)
        space = batch_space(remove_extreme_bounds(copy.deepcopy(self.space)), step_count * n_envs)
        space.seed(seed)
        while True:
            yield from space.sample().reshape(step_count, n_envs, *self.space.shape or ())

    def __call__(self, observations: Tree, episode_starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if masks is None:
            return next(self._samples)
        scores = _split_by_entry(self.rng.random(masks.shape) + masks, self.space)
        return build_actions(np.stack([score.argmax(axis=1) for score in scores], axis=1), self.space)


class PolicyActions:
    """Runs a policy as SB3 does during a rollout: with its recurrent state, masks, gSDE noise and VecNormalize."""

    def __init__(self, venv: VecEnv, policy: PolicyPredictor) -> None:
        if not hasattr(policy, "predict"):
            raise ValueError(f"policy needs a predict method, but got {policy!r}. Load an agent with its algorithm's load().")
        space = getattr(policy, "action_space", venv.action_space)
        if _get_action_layout(space) != _get_action_layout(venv.action_space):
            raise ValueError(f"policy has the action space {space}, but env has {venv.action_space}.")
        if isinstance(policy, (BaseAlgorithm, BasePolicy)):
            check_action_start(venv.action_space, "collect_transitions with an SB3 policy")
        self.venv, self.policy = venv, policy
        self._accepts_masks = "action_masks" in inspect.signature(policy.predict).parameters
        self._env_normalizer = get_observation_normalizer(venv)
        network = policy.policy if isinstance(policy, BaseAlgorithm) else policy
        self._agent_normalizer = self._prepare_normalization(network)
        self._actor: Any = getattr(network, "actor", network)
        self._noise_interval = self._get_noise_interval() if getattr(self._actor, "use_sde", False) else None
        self._state: Any = None
        self._step_count = 0

    def _prepare_normalization(self, network: object) -> VecNormalize | None:
        """:return: the agent's VecNormalize, unless the env normalizes in the same way"""
        normalizer = get_observation_normalizer(self.policy.get_env() if isinstance(self.policy, BaseAlgorithm) else None)
        if models := get_world_models(network):
            # A loaded agent has no env, or one that gets its world model's statistics only in ``learn``
            if normalizer is None or not are_arrays_close(get_statistics(normalizer), models[0].normalization):
                apply_model_statistics(self.venv, models[0].normalization)
                return None
        if normalizer is None or are_arrays_close(get_statistics(normalizer), get_statistics(self.venv)):
            return None
        shapes = get_leaf_shapes(self.venv.observation_space)
        if any(
            get_leaf_shapes(wrapper.observation_space) != shapes for wrapper in (normalizer, self._env_normalizer) if wrapper
        ):
            raise ValueError(
                "policy was trained under other VecNormalize statistics than env has, and they cannot be applied to stacked "
                "or transposed observations. Give env the agent's statistics, with sync_envs_normalization."
            )
        return normalizer

    def _get_noise_interval(self) -> int:
        """:return: the steps between two draws of the gSDE noise, which SB3 also draws for each rollout"""
        agent: Any = self.policy
        if not isinstance(agent, BaseAlgorithm):
            return _DEFAULT_NOISE_INTERVAL
        if not is_off_policy(agent):
            rollout_length = getattr(agent, "n_steps", _DEFAULT_NOISE_INTERVAL)
        else:
            frequency, unit = agent.train_freq  # type: ignore[misc]
            rollout_length = frequency if unit.value == "step" else _DEFAULT_NOISE_INTERVAL  # type: ignore[union-attr]
        return min(agent.sde_sample_freq, rollout_length) if agent.sde_sample_freq > 0 else rollout_length

    def __call__(self, observations: Tree, episode_starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if self._noise_interval and self._step_count % self._noise_interval == 0:
            self._actor.reset_noise(self.venv.num_envs)
        self._step_count += 1
        if self._agent_normalizer is not None:
            raw = self._env_normalizer.get_original_obs() if self._env_normalizer else observations
            observations = self._agent_normalizer.normalize_obs(raw)
        kwargs = {"action_masks": masks} if self._accepts_masks and masks is not None else {}
        actions, self._state = self.policy.predict(observations, self._state, episode_starts, deterministic=False, **kwargs)
        space = self.venv.action_space
        # A copy, since the policy may reuse its array
        actions = np.array(actions).reshape(self.venv.num_envs, *space.shape or ())
        return (actions.clip(space.low, space.high) if isinstance(space, spaces.Box) else actions).astype(space.dtype)
