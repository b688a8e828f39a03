from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3_lwm.common.spaces import Tree, map_leaves


class Step(NamedTuple):
    """One step of a VecEnv. Where ``dones`` is set, ``observations`` belongs to the next episode."""

    actions: np.ndarray
    observations: Tree
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]

    def get_terminations(self) -> np.ndarray:
        """:return: which episodes ended other than by a time limit"""
        terminated = self.dones.astype(bool)
        terminated[terminated] = [not self.infos[index].get("TimeLimit.truncated") for index in terminated.nonzero()[0]]
        return terminated

    def get_terminal_observations(self) -> Tree:
        """:return: those of the episodes that ended, as one batch"""
        observations = [self.infos[index]["terminal_observation"] for index in self.dones.nonzero()[0]]
        return map_leaves(lambda *values: np.array(values), *observations)

    def check_finite(self, get_location: Callable[[], str]) -> None:
        """:param get_location: describes the env and the step, for the error message"""
        check_finite("reward", self.rewards, get_location)
        check_finite("observation", self.observations, get_location)
        if len(done_indices := self.dones.nonzero()[0]):
            check_finite("observation", self.get_terminal_observations(), get_location, done_indices)


def check_finite(name: str, batch: Tree, get_location: Callable[[], str], env_indices: np.ndarray | None = None) -> None:
    """:param env_indices: the env of each row; by default the row index"""
    for leaf in batch.values() if isinstance(batch, dict) else (batch,):
        # count_nonzero takes a third of the time of all()
        if leaf.dtype.kind == "f" and np.count_nonzero(np.isfinite(leaf)) < leaf.size:
            row = np.argwhere(~np.isfinite(leaf))[0, 0]
            env_index = row if env_indices is None else env_indices[row]
            raise ValueError(f"NaN or infinity in the {name} of env {env_index} {get_location()}. Fix the env.")
