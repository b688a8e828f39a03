"""Reading a config's env and callbacks as the Zoo builds them."""

import argparse
import contextlib
import inspect
import io
from pathlib import Path
from typing import Any

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_callback_list, get_class_by_name
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import VecEnv

from sb3_lwm.common.serialization import PathLike
from sb3_lwm.sb3.callbacks.base import ConfigurableCallback
from sb3_lwm.sb3.callbacks.pretrain import PretrainCallback
from sb3_lwm.zoo.runs import check_config_file
from sb3_lwm.zoo.search_space import CALLBACK_CLASSES

# The other keys of an entry are for the agent
_ENV_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "normalize", "n_envs", "env_kwargs", "monitor_kwargs")


def read_hyperparameters(manager: ExperimentManager) -> dict[str, Any]:
    """:return: the manager's entry before the Zoo processes it"""
    with contextlib.redirect_stdout(io.StringIO()):
        return manager.read_hyperparameters()[0]


def _list_callbacks(callback_config: Any) -> list[Any]:
    """
    :param callback_config: the ``callback`` value of an entry
    :return: its items, each a dotted path, ``{path: options}`` or, from a Python config, an instance
    """
    items = callback_config.callbacks if type(callback_config) is CallbackList else callback_config
    if isinstance(items, list):
        return [leaf for item in items for leaf in _list_callbacks(item)]
    return [] if items is None else [items]


def _get_callback_class(item: Any) -> Any:
    if isinstance(item, BaseCallback):
        return type(item)
    return get_class_by_name(next(iter(item)) if isinstance(item, dict) else item)


def _find_callback_index(items: list[Any], callback_class: type) -> int | None:
    # A dotted path may also name a function
    classes = map(_get_callback_class, items)
    return next((index for index, cls in enumerate(classes) if callback_class in getattr(cls, "__mro__", ())), None)


def find_callback[Callback: BaseCallback](callback_config: Any, callback_class: type[Callback]) -> Callback | None:
    """:return: the first callback of this class in an entry's ``callback`` value"""
    items = _list_callbacks(callback_config)
    index = _find_callback_index(items, callback_class)
    return None if index is None else get_callback_list({"callback": items[index]})[0]  # type: ignore[return-value]


def _set_nested_option(options: dict[str, Any], dotted_name: str, value: Any) -> dict[str, Any]:
    name, _, suffix = dotted_name.partition(".")
    return options | {name: _set_nested_option(options.get(name) or {}, suffix, value) if suffix else value}


def apply_settings(options: dict[str, Any], settings: dict[str, Any], target: str) -> dict[str, Any]:
    """:return: a copy of ``options`` with the values of the settings that are named ``<target>.<option>``"""
    for name, value in settings.items():
        prefix, _, option = name.partition(".")
        if prefix == target:
            options = _set_nested_option(options, option, value)
    return options


def configure_callbacks(callback_config: Any, settings: dict[str, Any]) -> list[Any]:
    """:return: an entry's ``callback`` value with the settings applied. Instances are rebuilt, so trials share no state."""
    items = _list_callbacks(callback_config)
    for target, callback_class in CALLBACK_CLASSES.items():
        index = _find_callback_index(items, callback_class)
        if index is None:
            if options := apply_settings({}, settings, target):
                raise ValueError(f"To search {target}.{min(options)}, the config needs a sb3_lwm.{callback_class.__name__}.")
        elif isinstance(item := items[index], ConfigurableCallback):
            items[index] = type(item)(**apply_settings(item.get_arguments(), settings, target))
        else:
            ((path, options),) = item.items() if isinstance(item, dict) else [(item, {})]
            items[index] = {path: apply_settings(options, settings, target)}
    return items


def _contains_component(value: Any) -> bool:
    """:return: whether nested lists and dicts hold a function, class, subclass or instance from this package"""
    if isinstance(value, (dict, list, tuple)):
        return any(map(_contains_component, value.values() if isinstance(value, dict) else value))
    definitions = (value, *getattr(value, "__mro__", type(value).__mro__))
    return any(str(getattr(definition, "__module__", "")).partition(".")[0] == "sb3_lwm" for definition in definitions)


def has_components(manager: ExperimentManager) -> bool:
    """:return: whether the entry that the manager has processed uses this package"""
    # The Zoo keeps the wrappers only in a closure
    wrappers = inspect.isfunction(manager.vec_env_wrapper) and inspect.getclosurevars(manager.vec_env_wrapper).nonlocals
    callbacks = list(map(_get_callback_class, _list_callbacks(manager.specified_callbacks)))
    return _contains_component([manager._hyperparams.get("policy_kwargs"), callbacks, wrappers])


def _read_entry(manager: ExperimentManager) -> dict[str, Any]:
    """``read_hyperparameters``, with errors that name the file and the missing entry."""
    path, env_id = Path(manager.config), manager.env_name.gym_id
    # Otherwise it may be a module's name
    if path.is_file():
        check_config_file(path)
    try:
        return read_hyperparameters(manager)
    except (KeyError, AttributeError, TypeError) as error:
        fallback = "atari" if manager.is_atari(env_id) else "default"
        raise ValueError(
            f"{path} needs an entry {env_id!r} or {fallback!r} that holds hyperparameters ({error!r})."
        ) from error


def create_env_from_config(env_id: str, config: PathLike | None) -> tuple[VecEnv, PretrainCallback | None]:
    """:return: the training env of a config's entry, and its PretrainCallback. With no config, eight envs without wrappers."""
    # Gymnasium's error suggests the nearest id
    gym.spec(env_id)
    manager = ExperimentManager(argparse.Namespace(), "ppo", env_id, "", config=str(config or ""), verbose=0)
    entry = _read_entry(manager) if config else {"n_envs": 8}
    env_entry = {"n_timesteps": 1} | {key: entry[key] for key in _ENV_KEYS if key in entry}
    _, manager.env_wrapper, _, manager.vec_env_wrapper = manager._preprocess_hyperparams(env_entry)
    callback = find_callback(entry.get("callback"), PretrainCallback)
    return manager.create_envs(manager.n_envs, no_log=True), callback
