"""Checks of the arrays that a transitions file holds. Each raises a ValueError."""

import numpy as np
from gymnasium import spaces

from sb3_lwm.data.observations import Column

OBSERVATION_INDEX_FIELDS = ("sources", "targets", "alternatives")


def check_finite_arrays(arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        # The extremes, because np.isfinite would allocate an array as large as the data
        extremes = [array.min(initial=0), array.max(initial=0)]
        if np.isnan(extremes).any() or (np.isinf(extremes).any() and not name.startswith("normalization/")):
            raise ValueError(f"The array {name} has values that are not finite.")


def check_fields(fields: dict[str, np.ndarray], action_space: spaces.Space) -> None:
    """:param fields: the arrays that have one entry per step"""
    lengths = {name: len(array) for name, array in fields.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"Each step needs one entry in every array, but their lengths are {lengths}.")
    for name, array in fields.items():
        if name != "actions" and array.ndim != (ndim := 2 if name == "action_masks" else 1):
            raise ValueError(f"The array {name} must have {ndim} axes, but has the shape {array.shape}.")
    if fields["episodes"].dtype.kind not in "iu" or fields["episodes"].min(initial=0) < 0:
        raise ValueError("The array episodes must hold non-negative integers.")
    _check_samples("actions", fields["actions"], action_space)


def check_column(key: str, column: Column, space: spaces.Space, fields: dict[str, np.ndarray]) -> None:
    for name in fields.keys() & OBSERVATION_INDEX_FIELDS:
        _check_indices(name, fields[name], len(column))
    planes = column.arrays.get("planes")
    if planes is not None:
        _check_indices("planes", planes, len(column.rows))
    _check_samples(f"observations {key}".strip(), column.rows if planes is None else column[np.arange(0)], space)


def _check_indices(name: str, indices: np.ndarray, length: int) -> None:
    if indices.dtype.kind not in "iu" or (indices.size and not 0 <= indices.min() <= indices.max() < length):
        raise ValueError(f"The array {name} must hold indices below {length}, but spans {indices.min()} to {indices.max()}.")


def _check_samples(name: str, samples: np.ndarray, space: spaces.Space) -> None:
    if samples.shape[1:] != space.shape:
        raise ValueError(f"The {name} have the shape {samples.shape[1:]}, but their space has {space.shape}.")
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if (samples < space.start).any() or (samples - space.start >= sizes).any():
            raise ValueError(f"The {name} span {samples.min()} to {samples.max()}, outside their space {space}.")
