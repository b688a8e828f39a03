import torch as th
from torch.nn import functional as F

from sb3_lwm.common.validation import PositiveFloat
from sb3_lwm.curiosity.base import Bonus, BonusResult
from sb3_lwm.curiosity.encoded_batch import EncodedBatch
from sb3_lwm.models import WorldModel


class E3B(Bonus):
    """
    The elliptical episodic bonus: the squared Mahalanobis norm of the next latent under the episode's earlier latents
    (Henaff et al., https://arxiv.org/abs/2210.05805). They are normalized, so that ``ridge`` has a fixed scale.

    :param ridge: added to the diagonal of their covariance
    """

    is_episodic = True
    prior: th.Tensor
    inverse_covariances: th.Tensor

    def __init__(self, model: WorldModel, ridge: PositiveFloat = 0.01) -> None:
        super().__init__(model)
        self.register_buffer("prior", th.eye(model.latent_shape[0]) / ridge, persistent=False)

    def reset_episodic_state(self, n_envs: int) -> None:
        self.inverse_covariances = self.prior.repeat(n_envs, 1, 1)

    @th.no_grad()
    def compute_bonus(self, batch: EncodedBatch) -> BonusResult:
        bonuses = []
        for latents, step_dones in zip(
            F.normalize(batch.next_latents).view(*batch.dones.shape, -1, 1), batch.dones, strict=True
        ):
            projected = self.inverse_covariances @ latents
            bonuses.append((latents * projected).sum(dim=1, keepdim=True))
            # The Sherman-Morrison update
            self.inverse_covariances.baddbmm_(projected / (1 + bonuses[-1]), projected.mT, alpha=-1)
            self.inverse_covariances[step_dones.nonzero()[0]] = self.prior
        return BonusResult(th.cat(bonuses).flatten().clamp(min=0))
