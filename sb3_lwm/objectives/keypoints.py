import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.common.spaces import get_leaves_by_key, map_leaves, split_into_chunks
from sb3_lwm.common.validation import NonNegativeFloat
from sb3_lwm.data import Batch, TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.models.frames import get_frame_encoders
from sb3_lwm.models.keypoints import ForegroundPixels, KeypointEncoder
from sb3_lwm.objectives.base import Loss, LossTerms, Objective, OptimizerConfig, compute_dynamics_loss, scale_leaf
from sb3_lwm.objectives.subspace import find_predictive_directions

_MIN_PREDICTION_LAG, _MAX_PROJECTION_STEPS = 4, 4000
# In radians; smaller differences of hue do not split a blob
_HUE_TOLERANCE = 0.05


class Keypoints(Objective):
    """
    Fit the keypoint encoder, and then the dynamics on its fixed latents.

    Each keypoint models its pixels as one Gaussian blob, so sprites that move independently get separate keypoints. The
    "split" stage over-segments the foreground. The "merge" stage adds the entropy of keypoint usage to the loss, which merges
    the fragments of a sprite and leaves spare keypoints empty. From the start, it would assign all pixels to one keypoint.

    :param sparsity: weight of the usage entropy
    """

    encoder = "keypoints"
    n_updates = 1000
    batch_size = 32
    optimizer_config = OptimizerConfig(learning_rate=1e-2)
    # Of the pixel-to-keypoint assignment; prevents premature convergence
    entropy_coefficient = 0.5

    def __init__(self, model: WorldModel, sparsity: NonNegativeFloat = 1.0) -> None:
        super().__init__(model)
        if not get_frame_encoders(model.encoder.network, KeypointEncoder):
            raise ValueError(f"The keypoints objective needs the keypoints encoder, but got {model.get_class_names()}.")
        self.sparsity = sparsity
        self.stages = {"split": 0.3, "merge": 0.5, "dynamics": 0.2}

    def prepare_training(
        self, model: WorldModel, data: TransitionStore, steps: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        steps_sample = rng.permutation(steps)
        for key, encoder in get_frame_encoders(model.encoder.network, KeypointEncoder).items():
            encoder.fit_background(*encoder.read_frame_pairs(data, key, steps_sample))
        return steps

    @th.no_grad()
    def prepare_stage(self, model: WorldModel, data: TransitionStore, steps: np.ndarray, stage: str) -> None:
        for key, encoder in get_frame_encoders(model.encoder.network, KeypointEncoder).items():
            if stage != "dynamics" or encoder.projection_weight is None:
                continue
            # Far enough ahead that the stacks share no frame
            lag = max(encoder.n_frames + 1, _MIN_PREDICTION_LAG)
            sequences, mask = data.get_sequences(np.random.default_rng(0).permutation(steps)[:_MAX_PROJECTION_STEPS], 2 * lag)
            indices, rows = np.unique(
                [data.sources[sequences[0]], *data.targets[sequences[lag - 1 :: lag]]], return_inverse=True
            )
            chunks = split_into_chunks(indices, data.observation_space)
            features, *future = th.cat([encoder.compute_features(scale_leaf(model, data, key, chunk)) for chunk in chunks])[
                th.as_tensor(rows)
            ]
            actions = encode_actions(th.as_tensor(data.actions[sequences.T.ravel()]), model.action_space) * th.as_tensor(
                mask.T.reshape(-1, 1)
            )
            weight = find_predictive_directions(features, th.cat(future, dim=1), actions.view(len(features), -1))[
                : encoder.latent_shape[0]
            ]
            encoder.projection_weight.zero_()[: len(weight)] = weight
            encoder.projection_bias.copy_(-encoder.projection_weight @ features.mean(dim=0))

    def compute_loss(self, model: WorldModel, batch: Batch, stage: str) -> Loss:
        if stage == "dynamics":
            return compute_dynamics_loss(model, batch)
        inputs = get_leaves_by_key(model.encoder.scale(map_leaves(lambda leaf: leaf[0], batch.observations)))
        encoders = get_frame_encoders(model.encoder.network, KeypointEncoder)
        losses = [self._compute_blob_losses(encoder, inputs[key], stage) for key, encoder in encoders.items()]
        return Loss.from_terms({name: th.stack([terms[name] for terms in losses]).sum() for name in losses[0]})

    def _compute_blob_losses(self, encoder: KeypointEncoder, stacks: th.Tensor, stage: str) -> LossTerms:
        frames = encoder.split_frames(stacks)[:, -1]
        pixels = encoder.find_foreground(frames)
        log_assignments = pixels.logits.log_softmax(dim=1)
        assignments = log_assignments.exp()
        masses, centroids = encoder.compute_centroids(pixels, assignments, len(frames))
        weights = assignments * pixels.contrasts[:, None]
        scatter = weights[..., None] * (pixels.coordinates[:, None] - centroids[pixels.frame_indices]).square()
        variances = th.zeros_like(centroids).index_add(0, pixels.frame_indices, scatter) / (masses + 1e-4)
        total_mass = pixels.contrasts.sum() + 1e-4
        usage = masses.sum(dim=0) / total_mass
        log_variance, negative_entropy = (masses * (variances + 1).log()).sum(), (weights * log_assignments).sum()
        if encoder.n_channels > 1:
            log_variance = log_variance + _compute_color_terms(pixels, weights, masses, centroids, variances)
        return {
            "reconstruction": (log_variance / 2 + self.entropy_coefficient * negative_entropy) / total_mass,
            "usage": -(self.sparsity if stage == "merge" else 0.0) * (usage * (usage + 1e-8).log()).sum(),
        }


def _compute_color_terms(
    pixels: ForegroundPixels, weights: th.Tensor, masses: th.Tensor, centroids: th.Tensor, variances: th.Tensor
) -> th.Tensor:
    """
    :return: what two refinements add to the blobs' log-variance. A blob may be oblique, so that a rotating link stays one
        keypoint, and it has one hue in all frames.
    """
    products = weights * (pixels.coordinates[:, None] - centroids[pixels.frame_indices]).prod(dim=2)
    covariances = th.zeros_like(masses[..., 0]).index_add(0, pixels.frame_indices, products) / (masses[..., 0] + 1e-4)
    oblique = (masses[..., 0] * (1 - covariances.square() / (variances + 1).prod(dim=2)).log()).sum()
    # The direction of the difference is the same for the blended pixels of an edge
    hues, totals = F.normalize(pixels.differences), weights.sum(dim=0)
    hue_variances = 1 - (weights.T @ hues / (totals[:, None] + 1e-4)).square().sum(dim=1)
    return oblique + 2 * (totals * (hue_variances / _HUE_TOLERANCE**2).log1p()).sum()
