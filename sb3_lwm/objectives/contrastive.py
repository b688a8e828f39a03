from dataclasses import replace
from typing import Literal

import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_lwm.common.spaces import map_leaves, to_tensors
from sb3_lwm.common.validation import PositiveFloat
from sb3_lwm.data import Batch, TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.objectives.base import Loss, Objective, compute_outcome_losses, compute_squared_distance


class Contrastive(Objective):
    """
    Minimize the distance of T(E(s), a) to E(s') and maximize it to a negative, as in Milinković's thesis
    and C-SWM (https://arxiv.org/abs/1911.12247). With the squared Euclidean distance d, the hinge loss is

        d(T(E(s), a), E(s')) + max(0, margin - d(T(E(s), a), E(negative)))

    :param loss: "hinge", or "infonce", whose negatives are the other next states of the batch
    :param negatives: for the hinge: "action" is the state that another action would have reached, "episode" a random
        state of the same episode, and "auto" the former where the data has it
    :param margin: of the hinge
    :param temperature: divides the distances of InfoNCE
    """

    # Of the squared norm of the mean latent. Distances leave the origin free, and latents that drift saturate a policy.
    centering_weight = 0.01

    def __init__(
        self,
        model: WorldModel,
        loss: Literal["hinge", "infonce"] = "hinge",
        negatives: Literal["auto", "action", "episode"] = "auto",
        margin: PositiveFloat = 1.0,
        temperature: PositiveFloat = 1.0,
    ) -> None:
        super().__init__(model)
        self.loss = loss
        self.negatives = negatives
        self.margin = margin
        self.temperature = temperature
        self.requires_counterfactuals = loss == "hinge" and negatives != "episode"

    def get_unused_options(self, model: WorldModel) -> dict[str, str]:
        return dict.fromkeys(["temperature"] if self.loss == "hinge" else ["margin", "negatives"], f"with loss={self.loss!r}")

    def prepare_training(
        self, model: WorldModel, data: TransitionStore, steps: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        if self.requires_counterfactuals and self.negatives == "action" and data.alternatives is None:
            raise ValueError(
                "negatives='action' needs data collected with alternatives=True, from an env with a peek method whose "
                "observations no wrapper changes. Otherwise use negatives='episode'."
            )
        return steps

    def create_batch(self, data: TransitionStore, steps: np.ndarray, rng: np.random.Generator, device: th.device) -> Batch:
        batch = super().create_batch(data, steps, rng, device)
        if self.loss == "infonce":
            return batch
        if self.requires_counterfactuals and data.alternatives is not None:
            negatives = data.alternatives[steps]
        else:
            negatives = data.sample_episode_observations(steps, rng)
        return replace(batch, negatives=to_tensors(data.observations(negatives), device))

    def compute_loss(self, model: WorldModel, batch: Batch, stage: str) -> Loss:
        if self.loss == "infonce":
            latents, targets = model.encoder(batch.all_observations).chunk(2)
            prediction = model.predict(latents, batch.actions[0])
            # The negative squared distance, up to a constant per row
            logits = (2 * prediction.latents @ targets.T - targets.square().sum(dim=1)) / self.temperature
            terms = {"infonce": F.cross_entropy(logits, th.arange(len(logits), device=logits.device))}
        else:
            observations = map_leaves(lambda *leaves: th.cat(leaves), batch.all_observations, batch.negatives)
            latents, targets, negatives = model.encoder(observations).chunk(3)
            prediction = model.predict(latents, batch.actions[0])
            terms = {
                "transition": compute_squared_distance(prediction.latents, targets).mean(),
                "hinge": F.relu(self.margin - compute_squared_distance(prediction.latents, negatives)).mean(),
            }
        terms["centering"] = self.centering_weight * latents.mean(dim=0).square().sum()
        return Loss.from_terms(terms | compute_outcome_losses(model, prediction, batch), latents)
