from functools import reduce

import torch as th

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.common.spaces import Tree, get_leaves_by_key, map_leaves
from sb3_lwm.common.validation import PositiveInt
from sb3_lwm.data import Batch
from sb3_lwm.models import WorldModel
from sb3_lwm.models.flat import Decoder
from sb3_lwm.objectives.base import Loss, Objective, OptimizerConfig, compute_outcome_losses, compute_squared_distance


class Predictive(Objective):
    """
    Train on multi-step rollouts of the transition model, so that its errors compound less in planning and imagination.

    Each predicted latent must match the encoded one, decode to the real observation, and predict the reward and the
    termination. The reconstruction terms prevent a collapse of the encoder.

    :param horizon: steps per rollout
    """

    n_updates = 4000
    batch_size = 64
    optimizer_config = OptimizerConfig(learning_rate=3e-3)

    def __init__(self, model: WorldModel, horizon: PositiveInt = 5) -> None:
        super().__init__(model)
        self.sequence_length = horizon
        self.decoder = Decoder(model.observation_space, model.encoder.network)

    def decode_latents(self, model: WorldModel, latents: th.Tensor) -> Tree:
        return self.decoder(latents)

    def compute_loss(self, model: WorldModel, batch: Batch, stage: str) -> Loss:
        batch_size, mask = batch.mask.shape[1], batch.mask.flatten()
        inputs = model.encoder.scale(batch.all_observations)
        encoded = model.encoder.encode_scaled(inputs)
        actions, rollout = encode_actions(batch.actions.flatten(0, 1), model.action_space), [encoded[:batch_size]]
        for step_actions in actions.split(batch_size)[:-1]:
            rollout.append(model.dynamics.predict_next(rollout[-1], step_actions))
        prediction = model.dynamics(th.cat(rollout), actions)
        decoded = self.decoder(th.cat([encoded[:batch_size], prediction.latents]))
        errors = reduce(th.add, get_leaves_by_key(map_leaves(compute_squared_distance, decoded, inputs)).values())
        terms = {
            "reconstruction": errors[:batch_size].mean(),
            "prediction": errors[batch_size:][mask].mean(),
            "transition": compute_squared_distance(prediction.latents, encoded[batch_size:])[mask].mean(),
            **compute_outcome_losses(model, prediction, batch),
        }
        return Loss.from_terms(terms, encoded[: len(batch)])
