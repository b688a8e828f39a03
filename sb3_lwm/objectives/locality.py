"""Tests whether the grid model can represent an env, by a lookup table's error, which does not depend on training."""

import numpy as np

from sb3_lwm.models.grid import MAX_CELL_TYPES

_MAX_ERROR_RATE = 1e-3
# Contexts and targets are packed into one integer
_TARGET_BITS = (MAX_CELL_TYPES - 1).bit_length()


def check_local_dynamics(
    before: np.ndarray, after: np.ndarray, actions: np.ndarray, outcomes: np.ndarray, weights: np.ndarray
) -> None:
    """
    Raise a ValueError if equal inputs of the transition model, or of the reward and termination heads, have different targets.

    :param before: cell types as (step, row, column)
    :param after: those of the next observations
    :param outcomes: each step's class of reward and termination, from -1
    :param weights: how often training samples each step
    """
    step_count, height, width = before.shape
    actions = actions.reshape(step_count).astype(np.uint64)
    padded = np.pad(before, ((0, 0), (1, 1), (1, 1)), constant_values=MAX_CELL_TYPES)
    neighborhoods = np.broadcast_to(actions[:, None, None], before.shape).copy()
    for row, column in np.ndindex(3, 3):
        neighborhoods *= MAX_CELL_TYPES + 1
        neighborhoods += padded[:, row : row + height, column : column + width]
    # A sum of random integers hashes the changed cells regardless of their positions
    hashes = np.random.default_rng(0).integers(2**63, size=(MAX_CELL_TYPES, MAX_CELL_TYPES), dtype=np.uint64)
    changes = actions.copy()
    changed = (before != after).nonzero()
    np.add.at(changes, changed[0], hashes[before[changed], after[changed]])
    for contexts, targets, cause in (
        (neighborhoods, after, "a cell's next type does not follow from the action and its 3x3 neighborhood"),
        (changes, outcomes + 1, "the reward's sign or the termination does not follow from the action and the changed cells"),
    ):
        error_rate = np.average(_find_lookup_errors(contexts, targets).reshape(step_count, -1).any(axis=1), weights=weights)
        if error_rate > _MAX_ERROR_RATE:
            raise ValueError(
                f"The grid model cannot represent this env: a lookup table mispredicts {error_rate:.1%} of the sampled "
                f"steps, because {cause}. The env is random, hides state, or has effects at a distance, such as a pushed "
                "box. Use objective='predictive'."
            )


def _find_lookup_errors(contexts: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """:return: which targets differ from the most frequent one of their context"""
    pairs = contexts << _TARGET_BITS | targets.astype(np.uint64)
    distinct, counts = np.unique(pairs, return_counts=True)
    by_frequency = distinct[np.lexsort((-counts, distinct >> _TARGET_BITS))]
    is_minority = by_frequency[1:] >> _TARGET_BITS == by_frequency[:-1] >> _TARGET_BITS
    return np.isin(pairs, by_frequency[1:][is_minority])
