"""A dueling head for QR-DQN. Saved agents pickle this module's path."""

from typing import Any

import torch as th
from sb3_contrib.qrdqn.policies import QRDQNPolicy, QuantileNetwork
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn


class DuelingLinear(nn.Linear):
    """Gives each quantile of each action as a state value plus a centered advantage (https://arxiv.org/abs/1511.06581)."""

    def __init__(self, in_features: int, n_quantiles: int, n_actions: int) -> None:
        super().__init__(in_features, n_quantiles * (n_actions + 1))
        self.n_actions = n_actions

    def forward(self, input: th.Tensor) -> th.Tensor:
        values, advantages = super().forward(input).unflatten(-1, (-1, self.n_actions + 1)).split([1, self.n_actions], -1)
        return (values + advantages - advantages.mean(dim=-1, keepdim=True)).flatten(-2)


class DuelingQRDQNPolicy(QRDQNPolicy):
    """
    QR-DQN's policy with a dueling last layer, so that each transition trains the values of all actions.

    :param act_with_target: take the target network's actions. With a small ``tau`` and ``target_update_interval`` it is a
        moving average of the online network, whose greedy action changes with the noise of each gradient step.
    """

    def __init__(self, *args: Any, act_with_target: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.act_with_target = act_with_target

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"act_with_target": self.act_with_target}

    @property
    def acting_network(self) -> QuantileNetwork:
        return self.quantile_net_target if self.act_with_target else self.quantile_net

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.acting_network._predict(obs, deterministic)

    def make_quantile_net(self) -> QuantileNetwork:
        network = super().make_quantile_net()
        in_features = network.net_arch[-1] if network.net_arch else network.features_dim
        network.quantile_net[-1] = DuelingLinear(in_features, self.n_quantiles, int(network.action_space.n)).to(self.device)
        return network
