"""How much a round of imagination rewards novelty, given what the data shows of the env's reward."""

import numpy as np
from gymnasium import spaces

from sb3_lwm.data import TransitionStore

# The model learns little from fewer informative steps, but waiting long for more wastes those that it has
_MIN_INFORMATIVE_STEPS, _INFORMATIVE_TIMEOUT_STEPS = 3, 1000
# A cost of the action may be the whole task, so the search for another reward ends after this many steps
_ACTION_COST_TIMEOUT_STEPS = 5000
# The fit of an action cost ignores this fraction of the steps, which may hold the sparse reward
_OUTLIER_FRACTION = 0.02


def _compute_weight(is_informative: np.ndarray) -> float:
    """:return: 1 without an informative step. It falls to 0 with their number, or with the age of the first."""
    if not len(steps := is_informative.nonzero()[0]):
        return 1.0
    age = len(is_informative) - 1 - steps[0]
    return float(max(1 - max(len(steps) / _MIN_INFORMATIVE_STEPS, age / _INFORMATIVE_TIMEOUT_STEPS), 0))


def _find_informative_steps(store: TransitionStore) -> np.ndarray:
    usual_reward = np.median(store.rewards)
    return (store.rewards != usual_reward) | (store.terminated & (usual_reward != 0))


def has_reward_signal(store: TransitionStore) -> bool:
    """:return: whether the data shows that some policies are better than others"""
    return not _compute_weight(_find_informative_steps(store))


def _find_unexplained_rewards(store: TransitionStore) -> np.ndarray:
    """:return: which rewards differ from a constant less a cost of the squared action"""
    squares = store.actions.reshape(len(store), -1).astype(float) ** 2
    inputs, rewards = np.c_[np.ones(len(store)), squares], store.rewards.astype(float)
    deviations = np.abs(rewards - np.median(rewards))
    is_typical = deviations <= np.quantile(deviations, 1 - _OUTLIER_FRACTION)
    coefficients = np.linalg.lstsq(inputs[is_typical], rewards[is_typical])[0]
    residuals = rewards - coefficients[0] - squares @ coefficients[1:].clip(max=0)
    return np.abs(residuals) > 1e-4 * np.abs(rewards[is_typical]).max()


def compute_novelty_weight(store: TransitionStore) -> float:
    """:return: from 1, while the rewards are constant or only an action cost, to 0"""
    weight = _compute_weight(_find_informative_steps(store))
    if weight or len(store) > _ACTION_COST_TIMEOUT_STEPS or not isinstance(store.action_space, spaces.Box):
        return weight
    return _compute_weight(_find_unexplained_rewards(store) | store.terminated & (store.rewards != 0))
