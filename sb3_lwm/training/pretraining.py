"""The loop that fits a world model to a fixed set of transitions."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch as th
from pydantic import Field
from stable_baselines3.common.logger import Logger
from tqdm.auto import tqdm

from sb3_lwm.common.devices import select_device
from sb3_lwm.common.progress import create_progress_bar
from sb3_lwm.common.rng import PrivateRng
from sb3_lwm.common.spaces import get_leaves_by_key, is_large_image
from sb3_lwm.common.threads import limit_threads
from sb3_lwm.common.validation import NonNegativeInt, PositiveFloat, PositiveInt, validate_arguments
from sb3_lwm.data import TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.models.frames import FrameEncoder, get_frame_encoders
from sb3_lwm.objectives import Objective
from sb3_lwm.training.construction import build_model, check_same_architecture, resolve_encoder, resume_training
from sb3_lwm.training.evaluation import encode_observations
from sb3_lwm.training.learner import Learner, PretrainingError
from sb3_lwm.training.support import fit_support


@dataclass(frozen=True)
class _LoopConfig:
    # The default n_updates covers at most ``max_epochs``, but is not lowered below ``min_updates``
    max_epochs: int = 100
    min_updates: int = 200
    # Each stage has a linear warm-up over 1 / ``warmup_slope`` of its updates, and a cosine decay
    warmup_slope: int = 20
    logs_per_stage: int = 10
    # A stage has diverged if its loss rises above this multiple of (initial loss + 1)
    divergence_factor: float = 10.0
    max_held_out_steps: int = 1024
    collapse_check_steps: int = 256


_CONFIG = _LoopConfig()


@validate_arguments
def pretrain(
    data: TransitionStore,
    objective: str | type[Objective] | None = None,
    *,
    model_kwargs: dict[str, Any] | None = None,
    objective_kwargs: dict[str, Any] | None = None,
    n_updates: PositiveInt | None = None,
    batch_size: PositiveInt | None = None,
    learning_rate: PositiveFloat | None = None,
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.1,
    start_from: WorldModel | None = None,
    seed: NonNegativeInt | None = None,
    device: th.device | str = "auto",
    logger: Logger | None = None,
    progress_bar: bool | None = None,
) -> WorldModel:
    """
    Fit a world model to transitions.

    :param data: from ``collect_transitions``
    :param objective: a key of ``OBJECTIVES``, or a subclass of ``Objective`` or its dotted path. By default
        "contrastive", or that of ``start_from``.
    :param model_kwargs: for ``WorldModel``, such as ``latent_dim``
    :param objective_kwargs: for the objective's class
    :param n_updates: gradient steps; by default the objective's, or fewer for a small data set
    :param batch_size: by default the objective's
    :param learning_rate: the peak of the schedule; by default the objective's
    :param held_out: fraction of the steps that is used only for validation, in whole episodes where possible
    :param start_from: continue training a copy of this model, which keeps its architecture and input scaling
    :param seed: makes the result reproducible, also in threads: torch's global generator is neither read nor advanced
    :param device: where to train; "auto" takes a GPU only for images and grids
    :param logger: an SB3 logger, which gets the losses under ``pretrain/``
    :param progress_bar: by default a bar on a terminal, and elsewhere a line every five seconds
    :raises PretrainingError: if the model collapses or diverges
    """
    if not isinstance(data, TransitionStore) or len(data) < 2:
        raise ValueError(f"pretrain needs at least two steps from collect_transitions or Transitions.load, but got {data!r}.")
    start_time, device, rng = time.perf_counter(), select_device(device, data.observation_space), np.random.default_rng(seed)
    torch_rng = PrivateRng(int(rng.integers(2**63)))
    with torch_rng:
        if start_from is None:
            objective, spaces = "contrastive" if objective is None else objective, (data.observation_space, data.action_space)
            model_kwargs = resolve_encoder(objective, model_kwargs).infer_options(data) | (model_kwargs or {})
            model, criterion = build_model(*spaces, objective, model_kwargs, objective_kwargs)
            _fit_scaling(model, data)
        else:
            start_from.check_data(data)
            check_same_architecture(start_from, model_kwargs or {})
            model, criterion = resume_training(start_from, objective, objective_kwargs)
    default_batch_size, config = criterion.get_default_batch_size(model), criterion.optimizer_config
    batch_size, config = batch_size or default_batch_size, replace(config, learning_rate=learning_rate or config.learning_rate)
    n_updates = n_updates or min(criterion.n_updates, max(_CONFIG.min_updates, _CONFIG.max_epochs * len(data) // batch_size))
    learner = Learner(model.to(device).train(), criterion.to(device), config, int(rng.integers(2**63)))
    learner.torch_rng = torch_rng
    training_steps, held_out_steps = data.split(held_out, rng)
    has_large_images = any(map(is_large_image, get_leaves_by_key(data.observation_space).values()))
    with limit_threads(model, not has_large_images), create_progress_bar("Pretraining", n_updates, progress_bar) as progress:
        criterion.report_progress = partial(progress.update, 0)
        with torch_rng:
            training_steps = criterion.prepare_training(model, data, training_steps, rng)
        if batch_size > default_batch_size:
            learner.check_batch_memory(data, batch_size)
        held_out_steps = rng.permutation(held_out_steps)[: _CONFIG.max_held_out_steps]
        model.summary = {}
        loop = _TrainingLoop(learner, data, training_steps, held_out_steps, batch_size, logger, progress)
        for stage, fraction in criterion.stages.items():
            model.summary |= loop.run_stage(stage, max(round(fraction * n_updates), 1))
    learner.store_objective()
    model.set_trainable(False).zero_grad()
    with torch_rng:
        _check_not_collapsed(model, data, rng.permutation(len(data))[: _CONFIG.collapse_check_steps], criterion.min_latent_std)
        fit_support(model, data)
    model.summary |= {"env_steps": data.n_env_steps, "seconds": time.perf_counter() - start_time}
    return model


def _fit_scaling(model: WorldModel, data: TransitionStore) -> None:
    """Set the model's input scaling, reward scale and VecNormalize statistics."""
    for scaling, column in zip(model.encoder.scalings, data.columns.values(), strict=True):
        scaling.fit(column)
    for key, encoder in get_frame_encoders(model.encoder.network, FrameEncoder).items():
        encoder.fit_statistics(data, key)
    model.reward_scale.fill_(float(np.abs(data.rewards).max()) or 1.0)
    model.normalization = data.normalization


@dataclass
class _TrainingLoop:
    learner: Learner
    data: TransitionStore
    training_steps: np.ndarray
    held_out_steps: np.ndarray
    batch_size: int
    logger: Logger | None
    progress: tqdm
    # Over all stages
    update_count: int = 0

    def run_stage(self, stage: str, n_updates: int) -> dict[str, float]:
        """:return: the final held-out metrics"""
        learner, history, interval = self.learner, [], math.ceil(n_updates / _CONFIG.logs_per_stage)
        with learner.torch_rng:
            learner.objective.prepare_stage(learner.model, self.data, self.training_steps, stage)
        for index in range(n_updates):
            warmup = min(_CONFIG.warmup_slope * (index + 1) / n_updates, 1)
            decay = (1 + math.cos(math.pi * index / n_updates)) / 2
            learner.set_learning_rate(learner.config.learning_rate * warmup * decay)
            history.append(learner.update(learner.sample_batch(self.data, self.batch_size, self.training_steps), stage))
            self.update_count += 1
            self.progress.update()
            if self.logger is not None and (len(history) % interval == 0 or len(history) == n_updates):
                means = {name: float(np.mean([metrics[name] for metrics in history[-interval:]])) for name in history[-1]}
                for name, value in (means | self._compute_held_out_metrics(stage, 2 * self.batch_size)).items():
                    self.logger.record(f"pretrain/{name}", value)
                self.logger.dump(self.update_count)
        # The median, because one batch may contain an outlier
        initial, final = history[0]["total_loss"], np.median([metrics["total_loss"] for metrics in history[-interval:]])
        if final > _CONFIG.divergence_factor * (abs(initial) + 1):
            raise PretrainingError(
                f"The world model diverged: its loss rose from {initial:.3g} to {final:.3g}. "
                f"Lower learning_rate={learner.config.learning_rate}."
            )
        return self._compute_held_out_metrics(stage)

    def _compute_held_out_metrics(self, stage: str, max_steps: int | None = None) -> dict[str, float]:
        metrics = self.learner.compute_metrics(self.data, self.held_out_steps[:max_steps], self.batch_size, stage)
        return {f"held_out_{name}": value for name, value in metrics.items()}


def _check_not_collapsed(model: WorldModel, data: TransitionStore, steps: np.ndarray, min_std: float) -> None:
    latents = encode_observations(model, data, np.concatenate([data.sources[steps], data.targets[steps]]))
    std = latents.flatten(1).std(dim=0).max().item()
    if not math.isfinite(std):
        raise PretrainingError("The world model diverged: its latents are not finite. Lower learning_rate.")
    if std < min_std:
        raise PretrainingError(
            f"The world model collapsed: the largest standard deviation of its latents is {std:.1e}, below {min_std}. Check "
            "that the observations vary, and try a lower learning_rate, a lower beta for the VAE, or another objective."
        )
