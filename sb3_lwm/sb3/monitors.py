"""Pauses and resets the wrappers that record episodes, also in worker processes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
from gymnasium.wrappers import RecordEpisodeStatistics, RecordVideo
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecVideoRecorder

from sb3_lwm.sb3.wrappers import call_on_envs, iterate_wrappers

_EPISODE_FIELDS = ("episode_returns", "episode_lengths")
# By recording wrapper: the fields that hold its records, and the settings under which it writes no file
_RECORDERS: dict[type, tuple[tuple[str, ...], dict[str, Any]]] = {
    Monitor: ((*_EPISODE_FIELDS, "episode_times", "total_steps"), {"results_writer": None, "allow_early_resets": True}),
    VecMonitor: ((*_EPISODE_FIELDS, "episode_count"), {"results_writer": None}),
    RecordEpisodeStatistics: (("episode_count", "time_queue", "return_queue", "length_queue"), {}),
    RecordVideo: (("step_id", "episode_id"), {"recording": False, "episode_trigger": None, "step_trigger": None}),
    VecVideoRecorder: (("step_id",), {"recording": False, "record_video_trigger": lambda step: False}),
}
# Of the paused wrappers in this process
_fields_before_pause: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def _pause_recorders(env: gym.Env | VecEnv) -> None:
    for wrapper in iterate_wrappers(env):
        for cls, (records, settings) in _RECORDERS.items():
            if isinstance(wrapper, cls):
                fields = vars(wrapper)
                _fields_before_pause[wrapper] = {name: fields[name] for name in (*records, *settings)}
                fields.update({name: copy.copy(fields[name]) for name in records}, **settings)


def _resume_recorders(env: gym.Env | VecEnv) -> None:
    for wrapper in iterate_wrappers(env):
        if isinstance(wrapper, tuple(_RECORDERS)):
            vars(wrapper).update(_fields_before_pause.pop(wrapper, {}))


def _end_episode(env: gym.Env) -> None:
    for wrapper in iterate_wrappers(env):
        if isinstance(wrapper, EpisodicLifeEnv):
            wrapper.was_real_done = True
        elif isinstance(wrapper, Monitor) and not wrapper.allow_early_resets:
            wrapper.needs_reset = True


def reset_envs(venv: VecEnv) -> Any:
    """``venv.reset()`` that starts new games: in mid-game, EpisodicLifeEnv would continue the game and ignore the seed."""
    call_on_envs(venv, _end_episode)
    return venv.reset()


@contextmanager
def pause_monitors(venv: VecEnv) -> Iterator[None]:
    """Exclude the episodes of this block from all logs, statistics and videos. Reset the env afterwards."""
    _pause_recorders(venv)
    call_on_envs(venv, _pause_recorders)
    try:
        yield
    finally:
        _resume_recorders(venv)
        call_on_envs(venv, _resume_recorders)
        call_on_envs(venv, _end_episode)
