from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch as th

from sb3_lwm.common.spaces import Tree, map_leaves, to_tensors

_FIELD_DTYPES = {"rewards": np.float32} | dict.fromkeys(("terminated", "truncated", "is_first", "mask"), bool)


@dataclass(frozen=True)
class Batch:
    """
    Sequences of transitions as tensors of shape (time, batch, ...), in the env's units. Consecutive steps share their
    observations, so that each is encoded once: ``batch.split_rows(model.encoder(batch.all_observations))``.

    :param all_observations: (rows, ...). The first time * batch rows are the steps' source observations, time-major.
    :param target_rows: (time * batch,), the row of each step's next observation; None means the last time * batch rows
    :param is_first: whether the step starts its episode
    :param mask: False for the padding of a sequence that passes the end of its episode
    :param negatives: (time * batch, ...), the negative samples of a contrastive loss
    """

    all_observations: Tree
    target_rows: th.Tensor | None
    actions: th.Tensor
    rewards: th.Tensor
    terminated: th.Tensor
    truncated: th.Tensor
    is_first: th.Tensor
    mask: th.Tensor
    negatives: Tree | None = None

    @classmethod
    def from_arrays(
        cls,
        all_observations: Tree,
        actions: np.ndarray,
        target_rows: np.ndarray | None = None,
        device: th.device | str = "cpu",
        **fields: np.ndarray,
    ) -> Self:
        """
        On the CPU the tensors share memory with the arrays.

        :param fields: by default ``rewards`` is 0, ``mask`` is True, and the other flags are False
        """
        for name in _FIELD_DTYPES.keys() - fields.keys():
            fields[name] = np.full(actions.shape[:2], name == "mask", _FIELD_DTYPES[name])
        tensors = {name: th.as_tensor(array, device=device) for name, array in fields.items()}
        rows = None if target_rows is None else th.as_tensor(target_rows, device=device)
        device = th.device(device)
        return cls(to_tensors(all_observations, device), rows, to_tensors(actions, device), **tensors)

    def __len__(self) -> int:
        """:return: time * batch"""
        return self.mask.numel()

    def split_rows(self, rows: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """
        :param rows: one for each of ``all_observations``, such as its latent
        :return: those of the source and of the next observations, each as (time * batch, ...)
        """
        if self.target_rows is None:
            return rows[: len(self)], rows[-len(self) :]
        return rows[: len(self)], rows.index_select(0, self.target_rows.to(rows.device))

    @cached_property
    def observations(self) -> Tree:
        return map_leaves(lambda rows: rows[: len(self)].unflatten(0, self.mask.shape), self.all_observations)

    @cached_property
    def next_observations(self) -> Tree:
        """At the end of an episode, its terminal observation."""
        return map_leaves(lambda rows: self.split_rows(rows)[1].unflatten(0, self.mask.shape), self.all_observations)
