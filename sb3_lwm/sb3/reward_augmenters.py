"""Adding intrinsic rewards to an agent's buffer: the shared state, and the on-policy implementation."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm.common.spaces import Tree, map_leaves
from sb3_lwm.curiosity import Curiosity
from sb3_lwm.data import Batch, Step
from sb3_lwm.sb3.algorithms import get_leaf_shapes
from sb3_lwm.sb3.normalization import is_updating_statistics


@dataclass
class RewardAugmenter:
    """
    :param algorithm: the agent, during one call of ``learn``
    :param compute_bonuses: takes the arguments of ``curiosity``, and returns its result
    :param compute_rewards: from bonuses, as (bonuses, transitions), the env's rewards and the terminations, to one intrinsic
        reward per transition
    """

    algorithm: Any
    curiosity: Curiosity
    compute_bonuses: Callable[..., np.ndarray]
    compute_rewards: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

    def on_training_start(self, continues_episodes: bool) -> None:
        if not continues_episodes:
            self.curiosity.reset_episodic_state(self.algorithm.n_envs)

    def _get_updating_normalizer(self) -> VecNormalize | None:
        """:return: the env's VecNormalize, if its changing statistics would make equal states differ for a visit count"""
        if not (self.curiosity.matches_exact_states and is_updating_statistics(self.algorithm.env)):
            return None
        normalizer = self.algorithm.get_vec_normalize_env()
        has_same_shapes = get_leaf_shapes(normalizer.observation_space) == get_leaf_shapes(self.algorithm.observation_space)
        return normalizer if has_same_shapes else None


class _Rollout:
    """Copies of consecutive steps, since envs may reuse their arrays. A TransitionStore would also hash and cast them."""

    def __init__(self, observations: Tree) -> None:
        self._observations = [map_leaves(np.array, observations)]
        # The actions, the dones and the terminal observations
        self.steps: list[tuple[np.ndarray, np.ndarray, Tree | None]] = []

    def append(self, step: Step) -> None:
        self._observations.append(map_leaves(np.array, step.observations))
        terminal_observations = step.get_terminal_observations() if np.count_nonzero(step.dones) else None
        self.steps.append((step.actions.copy(), step.dones.copy(), terminal_observations))

    def create_batch(self, start: int, stop: int) -> Batch:
        """:return: the steps in this range, with each observation once and the terminal ones last"""
        actions, step_dones, terminal_observations = zip(*self.steps[start:stop], strict=True)
        trees = [*self._observations[start : stop + 1], *(tree for tree in terminal_observations if tree is not None)]
        dones, n_envs = np.array(step_dones, dtype=bool), len(step_dones[0])
        target_rows = np.arange(n_envs, dones.size + n_envs)
        target_rows[dones.ravel()] = dones.size + n_envs + np.arange(dones.sum())
        observations = map_leaves(lambda *leaves: np.concatenate(leaves), *trees)
        return Batch.from_arrays(observations, np.array(actions), target_rows, terminated=dones)


def _unnormalize_step(step: Step, normalizer: VecNormalize) -> Step:
    """VecNormalize keeps no original of a terminal observation, so that is computed from the normalized one."""

    def cast_leaf(values: np.ndarray, original: np.ndarray) -> np.ndarray:
        return np.asarray(values if original.dtype.kind == "f" else np.rint(values), original.dtype)

    observations, key = normalizer.get_original_obs(), "terminal_observation"
    infos = [
        {key: map_leaves(cast_leaf, normalizer.unnormalize_obs(info[key]), observations)} if done else {}
        for info, done in zip(step.infos, step.dones, strict=True)
    ]
    return step._replace(observations=observations, infos=infos)


@dataclass
class RolloutRewardAugmenter(RewardAugmenter):
    """
    After a rollout, trains the module on it once, in order, and adds the bonuses of that same pass to its rewards.

    :param batch_size: transitions per update of the module
    """

    batch_size: int = 512

    def on_rollout_start(self) -> None:
        self._normalizer = self._get_updating_normalizer()
        self._rollout = _Rollout(self.algorithm._last_obs)
        # The rewards and the terminations of each step
        self._outcomes: list[tuple[np.ndarray, np.ndarray]] = []
        self._raw_rollout = None if self._normalizer is None else _Rollout(self._normalizer.get_original_obs())

    def on_step(self, step: Step) -> None:
        self._rollout.append(step)
        self._outcomes.append((step.rewards.copy(), step.get_terminations()))
        if self._raw_rollout is not None and self._normalizer is not None:
            self._raw_rollout.append(_unnormalize_step(step, self._normalizer))

    def on_rollout_end(self, rollout_locals: dict[str, Any]) -> None:
        buffer, step_count, bonuses = self.algorithm.rollout_buffer, len(self._rollout.steps), []
        n_batches = min(max(round(buffer.rewards.size / self.batch_size), 1), step_count)
        for start, stop in pairwise(np.linspace(0, step_count, n_batches + 1).round().astype(int)):
            raw = self._raw_rollout and map_leaves(np.asarray, self._raw_rollout.create_batch(start, stop).all_observations)
            bonuses.append(self.compute_bonuses(self._rollout.create_batch(start, stop), raw_observations=raw))
        if rollout_locals.get("n_steps") == step_count:
            last_values = rollout_locals["values"]
        else:
            # sb3-contrib does not update the locals after the last step, but the last returns hold the values
            last_values = th.as_tensor((buffer.returns[-1] - buffer.rewards[-1]) / (buffer.gamma or 1.0))
        rewards, terminated = map(np.concatenate, zip(*self._outcomes, strict=True))
        intrinsic_rewards = self.compute_rewards(np.concatenate(bonuses, axis=1), rewards, terminated)
        buffer.rewards += intrinsic_rewards.reshape(buffer.rewards.shape)
        buffer.compute_returns_and_advantage(last_values=last_values, dones=self._rollout.steps[-1][1])

    def on_training_end(self) -> None:
        self._rollout, self._raw_rollout = _Rollout(()), None
