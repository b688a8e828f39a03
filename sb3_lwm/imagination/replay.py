"""Replaying real action sequences in a world model."""

from typing import NamedTuple

import torch as th

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.data import Batch
from sb3_lwm.models import WorldModel


class Sequences(NamedTuple):
    """
    Sequences of shape (time, batch, ...).

    :param latents: with one more step than the others: the first is the real start
    :param rewards: in the env's units
    :param continuations: the probability that the episode goes on after each step
    """

    latents: th.Tensor
    rewards: th.Tensor
    continuations: th.Tensor

    def compute_returns(self, gamma: float = 1.0) -> th.Tensor:
        """:return: (batch,). Each reward is weighted by the probability of reaching its step."""
        weights = th.cat([th.ones_like(self.rewards[:1]), (gamma * self.continuations[:-1]).cumprod(dim=0)])
        return (weights * self.rewards).sum(dim=0)


@th.no_grad()
def encode_rollouts(model: WorldModel, batch: Batch) -> Sequences:
    """:return: the real sequences, whose padding has no reward"""
    sources, targets = (
        rows.unflatten(0, batch.mask.shape) for rows in batch.split_rows(model.encoder(batch.all_observations))
    )
    return Sequences(th.cat([sources[:1], targets]), batch.rewards * batch.mask, (~batch.terminated).float())


@th.no_grad()
def replay_actions(model: WorldModel, batch: Batch, starts: th.Tensor, is_sampled: bool = False) -> Sequences:
    """
    Roll the model out under the actions of ``batch``, with no further real observation.

    :param starts: the latents of the first observations
    :param is_sampled: draw each step from the predicted distribution, instead of taking its mean
    """
    actions = encode_actions(batch.actions.flatten(0, 1), model.action_space).unflatten(0, batch.mask.shape)
    latents, rewards, continuations = [starts], [], []
    for action in actions:
        prediction = (model.dynamics.sample if is_sampled else model.dynamics)(latents[-1], action)
        latents.append(prediction.latents.float())
        rewards.append(prediction.scaled_rewards * model.reward_scale)
        continuations.append((-prediction.termination_logits).sigmoid())
    # After a real termination there is no action, but a model that missed it should still pay for that
    is_known = batch.mask | batch.terminated
    return Sequences(th.stack(latents), th.stack(rewards) * is_known, th.stack(continuations))
