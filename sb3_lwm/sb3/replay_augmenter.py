"""Intrinsic rewards for off-policy agents."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer

from sb3_lwm.common.spaces import Tree, flatten_rows, hash_rows, map_leaves
from sb3_lwm.curiosity import create_batch
from sb3_lwm.data import Batch, Step
from sb3_lwm.sb3.attributes import CuriosityReplayBuffer
from sb3_lwm.sb3.replay_sampling import create_augmented_class, restore_original_class
from sb3_lwm.sb3.reward_augmenters import RewardAugmenter

# Bounds the memory of one forward pass
_TRANSITIONS_PER_CHUNK = 1024


class ReplayRewardAugmenter(RewardAugmenter):
    """Recomputes the lifelong bonuses of each replayed batch, and trains the module on it. Stored rewards stay extrinsic."""

    buffer: CuriosityReplayBuffer

    def on_training_start(self, continues_episodes: bool) -> None:
        super().on_training_start(continues_episodes)
        is_episodic = np.array([bonus.is_episodic for bonus in self.curiosity.bonuses])
        self.episodic, self.lifelong = np.flatnonzero(is_episodic).tolist(), np.flatnonzero(~is_episodic).tolist()
        self._attach_buffer()
        # The buffer's last episodes may not be the env's
        super().on_training_start(continues_episodes)

    def _attach_buffer(self) -> None:
        buffer = self.algorithm.replay_buffer
        if buffer.observation_space != self.algorithm.observation_space:
            raise ValueError("Curiosity needs observations, but this replay buffer stores latents. Start with an empty one.")
        restore_original_class(buffer)
        self.buffer, self.augmented_class = buffer, create_augmented_class(buffer, self._compute_sample_rewards)
        self._is_first_step = True
        row_count = self._count_unprocessed_rows()
        if row_count == buffer.buffer_size:
            buffer.episodic_bonuses = np.zeros((len(self.episodic), *buffer.rewards.shape), dtype=np.float32)
            self.curiosity.reset_episodic_state(buffer.n_envs)
        buffer.terminal_observations = {
            (row, env): observation
            for (row, env), observation in getattr(buffer, "terminal_observations", {}).items()
            if (buffer.pos - 1 - row) % buffer.buffer_size >= row_count
        }
        self._process_rows(row_count)

    def _count_unprocessed_rows(self) -> int:
        """:return: how many of the newest rows were added without this module, or after its last complete rollout"""
        buffer = self.buffer
        if not self.curiosity.has_data or len(getattr(buffer, "episodic_bonuses", ())) != len(self.episodic):
            return buffer.buffer_size
        if not hasattr(buffer, "curiosity_cursor"):
            # Buffers of format version 2 have the bonuses but no cursor
            return 0 if hasattr(buffer, "episodic_bonuses") else buffer.buffer_size
        position = buffer.curiosity_cursor[1]
        is_valid = buffer.curiosity_cursor == self._create_cursor(position)
        return (buffer.pos - position) % buffer.buffer_size if is_valid else buffer.buffer_size

    def _create_cursor(self, position: int) -> tuple[list[str], int, list[bytes]]:
        stored = (self.buffer.observations, self.buffer.actions, self.buffer.rewards)
        rows = [flatten_rows(map_leaves(lambda leaf: leaf[position - 1][None], tree)) for tree in stored]
        return self.curiosity.names, position, hash_rows(np.concatenate(rows, axis=1))

    def _process_rows(self, row_count: int) -> None:
        """Pass the newest rows to the module, once and in order, for its input scaling and its episodic bonuses."""
        buffer = self.buffer
        # With optimize_memory_usage, the newest next observation has overwritten the oldest row
        row_count = min(row_count, buffer.size() - (buffer.optimize_memory_usage and buffer.full))
        new_rows = np.arange(buffer.pos - row_count, buffer.pos) % buffer.buffer_size
        chunk_size = max(_TRANSITIONS_PER_CHUNK // buffer.n_envs, 1)
        for start in range(0, row_count, chunk_size):
            chunk = new_rows[start : start + chunk_size]
            rows, envs = np.repeat(chunk, buffer.n_envs), np.tile(np.arange(buffer.n_envs), len(chunk))
            batch = self._read_batch(rows, envs, buffer.dones[chunk] > 0)
            self.curiosity.update_input_scaling(map_leaves(np.asarray, batch.all_observations))
            if self.episodic:
                raw = None
                if self._get_updating_normalizer() is not None:
                    raw = map_leaves(np.asarray, self._read_batch(rows, envs, normalize=False).all_observations)
                bonuses = self.compute_bonuses(batch, learn=False, bonus_indices=self.episodic, raw_observations=raw)
                buffer.episodic_bonuses[:, rows, envs] = bonuses
        buffer.curiosity_cursor = self._create_cursor(buffer.pos)

    def on_rollout_start(self) -> None:
        # Only the agent's updates get intrinsic rewards and train the module
        restore_original_class(self.buffer)
        self._step_count = 0

    def on_step(self, step: Step) -> None:
        buffer = self.buffer
        self._step_count += 1
        if buffer.optimize_memory_usage:
            # Row `pos` is about to be written. Until then it holds the true next observation of the row before it.
            previous = (buffer.pos - 1) % buffer.buffer_size
            for env in range(buffer.n_envs):
                buffer.terminal_observations.pop((buffer.pos, env), None)
                # `learn` may have reset the env
                if buffer.size() and (buffer.dones[previous, env] or self._is_first_step):
                    buffer.terminal_observations[previous, env] = buffer.observations[buffer.pos, env].copy()
        self._is_first_step = False

    def on_rollout_end(self, rollout_locals: dict[str, Any]) -> None:
        if self.buffer is self.algorithm.replay_buffer:
            added_count = (self.buffer.pos - self.buffer.curiosity_cursor[1]) % self.buffer.buffer_size
            self._process_rows(added_count if self._step_count < self.buffer.buffer_size else self._step_count)
        else:
            self._attach_buffer()
        self.buffer.__class__ = self.augmented_class

    def on_training_end(self) -> None:
        restore_original_class(self.algorithm.replay_buffer)

    def _read_batch(
        self, rows: np.ndarray, envs: np.ndarray, dones: np.ndarray | None = None, normalize: bool = True
    ) -> Batch:
        buffer = self.buffer
        observations = map_leaves(lambda leaf: leaf[rows, envs], buffer.observations)
        actions = vars(buffer)["actions"][rows, envs].reshape(-1, *buffer.action_space.shape or ())
        if isinstance(buffer.action_space, spaces.Box):
            actions = self.algorithm.policy.unscale_action(actions)
        next_observations = self._get_next_observations(rows, envs)
        if normalize and (normalizer := self.algorithm.get_vec_normalize_env()) is not None:
            observations, next_observations = map(normalizer.normalize_obs, (observations, next_observations))
        return create_batch(observations, actions, next_observations, dones)

    def _get_next_observations(self, rows: np.ndarray, envs: np.ndarray) -> Tree:
        buffer = self.buffer
        if not buffer.optimize_memory_usage:
            return map_leaves(lambda leaf: leaf[rows, envs], buffer.next_observations)
        observations = buffer.observations[(rows + 1) % buffer.buffer_size, envs]
        for index, key in enumerate(zip(rows.tolist(), envs.tolist(), strict=True)):
            if key in buffer.terminal_observations:
                observations[index] = buffer.terminal_observations[key]
        return observations

    def _compute_sample_rewards(self, first_rows: np.ndarray, first_envs: np.ndarray) -> np.ndarray:
        """:return: for each sample, the discounted sum of the intrinsic rewards of the steps that it spans"""
        buffer = self.buffer
        n_steps, gamma = (buffer.n_steps, buffer.gamma) if isinstance(buffer, NStepReplayBuffer) else (1, 1.0)
        offsets = np.arange(n_steps)
        rows, envs = (first_rows[:, None] + offsets) % buffer.buffer_size, first_envs[:, None].repeat(n_steps, axis=1)
        is_newest = rows == (buffer.pos - 1) % buffer.buffer_size
        is_last = (buffer.dones[rows, envs] + buffer.timeouts[rows, envs] > 0) | is_newest
        is_included = is_last.cumsum(axis=1) == is_last
        if buffer.optimize_memory_usage:
            # A terminal observation that was overwritten while curiosity was disabled leaves no real transition
            for index in zip(*(is_last & ~is_newest).nonzero(), strict=True):
                is_included[index] &= (rows[index], envs[index]) in buffer.terminal_observations
        rewards = np.zeros(rows.shape, dtype=np.float32)
        rows, envs = rows[is_included], envs[is_included]
        if len(rows):
            lifelong = self.compute_bonuses(self._read_batch(rows, envs), bonus_indices=self.lifelong, is_replayed=True)
            bonuses = np.concatenate([lifelong, buffer.episodic_bonuses[:, rows, envs]])
            terminated = buffer.dones[rows, envs] > buffer.timeouts[rows, envs]
            rewards[is_included] = self.compute_rewards(bonuses, buffer.rewards[rows, envs], terminated)
        return rewards @ (gamma**offsets).astype(np.float32)
