from dataclasses import dataclass

import torch as th
from torch.nn.utils import parameters_to_vector

from sb3_lwm.imagination.guard import UpdateGuard
from sb3_lwm.imagination.trainer import ImaginationTrainer
from sb3_lwm.sb3.adapters import PolicyAdapter


@dataclass
class GuardedActor:
    """Applies the trainer's ``UpdateGuard`` to the algorithm's updates, which it makes between two rollouts."""

    adapter: PolicyAdapter
    trainer: ImaginationTrainer
    previous: th.Tensor | None = None

    @property
    def active_guard(self) -> UpdateGuard | None:
        guard = self.trainer.guard
        return guard if guard is not None and guard.is_active else None

    @th.no_grad()
    def store_parameters(self) -> None:
        if self.active_guard:
            self.previous = parameters_to_vector(self.adapter.get_actor_parameters())

    @th.no_grad()
    def limit_update(self) -> None:
        if self.previous is None or (guard := self.trainer.guard) is None:
            return
        parameters = self.adapter.get_actor_parameters()
        values = guard.limit_update(self.previous, parameters_to_vector(parameters))
        for parameter, chunk in zip(parameters, values.split([parameter.numel() for parameter in parameters]), strict=True):
            parameter.copy_(chunk.view_as(parameter))
        self.previous = None
        self.adapter.algorithm.logger.record("imagination/actor_step_size", guard.current_step_size)
