from sb3_lwm.curiosity.base import Bonus, BonusResult
from sb3_lwm.curiosity.encoded_batch import EncodedBatch


class ICM(Bonus):
    """The forward model's prediction error in latent space (Pathak et al., https://arxiv.org/abs/1705.05363)."""

    def compute_bonus(self, batch: EncodedBatch) -> BonusResult:
        with batch.use_mixed_precision():
            errors = batch.inverse.compute_forward_errors(batch.model, batch.latents, batch.next_latents, batch.actions)
        return BonusResult(errors, {"forward": errors.mean()})
