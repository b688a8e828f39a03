"""The options that ``rl_zoo3.train --optimize`` searches in addition to the Zoo's hyperparameters."""

import json
from importlib import resources
from typing import TYPE_CHECKING, Any

import yaml
from stable_baselines3.common.callbacks import BaseCallback

from sb3_lwm.common.validation import NonNegativeInt, make_unknown_name_error, validate_arguments
from sb3_lwm.sb3.callbacks.curiosity import CuriosityCallback
from sb3_lwm.sb3.callbacks.imagination import ImaginationCallback
from sb3_lwm.sb3.callbacks.pretrain import PretrainCallback

if TYPE_CHECKING:
    from optuna import Trial

# The first part of a searched name, and the class whose options it sets
CALLBACK_CLASSES = {"pretrain": PretrainCallback, "curiosity": CuriosityCallback, "imagination": ImaginationCallback}
_TARGETS = (*CALLBACK_CLASSES, "policy_kwargs")


def _load_preset(name: str) -> dict[str, Any]:
    presets = yaml.safe_load(resources.files(__package__).joinpath("search_presets.yml").read_bytes())
    if name not in presets:
        raise make_unknown_name_error("preset", name, presets)
    return presets[name]


class _Range:
    @validate_arguments
    def __init__(self, low: float = 0.0, high: float = 0.0, log: bool = False, whole: bool = False) -> None:
        if not low < high or (log and low <= 0):
            raise ValueError(f"A range needs low < high, and low above 0 with log=True, but got {low=}, {high=} and {log=}.")
        self.low, self.high, self.log, self.whole = low, high, log, whole

    def suggest(self, trial: Trial, name: str) -> float:
        if self.whole:
            return trial.suggest_int(name, round(self.low), round(self.high), log=self.log)
        return trial.suggest_float(name, self.low, self.high, log=self.log)


class SearchSpace(BaseCallback):
    """
    An entry among a config's callbacks that defines the search space. Outside of tuning it does nothing.

    :param preset: the name of a space in ``search_presets.yml``, which ``space`` extends
    :param model_trials: above 0, the ``pretrain`` names are searched first, in this many trials that fit only the world
        model and score its held-out mean reciprocal rank. All agent trials then use the best.
    :param space: for each dotted name, such as ``pretrain.n_updates``, ``curiosity.scale``, ``imagination.horizon`` or
        ``policy_kwargs.net_arch``, a list of choices, or a dict of ``low``, ``high`` and optionally ``log`` and ``whole``
    """

    @validate_arguments
    def __init__(self, preset: str | None = None, model_trials: NonNegativeInt = 0, **space: Any) -> None:
        super().__init__()
        self.model_trials = model_trials
        self.space: dict[str, list[Any] | _Range] = {}
        for name, values in ((_load_preset(preset) if preset else {}) | space).items():
            target, _, option = name.partition(".")
            if target not in _TARGETS or not option:
                raise make_unknown_name_error(
                    "option", name, ["preset", "model_trials", *(f"{target}.<option>" for target in _TARGETS)]
                )
            if not (isinstance(values, (list, dict)) and values):
                raise ValueError(f"{name} needs a list of choices, or low and high, but got {values!r}.")
            self.space[name] = _Range(**values) if isinstance(values, dict) else values
        self.model_names = [name for name in self.space if name.startswith("pretrain.")] if model_trials else []
        self.agent_names = [name for name in self.space if name not in self.model_names]
        if model_trials and not self.model_names:
            raise ValueError(
                f"{model_trials=} needs a searched name that starts with 'pretrain.', but got {list(self.space)}."
            )

    def suggest(self, trial: Trial, names: list[str]) -> dict[str, Any]:
        suggested = {}
        for name in names:
            values = self.space[name]
            if isinstance(values, _Range):
                suggested[name] = values.suggest(trial, name)
            else:
                # As JSON, because Optuna stores no lists
                suggested[name] = json.loads(trial.suggest_categorical(name, [json.dumps(value) for value in values]))
        return suggested

    def _on_step(self) -> bool:
        return True
