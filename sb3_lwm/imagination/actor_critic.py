"""Actor and critic updates on imagined rollouts, after SVG (Heess et al., 2015) and Dreamer (Hafner et al., 2020)."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import polyak_update
from torch import nn
from torch.nn import functional as F

from sb3_lwm.imagination.actor import Actor, CategoricalActor, GaussianActor
from sb3_lwm.imagination.config import ImaginationConfig
from sb3_lwm.imagination.critic import Critic
from sb3_lwm.imagination.task import ImaginedTask
from sb3_lwm.models.world_model import get_state_arrays, load_state_arrays
from sb3_lwm.training.learner import get_optimizer_arrays, load_optimizer_arrays

# Relative to the entropy bonus, whose gradient vanishes for an improbable action (Agarwal et al., https://arxiv.org/abs/1908.00261)
_LOG_BARRIER_WEIGHT = 0.2
# A saturated action gets no gradient from the return, so it would stay saturated
_SATURATION_WEIGHT = 0.05
# In standard deviations of the reward
_MIN_TEMPERATURE, _MAX_ENTROPY_WEIGHT = 1e-3, 150.0


class Backup(NamedTuple):
    """One-step action values, and two of their terms."""

    values: th.Tensor
    discounts: th.Tensor
    next_values: th.Tensor


class Rollouts(NamedTuple):
    """As (time, batch, ...). A step's weight is the discounted probability of reaching it."""

    states: th.Tensor
    returns: th.Tensor
    weights: th.Tensor


def compute_lambda_returns(backup: Backup, td_lambda: float) -> th.Tensor:
    """:param backup: with time on the first axis"""
    traces = td_lambda * backup.discounts
    targets, returns = backup.values - traces * backup.next_values, [backup.next_values[-1]]
    for target, trace in zip(reversed(targets.unbind()), reversed(traces.unbind()), strict=True):
        returns.append(th.addcmul(target, trace, returns[-1]))
    return th.stack(returns[:0:-1])


class ActorCritic(nn.Module):
    """
    Continuous actions follow the gradient of the lambda-return through the model. Discrete ones follow the policy gradient
    of a one-step backup of every value. The temperature weights their regularizer: the actions' power, or their entropy.
    """

    log_temperature: th.Tensor

    def __init__(self, actor: Actor, state_dim: int, config: ImaginationConfig) -> None:
        super().__init__()
        self.actor = actor
        self.critic = Critic(state_dim, config.critic_dim)
        self.config = config
        self.register_buffer("log_temperature", th.tensor(-3.5))
        # One optimizer: the two losses share no parameter
        groups: list[dict[str, Any]] = [
            {"params": actor.parameters(), "weight_decay": config.actor_weight_decay},
            {"params": self.critic.online.parameters()},
        ]
        self.optimizer = th.optim.AdamW(groups, config.learning_rate, (0.9, 0.99), weight_decay=0.01, fused=True)
        self._last_rollouts: Rollouts | None = None

    @property
    def n_rollouts(self) -> int:
        """Each discrete value is backed up, so more values get fewer rollouts."""
        n_backups = sum(self.actor.sizes) if isinstance(self.actor, CategoricalActor) else 1
        return max(self.config.n_rollouts // n_backups, self.config.n_rollouts // 4, 1)

    def get_arrays(self) -> dict[str, np.ndarray]:
        """:return: all state but the actor's weights, which the policy holds"""
        arrays = {name: array for name, array in get_state_arrays(self).items() if not name.startswith("actor.")}
        return arrays | get_optimizer_arrays(self.optimizer)

    def load_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        load_state_arrays(self, {name: arrays.get(name, array) for name, array in get_state_arrays(self).items()})
        load_optimizer_arrays(self.optimizer, arrays)

    def update(self, task: ImaginedTask, start_states: th.Tensor, actor_learning_rate: float) -> None:
        """Take one gradient step on the actor and one on the critic, on rollouts from real states or earlier rollouts."""
        start_states = self._continue_rollouts(start_states, task.gamma)
        if isinstance(self.actor, GaussianActor):
            actor_loss, rollouts = self._compute_pathwise_loss(self.actor, task, start_states)
        else:
            actor_loss, rollouts = self._compute_backup_loss(self.actor, task, start_states)
        self.optimizer.zero_grad()
        self.optimizer.param_groups[0]["lr"] = actor_learning_rate
        if actor_learning_rate:
            actor_loss.backward()
            nn.utils.clip_grad_norm_(self.actor.parameters(), 1.0, foreach=True)
        self._last_rollouts = Rollouts(*(part.detach() for part in rollouts))
        # The returns of the later steps rest mostly on the critic itself
        states, returns, weights = (part[: math.ceil(len(part) / 2)] for part in self._last_rollouts)
        self.critic.update_statistics(returns, weights, task.reward_scale)
        self.critic.compute_loss(task.dynamics.standardize(states), returns, weights).backward()
        self.optimizer.step()
        polyak_update(self.critic.online.parameters(), self.critic.target.parameters(), self.config.tau)

    def _continue_rollouts(self, real_states: th.Tensor, gamma: float) -> th.Tensor:
        """Real states are those of earlier policies. Continued rollouts approach the state distribution of the current one."""
        if self._last_rollouts is None:
            return real_states
        states, _, weights = self._last_rollouts
        # The weights are discounted survival probabilities
        thresholds = th.rand_like(weights[-1]) * gamma ** (len(weights) - 1)
        continues = thresholds < self.config.continuation_probability * weights[-1]
        return th.where(continues[:, None], states[-1], real_states)

    def back_up(self, task: ImaginedTask, states: th.Tensor, actions: th.Tensor, next_states: th.Tensor) -> Backup:
        rewards, discounts = task.predict_outcome(states, actions, next_states)
        next_values = task.clip_values(self.critic(task.dynamics.standardize(next_states)))
        return Backup(rewards + discounts * next_values, discounts, next_values)

    def _summarize(self, task: ImaginedTask, states: th.Tensor, actions: th.Tensor, backup: Backup) -> Rollouts:
        backup = backup._replace(values=backup.values - task.compute_penalties(states, actions))
        weights = F.pad(backup.discounts[:-1].detach(), (0, 0, 1, 0), value=1.0).cumprod(dim=0)
        return Rollouts(states, compute_lambda_returns(backup, self.config.td_lambda), weights)

    def _compute_pathwise_loss(self, actor: GaussianActor, task: ImaginedTask, state: th.Tensor) -> tuple[th.Tensor, Rollouts]:
        steps = []
        for _ in range(task.horizon):
            action, output = actor.sample(state)
            next_state = task.dynamics.sample_next(state, action)
            steps.append((state, action, output, next_state))
            state = next_state
        states, actions, outputs, next_states = map(th.stack, zip(*steps, strict=True))
        max_cost = task.max_action_cost * actions.shape[-1]
        backup, power = self.back_up(task, states, actions, next_states), actor.compute_power(outputs)
        costs = self.log_temperature.exp().clamp(max=max_cost) * task.reward_scale * power.sum(dim=-1)
        rollouts = self._summarize(task, states, actions, backup._replace(values=backup.values - costs))
        mean_power = (power.detach().mean(dim=-1) * rollouts.weights).sum() / rollouts.weights.sum()
        self._update_temperature(0.03 * (mean_power / self.config.target_power - 1).clamp(max=1), max_cost)
        losses = _SATURATION_WEIGHT * actor.compute_saturation(outputs).mean(dim=-1) - rollouts.returns / self.critic.value_std
        return (losses * rollouts.weights).mean(), rollouts

    def _compute_backup_loss(
        self, actor: CategoricalActor, task: ImaginedTask, state: th.Tensor
    ) -> tuple[th.Tensor, Rollouts]:
        steps, rows, n_choices = [], th.arange(len(state), device=state.device), len(actor.sizes)
        with th.no_grad():
            for _ in range(task.horizon):
                action, log_probabilities = actor.sample(state)
                alternatives = actor.encode(actor.list_alternatives(action))
                successors = task.dynamics.sample_next(state[:, None].expand(-1, action.shape[1], -1), alternatives)
                steps.append((state, action, log_probabilities.exp(), alternatives, successors))
                # The alternative that keeps the first choice as it is, is the action itself
                state = successors[rows, action[:, : actor.sizes[0]].argmax(dim=1)]
            states, actions, probabilities, alternatives, successors = map(th.stack, zip(*steps, strict=True))
            backup = self.back_up(task, states[:, :, None].expand_as(successors), alternatives, successors)
            # The expected value under the policy, with the discount and the next value of the sampled action
            terms = (backup.values * probabilities, backup.discounts * actions, backup.next_values * actions)
            expected = Backup(*(term.sum(-1) / n_choices for term in terms))
            rollouts = self._summarize(task, states, actor.encode(actions), expected)
            uniform = actor.compute_log_softmax(actor.apply_masks(0 * probabilities, states)).exp()
            entropy, max_entropy = (
                (th.special.entr(policy).sum(dim=-1) * rollouts.weights).sum() for policy in (probabilities, uniform)
            )
            self._update_temperature(0.05 * (self.config.target_entropy - entropy / (max_entropy + 1e-8)), _MAX_ENTROPY_WEIGHT)
        # Linear in the sampled values: fitting their softmax would prefer the action that is best most often, not on average
        advantages = (backup.values - expected.values[..., None]) / task.reward_scale
        log_probabilities = actor(states)
        probabilities = log_probabilities.exp()
        regularizer = (probabilities - _LOG_BARRIER_WEIGHT * uniform) * log_probabilities
        losses = self.log_temperature.exp() * regularizer - probabilities * advantages
        return (losses.sum(dim=-1) * rollouts.weights).mean(), rollouts

    def _update_temperature(self, log_change: th.Tensor, maximum: float) -> None:
        self.log_temperature.add_(log_change).clamp_(math.log(_MIN_TEMPERATURE), math.log(max(maximum, _MIN_TEMPERATURE)))
