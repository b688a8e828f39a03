"""Properties of the supported spaces, and the conversion of their values to tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from torch.nn import functional as F
from xxhash import xxh3_128_digest

# A value of a space: an array or tensor, or for a Dict space a dict of them
Tree = Any
LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_MAX_COLOR_CHANNELS = 4
_MAX_CHUNK_FEATURES = 2**24
# An image whose height or width reaches this is a large one
LARGE_IMAGE_SIZE = 42


def get_leaves_by_key(tree: Tree) -> dict[str, Any]:
    """:return: the leaves of a space or value in sorted key order; anything but a dict is one leaf with the key ''"""
    return {key: tree[key] for key in sorted(tree.keys())} if isinstance(tree, (dict, spaces.Dict)) else {"": tree}


def build_tree(leaves: dict[str, Any]) -> Tree:
    """The inverse of ``get_leaves_by_key``."""
    return leaves[""] if list(leaves) == [""] else leaves


def map_leaves(function: Callable[..., Any], *trees: Tree) -> Tree:
    if isinstance(trees[0], (dict, spaces.Dict)):
        return {key: function(*(tree[key] for tree in trees)) for key in sorted(trees[0].keys())}
    return function(*trees)


def map_space(function: Callable[[Any], spaces.Space], space: spaces.Space) -> Any:
    return spaces.Dict(map_leaves(function, space)) if isinstance(space, spaces.Dict) else function(space)


def flatten_rows(batch: Tree) -> np.ndarray:
    """:return: each value of a batch of arrays as one row"""
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in get_leaves_by_key(batch).values()], axis=1)


def hash_rows(rows: np.ndarray) -> list[bytes]:
    """:return: a 128-bit digest of each entry along the first axis"""
    return list(map(xxh3_128_digest, np.ascontiguousarray(rows).reshape(len(rows), -1)))  # type: ignore[arg-type]


def check_supported(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    for key, space in get_leaves_by_key(observation_space).items():
        if not isinstance(space, LEAF_SPACES):
            raise ValueError(
                f"The observation {key + ' ' if key else ''}has the space {space}. Supported are Box, Discrete, "
                "MultiDiscrete, MultiBinary and one level of Dict: drop or flatten the rest with an observation wrapper."
            )
    if not isinstance(action_space, LEAF_SPACES):
        raise ValueError(f"The action space is {action_space}. Supported are Box, Discrete, MultiDiscrete and MultiBinary.")


def has_pixels(space: spaces.Space) -> bool:
    """:return: whether the values are 8-bit pixels, in any layout"""
    if not (isinstance(space, spaces.Box) and len(space.shape) >= 2 and space.dtype == np.uint8):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def is_planar(space: spaces.Space) -> bool:
    """:return: whether the values are planes, which convolutions can read"""
    return has_pixels(space) or (isinstance(space, spaces.Box) and len(space.shape) >= 3)


class ChannelsFirstBox(spaces.Box):
    """A Box with its channels first, although its shape, such as (12, 20, 10), suggests that they are last."""


def _has_channels_last(space: Any) -> bool:
    if not isinstance(space, spaces.Box) or isinstance(space, ChannelsFirstBox) or len(space.shape) != 3:
        return False
    first, middle, last = space.shape
    # For images this is SB3's rule: it transposes unless the first axis is the smallest
    return min(middle, last) < first if is_image_space(space) else last < first and last <= middle


def mark_channels_first(space: Any) -> Any:
    """:return: a space whose channels are first already, in a form that ``to_channels_first`` leaves unchanged"""
    return map_space(
        lambda leaf: ChannelsFirstBox(leaf.low, leaf.high, dtype=leaf.dtype) if _has_channels_last(leaf) else leaf, space
    )


def mark_images_channels_first(space: Any) -> Any:
    """``mark_channels_first`` for the space of a policy or a VecTransposeImage, where SB3 has transposed only the images."""
    return map_space(lambda leaf: mark_channels_first(leaf) if is_image_space(leaf) else leaf, space)


def to_channels_first(space: Any) -> Any:
    """:return: an env's space with its 3-D leaves in the order that SB3 gives a policy"""

    def transpose_leaf(leaf: spaces.Box) -> spaces.Box:
        return spaces.Box(np.moveaxis(leaf.low, 2, 0), np.moveaxis(leaf.high, 2, 0), dtype=leaf.dtype)  # type: ignore[arg-type]

    return mark_channels_first(map_space(lambda leaf: transpose_leaf(leaf) if _has_channels_last(leaf) else leaf, space))


def match_channel_order(batch: Any, space: spaces.Space) -> Any:
    """:return: an array or tensor of a leaf space, with channels moved first if it has them last"""
    if batch.ndim == 4 and batch.shape[1:] != space.shape and len(space.shape or ()) == 3:
        if batch.shape[3] == space.shape[0] != batch.shape[1] or (batch.shape[3], *batch.shape[1:3]) == space.shape:  # type: ignore[index]
            return batch.swapaxes(2, 3).swapaxes(1, 2)
    return batch


def to_planes(batch: th.Tensor) -> th.Tensor:
    """:return: a planar batch as (batch, channels, height, width), with the axes of a frame stack among the channels"""
    if batch.ndim > 4 and batch.shape[-1] <= _MAX_COLOR_CHANNELS:
        batch = batch.movedim(batch.ndim - 1, batch.ndim - 3)
    return batch.unsqueeze(1) if batch.ndim == 3 else batch.flatten(1, -3)


def get_feature_shape(space: spaces.Space) -> tuple[int, ...]:
    """:return: the shape of the network input for a leaf space: (channels, height, width) or (size,)"""
    if is_planar(space):
        return tuple(to_planes(th.empty(1, *space.shape or (), device="meta")).shape[1:])
    return (spaces.flatdim(space),)


def is_large_image(space: spaces.Space) -> bool:
    return has_pixels(space) and max(get_feature_shape(space)[1:]) >= LARGE_IMAGE_SIZE


def count_features(space: spaces.Space) -> int:
    """:return: the size of the network input for one value of the space"""
    return sum(math.prod(get_feature_shape(leaf)) for leaf in get_leaves_by_key(space).values())


def split_into_chunks(indices: np.ndarray, space: spaces.Space, max_size: int = 256) -> list[np.ndarray]:
    """:return: the indices of values of the space, in chunks whose network inputs take bounded memory"""
    size = max(min(max_size, _MAX_CHUNK_FEATURES // count_features(space)), 1)
    return np.array_split(indices, max(math.ceil(len(indices) / size), 1))


def count_values(space: spaces.Space) -> int:
    """:return: the number of elements in one value of the space. Unlike ``count_features``, it expands no one-hots."""
    return sum(math.prod(leaf.shape) for leaf in get_leaves_by_key(space).values())


def is_exporting() -> bool:
    """:return: whether ``torch.export``, an ONNX exporter or ``torch.jit.trace`` is recording a graph"""
    return th.compiler.is_exporting() or th.jit.is_tracing()


def to_tensors(batch: Tree, device: th.device) -> Tree:
    if isinstance(batch, dict):
        return {key: to_tensors(batch[key], device) for key in sorted(batch)}
    # Torch cannot share read-only or reversed arrays
    if isinstance(batch, np.ndarray) and (not batch.flags.writeable or min(batch.strides, default=0) < 0):
        batch = batch.copy()
    return th.as_tensor(batch, device=device)


def preprocess(batch: th.Tensor, space: spaces.Space) -> th.Tensor:
    """SB3's ``preprocess_obs`` for a leaf space, which also supports ``start`` and a MultiDiscrete of any shape."""
    if isinstance(space, spaces.Discrete):
        return F.one_hot(batch.reshape(-1).long() - int(space.start), int(space.n)).float()
    if isinstance(space, spaces.MultiDiscrete):
        indices = batch.reshape(batch.shape[0], -1).long() - th.as_tensor(space.start.ravel(), device=batch.device)
        return preprocess_obs(indices, spaces.MultiDiscrete(space.nvec.ravel()))  # type: ignore[return-value]
    return batch.to(th.float32, copy=True).div_(255) if batch.ndim == 4 and is_image_space(space) else batch.float()


def get_choice_sizes(space: spaces.Space) -> list[int]:
    """:return: for a finite space, the number of values that each of its entries can take"""
    if isinstance(space, spaces.MultiBinary):
        return [2] * spaces.flatdim(space)
    return np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n).tolist()  # type: ignore[attr-defined]


def has_same_layout(first: spaces.Space, second: spaces.Space) -> bool:
    """:return: whether two observation spaces are equal, up to channel order, dtype and a Box's bounds"""

    def match_leaves(leaf: Any, other: Any) -> bool:
        if not (isinstance(leaf, spaces.Box) and isinstance(other, spaces.Box)):
            return has_same_values(leaf, other)
        shapes = [{leaf.shape, to_channels_first(leaf).shape} for leaf in (leaf, other)]
        return bool(shapes[0] & shapes[1]) and has_pixels(leaf) == has_pixels(other)

    leaves, others = get_leaves_by_key(first), get_leaves_by_key(second)
    return leaves.keys() == others.keys() and all(match_leaves(leaves[key], others[key]) for key in leaves)


def has_same_values(first: Any, second: Any) -> bool:
    """:return: whether two leaf spaces are equal up to their dtype"""
    fields = ("low", "high", "n", "nvec", "start")
    return (
        first.shape == second.shape
        and all(isinstance(first, cls) == isinstance(second, cls) for cls in LEAF_SPACES)
        and all(np.allclose(getattr(first, name, 0), getattr(second, name, 0), rtol=1e-6) for name in fields)
    )
