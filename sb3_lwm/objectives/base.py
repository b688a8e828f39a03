from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.spaces import Tree, get_leaves_by_key, is_large_image, to_tensors
from sb3_lwm.data import Batch, TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.models.dynamics import Prediction

LossTerms = dict[str, th.Tensor]


@dataclass(frozen=True)
class OptimizerConfig:
    """
    The hyperparameters of a ``Learner``, whose optimizer is AdamW.

    :param max_grad_norm: None disables gradient clipping
    """

    learning_rate: float = 1e-3
    max_grad_norm: float | None = 10.0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)


class Loss(NamedTuple):
    """
    :param total: the scalar to minimize
    :param metrics: scalars to log, by name
    :param latents: (time * batch, ...) of the batch's source observations, if the loss computes them
    """

    total: th.Tensor
    metrics: dict[str, th.Tensor]
    latents: th.Tensor | None = None

    @classmethod
    def from_terms(cls, terms: LossTerms, latents: th.Tensor | None = None) -> Loss:
        """:return: the sum of ``terms``, with each as the metric ``{name}_loss``"""
        return cls(th.stack(list(terms.values())).sum(), {f"{name}_loss": term for name, term in terms.items()}, latents)


class Objective(nn.Module):
    """A training loss of a world model. A subclass takes the model and then its options, and may have its own networks."""

    # Defaults of ``pretrain``
    encoder: ClassVar[str] = "flat"
    # None selects it by the encoder's latent
    dynamics: ClassVar[str | None] = None
    n_updates: ClassVar[int] = 2000
    batch_size: ClassVar[int] = 128
    optimizer_config: ClassVar[OptimizerConfig] = OptimizerConfig()
    # A model counts as collapsed if no latent dimension reaches this standard deviation over the data
    min_latent_std: ClassVar[float] = 1e-3
    # The phases of training, each with its fraction of the updates
    stages: dict[str, float] = {"joint": 1.0}  # noqa: RUF012
    # The time dimension of its batches
    sequence_length = 1
    # Whether to collect with ``alternatives=True``
    requires_counterfactuals = False
    # For the objective's random draws; set by the Learner
    generator: th.Generator | None = None
    # For a long ``prepare_training`` to call now and then; set by ``pretrain``
    report_progress: Callable[[], object] = staticmethod(lambda: None)

    def __init__(self, model: WorldModel) -> None:
        super().__init__()

    def get_unused_options(self, model: WorldModel) -> dict[str, str]:
        """:return: the options that have no effect on this model or with the other options, each with the reason"""
        return {}

    def check_options(self, model: WorldModel, names: Collection[str]) -> None:
        """Raise a ValueError if one of the options ``names`` has no effect."""
        for name, reason in self.get_unused_options(model).items():
            if name in names:
                raise ValueError(f"The option {name!r} has no effect {reason}. Remove it from objective_kwargs.")

    def get_default_batch_size(self, model: WorldModel) -> int:
        # Large images cost fifty times as much as vectors
        has_large_images = any(map(is_large_image, get_leaves_by_key(model.observation_space).values()))
        return max(self.batch_size // 4, 1) if self.encoder == "flat" and has_large_images else self.batch_size

    def prepare_training(
        self, model: WorldModel, data: TransitionStore, steps: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Fit what needs no gradients. :return: the step indices to sample from; repeats weight a step"""
        return steps

    def prepare_stage(self, model: WorldModel, data: TransitionStore, steps: np.ndarray, stage: str) -> None:
        """Fit what needs no gradients, but depends on the earlier stages of ``pretrain``."""

    def create_batch(self, data: TransitionStore, steps: np.ndarray, rng: np.random.Generator, device: th.device) -> Batch:
        return data.get_batch(steps, self.sequence_length, device)

    def compute_loss(self, model: WorldModel, batch: Batch, stage: str) -> Loss:
        """:param stage: a key of ``stages``"""
        raise NotImplementedError

    def decode_latents(self, model: WorldModel, latents: th.Tensor) -> Tree | None:
        """:return: reconstructions in the units of ``model.encoder.scale``, or None if the objective has no decoder"""
        return None


def scale_leaf(model: WorldModel, data: TransitionStore, key: str, indices: np.ndarray) -> th.Tensor:
    """:return: one leaf of these observations, as the encoder reads it"""
    return get_leaves_by_key(model.encoder.scale(to_tensors(data.observations(indices), model.device)))[key]


def compute_squared_distance(first: th.Tensor, second: th.Tensor) -> th.Tensor:
    return F.mse_loss(first, second, reduction="none").sum(dim=tuple(range(1, first.ndim)))


def compute_outcome_losses(model: WorldModel, prediction: Prediction, batch: Batch) -> LossTerms:
    """:param prediction: (time * batch, ...). :return: the reward loss and the termination loss"""
    rewards = (prediction.scaled_rewards - batch.rewards.flatten() / model.reward_scale).square()
    terminations = F.binary_cross_entropy_with_logits(
        prediction.termination_logits, batch.terminated.flatten().float(), reduction="none"
    )
    # Sequences of one step have no padding
    rows = slice(None) if len(batch.mask) == 1 else batch.mask.flatten()
    return {"reward": rewards[rows].mean(), "termination": terminations[rows].mean()}


def compute_dynamics_loss(model: WorldModel, batch: Batch) -> Loss:
    """:return: the one-step loss of the dynamics, with no gradient for the encoder"""
    with th.no_grad():
        latents, targets = batch.split_rows(model.encoder(batch.all_observations))
    prediction = model.predict(latents, batch.actions[0])
    transition = compute_squared_distance(prediction.latents, targets).mean()
    return Loss.from_terms({"transition": transition, **compute_outcome_losses(model, prediction, batch)}, latents)
