import operator
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_lwm.common.migrations import migrate_keys
from sb3_lwm.common.spaces import Tree, build_tree, get_leaves_by_key, is_large_image, match_channel_order
from sb3_lwm.data import TransitionStore
from sb3_lwm.models.scaling import IdentityScaling, ImageCentering, LeafScaling


class Encoder(nn.Module):
    """
    The encoder E. A subclass takes ``observation_space`` and then its options, sets ``latent_shape`` and implements
    ``forward``, which gets floats in the shapes of ``sb3_lwm.common.spaces.get_feature_shape``: a tensor, or a dict of them.

    Parameters for which the constructor turns ``requires_grad`` off are never trained, and a submodule that has only such
    parameters stays in evaluation mode.
    """

    latent_shape: tuple[int, ...]
    # For consecutive features of a vector latent, the size of each one-hot group; 1 for any other feature, the default
    group_sizes: tuple[int, ...] = ()
    # Whether every value of a latent is 0 or 1
    has_binary_latents: ClassVar[bool] = False
    # Whether it also reads planes of another height and width than it was trained on
    supports_any_size: ClassVar[bool] = False
    # Whether Box inputs are standardized. Without that, inputs are as from SB3's ``preprocess_obs``.
    uses_scaling: ClassVar[bool] = True
    # The default of ``center_images``
    uses_image_centering: ClassVar[bool] = False
    # Whether images arrive in the channels-last memory format, in which convolutions are faster
    uses_channels_last: ClassVar[bool] = False
    # Whether inputs far beyond the data's range are also added to its latent, by ``LeafScaling.compute_bypass``
    uses_bypass: ClassVar[bool] = False
    # The options that follow from the data or from a download, unless they are given
    inferred_options: ClassVar[tuple[str, ...]] = ()
    # Values that the constructor determined, which a stored model holds in place of the given ones
    resolved_options: Mapping[str, Any] = {}

    @classmethod
    def infer_options(cls, data: TransitionStore) -> dict[str, Any]:
        """:return: the defaults that suit the pretraining data"""
        return {}


class ScaledEncoder(nn.Module):
    """An encoder behind the preprocessing that it declares. It reads observations as the env returns them."""

    def __init__(self, observation_space: spaces.Space, network: Encoder, center_images: bool = False) -> None:
        super().__init__()
        self.observation_space = observation_space
        self.keys = list(get_leaves_by_key(observation_space))
        scaling_class = LeafScaling if network.uses_scaling else IdentityScaling
        bypass_dim = network.latent_shape[0] if network.uses_bypass else None
        self.scalings: Any = nn.ModuleList(
            ImageCentering(space) if center_images and is_large_image(space) else scaling_class(space, bypass_dim)
            for space in get_leaves_by_key(observation_space).values()
        )
        self.network = network
        self._frozen_parameter_names = {name for name, tensor in network.named_parameters() if not tensor.requires_grad}
        self._frozen_module_names = [
            name
            for name, module in network.named_modules()
            if {parameter.requires_grad for parameter in module.parameters()} == {False}
        ]
        self.train()

    def set_trainable(self, is_trainable: bool) -> Self:
        """Set ``requires_grad`` and the training mode, except in the encoder's frozen part."""
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad_(is_trainable and name not in self._frozen_parameter_names)
        return self.train(is_trainable)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Otherwise batch normalization would update its statistics, and dropout would be active
        for name in self._frozen_module_names:
            self.network.get_submodule(name).eval()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, th.Tensor], prefix: str, *args: Any) -> None:
        # SB3 loads a policy's state dict directly. Torch passes each submodule a copy, from which its children load.
        migrated = migrate_keys(state_dict, self.state_dict(prefix=prefix))
        state_dict.clear()
        state_dict.update(migrated)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def check_batch(self, observations: Tree) -> None:
        expected, given = get_leaves_by_key(self.observation_space), get_leaves_by_key(observations)
        if expected.keys() != given.keys():
            raise ValueError(f"This world model reads {self.observation_space}, but got observations with keys {list(given)}.")
        for key, space in expected.items():
            batch = match_channel_order(given[key] if isinstance(given[key], th.Tensor) else np.asarray(given[key]), space)
            # SB3's buffers give Discrete observations a last axis of 1
            shape = () if isinstance(space, spaces.Discrete) and batch.shape[1:] == (1,) else tuple(batch.shape[1:])
            compared = slice(-2 if self.network.supports_any_size else None)
            if batch.ndim == 0 or len(shape) != len(space.shape) or shape[compared] != space.shape[compared]:
                raise ValueError(
                    f"This world model reads a batch of observations of shape {space.shape}, but got shape "
                    f"{tuple(batch.shape)}. Add a batch axis, or use the wrappers that it was pretrained with."
                )

    def _map_scalings(self, function: Callable[[LeafScaling, th.Tensor], th.Tensor], batch: Tree) -> Tree:
        leaves = get_leaves_by_key(batch)
        return build_tree({key: function(scaling, leaves[key]) for key, scaling in zip(self.keys, self.scalings, strict=True)})

    def scale(self, observations: Tree) -> Tree:
        is_channels_last = self.network.uses_channels_last
        return self._map_scalings(lambda scaling, leaf: scaling(scaling.preprocess(leaf, is_channels_last)), observations)

    def encode_scaled(self, inputs: Tree) -> th.Tensor:
        """:param inputs: from ``scale``"""
        latents = self.network(inputs)
        for scaling, leaf in zip(self.scalings, get_leaves_by_key(inputs).values(), strict=True):
            if scaling.bypass_weight is not None:
                latents = latents + scaling.compute_bypass(leaf)
        return latents

    def encode_preprocessed(self, preprocessed: Tree) -> th.Tensor:
        """:param preprocessed: after SB3's ``preprocess_obs``"""
        return self.encode_scaled(self._map_scalings(operator.call, preprocessed))

    def forward(self, observations: Tree) -> th.Tensor:
        return self.encode_scaled(self.scale(observations))
