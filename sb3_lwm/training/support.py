"""Measuring the support of the data that a model was fitted on."""

import math
from dataclasses import dataclass

import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_lwm.common.spaces import count_features
from sb3_lwm.data import TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.models.support import MASK_WEIGHT_NAMES, DataSupport, compute_mask_logits
from sb3_lwm.training.evaluation import encode_observations


@dataclass(frozen=True)
class _SupportConfig:
    # The steps that are encoded: as many as hold ``max_features`` input features, within these bounds
    min_steps: int = 256
    max_steps: int = 2**16
    max_features: int = 2**23
    # Of the classifier that predicts action masks from latents
    hidden_dim: int = 64
    batch_size: int = 64
    n_updates: int = 600
    learning_rate: float = 2e-2


_CONFIG = _SupportConfig()


@th.no_grad()
def fit_support(model: WorldModel, data: TransitionStore) -> None:
    """Set ``model.dynamics.support`` after training. It draws from no global generator."""
    rng, support = np.random.default_rng(0), DataSupport().to(model.device)
    sample_size = np.clip(_CONFIG.max_features // count_features(data.observation_space), _CONFIG.min_steps, _CONFIG.max_steps)
    steps = rng.permutation(len(data))[:sample_size]
    # Refitting changes the latents, but the rewards and terminations of earlier data remain possible
    previous = model.dynamics.support
    support.reward_range = previous.reward_range
    support.has_terminations = th.tensor(float(data.terminated.any() or bool(previous.has_terminations)), device=model.device)
    latents = encode_observations(model, data, np.union1d(data.sources[steps], data.targets[steps]))
    support.extend_ranges(th.as_tensor(data.rewards, dtype=th.float32, device=model.device), latents)
    if data.action_masks is not None and not data.action_masks.all():
        masks = th.as_tensor(data.action_masks[steps], device=model.device).float()
        weights = _fit_mask_classifier(encode_observations(model, data, data.sources[steps]), masks, rng)
        for name, weight in zip(MASK_WEIGHT_NAMES, weights, strict=True):
            setattr(support, name, weight)
    model.dynamics.support = support


@th.enable_grad()
def _fit_mask_classifier(latents: th.Tensor, masks: th.Tensor, rng: np.random.Generator) -> list[th.Tensor]:
    """:return: the weights for ``compute_mask_logits``"""
    is_vector = latents.ndim == 2
    if is_vector:
        mean, std = latents.mean(dim=0), latents.std(dim=0, correction=0).clamp(min=1e-4)
        latents = (latents - mean) / std
    input_shape = latents.shape[1:] if is_vector else (latents.shape[1], 3, 3)
    hidden_dim = _CONFIG.hidden_dim
    shapes = (hidden_dim, *input_shape), (hidden_dim,), (masks.shape[1], hidden_dim), (masks.shape[1],)
    weights = [
        latents.new_tensor(rng.normal(size=shape) / math.sqrt(math.prod(shape[1:]))).requires_grad_() for shape in shapes
    ]
    optimizer = th.optim.Adam(weights, _CONFIG.learning_rate, fused=True)
    for rows in th.as_tensor(rng.integers(len(masks), size=(_CONFIG.n_updates, _CONFIG.batch_size)), device=masks.device):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(compute_mask_logits(latents[rows], *weights), masks[rows]).backward()
        optimizer.step()
    weights = [weight.detach() for weight in weights]
    if is_vector:
        # Fold the standardization into the first layer
        weights[0] = weights[0] / std
        weights[1] = weights[1] - weights[0] @ mean
    return weights
