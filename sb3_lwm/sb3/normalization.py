"""Freezes a VecNormalize at the observation statistics of a world model's training data."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, unwrap_vec_normalize

from sb3_lwm.common.spaces import build_tree, get_leaves_by_key
from sb3_lwm.data.transitions import are_arrays_close
from sb3_lwm.models.scaling import get_reference_scale

# Older vecnormalize.pkl files mark frozen statistics by this count
_MIN_FROZEN_COUNT = 2.0**100
# A feature whose std is below this fraction of its reference scale counts as constant
_MIN_RELATIVE_STD = 0.01


class UnclippedMean(np.ndarray):
    """
    A mean that disables the clip in VecNormalize's ``np.clip((obs - mean) / std, ...)``. Setting ``clip_obs`` is not enough:
    ``sync_envs_normalization`` copies only the statistics to an evaluation env. A saved VecNormalize names this class.
    """

    def clip(self, *args: Any, **kwargs: Any) -> np.ndarray:  # type: ignore[override]
        return np.asarray(self)

    def __radd__(self, other: Any) -> Any:
        # So that ``unnormalize_obs`` returns an ordinary array
        return other + np.asarray(self)


class FrozenStatistics(RunningMeanStd):
    """
    Observation statistics that no longer change. Unlike ``training=False``, they leave reward normalization running.
    A saved VecNormalize names this class.

    :param clip: whether ``clip_obs`` applies. Statistics of a random policy do not cover the states of a trained agent, which
        the clip would merge.
    """

    def __init__(self, mean: np.ndarray, var: np.ndarray, clip: bool) -> None:
        self.mean = np.array(mean) if clip else np.array(mean).view(UnclippedMean)
        self.var, self.count = np.array(var), np.inf

    def copy(self) -> FrozenStatistics:
        return copy.deepcopy(self)

    def update(self, arr: np.ndarray) -> None:
        pass

    def update_from_moments(self, batch_mean: np.ndarray, batch_var: np.ndarray, batch_count: float) -> None:
        pass


def get_observation_normalizer(venv: VecEnv | None) -> VecNormalize | None:
    """:return: the env's VecNormalize, if it normalizes observations"""
    normalizer = None if venv is None else unwrap_vec_normalize(venv)
    return normalizer if normalizer and normalizer.norm_obs else None


def _get_moments(venv: VecEnv) -> dict[str, RunningMeanStd]:
    normalizer = get_observation_normalizer(venv)
    return get_leaves_by_key(normalizer.obs_rms) if normalizer else {}


def get_normalized_keys(venv: VecEnv) -> set[str]:
    return set(_get_moments(venv))


def count_samples(venv: VecEnv) -> float:
    """:return: the number of observations that the env's statistics were computed from"""
    return max((rms.count for rms in _get_moments(venv).values()), default=0)


def is_updating_statistics(venv: VecEnv) -> bool:
    normalizer = get_observation_normalizer(venv)
    return normalizer is not None and normalizer.training and count_samples(venv) < _MIN_FROZEN_COUNT


def get_statistics(venv: VecEnv) -> dict[str, np.ndarray]:
    """:return: the env's observation statistics; empty if it does not normalize observations"""
    statistics: dict[str, np.ndarray] = {}
    for key, rms in _get_moments(venv).items():
        statistics |= {f"{key}/mean": np.array(rms.mean), f"{key}/var": np.array(rms.var)}
        if isinstance(rms.mean, UnclippedMean):
            statistics[f"{key}/clip"] = np.array([np.inf])
    return statistics


def get_standardization(normalizer: VecNormalize | None, space: spaces.Space) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """
    :param space: as the policy reads it
    :return: the mean and the divisor with which each leaf that ``normalizer`` covers is now standardized
    """
    if normalizer is None:
        return {}
    leaves, found = get_leaves_by_key(space), {}
    for key, rms in _get_moments(normalizer).items():
        # A frame stack above VecNormalize repeats its features
        repeats = [size // part for size, part in zip(leaves[key].shape, rms.mean.shape, strict=True)]
        found[key] = np.tile(np.asarray(rms.mean), repeats), np.tile(np.sqrt(rms.var + normalizer.epsilon), repeats)
    return found


def has_other_statistics(venv: VecEnv, statistics: dict[str, np.ndarray]) -> bool:
    """:return: whether the env's statistics differ from these, and come from more than a single reset"""
    return count_samples(venv) > venv.num_envs + 1 and not are_arrays_close(get_statistics(venv), statistics)


def freeze_statistics(venv: VecEnv, statistics: dict[str, np.ndarray]) -> None:
    """Make the env normalize observations with ``statistics``, from ``get_statistics``, from now on."""
    expected, actual = (
        {name.removesuffix("/mean"): array.shape for name, array in arrays.items() if name.endswith("/mean")}
        for arrays in (statistics, get_statistics(venv))
    )
    if expected != actual:
        raise ValueError(
            f"The world model was pretrained {'with' if expected else 'without'} observations normalized by VecNormalize, and "
            f"this env is {'with' if actual else 'without'} them (shapes by key: {expected} and {actual}). Use the same "
            "normalization in both; norm_obs=False normalizes only rewards."
        )
    if normalizer := get_observation_normalizer(venv):
        frozen = {
            key: FrozenStatistics(statistics[f"{key}/mean"], statistics[f"{key}/var"], f"{key}/clip" not in statistics)
            for key in expected
        }
        normalizer.obs_rms = build_tree(frozen)


def apply_model_statistics(venv: VecEnv, statistics: dict[str, np.ndarray]) -> None:
    """Freeze a new VecNormalize at a world model's ``statistics``, and refuse an env that normalizes in another way."""
    if has_other_statistics(venv, statistics):
        raise ValueError(
            "env has VecNormalize statistics that differ from the world model's. Pass the env that it was pretrained on, "
            "or a new one with the same wrappers."
        )
    freeze_statistics(venv, statistics)


def remove_clip(statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return statistics | {f"{name.rpartition('/')[0]}/clip": np.array([np.inf]) for name in statistics}


def _copy_arrays(value: Any) -> Any:
    """A deep copy that skips the arbitrary objects that infos may hold."""
    if isinstance(value, dict):
        return {key: _copy_arrays(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_arrays, value))
    return value.copy() if isinstance(value, np.ndarray) else value


class CalibrationWrapper(VecEnvWrapper):
    """
    Placed directly inside a VecNormalize, it freezes that at the statistics of some steps, without losing those steps.

    Reset the env, step it, and call ``freeze_normalizer``. Then repeat the reset and the steps: their recorded results pass
    through the outer wrappers again, under the frozen statistics, and cost no env step.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.results: deque[Any] = deque()
        self.is_recording = True

    def _get_result(self, call: Callable[[], Any]) -> Any:
        if not self.is_recording:
            return self.results.popleft() if self.results else call()
        result = call()
        # Outer wrappers modify the result in place, and envs reuse their arrays
        self.results.append(_copy_arrays(result))
        return result

    def reset(self) -> Any:
        return self._get_result(self.venv.reset)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        return self._get_result(lambda: self.venv.step(self.actions))

    def freeze_normalizer(self, normalizer: VecNormalize) -> None:
        self.is_recording = False
        first, *steps = self.results
        batches = [get_leaves_by_key(batch) for batch in (first, *(step[0] for step in steps))]
        frozen = {}
        for key, running in _get_moments(normalizer).items():
            # No prior sample, whose mean of 0 would inflate the variance of a feature with a large offset
            rms = RunningMeanStd(0, running.mean.shape)
            for batch in batches:
                rms.update(batch[key].astype(np.float64))
            # A feature that is nearly constant now may vary later, and must not be amplified then
            scale = get_reference_scale(get_leaves_by_key(self.observation_space)[key])
            variance = np.where(rms.var < (_MIN_RELATIVE_STD * scale) ** 2, scale**2, rms.var)
            frozen[key] = FrozenStatistics(rms.mean, variance, clip=False)
        normalizer.obs_rms = build_tree(frozen)


class _StatisticsUpdater(VecEnvWrapper):
    """Updates observation statistics as VecNormalize does, but returns the observations unchanged."""

    def __init__(self, venv: VecEnv, moments: dict[str, RunningMeanStd]) -> None:
        super().__init__(venv)
        self.moments = moments

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        result = self.venv.step_wait()
        for key, rms in self.moments.items():
            rms.update(get_leaves_by_key(result[0])[key])
        return result


@contextmanager
def use_raw_observations(venv: VecEnv) -> Iterator[None]:
    """In this context, a VecNormalize leaves observations unchanged, and keeps what all its statistics learn."""
    normalizer = unwrap_vec_normalize(venv)
    if normalizer is None:
        yield
        return
    attributes = {name: getattr(normalizer, name) for name in ("venv", "norm_obs", "ret_rms")}
    normalizer.venv = _StatisticsUpdater(normalizer.venv, _get_moments(venv) if normalizer.training else {})
    normalizer.norm_obs = False
    try:
        yield
    finally:
        vars(normalizer).update(attributes)


def get_reward_unit(venv: VecEnv | None) -> float:
    """:return: the env reward that VecNormalize scales to 1"""
    normalizer = None if venv is None else unwrap_vec_normalize(venv)
    return float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon)) if normalizer and normalizer.norm_reward else 1.0
