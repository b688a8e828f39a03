from sb3_lwm.objectives.backbone import Backbone
from sb3_lwm.objectives.base import Loss, Objective, OptimizerConfig
from sb3_lwm.objectives.contrastive import Contrastive
from sb3_lwm.objectives.ensemble import Ensemble
from sb3_lwm.objectives.grid import Grid
from sb3_lwm.objectives.inverse import Inverse
from sb3_lwm.objectives.keypoints import Keypoints
from sb3_lwm.objectives.predictive import Predictive
from sb3_lwm.objectives.vae import VAE

OBJECTIVES: dict[str, type[Objective]] = {
    "contrastive": Contrastive,
    "vae": VAE,
    "predictive": Predictive,
    "inverse": Inverse,
    "ensemble": Ensemble,
    "grid": Grid,
    "keypoints": Keypoints,
    "backbone": Backbone,
}

__all__ = [
    "OBJECTIVES",
    "VAE",
    "Backbone",
    "Contrastive",
    "Ensemble",
    "Grid",
    "Inverse",
    "Keypoints",
    "Loss",
    "Objective",
    "OptimizerConfig",
    "Predictive",
]
