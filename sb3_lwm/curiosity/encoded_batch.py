from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch as th

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.common.spaces import Tree, count_values, get_leaves_by_key, map_leaves, to_tensors
from sb3_lwm.data import Batch
from sb3_lwm.models import WorldModel
from sb3_lwm.models.convolutions import autocast_bfloat16
from sb3_lwm.models.scaling import ImageCentering
from sb3_lwm.objectives import Inverse


def create_batch(observations: Tree, actions: np.ndarray, next_observations: Tree, dones: np.ndarray | None = None) -> Batch:
    """
    :param dones: as (time, envs), if the rows are consecutive steps of a VecEnv, time-major
    :return: a batch on the CPU, for transitions that share no observations
    """
    dones = np.zeros((1, len(actions)), dtype=bool) if dones is None else dones
    rows = map_leaves(lambda *leaves: np.concatenate(leaves), observations, next_observations)
    return Batch.from_arrays(rows, actions.reshape(*dones.shape, *actions.shape[1:]), terminated=dones)


@dataclass
class EncodedBatch:
    """
    A view of a ``Batch`` with one row per transition, time-major. Each property is computed once, when a bonus reads it.

    :param transitions: on the CPU. Bonuses do not distinguish truncation, so ``terminated`` may include it.
    :param raw_observations: ``all_observations`` before a VecNormalize whose statistics change, if a bonus needs them
    :param max_input: the limit of the scaled inputs, of which only outliers exceed 1
    :param min_bfloat16_features: smaller observations gain little from bfloat16, and it may not resolve their changes
    """

    transitions: Batch
    model: WorldModel
    inverse: Inverse
    raw_observations: Tree | None = None
    max_input: float = 5.0
    min_bfloat16_features: int = 128

    def __len__(self) -> int:
        return len(self.transitions)

    def use_mixed_precision(self) -> th.autocast:
        return autocast_bfloat16(self.model.device, count_values(self.model.observation_space) >= self.min_bfloat16_features)

    def scale_observations(self, observations: Tree) -> Tree:
        inputs = self.model.encoder.scale(to_tensors(observations, self.model.device))
        if self.model.trained_with is None:
            for scaling, values in zip(self.model.encoder.scalings, get_leaves_by_key(inputs).values(), strict=True):
                if scaling.is_standardized and not isinstance(scaling, ImageCentering):
                    values.clamp_(-self.max_input, self.max_input)
        return inputs

    @cached_property
    def all_observations(self) -> Tree:
        """As arrays. The first ``len(self)`` rows are the source observations."""
        return map_leaves(th.Tensor.numpy, self.transitions.all_observations)

    @cached_property
    def target_rows(self) -> np.ndarray:
        """The row of each next observation in ``all_observations``."""
        rows = self.transitions.target_rows
        return np.arange(len(self), 2 * len(self)) if rows is None else rows.numpy()

    @cached_property
    def next_observations(self) -> Tree:
        return map_leaves(lambda leaf: leaf[self.target_rows], self.all_observations)

    @cached_property
    def dones(self) -> np.ndarray:
        """As (time, envs)."""
        return self.transitions.terminated.numpy() | self.transitions.truncated.numpy()

    @cached_property
    def all_inputs(self) -> Tree:
        return self.scale_observations(self.transitions.all_observations)

    @cached_property
    def all_latents(self) -> th.Tensor:
        with self.use_mixed_precision():
            return self.model.encoder.encode_scaled(self.all_inputs).float()

    @cached_property
    def latents(self) -> th.Tensor:
        return self.all_latents[: len(self)]

    @cached_property
    def next_latents(self) -> th.Tensor:
        return self.all_latents.index_select(0, th.as_tensor(self.target_rows, device=self.model.device))

    @cached_property
    def actions(self) -> th.Tensor:
        """As flat floats, from ``encode_actions``."""
        return encode_actions(self.transitions.actions.flatten(0, 1).float().to(self.model.device), self.model.action_space)
