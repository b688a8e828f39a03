from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.common.spaces import get_choice_sizes
from sb3_lwm.common.validation import PositiveInt, UnitInterval
from sb3_lwm.data import Batch
from sb3_lwm.models import WorldModel
from sb3_lwm.objectives.base import Loss, Objective, compute_outcome_losses


class InverseResult(NamedTuple):
    loss: th.Tensor
    # The fraction of discrete choices predicted, or the explained variance of continuous actions
    accuracy: th.Tensor


class Inverse(Objective):
    """
    ICM's objective (Pathak et al., https://arxiv.org/abs/1705.05363). The encoder learns only from predicting the action
    between two states, so it keeps what actions affect. The transition model predicts the next latent.

    :param inverse_arch: hidden layers of the inverse model
    :param forward_weight: above 0, the forward loss also trains the encoder, with this weight, and the inverse loss has the
        weight ``1 - forward_weight``. Pathak et al. use 0.2.
    """

    def __init__(
        self, model: WorldModel, inverse_arch: Sequence[PositiveInt] = (128,), forward_weight: UnitInterval = 0.0
    ) -> None:
        super().__init__(model)
        self.action_space = model.action_space
        self.forward_weight = forward_weight
        self.inverse_model = nn.Sequential(
            *create_mlp(2 * model.latent_shape[0], spaces.flatdim(model.action_space), list(inverse_arch))
        )

    def get_unused_options(self, model: WorldModel) -> dict[str, str]:
        return {"inverse_arch": "with forward_weight=1"} if self.forward_weight == 1 else {}

    def compute_inverse_loss(self, latents: th.Tensor, next_latents: th.Tensor, actions: th.Tensor) -> InverseResult:
        """:param actions: from ``encode_actions``"""
        outputs = self.inverse_model(th.cat([latents, next_latents], dim=1)).float()
        if isinstance(self.action_space, spaces.Box):
            loss = F.mse_loss(outputs, actions)
            accuracy = (1 - loss.detach() / (actions.var(dim=0, correction=0).mean() + 1e-8)).clamp(min=0)
        elif isinstance(self.action_space, spaces.MultiBinary):
            loss = F.binary_cross_entropy_with_logits(outputs, actions)
            accuracy = ((outputs > 0) == (actions > 0)).float().mean()
        else:
            sizes = get_choice_sizes(self.action_space)
            logits, choices = outputs.split(sizes, 1), [one_hot.argmax(dim=1) for one_hot in actions.split(sizes, 1)]
            loss = th.stack(list(map(F.cross_entropy, logits, choices, strict=True))).mean()
            accuracy = (th.cat([entry.argmax(dim=1) for entry in logits]) == th.cat(choices)).float().mean()
        return InverseResult((1 - self.forward_weight) * loss, accuracy)

    def compute_forward_errors(
        self, model: WorldModel, latents: th.Tensor, next_latents: th.Tensor, actions: th.Tensor
    ) -> th.Tensor:
        """:return: the transition model's mean squared error per transition, with the weight of the forward loss"""
        if not self.forward_weight:
            latents, next_latents = latents.detach(), next_latents.detach()
        errors = (model.dynamics.predict_next(latents, actions) - next_latents).square().mean(dim=1)
        return (self.forward_weight or 1.0) * errors

    def compute_loss(self, model: WorldModel, batch: Batch, stage: str) -> Loss:
        latents, next_latents = batch.split_rows(model.encoder(batch.all_observations))
        actions = encode_actions(batch.actions[0], model.action_space)
        terms = {
            "inverse": self.compute_inverse_loss(latents, next_latents, actions).loss,
            "forward": self.compute_forward_errors(model, latents, next_latents, actions).mean(),
            **compute_outcome_losses(model, model.dynamics(latents.detach(), actions), batch),
        }
        return Loss.from_terms(terms, latents)
