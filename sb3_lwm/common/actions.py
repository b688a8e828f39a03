"""Conversion between an env's actions and the vectors that networks read."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_lwm.common.spaces import get_choice_sizes, preprocess

# Envs use float32's largest value, 3.4e38, for "no bound"
_MAX_FINITE_BOUND = 1e38


def remove_extreme_bounds(space: Any) -> Any:
    """:return: the space with infinity for each bound that is the limit of the dtype"""
    if not isinstance(space, spaces.Box) or max(-float(space.low.min()), float(space.high.max())) < _MAX_FINITE_BOUND:
        return space
    low = np.where(space.low > -_MAX_FINITE_BOUND, space.low, -np.inf)
    return spaces.Box(low, np.where(space.high < _MAX_FINITE_BOUND, space.high, np.inf), dtype=space.dtype)  # type: ignore[arg-type]


def has_finite_bounds(space: spaces.Box) -> bool:
    """:return: ``is_bounded``, where float32's largest value counts as no bound"""
    return space.is_bounded() and max(-float(space.low.min()), float(space.high.max())) < _MAX_FINITE_BOUND


def encode_actions(actions: th.Tensor, space: spaces.Space) -> th.Tensor:
    """:return: a batch of actions as flat floats: one-hots, bits, or for a bounded Box values from -1 to 1"""
    if not isinstance(space, spaces.Box):
        return preprocess(actions, space).reshape(len(actions), -1)
    features = actions.float().reshape(len(actions), -1)
    if has_finite_bounds(space):
        low, high = (th.as_tensor(bound.ravel(), dtype=th.float32, device=actions.device) for bound in (space.low, space.high))
        return (2 * features - low - high) / (high - low).clamp(min=1e-8)
    return features


def decode_actions(features: th.Tensor, space: spaces.Space) -> np.ndarray:
    """
    The inverse of ``encode_actions``. It takes the largest entry of each one-hot, rounds bits and integers, and clips.

    :return: a batch of actions in the action space
    """
    values = features.numpy(force=True)
    if isinstance(space, spaces.MultiBinary):
        return build_actions(values > 0.5, space)
    if not isinstance(space, spaces.Box):
        one_hots = np.split(values, np.cumsum(get_choice_sizes(space))[:-1], axis=1)
        return build_actions(np.stack([one_hot.argmax(axis=1) for one_hot in one_hots], axis=1), space)
    low, high, values = space.low.astype(float), space.high.astype(float), values.reshape(-1, *space.shape)
    actions = (low + (values + 1) / 2 * (high - low) if has_finite_bounds(space) else values).clip(low, high)
    return (actions if space.low.dtype.kind == "f" else actions.round()).astype(space.dtype)


def build_actions(choices: np.ndarray, space: spaces.Space) -> np.ndarray:
    """:return: a batch of a finite space's values, from the zero-based index of each entry"""
    return (choices.reshape(len(choices), *space.shape or ()) + getattr(space, "start", 0)).astype(space.dtype, copy=False)
