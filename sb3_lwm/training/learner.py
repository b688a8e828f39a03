"""The gradient step on a world model, shared by pretraining, fine-tuning and curiosity."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_lwm.common.memory import check_available_memory, estimate_gradient_bytes
from sb3_lwm.common.rng import PrivateRng
from sb3_lwm.common.serialization import select_by_prefix
from sb3_lwm.common.spaces import count_features, map_leaves
from sb3_lwm.data import Batch, TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.models.world_model import get_state_arrays
from sb3_lwm.objectives import OBJECTIVES, Loss, Objective, OptimizerConfig


class PretrainingError(RuntimeError):
    """The model collapsed or diverged."""


def get_optimizer_arrays(optimizer: th.optim.Optimizer) -> dict[str, np.ndarray]:
    """:return: a copy of its state, as ``optimizer{parameter index}/{name}``"""
    return {
        f"optimizer{index}/{name}": tensor.cpu().numpy().copy()
        for index, state in optimizer.state_dict()["state"].items()
        for name, tensor in state.items()
    }


def load_optimizer_arrays(optimizer: th.optim.Adam, arrays: Mapping[str, np.ndarray]) -> None:
    """The inverse of ``get_optimizer_arrays``. The state goes to the parameters' devices, and other keys are ignored."""
    current = optimizer.state_dict()
    indices = (index for group in current["param_groups"] for index in group["params"])
    states = {index: select_by_prefix(f"optimizer{index}", arrays) for index in indices}
    # Adam creates exp_avg_sq last, so an interrupted first step may lack it
    states = {index: map_leaves(th.tensor, state) for index, state in states.items() if "exp_avg_sq" in state}
    optimizer.load_state_dict(current | {"state": states})


class Learner:
    """
    Takes the gradient steps of an objective on a model.

    :param config: by default ``objective.optimizer_config``
    :param seed: for sampling and for the objective's random draws
    :param parameters: to optimize, in the order of ``state_dict``; by default the model's and then the objective's
    """

    def __init__(
        self,
        model: WorldModel,
        objective: Objective,
        config: OptimizerConfig | None = None,
        seed: int | None = None,
        parameters: Iterable[nn.Parameter] | None = None,
    ) -> None:
        self.model = model
        self.objective = objective
        self.config = config = config or objective.optimizer_config
        self.parameters = [*model.parameters(), *objective.parameters()] if parameters is None else list(parameters)
        self.optimizer = th.optim.AdamW(
            self.parameters, config.learning_rate, config.betas, weight_decay=config.weight_decay, fused=True
        )
        # Built-in classes draw only from objective.generator, so they skip the cost of redirecting draws
        self._redirects_draws = type(objective) not in OBJECTIVES.values() or not model.is_builtin
        self.set_seed(seed)

    def set_seed(self, seed: int | Sequence[int] | None) -> None:
        self.rng = np.random.default_rng(seed)
        self.torch_rng = PrivateRng(int(self.rng.spawn(1)[0].integers(2**63)))

    def set_learning_rate(self, learning_rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = learning_rate

    def _use_rng(self, torch_rng: PrivateRng) -> AbstractContextManager[Any]:
        self.objective.generator = torch_rng.get_generator(self.model.device)
        return torch_rng if self._redirects_draws else nullcontext()

    def sample_batch(self, data: TransitionStore, batch_size: int, steps: np.ndarray | None = None) -> Batch:
        """:param steps: the indices to draw from; by default all"""
        indices = self.rng.integers(len(data if steps is None else steps), size=batch_size)
        with self._use_rng(self.torch_rng):
            return self.objective.create_batch(data, indices if steps is None else steps[indices], self.rng, self.model.device)

    def update(self, batch: Batch, stage: str = "joint") -> dict[str, float]:
        """
        Take one gradient step.

        :return: the objective's metrics, and ``total_loss``
        :raises PretrainingError: before the step, if the loss is not finite
        """
        with self._use_rng(self.torch_rng):
            loss = self.objective.compute_loss(self.model, batch, stage)
        metrics = _read_metrics(loss)
        if not math.isfinite(metrics["total_loss"]):
            raise PretrainingError(
                f"The world model diverged: its losses are {metrics}. Lower learning_rate={self.config.learning_rate}."
            )
        self.minimize_loss(loss.total)
        return metrics

    def minimize_loss(self, loss: th.Tensor) -> None:
        """The gradient step of ``update``, for a caller that computes and checks the loss itself."""
        # The optimizer's zero_grad does the same, with an overhead that shows on small networks
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        if self.config.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.config.max_grad_norm, foreach=True)
        self.optimizer.step()

    def _iterate_evaluation_losses(self, data: TransitionStore, chunks: list[np.ndarray], stage: str) -> Iterator[Loss]:
        # Separate generators, so that evaluation does not change the result of a seed
        rng, torch_rng = np.random.default_rng(0), PrivateRng(0)
        for steps in chunks:
            with self._use_rng(torch_rng):
                batch = self.objective.create_batch(data, steps, rng, self.model.device)
                loss = self.objective.compute_loss(self.model, batch, stage)
            yield loss

    @th.no_grad()
    def compute_metrics(self, data: TransitionStore, steps: np.ndarray, batch_size: int, stage: str) -> dict[str, float]:
        """:return: the metrics of ``update``, averaged over ``steps``"""
        means: dict[str, float] = defaultdict(float)
        chunks = np.array_split(steps, math.ceil(len(steps) / batch_size)) if len(steps) else []
        for chunk, loss in zip(chunks, self._iterate_evaluation_losses(data, chunks, stage), strict=True):
            for name, value in _read_metrics(loss).items():
                means[name] += value * len(chunk) / len(steps)
        return means

    def check_batch_memory(self, data: TransitionStore, batch_size: int) -> None:
        def compute_loss(stage: str, size: int) -> Loss:
            return next(self._iterate_evaluation_losses(data, [np.zeros(size, np.int64)], stage))

        n_bytes = max(estimate_gradient_bytes(partial(compute_loss, stage), batch_size) for stage in self.objective.stages)
        # An encoder that saves little for the backward pass still reads two float32 observations per step
        n_bytes = max(n_bytes, 8 * batch_size * count_features(self.model.observation_space))
        check_available_memory(n_bytes, f"A batch of {batch_size:,}", "Lower batch_size.", device=self.model.device)

    def state_dict(self) -> dict[str, np.ndarray]:
        return get_optimizer_arrays(self.optimizer)

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        load_optimizer_arrays(self.optimizer, arrays)

    def store_objective(self) -> None:
        """Copy the objective's weights to ``model.trained_with``, which is saved with the model."""
        assert self.model.trained_with is not None
        self.model.trained_with = self.model.trained_with._replace(weights=get_state_arrays(self.objective))


def _read_metrics(loss: Loss) -> dict[str, float]:
    """:return: the scalars as floats, with one device synchronization"""
    metrics = loss.metrics | {"total_loss": loss.total}
    with th.no_grad():
        return dict(zip(metrics, th.stack(list(metrics.values())).tolist(), strict=True))
