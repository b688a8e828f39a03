"""
A subclass of any replay buffer class, whose ``sample`` adds to the rewards of the transitions that it draws.

SB3 has no hook between ``sample`` and the gradient step, and the samples do not contain their indices. The class of the
existing buffer is replaced because an overriding instance attribute would be pickled with the buffer, and a proxy would
fail SB3's ``isinstance`` tests.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer


class _IndexRecorder(np.ndarray):
    """A view of an array that records the indices of each read."""

    indices: list[Any]

    def __array_finalize__(self, source: Any) -> None:
        self.indices = []

    def __getitem__(self, index: Any) -> Any:
        self.indices.append(index)
        return self.view(np.ndarray)[index]


def create_augmented_class(buffer: ReplayBuffer, compute_rewards: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Any:
    """
    :param compute_rewards: from the rows and the envs of a batch to what is added to its rewards
    :return: a class to assign to ``buffer.__class__``. It changes none of the buffer's attributes, and is pickled as the
        original class, so the buffer can be saved at any moment.
    """
    base_class: Any = type(buffer)
    shape = (buffer.buffer_size, buffer.n_envs, 1)
    grids = [np.broadcast_to(grid, shape) for grid in np.indices(shape, sparse=True)[:2]]
    # The indices are local variables of SB3's methods. Each of those reads a batch's actions once, at those indices.
    actions = buffer.actions.view(_IndexRecorder)
    batch_count = 0

    def add_rewards(samples: Any) -> Any:
        nonlocal batch_count
        rows, envs = ([grid[index].ravel() for index in actions.indices] for grid in grids)
        if sum(map(len, rows)) != len(samples.rewards):
            raise ValueError(
                f"Curiosity cannot identify the transitions that {base_class.__name__}.sample draws. It must read each "
                "sample's action once, as self.actions[rows, envs]."
            )
        batch_count += 1
        if not len(samples.rewards):
            return samples
        rewards = samples.rewards.new_tensor(compute_rewards(np.concatenate(rows), np.concatenate(envs)))
        return samples._replace(rewards=samples.rewards + rewards.view_as(samples.rewards))

    class AugmentedBuffer(base_class):
        original_class = base_class
        actions = property(lambda self: actions)

        def _add_rewards_once(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
            actions.indices.clear()
            previous_count = batch_count
            samples = getattr(super(), method_name)(*args, **kwargs)
            return samples if batch_count > previous_count else add_rewards(samples)

        # The innermost of these calls adds the rewards, since a subclass may reorder, join or bypass their results
        sample = functools.partialmethod(_add_rewards_once, "sample")
        _get_samples = functools.partialmethod(_add_rewards_once, "_get_samples")
        # For HER, whose relabeled samples get the bonus of the stored transition
        _get_real_samples = functools.partialmethod(_add_rewards_once, "_get_real_samples")
        _get_virtual_samples = functools.partialmethod(_add_rewards_once, "_get_virtual_samples")

        def __reduce_ex__(self, protocol: Any) -> Any:
            return object.__new__, (base_class,), self.__getstate__()

    return AugmentedBuffer


def restore_original_class(buffer: Any) -> None:
    if hasattr(buffer, "original_class"):
        buffer.__class__ = buffer.original_class
