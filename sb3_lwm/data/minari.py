"""Reading Minari data sets as ``Transitions``."""

import json
import warnings
from functools import partial
from typing import Any

import gymnasium as gym
import minari
import numpy as np
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage, is_image_space
from minari.storage.datasets_root_dir import get_dataset_path

from sb3_lwm.common.spaces import Tree, check_supported, get_leaves_by_key, map_leaves
from sb3_lwm.data.step import Step
from sb3_lwm.data.transitions import TransitionStore

_REWARD_SPACE, _FLAG_SPACE = spaces.Box(-np.inf, np.inf, ()), spaces.Discrete(2)


def from_minari(dataset_id: str) -> TransitionStore:
    """
    Read a local Minari data set.

    Each termination or truncation ends an episode, also inside a Minari episode. One that ends with neither is truncated.
    """
    try:
        _check_env_spec(dataset_id)
        return _convert_dataset(minari.load_dataset(dataset_id))
    except (KeyError, ValueError) as error:
        raise ValueError(f"Cannot read the Minari data set {dataset_id}: {error}") from error


def _check_env_spec(dataset_id: str) -> None:
    """Where the metadata lacks the spaces, Minari imports and calls the entry points that it names."""
    directory = get_dataset_path(dataset_id) / "data"
    if not directory.is_dir():
        raise FileNotFoundError(f"There is no Minari data set {dataset_id} at {directory.parent}. Run `minari download`.")
    metadata = MinariStorage.read_raw_metadata(directory)
    if not metadata.keys() >= {"observation_space", "action_space"}:
        spec = json.loads(metadata["env_spec"])
        registered = [registered_spec.entry_point for registered_spec in gym.registry.values()]
        for entry_point in (layer["entry_point"] for layer in (spec, *spec["additional_wrappers"])):
            if entry_point not in registered and not entry_point.startswith("gymnasium.wrappers."):
                raise ValueError(f"it stores no spaces, and its entry point {entry_point} is not that of a registered env.")


def _convert_dataset(dataset: minari.MinariDataset) -> TransitionStore:
    check_supported(dataset.observation_space, dataset.action_space)
    if dataset.storage.jpeg_encoding and any(map(is_image_space, get_leaves_by_key(dataset.observation_space).values())):
        warnings.warn(
            f"The Minari data set {dataset.id} stores its images as lossy JPEG, so they differ from the env's frames, and "
            "a model that is fitted to them may not transfer. Record it with jpeg_encoding=False.",
            stacklevel=3,
        )
    store = TransitionStore(dataset.observation_space, dataset.action_space)
    for episode in filter(len, dataset.iterate_episodes()):
        n_steps = len(episode)
        convert = partial(_convert_field, episode.id)
        observations = map_leaves(
            partial(convert, "observations", n_steps + 1), dataset.observation_space, episode.observations
        )
        actions = convert("actions", n_steps, dataset.action_space, episode.actions)
        rewards = convert("rewards", n_steps, _REWARD_SPACE, episode.rewards)
        terminations = convert("terminations", n_steps, _FLAG_SPACE, episode.terminations)
        dones = (terminations | convert("truncations", n_steps, _FLAG_SPACE, episode.truncations)) > 0
        dones[-1] = True
        store.start(_select_rows(observations, slice(1)))
        for index in range(n_steps):
            terminal_observation, row = _select_rows(observations, index + 1), slice(index, index + 1)
            info = {"terminal_observation": terminal_observation, "TimeLimit.truncated": not terminations[index]}
            next_observations = _select_rows(observations, slice(index + 1, index + 2))
            store.append(Step(actions[row], next_observations, rewards[row], dones[row], [info]))
    if not len(store):
        raise ValueError("it has no steps.")
    store.sort_by_env()
    return store


def _select_rows(batch: Tree, index: int | slice) -> Tree:
    return map_leaves(lambda leaf: leaf[index], batch)


def _convert_field(episode_id: int, name: str, row_count: int, space: Any, stored: Any) -> np.ndarray:
    """:return: ``stored`` with the shape and dtype of ``space``. Minari checks neither when it writes."""
    values, shape = np.asarray(stored), (row_count, *space.shape)
    subject = f"the {name} of episode {episode_id}"
    if values.dtype.kind not in "biuf" or values.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"{subject} have shape {values.shape} and dtype {values.dtype}; expected numbers of shape {shape}.")
    values = values.reshape(shape)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(space.dtype)
    # The bounds of a Box are not enforced, as in Gymnasium's envs
    is_valid = np.isfinite(converted) if converted.dtype.kind == "f" else converted == values
    if not isinstance(space, spaces.Box):
        sizes = 2 if isinstance(space, spaces.MultiBinary) else space.n if isinstance(space, spaces.Discrete) else space.nvec
        start = getattr(space, "start", 0)
        is_valid &= (start <= values) & (values < start + sizes)
    if not is_valid.all():
        index = tuple(np.argwhere(~is_valid)[0])
        raise ValueError(f"{subject} hold {values[index]} at step {index[0]}, which is not a finite value of {space}.")
    return converted
