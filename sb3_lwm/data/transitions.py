from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_lwm.common import serialization
from sb3_lwm.common.memory import check_available_memory
from sb3_lwm.common.serialization import add_key_prefix, select_by_prefix
from sb3_lwm.common.spaces import (
    Tree,
    build_tree,
    check_supported,
    get_leaves_by_key,
    has_same_layout,
    has_same_values,
    to_channels_first,
)
from sb3_lwm.common.stored_spaces import serialize_space
from sb3_lwm.data import integrity
from sb3_lwm.data.batch import Batch
from sb3_lwm.data.growable_array import GROWTH_FACTOR, GrowableArray
from sb3_lwm.data.observations import Column
from sb3_lwm.data.step import Step

_KIND = "transitions"
# The relative error in the number of held-out steps that is accepted in order to hold out whole episodes
_SPLIT_TOLERANCE = 0.1
# An image plane's digest, its row index and their dict entry, as Python objects
_BYTES_PER_DIGEST = 130


class _Field[T]:
    """An attribute that reads a view of the store's per-step array of the same name, or None if it has none."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, store: Any, owner: type) -> T:
        field: Any = None if store is None else store._fields.get(self.name)
        return field and field.values


class TransitionStore:
    """
    Transitions of an env, which can be sampled while more are appended. Appending never changes a step's index. In the
    result of ``collect_transitions``, the steps of each episode have consecutive indices.

    :param observation_space: the env's, in either channel order; observations are stored channels first
    :param action_space: the env's
    """

    # Observation indices: the one before the step, and the one after it, which at an episode's end is the terminal one
    sources = _Field[np.ndarray]()
    targets = _Field[np.ndarray]()
    # As the env received them
    actions = _Field[np.ndarray]()
    # Before any VecNormalize
    rewards = _Field[np.ndarray]()
    terminated = _Field[np.ndarray]()
    truncated = _Field[np.ndarray]()
    # The id of the step's episode
    episodes = _Field[np.ndarray]()
    # The index of the observation that another action would have led to
    alternatives = _Field[np.ndarray | None]()
    # (steps, choices) in MaskablePPO's layout, at the source observation
    action_masks = _Field[np.ndarray | None]()

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        check_supported(observation_space, action_space)
        self.observation_space = to_channels_first(observation_space)
        self.action_space = action_space
        self._leaf_spaces = get_leaves_by_key(self.observation_space)
        self.columns = {key: Column.create_empty(space) for key, space in self._leaf_spaces.items()}
        # The appended steps, plus any that collecting spent on counterfactuals and calibration
        self.n_env_steps = 0
        # The statistics of the VecNormalize that the observations passed through
        self.normalization: dict[str, np.ndarray] = {}
        fields = {name: np.empty(0, np.int64) for name in ("sources", "targets", "episodes")}
        fields |= {"rewards": np.empty(0, np.float32), "terminated": np.empty(0, bool), "truncated": np.empty(0, bool)}
        action_dtype = np.float32 if isinstance(action_space, spaces.Box) else np.int64
        self._set_fields(fields | {"actions": np.empty((0, *(action_space.shape or ())), action_dtype)})

    def _set_fields(self, fields: dict[str, np.ndarray]) -> None:
        self._fields = {name: GrowableArray(array) for name, array in fields.items()}
        self._next_episode = int(self.episodes.max(initial=-1)) + 1
        # For each env of the last ``start``, its current observation index and episode id
        self._env_sources = self._env_episodes = np.empty(0, np.int64)
        # Derived from ``episodes`` on demand
        self._successors, self._timesteps = GrowableArray(np.empty(0, np.int64)), GrowableArray(np.empty(0, np.int64))
        self._episode_order = self._sorted_episodes = np.empty(0, np.int64)

    def _get_fields(self) -> dict[str, np.ndarray]:
        return {name: field.values for name, field in self._fields.items()}

    def __len__(self) -> int:
        return self._fields["sources"].length

    def __repr__(self) -> str:
        return f"Transitions({len(self)} steps, {len(np.unique(self.episodes))} episodes, {self.nbytes / 1e6:.1f} MB)"

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._get_arrays().values())

    def estimate_peak_bytes(self) -> float:
        """:return: the memory use with spare capacity, the digests of image planes, and the copies of ``sort_by_env``"""
        digest_count = sum(len(column.row_by_digest) for column in self.columns.values())
        return GROWTH_FACTOR * self.nbytes + _BYTES_PER_DIGEST * digest_count + 24 * len(self)

    def _append_observations(self, observations: Tree) -> np.ndarray:
        """:return: their indices"""
        for key, space in self._leaf_spaces.items():
            indices = self.columns[key].extend(observations[key] if isinstance(observations, dict) else observations, space)
        return indices

    def start(self, observations: Tree) -> None:
        """Begin an episode in each env of a batch of any size. Unfinished episodes get no further steps."""
        if len(self._env_sources):
            self._link_steps()
        self._env_sources = self._append_observations(observations)
        self._env_episodes = self._next_episode + np.arange(len(self._env_sources))
        self._next_episode += len(self._env_sources)

    def append(self, step: Step, alternatives: Tree | None = None, action_masks: np.ndarray | None = None) -> None:
        """
        Copy one step of all envs. The optional arrays are kept only as long as every step has them.

        :param alternatives: the observations that other actions would have led to
        :param action_masks: (envs, choices), before the step
        """
        n_envs, first, fields = len(step.dones), len(self), self._fields
        if n_envs != len(self._env_sources):
            raise ValueError(f"The step has {n_envs} envs, but {len(self._env_sources)} were started. Call start() first.")
        next_sources = self._append_observations(step.observations)
        fields["sources"].extend(self._env_sources, n_envs)
        fields["targets"].extend(next_sources, n_envs)
        fields["episodes"].extend(self._env_episodes, n_envs)
        fields["actions"].extend(step.actions, n_envs)
        fields["rewards"].extend(step.rewards, n_envs)
        fields["terminated"].extend(False, n_envs)
        fields["truncated"].extend(False, n_envs)
        if done_indices := step.dones.nonzero()[0].tolist():
            terminated = step.get_terminations()
            for index, target in zip(done_indices, self._append_observations(step.get_terminal_observations()), strict=True):
                fields["targets"].values[first + index] = target
                fields["terminated" if terminated[index] else "truncated"].values[first + index] = 1
                self._env_episodes[index] = self._next_episode
                self._next_episode += 1
        alternative_indices = None if alternatives is None else self._append_observations(alternatives)
        for name, values in (("alternatives", alternative_indices), ("action_masks", action_masks)):
            if values is None:
                fields.pop(name, None)
            elif not first:
                fields[name] = GrowableArray(values.copy())
            elif name in fields:
                fields[name].extend(values, n_envs)
        self._env_sources = next_sources
        self.n_env_steps += n_envs

    def sort_by_env(self) -> None:
        """Give the steps of each episode consecutive indices. All must be from the same envs, whose episodes end here."""
        n_envs = len(self._env_sources)
        for array in self._get_fields().values():
            array[:] = array.reshape(-1, n_envs, *array.shape[1:]).swapaxes(0, 1).reshape(array.shape)
        self.episodes[:] = np.cumsum(np.diff(self.episodes, prepend=self.episodes[:1]) != 0)
        self._set_fields(self._get_fields())
        for column in self.columns.values():
            column.row_by_digest.clear()

    def _link_steps(self) -> None:
        """Extend ``_successors`` and ``_timesteps`` to the steps that were appended since the last call."""
        linked_count, new_count = self._successors.length, len(self) - self._successors.length
        if not new_count:
            return
        self._successors.extend(np.arange(linked_count, len(self)), new_count)
        self._timesteps.extend(0, new_count)
        # Only the last linked step of each env can have a new successor
        steps = np.arange(max(linked_count - len(self._env_sources), 0), len(self))
        steps = steps[np.argsort(self.episodes[steps], kind="stable")]
        episodes, timesteps = self.episodes[steps], self._timesteps.values
        is_continued = episodes[:-1] == episodes[1:]
        self._successors.values[steps[:-1][is_continued]] = steps[1:][is_continued]
        starts = np.searchsorted(episodes, episodes)
        timesteps[steps] = timesteps[steps[starts]] + np.arange(len(steps)) - starts

    @property
    def timesteps(self) -> np.ndarray:
        """For each step, the number of stored steps before it in its episode."""
        self._link_steps()
        return self._timesteps.values

    def observations(self, indices: np.ndarray) -> Tree:
        """:param indices: entries of ``sources``, ``targets`` or ``alternatives``"""
        return build_tree({key: column[indices] for key, column in self.columns.items()})

    def get_sequences(self, steps: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """:return: (length, batch) step indices from ``steps`` on, padded with the episode's last, and their ``Batch.mask``"""
        self._link_steps()
        sequences, mask = np.empty((length, len(steps)), np.int64), np.ones((length, len(steps)), bool)
        sequences[0] = steps
        for time in range(1, length):
            sequences[time] = self._successors.values[sequences[time - 1]]
        mask[1:] = sequences[1:] != sequences[:-1]
        return sequences, mask

    def get_batch(self, steps: np.ndarray, length: int = 1, device: th.device | str = "cpu") -> Batch:
        """:return: the sequence of ``length`` steps that starts at each of ``steps``"""
        sequences, mask = self.get_sequences(steps, length)
        return Batch.from_arrays(
            self.observations(np.concatenate([self.sources[steps], self.targets[sequences.ravel()]])),
            self.actions[sequences],
            device=device,
            rewards=self.rewards[sequences],
            terminated=self.terminated[sequences],
            truncated=self.truncated[sequences],
            is_first=(self.timesteps[sequences] == 0) & mask,
            mask=mask,
        )

    def sample(self, batch_size: int, length: int, rng: np.random.Generator, device: th.device | str = "cpu") -> Batch:
        """:return: sequences whose first steps are drawn uniformly"""
        if not len(self):
            raise ValueError("Cannot sample from an empty store. Append steps first.")
        return self.get_batch(rng.integers(len(self), size=batch_size), length, device)

    def sample_episode_observations(self, steps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """:return: for each step, the index of a random observation of its episode other than its target"""
        if len(self._episode_order) != len(self):
            self._episode_order = np.argsort(self.episodes, kind="stable")
            self._sorted_episodes = self.episodes[self._episode_order]
        starts, stops = (np.searchsorted(self._sorted_episodes, self.episodes[steps], side) for side in ("left", "right"))
        indices = self.sources[self._episode_order[rng.integers(starts, stops)]]
        # The episode's last observation is the source of no step
        return np.where(indices == self.targets[steps], self.targets[self._episode_order[stops - 1]], indices)

    def split(self, held_out: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """
        Hold out the fraction ``held_out`` of the steps: whole episodes, and the end of one more if they miss it by over 10%.

        :return: the indices of the training steps and of the held-out steps
        """
        episode_ids, episodes = np.unique(self.episodes, return_inverse=True)
        order = np.argsort(rng.permutation(len(episode_ids))[episodes], kind="stable")
        n_held_out = min(max(round(held_out * len(self)), int(held_out > 0)), len(self) - 1)
        cut = len(self) - n_held_out
        boundaries = np.flatnonzero(np.diff(episodes[order])) + 1
        boundaries = boundaries[np.abs(boundaries - cut) <= _SPLIT_TOLERANCE * min(n_held_out, cut)]
        if len(boundaries):
            cut = boundaries[np.abs(boundaries - cut).argmin()]
        return np.sort(order[:cut]), np.sort(order[cut:])

    def replace_observations(self, observation_space: spaces.Space, observations: Tree) -> Self:
        """:return: a new store with these steps, whose observation indices refer to the rows of ``observations``"""
        store = type(self)(observation_space, self.action_space)
        store._append_observations(observations)
        store._set_fields({name: array.copy() for name, array in self._get_fields().items() if name != "alternatives"})
        store.n_env_steps = self.n_env_steps
        return store

    def __add__(self, other: TransitionStore) -> Self:
        """Concatenate two stores of the same env into a new one."""
        has_same_observations = has_same_layout(self.observation_space, other.observation_space)
        if not (has_same_observations and has_same_values(self.action_space, other.action_space)):
            raise ValueError(
                f"Transitions can be joined only if their spaces are the same, but got {self.observation_space} with "
                f"{self.action_space}, and {other.observation_space} with {other.action_space}."
            )
        if not are_arrays_close(self.normalization, other.normalization):
            raise ValueError("Transitions can be joined only if they were collected under the same VecNormalize statistics.")
        check_available_memory(self.nbytes + other.nbytes, "Joining these transitions", "Use fewer steps.")
        first, second = self._get_fields(), other._get_fields()
        offsets = dict.fromkeys(integrity.OBSERVATION_INDEX_FIELDS, len(next(iter(self.columns.values()))))
        for name, offset in (offsets | {"episodes": self._next_episode}).items():
            if name in second:
                second[name] = second[name] + offset
        joined = type(self)(self.observation_space, self.action_space)
        joined.columns = {key: column + other.columns[key] for key, column in self.columns.items()}
        joined.n_env_steps, joined.normalization = self.n_env_steps + other.n_env_steps, self.normalization
        joined._set_fields({name: np.concatenate([first[name], second[name]]) for name in first if name in second})
        return joined

    def _get_arrays(self) -> dict[str, np.ndarray]:
        arrays = add_key_prefix("steps", self._get_fields()) | add_key_prefix("normalization", self.normalization)
        for index, column in enumerate(self.columns.values()):
            arrays |= add_key_prefix(f"column{index}", column.arrays)
        return arrays

    def _get_contents(self) -> serialization.Contents:
        header = {
            "observation_space": serialize_space(self.observation_space),
            "action_space": serialize_space(self.action_space),
            "n_env_steps": self.n_env_steps,
        }
        return serialization.Contents(_KIND, header, self._get_arrays())

    def compute_digest(self) -> str:
        """:return: a hash of all that ``save`` would write"""
        return self._get_contents().compute_digest()

    def save(self, path: serialization.PathLike) -> None:
        self._get_contents().save(path)

    @classmethod
    def load(cls, path: serialization.PathLike | bytes) -> Self:
        """The steps keep their indices. To append more, call ``start`` first. A large file is memory-mapped."""
        contents = serialization.read_contents(path, _KIND, may_map=True)
        with serialization.report_invalid_contents(path, _KIND):
            store, fields = cls(*contents.read_spaces()), select_by_prefix("steps", contents.arrays)
            if names := (fields.keys() - {"alternatives", "action_masks"}) ^ store._fields.keys():
                raise ValueError(f"The arrays {sorted(names)} are missing or unknown.")
            integrity.check_finite_arrays(contents.arrays)
            integrity.check_fields(fields, store.action_space)
            for index, (key, space) in enumerate(store._leaf_spaces.items()):
                store.columns[key] = Column(**select_by_prefix(f"column{index}", contents.arrays))
                integrity.check_column(key, store.columns[key], space, fields)
            store.n_env_steps = int(contents.header["n_env_steps"])
            store.normalization = select_by_prefix("normalization", contents.arrays)
            # Of a mapped file, only the observations stay on disk
            store._set_fields({name: np.require(array, requirements="W") for name, array in fields.items()})
            (_, successors), (_, has_successor) = store.get_sequences(np.arange(len(store)), 2)
            if ((store.sources[successors] != store.targets) & has_successor).any():
                raise ValueError("The array episodes must group steps of which each starts from the previous one's target.")
        return store

    def __reduce__(self) -> tuple[Callable[[bytes], Self], tuple[bytes]]:
        return type(self).load, (self._get_contents().to_bytes(),)


# The name under which the package exports it
Transitions = TransitionStore


def are_arrays_close(first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> bool:
    return first.keys() == second.keys() and all(
        first[name].shape == second[name].shape and np.allclose(first[name], second[name], rtol=1e-9, atol=1e-12)
        for name in first
    )
