"""Gives imagination an SB3 policy to train, and gives the algorithm the result."""

import copy

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import polyak_update
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.actions import decode_actions
from sb3_lwm.common.spaces import get_choice_sizes
from sb3_lwm.imagination.actor import Actor, CategoricalActor, GaussianActor
from sb3_lwm.imagination.task import ImaginedTask
from sb3_lwm.imagination.trainer import ImaginationTrainer
from sb3_lwm.sb3.adapters import ContinuousQAdapter, PolicyAdapter, PolicyNetwork, QNetworkAdapter
from sb3_lwm.sb3.network_copy import Affine, NetworkCopy
from sb3_lwm.sb3.normalization import get_reward_unit
from sb3_lwm.sb3.state_converter import StateConverter

_CRITIC_BATCH_SIZE, _CRITIC_LEARNING_RATE = 256, 3e-3
# SAC's first entropy coefficient of 1 would randomize a trained policy. This is in standard deviations of the reward.
_ENTROPY_COEFFICIENT = 0.05


class PolicyLink:
    """
    Imagination trains a standardized copy of the policy's actor. Each round's copy exploits other errors of the model, so the
    policy gets their moving average. The latest copy collects the data, which corrects those errors.
    """

    def __init__(self, adapter: PolicyAdapter, converter: StateConverter, trainer: ImaginationTrainer) -> None:
        self.adapter, self.converter, self.trainer = adapter, converter, trainer
        self.device = adapter.policy.device
        space = adapter.algorithm.action_space
        self.layers, self.has_custom_extractor = converter.get_layers(adapter.actor)
        self.output_scaling = self._create_affine(0.0, 1.0)
        if isinstance(space, spaces.Box) and not adapter.squashes_actions:
            self.output_scaling = self._create_affine((space.high + space.low) / 2, ((space.high - space.low) / 2).clip(1e-8))
        scaling = self._get_input_scaling(self.has_custom_extractor)
        self.network = NetworkCopy(self.layers, converter.feature_indices, scaling, self.output_scaling, adapter.n_quantiles)
        self._average = copy.deepcopy(self.network)
        self.actor: Actor
        if isinstance(space, spaces.Box):
            self.actor = GaussianActor(self.network, trainer.config.action_std, adapter.squashes_actions)
        else:
            is_binary = isinstance(space, spaces.MultiBinary)
            network = nn.Sequential(self.network, _BitLogits()) if is_binary and not converter.has_masks else self.network
            self.actor = CategoricalActor(network, get_choice_sizes(space), is_binary, converter.has_masks)

    def _create_affine(self, mean: object, scale: object) -> Affine:
        return Affine(*(th.tensor(part, dtype=th.float32, device=self.device).flatten() for part in (mean, scale)))

    def _get_input_scaling(self, has_custom_extractor: bool) -> Affine:
        if has_custom_extractor:
            return self.converter.get_normalization()
        dynamics, indices = self.trainer.dynamics, self.converter.feature_indices
        return Affine(dynamics.state_mean[indices], dynamics.state_scale[indices])

    @th.no_grad()
    def sample_actions(self, states: th.Tensor) -> np.ndarray:
        actions = self.actor.sample(states)[0]
        actions = self.actor.encode(actions) if isinstance(self.actor, CategoricalActor) else actions
        return decode_actions(actions, self.adapter.algorithm.action_space)

    def update_scaling(self) -> None:
        self.network.input_scaling = self._average.input_scaling = self._get_input_scaling(self.has_custom_extractor)

    def read_actor(self) -> None:
        self.network.read(self.layers, self.converter.get_normalization())
        self._average.load_state_dict(self.network.state_dict())

    def write_actor(self) -> None:
        # Early policies improve too fast to average
        rate = max(self.trainer.config.averaging_rate, self.trainer.warmup_steps / max(self.trainer.n_real_steps, 1))
        polyak_update(self.network.parameters(), self._average.parameters(), min(rate, 1))
        self._write_network(self._average)

    def _write_network(self, network: NetworkCopy) -> None:
        network.write(self.layers, self.converter.get_normalization())
        if isinstance(self.actor, GaussianActor):
            self.adapter.write_action_std(self.actor.std * self.output_scaling.scale)
        elif isinstance(self.adapter, QNetworkAdapter):
            # The policy may act with its target network
            self.adapter.synchronize_targets()

    def hand_over(self) -> None:
        """Fit the algorithm's critics to imagination's values, so that its first updates do not undo the policy."""
        reward_unit = get_reward_unit(self.adapter.algorithm.env) / self.trainer.model.reward_scale.item()
        self.network.load_state_dict(self._average.state_dict())
        task = self.trainer.evaluate_policy(self.adapter.algorithm.gamma)
        self.network.calibrate_batch_normalization(self.trainer.sample_states(4 * _CRITIC_BATCH_SIZE))
        self._write_network(self.network)
        for critic in self.adapter.critics:
            self._fit_critic(critic, task, reward_unit)
        self.adapter.synchronize_targets()
        self.adapter.write_entropy_coefficient(_ENTROPY_COEFFICIENT * self.trainer.dynamics.reward_std.item() / reward_unit)

    def _fit_critic(self, critic: PolicyNetwork, task: ImaginedTask, reward_unit: float) -> None:
        layers, has_custom_extractor = self.converter.get_layers(critic)
        scaling, normalization = self._get_input_scaling(has_custom_extractor), self.converter.get_normalization()
        indices, values = self.converter.feature_indices, self.trainer.actor_critic.critic
        if isinstance(self.adapter, ContinuousQAdapter):
            n_actions = spaces.flatdim(self.adapter.algorithm.action_space)
            indices = th.cat([indices, th.arange(n_actions, device=self.device) + len(indices)])
            scaling, normalization = (
                Affine(F.pad(mean, (0, n_actions)), F.pad(scale, (0, n_actions), value=1.0))
                for mean, scale in (scaling, normalization)
            )
        output_scaling = Affine(values.value_mean / reward_unit, values.value_std / reward_unit)
        network = NetworkCopy(layers, indices, scaling, output_scaling, self.adapter.n_quantiles)
        if critic is self.adapter.actor:
            network.layers = self.network.layers
            # Logits are far larger than standardized values, and the first gradients would cause dead ReLUs
            nn.init.zeros_(network.layers[-1].get_parameter("weight"))
        if has_custom_extractor:
            # The actor may share it
            network.layers[0].requires_grad_(False)
        optimizer = th.optim.Adam(network.parameters(), _CRITIC_LEARNING_RATE, fused=True)
        schedule = th.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.config.handover_updates)
        for _ in range(self.trainer.config.handover_updates):
            inputs, targets = self._sample_targets(task)
            optimizer.zero_grad()
            self._compute_critic_loss(network, inputs, (targets - values.value_mean) / values.value_std).backward()
            optimizer.step()
            schedule.step()
        network.calibrate_batch_normalization(inputs)
        network.write(layers, normalization)

    @th.no_grad()
    def _sample_targets(self, task: ImaginedTask) -> tuple[th.Tensor, th.Tensor]:
        """:return: inputs of the algorithm's critic, and their values"""
        dynamics, actor_critic = self.trainer.dynamics, self.trainer.actor_critic
        inputs = states = self.trainer.sample_states(_CRITIC_BATCH_SIZE)
        actions = self.actor.sample(states)[0]
        if isinstance(self.actor, CategoricalActor) and isinstance(self.adapter, QNetworkAdapter):
            actions = self.actor.list_alternatives(actions)
            states = states[:, None].expand(-1, actions.shape[1], -1)
        elif isinstance(self.adapter, ContinuousQAdapter):
            # The algorithm's actor will search the whole range for high values
            actions[::4].uniform_(-1, 1)
            inputs = th.cat([states, actions], dim=1)
        else:
            return inputs, actor_critic.critic(dynamics.standardize(states))[:, None]
        backup = actor_critic.back_up(task, states, actions, dynamics.sample_next(states, actions))
        return inputs, backup.values.view(len(inputs), -1)

    def _compute_critic_loss(self, network: NetworkCopy, inputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
        # Every quantile starts at the mean value
        outputs = network.compute_outputs(inputs).unflatten(1, (-1, targets.shape[1]))
        errors = outputs - targets[:, None]
        # Advantages are small beside the values, and they alone decide a Q-network's action
        return errors.square().mean() + 10 * (errors - errors.mean(dim=2, keepdim=True)).square().mean()


class _BitLogits(nn.Module):
    """Turns each logit of a Bernoulli distribution into those of a choice between 0 and 1."""

    def forward(self, logits: th.Tensor) -> th.Tensor:
        return F.pad(logits[..., None], (1, 0)).flatten(-2)
