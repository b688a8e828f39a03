"""The Zoo's ``--optimize`` and ``--trial-id`` with the settings of a ``SearchSpace``. ``patches.py`` calls these."""

import copy
import inspect
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from statistics import fmean
from typing import Any
from weakref import WeakKeyDictionary

import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.study import MaxTrialsCallback
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_lwm.sb3.callbacks.pretrain import PretrainCallback
from sb3_lwm.sb3.collect import collect_transitions
from sb3_lwm.training.evaluation import HORIZONS, compute_ranking_metrics
from sb3_lwm.training.learner import PretrainingError

# As a module, because it is partially initialized if its import of the Zoo triggered this one
from sb3_lwm.zoo import config
from sb3_lwm.zoo.search_space import SearchSpace

# Without the patches the Zoo passes this parameter to the algorithm, whose error then names the fix
_MARKER = "to replay this trial add --gym-packages sb3_lwm"
_SETTINGS_ATTRIBUTE = "sb3_lwm"
_DATA_SEED, _VALIDATION_SEED, _VALIDATION_STEPS = 42, 100, 2000
_EXTRACTOR_KEYS = ("features_extractor_class", "features_extractor_kwargs")
_HER_KEYS = ("n_sampled_goal", "goal_selection_strategy")

# The config's policy_kwargs and the settings of the trial that runs in this thread
_current_trial: ContextVar[tuple[dict[str, Any], dict[str, Any]] | None] = ContextVar("current_trial", default=None)
_study_settings: WeakKeyDictionary[ExperimentManager, dict[str, Any]] = WeakKeyDictionary()
_study_settings_lock = threading.Lock()


def _merge_policy_kwargs(sampled: dict[str, Any], policy_kwargs: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The Zoo's samples replace the config's ``policy_kwargs``, which would drop the extractor."""
    extractor = {key: policy_kwargs[key] for key in _EXTRACTOR_KEYS if key in policy_kwargs}
    merged = config.apply_settings(sampled.get("policy_kwargs", {}) | extractor, settings, "policy_kwargs")
    return sampled | {"policy_kwargs": merged}


def _open_storage(url: str | None) -> Any:
    return optuna.storages.JournalStorage(JournalFileBackend(url)) if url and url.endswith(".log") else url


def _get_cache_settings(manager: ExperimentManager) -> dict[str, Any]:
    """:return: the settings that let trials share models, where the config sets none"""
    callback = config.find_callback(manager.specified_callbacks, PretrainCallback)
    if callback is None:
        return {}
    defaults = {"seed": _DATA_SEED, "cache_dir": str(Path(manager.log_folder) / "world_models")}
    # A subclass may take other arguments
    parameters = inspect.signature(type(callback)).parameters
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {
        f"pretrain.{name}": value
        for name, value in defaults.items()
        if getattr(callback, name) is None and (has_kwargs or name in parameters)
    }


def _search_model_settings(manager: ExperimentManager, space: SearchSpace, cache_settings: dict[str, Any]) -> dict[str, Any]:
    """Run the remaining trials of the model stage, a separate study. :return: the settings of the best trial"""

    def score_model(trial: optuna.Trial) -> float:
        trial.set_user_attr(_SETTINGS_ATTRIBUTE, suggested := space.suggest(trial, space.model_names))
        callbacks = config.configure_callbacks(manager.specified_callbacks, cache_settings | suggested)
        callback = config.find_callback(callbacks, PretrainCallback)
        assert callback is not None
        venv = manager.create_envs(manager.n_envs, no_log=True)
        try:
            model = callback.fit(venv, device=manager.device)
            validation_data = collect_transitions(venv, _VALIDATION_STEPS, seed=_VALIDATION_SEED, progress_bar=False)
        except PretrainingError as error:
            raise optuna.TrialPruned(str(error)) from error
        finally:
            venv.close()
        return fmean(
            scores[f"mrr at {horizon}"]
            for horizon in HORIZONS
            if (scores := compute_ranking_metrics(model, validation_data, horizon))
        )

    name = manager.study_name and f"{manager.study_name}-model"
    sampler, storage = manager._create_sampler(manager.sampler), _open_storage(manager.storage)
    study = optuna.create_study(storage=storage, sampler=sampler, study_name=name, direction="maximize", load_if_exists=True)
    finished = (optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED)
    if len(study.get_trials(states=finished)) < space.model_trials:
        study.optimize(score_model, callbacks=[MaxTrialsCallback(space.model_trials, finished)])
    # Among the first model_trials, so that workers agree even if more were running
    candidates = [trial for trial in study.get_trials(states=finished)[: space.model_trials] if trial.value is not None]
    if not candidates:
        raise PretrainingError(
            f"All model_trials={space.model_trials} models collapsed or diverged. Search lower learning rates."
        )
    return max(candidates, key=lambda trial: trial.value or 0).user_attrs[_SETTINGS_ATTRIBUTE]


def _get_study_settings(manager: ExperimentManager, space: SearchSpace) -> dict[str, Any]:
    """:return: the settings that all trials have in common"""
    with _study_settings_lock:
        if manager not in _study_settings:
            cache_settings = _get_cache_settings(manager)
            model_settings = _search_model_settings(manager, space, cache_settings) if space.model_trials else {}
            _study_settings[manager] = cache_settings | model_settings
        return _study_settings[manager]


def run_trial(objective: Callable[..., float], manager: ExperimentManager, trial: optuna.Trial) -> float:
    """:param objective: the original ``ExperimentManager.objective``"""
    if not config.has_components(manager):
        return objective(manager, trial)
    space = config.find_callback(manager.specified_callbacks, SearchSpace) or SearchSpace()
    settings = _get_study_settings(manager, space) | space.suggest(trial, space.agent_names)
    trial.suggest_categorical(_MARKER, [True])
    trial.set_user_attr(_SETTINGS_ATTRIBUTE, settings)
    # A copy, because trials may run concurrently in threads
    trial_manager, step_counter = copy.copy(manager), ConvertCallback(None)
    trial_manager.specified_callbacks = [step_counter, *config.configure_callbacks(manager.specified_callbacks, settings)]
    try:
        with _current_trial.set((manager._hyperparams.get("policy_kwargs") or {}, settings)):
            return objective(trial_manager, trial)
    except PretrainingError as error:
        raise optuna.TrialPruned(str(error)) from error
    except optuna.TrialPruned as pruned:
        # The Zoo prunes on every ValueError, but one from before the first step is an error in the config
        if pruned.__cause__ and not step_counter.n_calls:
            raise pruned.__cause__ from None
        raise


def complete_hyperparameters(sampled: dict[str, Any]) -> dict[str, Any]:
    """:return: the result of a Zoo sampler, with the extractor and the ``policy_kwargs`` settings of the running trial"""
    current = _current_trial.get()
    return _merge_policy_kwargs(sampled, *current) if current else sampled


def _evaluate_kwargs(value: str | dict[str, Any] | None) -> dict[str, Any]:
    """Read a config's ``dict(...)`` string as the Zoo does."""
    return eval(value, vars(sys.modules[ExperimentManager.__module__])) if isinstance(value, str) else value or {}


def _convert_parameters(algo: str, parameters: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """:return: the hyperparameters that the Zoo's sampler returned; its converter mishandles action noise and HER"""
    hyperparams = HYPERPARAMS_CONVERTER[algo](parameters)
    if "noise_type" in hyperparams and hyperparams["noise_type"] is None:
        del hyperparams["noise_type"], hyperparams["noise_std"]
    if her_kwargs := {key: hyperparams.pop(key) for key in _HER_KEYS if key in hyperparams}:
        hyperparams["replay_buffer_kwargs"] = _evaluate_kwargs(entry.get("replay_buffer_kwargs")) | her_kwargs
    return hyperparams


def apply_stored_trial(manager: ExperimentManager) -> None:
    """Turn ``--trial-id`` into ``--hyperparams``, which also works for trial 0, which the Zoo ignores."""
    if not (manager.storage and manager.study_name and manager.trial_id is not None):
        return
    trial = optuna.load_study(storage=_open_storage(manager.storage), study_name=manager.study_name).trials[manager.trial_id]
    if _SETTINGS_ATTRIBUTE not in trial.user_attrs:
        return
    manager.trial_id, settings = None, trial.user_attrs[_SETTINGS_ATTRIBUTE]
    entry = config.read_hyperparameters(manager)
    parameters = {name: value for name, value in trial.params.items() if name not in (_MARKER, *settings)}
    sampled = _convert_parameters(manager.algo, parameters, entry)
    manager.custom_hyperparams = (
        _merge_policy_kwargs(sampled, _evaluate_kwargs(entry.get("policy_kwargs")), settings)
        | (manager.custom_hyperparams or {})
        # Last, because the entry already holds any callbacks from the command line
        | {"callback": config.configure_callbacks(entry.get("callback"), settings)}
    )
