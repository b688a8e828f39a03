"""Compatibility with earlier releases: the migrations of stored files, and the check for renamed hooks."""

from collections.abc import Callable, Container, Mapping
from itertools import product
from typing import Any

import numpy as np

FORMAT_VERSION = 3
Header = dict[str, Any]
Arrays = dict[str, np.ndarray]
_SECTOR_BYTES = 512
# The submodules and buffers that were renamed in format version 3, in every kind of file
RENAMED_ATTRIBUTES = {
    "dealer": "assignment_network",
    "playfield": "motion_mask",
    "neighbourhood": "neighborhood_conv",
    "flips": "flip_head",
    "guess": "inverse_model",
    "student": "predictor_network",
    "teacher": "target_network",
    "n_episodes_with": "n_episodes_by_level",
    "evidence": "cross_products",
    "n_studied": "n_samples",
    "ranges": "input_statistics",
}


def migrate_keys[T](state: Mapping[str, T], expected_keys: Container[str]) -> dict[str, T]:
    """
    :param expected_keys: those of the module that will load ``state``. A custom module may still use an old name.
    :return: the state dict with its keys renamed by ``RENAMED_ATTRIBUTES``, in the same order
    """

    def rename_key(key: str) -> str:
        choices = ([name, RENAMED_ATTRIBUTES[name]] if name in RENAMED_ATTRIBUTES else [name] for name in key.split("."))
        return next((candidate for candidate in map(".".join, product(*choices)) if candidate in expected_keys), key)

    return {rename_key(key): value for key, value in state.items()}


def check_renamed_hooks(instance: object, new_names: Mapping[str, str]) -> None:
    """Raise a TypeError if a class defines a key of ``new_names``, which nothing reads, without its replacement."""
    names: set[str] = set()
    for cls in type(instance).__mro__:
        names |= vars(cls).keys()
        for old, new in new_names.items():
            # A built-in constructor may set the new name on the instance, so there it excuses only an instance attribute
            is_defined = old in names or (old in vars(instance) and new not in vars(instance))
            if is_defined and new not in names and hasattr(instance, new):
                raise TypeError(f"{cls.__name__}.{old} has no effect: it was replaced by {new}. See CHANGELOG.md.")


def _disable_image_centering(header: Header, arrays: Arrays) -> None:
    header["options"]["center_images"] = False


def _reject_zeroed_block(name: str, array: np.ndarray) -> None:
    """Before version 3 there was no checksum, so corruption is detectable only from implausible values."""
    run_lengths = np.diff(np.flatnonzero(array), prepend=-1, append=array.size) - 1
    if run_lengths.max() * array.itemsize >= _SECTOR_BYTES:
        raise ValueError(f"It is corrupt: {name} has {run_lengths.max()} consecutive zeros. Copy or save it again.")


def _verify_trained_weights(header: Header, arrays: Arrays) -> None:
    # Gradient descent from a random initialization gives no exact zeros. An all-zero layer is intentional.
    if header["encoder"] in ("flat", "grid", "keypoints"):
        for name, array in arrays.items():
            if name.startswith("weights/") and name.endswith(".weight") and "code_logits" not in name and array.any():
                _reject_zeroed_block(name, array)


def _verify_observation_indices(header: Header, arrays: Arrays) -> None:
    for name in ("steps/sources", "steps/targets"):
        _reject_zeroed_block(name, arrays[name])


# By file kind and the version that they convert from. Each edits the header and the arrays in place.
MIGRATIONS: dict[tuple[str, int], list[Callable[[Header, Arrays], None]]] = {
    ("world model", 1): [_disable_image_centering],
    ("world model", 2): [_verify_trained_weights],
    ("transitions", 2): [_verify_observation_indices],
}


def migrate_contents(header: Header, arrays: Arrays) -> None:
    """Convert ``header`` and ``arrays`` to ``FORMAT_VERSION``, in place."""
    for version in range(header["version"], FORMAT_VERSION):
        for migration in MIGRATIONS.get((header["kind"], version), []):
            migration(header, arrays)
    header["version"] = FORMAT_VERSION
