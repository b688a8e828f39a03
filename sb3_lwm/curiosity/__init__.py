from sb3_lwm.curiosity.base import Bonus, BonusResult
from sb3_lwm.curiosity.encoded_batch import EncodedBatch, create_batch
from sb3_lwm.curiosity.module import BONUSES, Curiosity

__all__ = ["BONUSES", "Bonus", "BonusResult", "Curiosity", "EncodedBatch", "create_batch"]
