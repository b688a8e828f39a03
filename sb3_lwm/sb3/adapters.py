"""One interface to the networks of each family of SB3 policies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch as th
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.crossq.policies import CrossQPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from sb3_lwm.sb3.dueling import DuelingQRDQNPolicy


class PolicyNetwork(NamedTuple):
    """
    A path through a policy, whose modules it shares.

    :param head: from features to outputs, as a flat sequence of layers that ends before any squashing
    """

    extractor: nn.Module
    head: nn.Sequential


class PolicyAdapter(ABC):
    """
    :param algorithm: with a policy of the subclass's family
    """

    # The actor's mean passes through tanh; otherwise it is in the env's units, and clipped
    squashes_actions = True
    # The actor's outputs for each discrete value, which are averaged
    n_quantiles = 1
    actor: PolicyNetwork
    critics: list[PolicyNetwork]

    def __init__(self, algorithm: BaseAlgorithm) -> None:
        self.algorithm: Any = algorithm
        self.policy: Any = algorithm.policy

    @abstractmethod
    def compute_values(self, features: th.Tensor) -> th.Tensor:
        """:return: the state values of the deterministic policy, in the reward units that the algorithm sees"""

    def get_acting_network(self) -> PolicyNetwork:
        """:return: the one that ``predict`` evaluates"""
        return self.actor

    def get_actor_parameters(self) -> list[nn.Parameter]:
        """:return: all that determine the actions, their noise included"""
        return [*self.actor.extractor.parameters(), *self.actor.head.parameters()]

    def write_action_std(self, std: th.Tensor) -> None:  # noqa: B027
        """Set the noise of continuous actions, where the policy has any of its own."""

    def synchronize_targets(self) -> None:  # noqa: B027
        """Copy each network into its target network."""

    def write_entropy_coefficient(self, coefficient: float) -> None:  # noqa: B027
        """Set the entropy coefficient, where the algorithm learns it."""


class ActorCriticAdapter(PolicyAdapter):
    """PPO, A2C, TRPO and MaskablePPO."""

    def __init__(self, algorithm: BaseAlgorithm) -> None:
        super().__init__(algorithm)
        policy = self.policy
        self.squashes_actions = policy.squash_output
        self.actor = _join(policy.pi_features_extractor, policy.mlp_extractor.policy_net, policy.action_net)
        self.critics = [_join(policy.vf_features_extractor, policy.mlp_extractor.value_net, policy.value_net)]

    def compute_values(self, features: th.Tensor) -> th.Tensor:
        return self.critics[0].head(features)[:, 0]

    def get_actor_parameters(self) -> list[nn.Parameter]:
        # The policy's only direct parameter is log_std
        return [*super().get_actor_parameters(), *self.policy.parameters(recurse=False)]

    def write_action_std(self, std: th.Tensor) -> None:
        if not self.policy.use_sde:
            self.policy.log_std.data.copy_(std.log())


class QNetworkAdapter(PolicyAdapter):
    """DQN and QR-DQN, whose one network is both the actor and the critic."""

    def __init__(self, algorithm: BaseAlgorithm) -> None:
        super().__init__(algorithm)
        policy = self.policy
        if isinstance(policy, QRDQNPolicy):
            self.n_quantiles = policy.n_quantiles
            self.online, self.target, head = policy.quantile_net, policy.quantile_net_target, policy.quantile_net.quantile_net
        else:
            self.online, self.target, head = policy.q_net, policy.q_net_target, policy.q_net.q_net
        self.actor = _join(self.online.features_extractor, head)
        self.critics = [self.actor]

    def compute_values(self, features: th.Tensor) -> th.Tensor:
        return self.actor.head(features).unflatten(1, (self.n_quantiles, -1)).mean(dim=1).amax(dim=1)

    def get_acting_network(self) -> PolicyNetwork:
        if isinstance(self.policy, DuelingQRDQNPolicy):
            return _join(self.policy.acting_network.features_extractor, self.policy.acting_network.quantile_net)
        return self.actor

    def synchronize_targets(self) -> None:
        self.target.load_state_dict(self.online.state_dict())


class ContinuousQAdapter(PolicyAdapter):
    """An actor beside critics that read features and actions."""

    def __init__(self, algorithm: BaseAlgorithm, *actor_modules: nn.Module) -> None:
        super().__init__(algorithm)
        self.actor = _join(self.policy.actor.features_extractor, *actor_modules)
        self.critics = [_join(self.policy.critic.features_extractor, network) for network in self.policy.critic.q_networks]

    def compute_values(self, features: th.Tensor) -> th.Tensor:
        inputs = th.cat([features, self.actor.head(features).tanh()], dim=1)
        return th.cat([critic.head(inputs) for critic in self.critics], dim=1).mean(dim=1)

    def get_actor_parameters(self) -> list[nn.Parameter]:
        return list(self.policy.actor.parameters())


class TD3Adapter(ContinuousQAdapter):
    """TD3 and DDPG."""

    def __init__(self, algorithm: Any) -> None:
        super().__init__(algorithm, algorithm.policy.actor.mu[:-1])

    def synchronize_targets(self) -> None:
        self.policy.actor_target.load_state_dict(self.policy.actor.state_dict())
        self.policy.critic_target.load_state_dict(self.policy.critic.state_dict())


class SACAdapter(ContinuousQAdapter):
    """SAC, TQC and CrossQ."""

    def __init__(self, algorithm: Any) -> None:
        super().__init__(algorithm, algorithm.policy.actor.latent_pi, algorithm.policy.actor.mu)

    def write_action_std(self, std: th.Tensor) -> None:
        if not self.policy.actor.use_sde:
            self.policy.actor.log_std.weight.data.zero_()
            self.policy.actor.log_std.bias.data.copy_(std.log())

    def synchronize_targets(self) -> None:
        if not isinstance(self.policy, CrossQPolicy):
            self.policy.critic_target.load_state_dict(self.policy.critic.state_dict())

    def write_entropy_coefficient(self, coefficient: float) -> None:
        if self.algorithm.log_ent_coef is not None:
            self.algorithm.log_ent_coef.data.fill_(math.log(coefficient))


_ADAPTERS: dict[tuple[type, ...], type[PolicyAdapter]] = {
    (ActorCriticPolicy, MaskableActorCriticPolicy): ActorCriticAdapter,
    (DQNPolicy, QRDQNPolicy): QNetworkAdapter,
    (SACPolicy, TQCPolicy, CrossQPolicy): SACAdapter,
    (TD3Policy,): TD3Adapter,
}


def has_adapter(algorithm: BaseAlgorithm) -> bool:
    return isinstance(algorithm.policy, tuple(_ADAPTERS)) and not isinstance(algorithm.policy, RecurrentActorCriticPolicy)


def create_adapter(algorithm: BaseAlgorithm, component: str) -> PolicyAdapter:
    """:param component: names the caller, for the error"""
    if has_adapter(algorithm):
        return next(cls for policies, cls in _ADAPTERS.items() if isinstance(algorithm.policy, policies))(algorithm)
    raise ValueError(
        f"{component} needs a feed-forward policy of SB3 or sb3-contrib, but {type(algorithm).__name__} has a "
        f"{type(algorithm.policy).__name__}. For memory, use a frame stack."
    )


def _join(extractor: nn.Module, *modules: nn.Module) -> PolicyNetwork:
    return PolicyNetwork(extractor, nn.Sequential(*_iterate_layers(*modules)))


def _iterate_layers(*modules: nn.Module) -> Iterator[nn.Module]:
    for module in modules:
        yield from _iterate_layers(*module) if isinstance(module, nn.Sequential) else [module]
