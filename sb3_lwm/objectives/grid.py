import numpy as np
from torch.nn import functional as F

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.common.spaces import count_features, to_tensors
from sb3_lwm.data import Batch, TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.models.grid import GridDynamics, GridEncoder
from sb3_lwm.objectives.base import Loss, Objective, OptimizerConfig, compute_outcome_losses
from sb3_lwm.objectives.cell_codes import choose_codes, label_cells
from sb3_lwm.objectives.locality import check_local_dynamics


class Grid(Objective):
    """
    Fit the grid model. The encoder gives each cell type in the data a distinct code, however rare it is. The dynamics then
    learn which bits flip, and the reward and termination that follow from those flips.

    Batches are balanced over outcome classes, since goals are rare under a random policy. That is unbiased only if the
    observation and the action determine the outcome, so other data is rejected.
    """

    encoder = "grid"
    n_updates = 3000
    batch_size = 64
    optimizer_config = OptimizerConfig(learning_rate=2e-2)
    # Observation values per chunk while labeling cells, and the number of chunks sampled to choose codes and test locality
    values_per_chunk = 2**18
    n_sampled_chunks = 16

    def __init__(self, model: WorldModel) -> None:
        super().__init__(model)
        if not (isinstance(model.encoder.network, GridEncoder) and isinstance(model.dynamics, GridDynamics)):
            raise ValueError(f"The grid objective needs the grid encoder and dynamics, but got {model.get_class_names()}.")

    def prepare_training(
        self, model: WorldModel, data: TransitionStore, steps: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        outcomes = _classify_outcomes(data, steps)
        balanced_steps = np.concatenate([np.resize(steps[outcomes == outcome], len(steps)) for outcome in np.unique(outcomes)])
        self._fit_encoder(model, data, balanced_steps, rng)
        return balanced_steps

    def compute_loss(self, model: WorldModel, batch: Batch, stage: str) -> Loss:
        dynamics = model.dynamics
        assert isinstance(dynamics, GridDynamics)
        latents, targets = batch.split_rows(model.encoder(batch.all_observations))
        actions, flips = encode_actions(batch.actions[0], model.action_space), latents != targets
        flip_logits = dynamics.compute_flip_logits(latents, actions)
        transition = F.binary_cross_entropy_with_logits(flip_logits, flips.float(), reduction="sum")
        outcome_terms = compute_outcome_losses(model, dynamics.predict_from_flips(latents, actions, flips), batch)
        return Loss.from_terms({"transition": transition / len(latents), **outcome_terms}, latents)

    def _fit_encoder(self, model: WorldModel, data: TransitionStore, steps: np.ndarray, rng: np.random.Generator) -> None:
        encoder = model.encoder.network
        assert isinstance(encoder, GridEncoder)
        known_pixels: list[np.ndarray] = []

        def label_observations(indices: np.ndarray) -> np.ndarray:
            planes = model.encoder.scale(to_tensors(data.observations(indices), model.device))
            return label_cells(planes.cpu().numpy(), known_pixels).reshape(len(indices), *model.latent_shape[1:])

        chunk_size = self.values_per_chunk // count_features(data.observation_space) + 1
        all_indices = np.union1d(data.sources, data.targets)
        for start in range(0, len(all_indices), chunk_size):
            label_observations(all_indices[start : start + chunk_size])
        pixels = np.stack(known_pixels)
        steps, counts = np.unique(rng.choice(steps, self.n_sampled_chunks * chunk_size), return_counts=True)
        before, after = label_observations(data.sources[steps]), label_observations(data.targets[steps])
        check_local_dynamics(before, after, data.actions[steps], _classify_outcomes(data, steps), counts)
        inputs = to_tensors(pixels, model.device)
        codes = (encoder.code_logits(inputs) > 0).cpu().numpy()
        # A trained model keeps the codes that its dynamics learned, unless a new type collides with one or with the padding
        if not (model.summary and len(np.unique(codes, axis=0)) == len(pixels) and codes.any(axis=1).all()):
            sampled = (labels.repeat(counts, axis=0).ravel() for labels in (before, after))
            encoder.assign_codes(pixels, choose_codes(len(pixels), model.latent_shape[0], *sampled), rng)
        elif encoder.find_unknown_cells(inputs).any():
            encoder.assign_codes(pixels, codes, rng)


def _classify_outcomes(data: TransitionStore, steps: np.ndarray) -> np.ndarray:
    """:return: a class from -1 to 4 for each combination of termination and the reward's sign"""
    return 3 * data.terminated[steps] + np.sign(data.rewards[steps]).astype(np.int64)
