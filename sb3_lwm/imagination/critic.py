import copy

import torch as th
from torch import nn

from sb3_lwm.models.ensemble_mlp import EnsembleMLP

_STATISTICS_MOMENTUM = 0.02


class Critic(nn.Module):
    """
    Twin state-value networks with Polyak targets. Their outputs are rescaled as the returns change (PopArt, van Hasselt et
    al., https://arxiv.org/abs/1602.07714), so no reward scale needs tuning. They read standardized states.
    """

    value_mean: th.Tensor
    value_std: th.Tensor

    def __init__(self, state_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.online = EnsembleMLP(2, [state_dim, hidden_dim, hidden_dim, 1], layer_norm=True)
        # Without a bias, LayerNorm leaves only a state's direction from the mean, and not its distance
        nn.init.normal_(self.online.biases[0], std=0.3)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.register_buffer("value_mean", th.zeros(()))
        self.register_buffer("value_std", th.ones(()))

    def forward(self, states: th.Tensor) -> th.Tensor:
        """:return: the smaller of the two target values"""
        return th.minimum(*self.target.forward_all(states)[..., 0]) * self.value_std + self.value_mean

    def compute_loss(self, states: th.Tensor, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        errors = self.online.forward_all(states)[..., 0] - (returns - self.value_mean) / self.value_std
        return (errors.square() * weights).mean()

    @th.no_grad()
    def update_statistics(self, returns: th.Tensor, weights: th.Tensor, min_std: th.Tensor) -> None:
        """Move the output scaling toward the returns, and leave every value as it is."""
        shares = weights / weights.sum()
        deviation = ((returns - self.value_mean).square() * shares).sum().sqrt()
        mean = self.value_mean.lerp((returns * shares).sum(), _STATISTICS_MOMENTUM)
        std = self.value_std.lerp(deviation, _STATISTICS_MOMENTUM).maximum(min_std)
        for network in (self.online, self.target):
            network.weights[-1].mul_(self.value_std / std)
            network.biases[-1].mul_(self.value_std).add_(self.value_mean - mean).div_(std)
        self.value_mean, self.value_std = mean, std
