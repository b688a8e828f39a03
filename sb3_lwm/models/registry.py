"""The built-in encoders and dynamics, by the names that configs and stored files use."""

from sb3_lwm.models.backbone import BackboneEncoder
from sb3_lwm.models.dynamics import DenseDynamics, Dynamics
from sb3_lwm.models.encoder import Encoder
from sb3_lwm.models.ensemble import EnsembleDynamics
from sb3_lwm.models.flat import FlatEncoder
from sb3_lwm.models.grid import GridDynamics, GridEncoder
from sb3_lwm.models.identity import IdentityEncoder
from sb3_lwm.models.keypoints import KeypointEncoder
from sb3_lwm.models.motion import MotionEncoder

ENCODERS: dict[str, type[Encoder]] = {
    "backbone": BackboneEncoder,
    "flat": FlatEncoder,
    "grid": GridEncoder,
    "identity": IdentityEncoder,
    "keypoints": KeypointEncoder,
    "motion": MotionEncoder,
}
DYNAMICS: dict[str, type[Dynamics]] = {
    "dense": DenseDynamics,
    "ensemble": EnsembleDynamics,
    "grid": GridDynamics,
}
