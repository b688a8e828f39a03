import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_lwm.common.validation import PositiveInt
from sb3_lwm.curiosity.base import Bonus, BonusResult
from sb3_lwm.curiosity.encoded_batch import EncodedBatch
from sb3_lwm.models import WorldModel


class Disagreement(Bonus):
    """
    The variance of an ensemble of forward models (Pathak et al., https://arxiv.org/abs/1906.04161). On noise all members
    converge to its mean, so the bonus decays.

    :param n_members: the size of the ensemble
    :param member_dim: hidden units per member
    """

    def __init__(self, model: WorldModel, n_members: PositiveInt = 4, member_dim: PositiveInt = 128) -> None:
        super().__init__(model)
        (latent_dim,) = model.latent_shape
        input_dim = latent_dim + spaces.flatdim(model.action_space)
        self.members = nn.ModuleList(nn.Sequential(*create_mlp(input_dim, latent_dim, [member_dim])) for _ in range(n_members))

    def compute_bonus(self, batch: EncodedBatch) -> BonusResult:
        inputs = th.cat([batch.latents.detach(), batch.actions], dim=1)
        deltas = th.stack([member(inputs) for member in self.members])
        errors = (deltas - (batch.next_latents - batch.latents).detach()).square().mean(dim=2)
        # A bootstrap mask: each member trains on a random half of the batch
        loss = (errors * (th.rand_like(errors) < 0.5)).mean() * 2
        return BonusResult(deltas.var(dim=0, correction=0).mean(dim=1), {"ensemble": loss})
