from sb3_lwm.models.dynamics import Dynamics, LatentSpec, Prediction
from sb3_lwm.models.encoder import Encoder
from sb3_lwm.models.registry import DYNAMICS, ENCODERS
from sb3_lwm.models.world_model import WorldModel

__all__ = ["DYNAMICS", "ENCODERS", "Dynamics", "Encoder", "LatentSpec", "Prediction", "WorldModel"]
