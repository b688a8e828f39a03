"""The default encoder, whose latent is a vector, and its decoder."""

from collections.abc import Sequence

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_lwm.common.spaces import LARGE_IMAGE_SIZE, Tree, build_tree, get_feature_shape, get_leaves_by_key
from sb3_lwm.common.validation import PositiveInt
from sb3_lwm.models.convolutions import ConvStack
from sb3_lwm.models.encoder import Encoder


class FlatEncoder(Encoder):
    """
    Convolutions over each planar leaf of the observation, then dense layers over all leaves.

    :param latent_dim: by default 256 for large images, 32 for small ones, and otherwise twice the input, from 8 to 64
    :param conv_arch: channels of the convolutions; [] for none. By default (32, 64, 32) for large images, else (16, 32).
    :param net_arch: hidden dense layers. By default (256,) with images, else (128, 128).
    """

    uses_image_centering = True
    uses_channels_last = True
    uses_bypass = True

    def __init__(
        self,
        observation_space: spaces.Space,
        latent_dim: PositiveInt | None = None,
        conv_arch: Sequence[PositiveInt] | None = None,
        net_arch: Sequence[PositiveInt] | None = None,
    ) -> None:
        super().__init__()
        self.shapes = {key: get_feature_shape(space) for key, space in get_leaves_by_key(observation_space).items()}
        self.image_size = image_size = max((max(shape[1:]) for shape in self.shapes.values() if len(shape) == 3), default=0)
        if conv_arch is None:
            conv_arch = (32, 64, 32) if image_size >= LARGE_IMAGE_SIZE else (16, 32)
        if net_arch is None:
            net_arch = (256,) if image_size else (128, 128)
        self.net_arch = list(net_arch)
        self.trunks = nn.ModuleList(
            ConvStack(shape, conv_arch) if len(shape) == 3 else nn.Identity() for shape in self.shapes.values()
        )
        self.sizes = [
            trunk.output_size if isinstance(trunk, ConvStack) else shape[0]
            for trunk, shape in zip(self.trunks, self.shapes.values(), strict=True)
        ]
        if latent_dim is None:
            latent_dim = 256 if image_size >= LARGE_IMAGE_SIZE else 32 if image_size else min(max(2 * sum(self.sizes), 8), 64)
        self.latent_shape = (latent_dim,)
        self.head = nn.Sequential(*create_mlp(sum(self.sizes), latent_dim, self.net_arch))

    def forward(self, inputs: Tree) -> th.Tensor:
        features = [trunk(leaf) for trunk, leaf in zip(self.trunks, get_leaves_by_key(inputs).values(), strict=True)]
        return self.head(features[0] if len(features) == 1 else th.cat(features, dim=1))


class Decoder(nn.Module):
    """
    An encoder's architecture in reverse: from latents to its scaled inputs, or to their logits.

    :param encoder: for any class but ``FlatEncoder``, the default ``FlatEncoder`` is reversed instead
    """

    def __init__(self, observation_space: spaces.Space, encoder: Encoder) -> None:
        super().__init__()
        template = encoder if isinstance(encoder, FlatEncoder) else FlatEncoder(observation_space)
        self.keys, self.sizes = list(template.shapes), template.sizes
        self.head = nn.Sequential(*create_mlp(encoder.latent_shape[0], sum(self.sizes), template.net_arch[::-1]))
        self.trunks = nn.ModuleList(
            trunk.create_mirror() if isinstance(trunk, ConvStack) else nn.Identity() for trunk in template.trunks
        )

    def forward(self, latents: th.Tensor) -> Tree:
        chunks = self.head(latents).split(self.sizes, dim=1)
        return build_tree({key: trunk(chunk) for key, trunk, chunk in zip(self.keys, self.trunks, chunks, strict=True)})
