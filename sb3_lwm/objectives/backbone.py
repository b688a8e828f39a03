import numpy as np
import torch as th

from sb3_lwm.common.spaces import split_into_chunks
from sb3_lwm.data import Batch, TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.models.backbone import BackboneEncoder
from sb3_lwm.models.frames import get_frame_encoders
from sb3_lwm.objectives.base import Loss, Objective, compute_dynamics_loss, scale_leaf


class Backbone(Objective):
    """Fit the projection of a pretrained backbone's features, and then the dynamics. The backbone's weights stay fixed."""

    encoder = "backbone"
    n_updates = 500
    batch_size = 32
    stages = {"dynamics": 1.0}  # noqa: RUF012
    # Steps sampled to estimate the principal components
    n_projection_steps = 1000

    def __init__(self, model: WorldModel) -> None:
        super().__init__(model)
        if not get_frame_encoders(model.encoder.network, BackboneEncoder):
            raise ValueError(f"The backbone objective needs the backbone encoder, but got {model.get_class_names()}.")

    def prepare_training(
        self, model: WorldModel, data: TransitionStore, steps: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        model.encoder.set_trainable(False)
        indices = data.targets[rng.permutation(steps)[: self.n_projection_steps]]
        for key, encoder in get_frame_encoders(model.encoder.network, BackboneEncoder).items():
            # Every frame of the data is then encoded once
            encoder.cache_size = encoder.n_frames * len(data.columns[key])
            features = []
            for chunk in split_into_chunks(indices, data.observation_space, max_size=16):
                features.append(encoder.compute_features(encoder.split_frames(scale_leaf(model, data, key, chunk))[:, -1]))
                self.report_progress()
            encoder.fit_projection(th.cat(features))
        return steps

    def compute_loss(self, model: WorldModel, batch: Batch, stage: str) -> Loss:
        return compute_dynamics_loss(model, batch)
