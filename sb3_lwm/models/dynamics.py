from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_lwm.common.validation import PositiveInt
from sb3_lwm.models.support import DataSupport

# A learned D never reaches 1, and the data holds no step that follows a termination
LEARNED_TERMINATION_THRESHOLD = 0.95


@dataclass(frozen=True)
class LatentSpec:
    """What an encoder declares about its latents; see the attributes of ``Encoder``."""

    shape: tuple[int, ...]
    declared_group_sizes: tuple[int, ...] = ()
    is_binary: bool = False

    @property
    def group_sizes(self) -> tuple[int, ...]:
        # On demand, since a corrupt file may declare a latent too large to allocate
        return self.declared_group_sizes or (1,) * self.shape[0]


class Prediction(NamedTuple):
    """The outputs of T, R and D for a batch of latents and actions."""

    latents: th.Tensor
    # Divided by ``WorldModel.reward_scale``
    scaled_rewards: th.Tensor
    termination_logits: th.Tensor


class Dynamics(nn.Module):
    """
    The transition, reward and termination models T, R and D.

    A subclass takes a ``LatentSpec``, ``action_space`` and then its options, and implements ``forward``.
    """

    # The number of axes that one latent must have
    latent_ndim: ClassVar[int] = 1
    # A search does not continue after a step whose termination probability reaches this
    termination_threshold: ClassVar[float] = 1 - 1e-6
    # Whether the latents must be bits. ``compute_state_keys`` is then lossless, so a search may cache its results.
    has_discrete_latents: ClassVar[bool] = False

    def __init__(self) -> None:
        super().__init__()
        self.support = DataSupport()

    def forward(self, latents: th.Tensor, actions: th.Tensor) -> Prediction:
        """
        :param actions: from ``encode_actions``
        :return: the mean or mode of the predicted distribution
        """
        raise NotImplementedError

    def sample(self, latents: th.Tensor, actions: th.Tensor) -> Prediction:
        """:return: a draw from the predicted distribution, which by default is a point mass"""
        return self(latents, actions)

    def predict_next(self, latents: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """:return: the latents of ``forward``. An override can skip R and D."""
        return self(latents, actions).latents

    def predict_successors(self, latents: th.Tensor, actions: th.Tensor) -> Prediction:
        """
        :param latents: from the encoder, or from an earlier call
        :param actions: every action of the space, in order
        :return: ``forward`` for every latent with every action, flattened with the action changing fastest. Its latents
            may have a smaller dtype, and may be on the CPU.
        """
        return self(latents.repeat_interleave(len(actions), dim=0), actions.repeat(len(latents), 1))

    def compute_state_keys(self, latents: th.Tensor, resolution: float) -> np.ndarray:
        """:return: an array for each latent, equal for those that a search may treat as one state"""
        # Floats, because integers overflow. Adding 0 turns -0.0 into 0.0.
        return ((latents.flatten(1) / resolution).round() + 0.0).cpu().numpy()


class DenseDynamics(Dynamics):
    """
    T(z, a) = z + f(z, a), R and D as dense networks.

    :param transition_arch: hidden layers of f
    :param reward_arch: hidden layers of R, and of D
    """

    termination_threshold = LEARNED_TERMINATION_THRESHOLD

    def __init__(
        self,
        latent_spec: LatentSpec,
        action_space: spaces.Space,
        transition_arch: Sequence[PositiveInt] = (128, 128),
        reward_arch: Sequence[PositiveInt] = (64,),
    ) -> None:
        super().__init__()
        (latent_dim,) = latent_spec.shape
        input_dim = latent_dim + spaces.flatdim(action_space)
        self.translation = nn.Sequential(*create_mlp(input_dim, latent_dim, list(transition_arch), nn.SiLU))
        self.reward = nn.Sequential(*create_mlp(input_dim, 1, list(reward_arch), nn.SiLU))
        self.termination = nn.Sequential(*create_mlp(input_dim, 1, list(reward_arch), nn.SiLU))

    def predict_next(self, latents: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return latents + self.translation(th.cat([latents, actions], dim=1))

    def forward(self, latents: th.Tensor, actions: th.Tensor) -> Prediction:
        inputs = th.cat([latents, actions], dim=1)
        return Prediction(latents + self.translation(inputs), self.reward(inputs)[:, 0], self.termination(inputs)[:, 0])
