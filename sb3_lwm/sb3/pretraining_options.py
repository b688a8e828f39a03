"""The record of a PretrainCallback's options that is saved with the agent, and its check on resume."""

import json
import warnings
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_lwm.common.validation import get_defaults
from sb3_lwm.models import WorldModel
from sb3_lwm.objectives import Objective
from sb3_lwm.sb3.attributes import PRETRAINING
from sb3_lwm.sb3.extractor import WorldModelExtractor

_OPTION_GROUPS = ("model_kwargs", "objective_kwargs")
_TRAINING_OPTIONS = ("n_updates", "batch_size", "learning_rate", "held_out")
_DATA_OPTIONS = ("n_steps", "repeat_probability", "seed")
PRETRAIN_OPTIONS = (*_OPTION_GROUPS, *_TRAINING_OPTIONS)
EXTRACTOR_OPTIONS = tuple(name for name in get_defaults(WorldModelExtractor) if name not in ("path", "world_model"))


def describe_options(model: WorldModel, values: dict[str, Any], objective: type[Objective] | None) -> dict[str, Any]:
    """:return: the model's options and the data, training and extractor options in ``values``, as JSON by dotted name"""
    options = {name: values[name] for name in (*_DATA_OPTIONS, *_TRAINING_OPTIONS, *EXTRACTOR_OPTIONS) if name in values}
    options |= {f"model_kwargs.{name}": value for name, value in (model.get_class_names() | model.options).items()}
    if model.trained_with is not None:
        defaults = {} if objective is None else get_defaults(objective)
        options |= {f"objective_kwargs.{name}": value for name, value in (defaults | model.trained_with.options).items()}
        options["objective"] = model.trained_with.name
    return json.loads(json.dumps(options, default=lambda value: getattr(value, "__qualname__", type(value).__qualname__)))


def check_resumed_options(
    agent: BaseAlgorithm,
    model: WorldModel,
    extractor_options: dict[str, Any],
    requested: dict[str, Any],
    arguments: dict[str, Any],
    objective: type[Objective] | None,
) -> None:
    """
    Raise a ValueError if the agent's world model or extractor was created with other options than the requested ones.

    :param requested: from ``describe_options``
    :param arguments: those that were passed to the callback's constructor
    """
    stored = (PRETRAINING.get(agent) or {}).get("options")
    if stored is None:
        # The agent is from an older release, or its model from a file. Only explicit arguments are compared then.
        stored = describe_options(model, extractor_options, objective)
        explicit = {*arguments, *(f"{group}.{name}" for group in _OPTION_GROUPS for name in arguments.get(group) or {})}
        requested = {name: value for name, value in requested.items() if name in explicit}
        if unverified := sorted(requested.keys() - stored.keys()):
            warnings.warn(
                f"PretrainCallback does not apply {unverified}: this agent already has a world model, "
                "and no record of the values that it was pretrained with.",
                stacklevel=2,
            )
    # seed=None matches any seed, such as the one that --trial-id supplied
    changes = [
        f"{name}={value!r} (the agent has {stored[name]!r})"
        for name, value in requested.items()
        if stored.get(name, value) != value and (name, value) != ("seed", None)
    ]
    if changes:
        raise ValueError(
            f"PretrainCallback cannot apply {', '.join(changes)} to an agent that already has a world model. "
            "Restore these options or remove the callback to resume, or train a new agent."
        )
