"""A features extractor for one-hots and bits. Saved agents pickle this module's path."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_lwm.common.spaces import LEAF_SPACES
from sb3_lwm.common.validation import PositiveFloat, validate_arguments


class StandardizingExtractor(FlattenExtractor):
    """
    Standardizes the bits and one-hots of an observation, whose discrete spaces VecNormalize does not support.

    Otherwise the bits that are nearly always set dominate the gradients, and a policy is slow to notice a rare one. The
    statistics are those of all training batches so far, so acting and evaluating do not change them.

    :param observation_space: passed by the policy
    :param std: of the feature of a frequent bit
    :param epsilon: is added to each variance, which bounds the feature of a rare bit
    """

    running_mean: th.Tensor
    n_samples: th.Tensor

    @validate_arguments
    def __init__(self, observation_space: spaces.Space, std: PositiveFloat = 0.3, epsilon: PositiveFloat = 0.01) -> None:
        flat_space = spaces.flatten_space(observation_space)
        is_binary = isinstance(flat_space, spaces.Box) and (flat_space.low >= 0).all() and (flat_space.high <= 1).all()
        if not is_binary or not isinstance(observation_space, LEAF_SPACES):
            raise ValueError(
                f"StandardizingExtractor needs a MultiBinary, Discrete or MultiDiscrete observation, or a Box within [0, 1], "
                f"but got {observation_space}. For other features, use VecNormalize."
            )
        super().__init__(observation_space)
        self.std, self.epsilon = std, epsilon
        # SB3 copies buffers named running_* to target networks
        self.running_mean = nn.Buffer(th.zeros(self.features_dim))
        self.n_samples = nn.Buffer(th.tensor(0))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        bits = super().forward(observations)
        if self.training:
            self.n_samples += len(bits)
            self.running_mean.lerp_(bits.mean(dim=0), len(bits) / self.n_samples)
        variance = self.running_mean * (1 - self.running_mean)
        return (bits - self.running_mean).mul_(self.std * (variance + self.epsilon).rsqrt())
