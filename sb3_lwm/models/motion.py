"""A small convolutional encoder for any game or camera, whose inputs emphasize what moves."""

import math
from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_lwm.common.spaces import get_feature_shape
from sb3_lwm.common.validation import PositiveFloat, PositiveInt
from sb3_lwm.data import TransitionStore
from sb3_lwm.models.convolutions import ConvStack
from sb3_lwm.models.frames import ChannelCount, FrameEncoder

_BACKGROUND_FRAMES = 200


def _select_geometry(length: int, is_first: bool) -> tuple[int, int, int]:
    """Every layer halves its input, because the agent trains this encoder on a CPU: 42 pixels become 20, 9 and 4."""
    kernel, stride = (4, 2) if length > 16 else (3, 2) if length > 6 else (3, 1)
    # The padding lets the last window reach the edge
    return kernel, stride, (kernel - length) % stride if stride > 1 else 1


class MotionEncoder(FrameEncoder):
    """
    Convolutions over the newest frame less the median frame, and over the differences between consecutive frames.

    A sprite of a few pixels is then as strong an input as a wall. Nothing is masked out, so scrolling and new rooms remain
    visible.

    :param conv_arch: channels of the convolutions
    :param gain: multiplies the differences of pixels, which are scaled to [0, 1], before they are clipped to [-1, 1]
    :param max_size: larger frames are downsampled by an integer factor
    """

    background: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        latent_dim: PositiveInt = 256,
        conv_arch: Sequence[PositiveInt] = (16, 32, 48),
        gain: PositiveFloat = 6.0,
        n_channels: ChannelCount = 1,
        max_size: PositiveInt = 48,
    ) -> None:
        super().__init__(observation_space, n_channels)
        n_planes, *input_size = get_feature_shape(observation_space)
        self.gain, self.stride = gain, math.ceil(max(input_size) / max_size)
        frame_shape = [math.ceil(length / self.stride) for length in input_size]
        self.register_buffer("background", th.zeros(self.n_channels, *frame_shape))
        self.trunk = ConvStack((n_planes, *frame_shape), conv_arch, _select_geometry)
        self.head = nn.Sequential(nn.Linear(self.trunk.output_size, latent_dim), nn.LayerNorm(latent_dim), nn.ReLU())
        self.latent_shape = (latent_dim,)

    def fit_statistics(self, data: TransitionStore, key: str) -> None:
        indices = np.random.default_rng(0).permutation(data.targets)[:_BACKGROUND_FRAMES]
        self.background.copy_(self.read_frames(data, key, indices).median(dim=0).values)

    def forward(self, stacks: th.Tensor) -> th.Tensor:
        stacks = self.downsample(stacks)
        # Each frame's successor, and the background for the newest
        references = th.cat([stacks[:, self.n_channels :], self.background.expand_as(stacks[:, : self.n_channels])], dim=1)
        return self.head(self.trunk(references.sub_(stacks).mul_(-self.gain).clamp_(-1, 1)))
