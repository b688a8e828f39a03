import copy

from torch import nn

from sb3_lwm.curiosity.base import Bonus, BonusResult
from sb3_lwm.curiosity.encoded_batch import EncodedBatch
from sb3_lwm.models import WorldModel


class RND(Bonus):
    """A predictor network's error on a fixed, random target network (Burda et al., https://arxiv.org/abs/1810.12894)."""

    uses_latents = False

    def __init__(self, model: WorldModel) -> None:
        super().__init__(model)
        if not list(model.encoder.network.parameters()):
            raise ValueError(
                f"The bonus 'rnd' copies the encoder, but {type(model.encoder.network).__name__} has no parameters."
            )
        self.predictor_network, self.target_network = (copy.deepcopy(model.encoder.network) for _ in range(2))
        for layer in (*self.predictor_network.modules(), *self.target_network.modules()):
            if isinstance(layer, (nn.Linear, nn.Conv2d)):
                # Preserves the input's variance through the layers; under torch's default the biases dominate
                nn.init.kaiming_normal_(layer.weight)
        self.predictor_network.requires_grad_(True)
        self.target_network.requires_grad_(False)

    def compute_bonus(self, batch: EncodedBatch) -> BonusResult:
        # Not batch.all_inputs, half of which a replayed batch would scale needlessly
        inputs = batch.scale_observations(batch.next_observations)
        with batch.use_mixed_precision():
            errors = (self.predictor_network(inputs).float() - self.target_network(inputs).float()).square().mean(dim=1)
        return BonusResult(errors, {"distillation": errors.mean()})
