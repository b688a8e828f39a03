from sb3_lwm.curiosity.base import BonusResult
from sb3_lwm.curiosity.encoded_batch import EncodedBatch
from sb3_lwm.curiosity.visits import VisitCounter


class RIDE(VisitCounter):
    """
    The distance between consecutive latents, divided by the square root of the next state's episodic visit count
    (Raileanu and Rocktäschel, https://arxiv.org/abs/2002.12292). The options are those of ``VisitCounter``.
    """

    uses_latents = True

    def compute_bonus(self, batch: EncodedBatch) -> BonusResult:
        return BonusResult((batch.next_latents - batch.latents).norm(dim=1) * self.count_visits(batch).rsqrt())
