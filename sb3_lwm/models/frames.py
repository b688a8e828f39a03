"""The base of encoders that read each frame of one camera separately, and their combination for a Dict space."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.spaces import Tree, get_feature_shape, get_leaves_by_key, has_pixels, split_into_chunks, to_planes
from sb3_lwm.common.validation import PositiveInt
from sb3_lwm.data import TransitionStore
from sb3_lwm.models.encoder import Encoder

# Of one frame; for a Dict space, optionally by key
type ChannelCount = PositiveInt | dict[str, PositiveInt]
_GRAYSCALE, _RGB = 1, 3
_LAYOUT_SAMPLE_SIZE = 32


class FrameEncoder(Encoder):
    """
    An encoder of one image or frame stack, newest frame last. On a Dict space, ``WorldModel`` gives each image its own.

    :param n_channels: of one frame: 1 for grayscale, 3 for RGB
    """

    inferred_options: ClassVar[tuple[str, ...]] = ("n_channels",)
    # The factor by which frames are downsampled
    stride = 1

    def __init__(self, observation_space: spaces.Space, n_channels: ChannelCount) -> None:
        super().__init__()
        if not has_pixels(observation_space):
            raise ValueError(f"{type(self).__name__} needs an 8-bit image or frame stack, but got {observation_space}.")
        n_planes = get_feature_shape(observation_space)[0]
        if isinstance(n_channels, dict) or n_channels not in (_GRAYSCALE, _RGB) or n_planes % n_channels:
            raise ValueError(f"n_channels must be 1 or 3 and divide the {n_planes} planes of the image, but got {n_channels}.")
        self.n_channels, self.n_frames = n_channels, n_planes // n_channels

    @classmethod
    def infer_options(cls, data: TransitionStore) -> dict[str, Any]:
        counts = {key: count_frame_channels(data, key) for key in get_image_keys(data.observation_space)}
        return {"n_channels": counts.get("", counts)} if counts else {}

    def fit_statistics(self, data: TransitionStore, key: str) -> None:
        """Called once before pretraining, with the key of the leaf that this encoder reads."""

    def read_frames(self, data: TransitionStore, key: str, indices: np.ndarray) -> th.Tensor:
        """:return: the newest frames of these observations, as (frames, channels, height, width), scaled to [0, 1]"""
        chunks = split_into_chunks(indices, get_leaves_by_key(data.observation_space)[key])
        return th.cat([self.downsample(read_planes(data, key, chunk)[:, -self.n_channels :] / 255) for chunk in chunks])

    def downsample(self, stacks: th.Tensor) -> th.Tensor:
        """:return: the mean of each block of ``stride`` by ``stride`` pixels"""
        if (stride := self.stride) == 1:
            return stacks
        if stacks.shape[2] % stride or stacks.shape[3] % stride:
            return F.avg_pool2d(stacks, stride, ceil_mode=True)
        # Four times as fast as pooling on a CPU
        rows = reduce(th.add, (stacks[:, :, offset::stride] for offset in range(stride)))
        return reduce(th.add, (rows[..., offset::stride] for offset in range(stride))).div_(stride**2)

    def split_frames(self, stacks: th.Tensor) -> th.Tensor:
        """:return: (batch, frames, channels, height, width), downsampled"""
        stacks = self.downsample(stacks)
        return stacks.reshape(-1, self.n_frames, self.n_channels, *stacks.shape[2:])


class CombinedEncoder(Encoder):
    """
    Concatenates the latent of each image of a Dict with the scaled values of its other leaves, such as proprioception.

    :param options: for ``encoder_class``
    """

    def __init__(self, space: spaces.Space, encoder_class: Callable[..., FrameEncoder], options: dict[str, Any]) -> None:
        super().__init__()
        self.keys, image_keys = list(get_leaves_by_key(space)), get_image_keys(space)
        counts = options.get("n_channels")
        if isinstance(counts, dict) and sorted(counts) != image_keys:
            raise ValueError(f"n_channels must have the keys of the images, {image_keys}, but got {counts}.")
        self.branches, latent_dim = nn.ModuleList(), 0
        for key, leaf in get_leaves_by_key(space).items():
            if key in image_keys:
                encoder = encoder_class(leaf, **options | ({"n_channels": counts[key]} if isinstance(counts, dict) else {}))
                self.resolved_options = encoder.resolved_options
                self.branches.append(encoder)
                latent_dim += encoder.latent_shape[0]
            else:
                self.branches.append(nn.Flatten())
                latent_dim += math.prod(get_feature_shape(leaf))
        self.latent_shape = (latent_dim,)

    def forward(self, inputs: Tree) -> th.Tensor:
        return th.cat([branch(inputs[key]) for key, branch in zip(self.keys, self.branches, strict=True)], dim=1)


def get_image_keys(space: spaces.Space) -> list[str]:
    return [key for key, leaf in get_leaves_by_key(space).items() if has_pixels(leaf)]


def get_frame_encoders[T: FrameEncoder](network: Encoder, encoder_class: type[T]) -> dict[str, T]:
    """:return: the encoders of that class in a model's ``encoder.network``, by the key of the leaf that each reads"""
    branches = zip(network.keys, network.branches, strict=True) if isinstance(network, CombinedEncoder) else [("", network)]
    return {key: branch for key, branch in branches if isinstance(branch, encoder_class)}


def read_planes(data: TransitionStore, key: str, indices: np.ndarray) -> th.Tensor:
    """:return: one image leaf of these observations, as (batch, planes, height, width) in the dtype of the data"""
    return to_planes(th.as_tensor(data.columns[key][indices]))


def find_frame_channels(data: TransitionStore, key: str) -> int | None:
    """
    A color image and a grayscale frame stack can have the same space, but only a stack shifts by one frame per step.

    :return: the channels of one frame, or None if the planes are neither grayscale nor RGB frames with the newest last
    """
    steps = np.random.default_rng(0).permutation(len(data))[:_LAYOUT_SAMPLE_SIZE]
    before, after = (read_planes(data, key, indices[steps]) for indices in (data.sources, data.targets))
    # A step that changes nothing fits every layout
    is_changed = (before != after).flatten(1).any(dim=1)
    if is_changed.any():
        before, after = before[is_changed], after[is_changed]
    for count in (_GRAYSCALE, _RGB):
        is_shifted = (after[:, :-count] == before[:, count:]).flatten(1).all(dim=1)
        if before.shape[1] % count == 0 and is_shifted.float().mean() >= 0.5:
            return count
    return None


def count_frame_channels(data: TransitionStore, key: str) -> int:
    if (count := find_frame_channels(data, key)) is None:
        raise ValueError(
            f"The image {key + ' ' if key else ''}of shape {get_leaves_by_key(data.observation_space)[key].shape} is neither "
            "one grayscale or RGB frame, nor a stack of them with the newest last. Drop an alpha channel, give each camera "
            "its own key of a Dict, and stack with VecFrameStack."
        )
    return count
