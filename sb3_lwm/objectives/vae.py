import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.spaces import Tree, build_tree, get_leaves_by_key, has_pixels, map_leaves
from sb3_lwm.common.validation import NonNegativeFloat, PositiveFloat
from sb3_lwm.data import Batch
from sb3_lwm.models import WorldModel
from sb3_lwm.models.flat import Decoder
from sb3_lwm.models.scaling import LeafScaling
from sb3_lwm.objectives.base import Loss, Objective, compute_dynamics_loss, compute_outcome_losses, compute_squared_distance


def _is_gaussian(scaling: LeafScaling) -> bool:
    # An encoder with uses_scaling=False reads floats in their raw units
    return scaling.is_standardized or (isinstance(scaling.space, spaces.Box) and not has_pixels(scaling.space))


class VAE(Objective):
    """
    The encoder outputs the mean of a variational autoencoder's posterior (https://arxiv.org/abs/1312.6114).

    :param joint: train the dynamics together with the encoder. Otherwise they are fitted afterward, on the fixed latents.
    :param beta: weight of the KL term
    :param observation_std: of the Gaussian likelihood of floats and centered images. Other pixels, bits and
        one-hots are Bernoulli.
    """

    # The means of a collapsed posterior still vary by about this much
    min_latent_std = 0.05

    def __init__(
        self, model: WorldModel, joint: bool = False, beta: NonNegativeFloat = 1.0, observation_std: PositiveFloat = 0.1
    ) -> None:
        super().__init__(model)
        self.beta = beta
        self.observation_std = observation_std
        self.stages = {"joint": 1.0} if joint else {"encoder": 0.5, "dynamics": 0.5}
        self.decoder = Decoder(model.observation_space, model.encoder.network)
        # A function of the mean, so that it works with any encoder
        self.log_variance = nn.Linear(model.latent_shape[0], model.latent_shape[0])
        # A small initial variance prevents posterior collapse
        nn.init.constant_(self.log_variance.bias, -4.0)

    def get_unused_options(self, model: WorldModel) -> dict[str, str]:
        if any(map(_is_gaussian, model.encoder.scalings)):
            return {}
        return {"observation_std": f"on {model.observation_space}, whose likelihood is Bernoulli"}

    def _compute_negative_log_likelihood(self, model: WorldModel, decoded: Tree, inputs: Tree) -> th.Tensor:
        total, outputs, targets = th.zeros((), device=model.device), get_leaves_by_key(decoded), get_leaves_by_key(inputs)
        for scaling, output, target in zip(model.encoder.scalings, outputs.values(), targets.values(), strict=True):
            if _is_gaussian(scaling):
                total = total + F.mse_loss(output, target, reduction="sum") / (2 * self.observation_std**2)
            else:
                total = total + F.binary_cross_entropy_with_logits(output, target, reduction="sum")
        return total / len(target)

    def decode_latents(self, model: WorldModel, latents: th.Tensor) -> Tree:
        decoded = zip(model.encoder.scalings, get_leaves_by_key(self.decoder(latents)).items(), strict=True)
        return build_tree({key: leaf if _is_gaussian(scaling) else leaf.sigmoid() for scaling, (key, leaf) in decoded})

    def compute_loss(self, model: WorldModel, batch: Batch, stage: str) -> Loss:
        if stage == "dynamics":
            return compute_dynamics_loss(model, batch)
        inputs = model.encoder.scale(map_leaves(lambda rows: rows[: len(batch)], batch.all_observations))
        mean = model.encoder.encode_scaled(inputs)
        log_variance = self.log_variance(mean).clamp(-20, 10)
        sample = mean + th.randn_like(mean, generator=self.generator) * (log_variance / 2).exp()
        terms = {
            "reconstruction": self._compute_negative_log_likelihood(model, self.decoder(sample), inputs),
            "kl": self.beta * (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=1).mean() / 2,
        }
        if stage == "joint":
            prediction = model.predict(mean, batch.actions[0])
            targets = model.encoder(map_leaves(lambda leaf: leaf[0], batch.next_observations))
            terms["transition"] = compute_squared_distance(prediction.latents, targets).mean()
            terms |= compute_outcome_losses(model, prediction, batch)
        return Loss.from_terms(terms, mean)
