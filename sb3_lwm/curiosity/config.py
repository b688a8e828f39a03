"""The options that define a curiosity module: building one from them, and checking them when training resumes."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import cloudpickle
import numpy as np
from gymnasium import spaces

from sb3_lwm.common.arrays import hash_arrays
from sb3_lwm.common.memory import build_network
from sb3_lwm.common.rng import preserve_rng_state
from sb3_lwm.common.serialization import PathLike
from sb3_lwm.common.spaces import mark_images_channels_first
from sb3_lwm.common.validation import get_class_name, get_defaults
from sb3_lwm.curiosity.module import BONUSES, BonusChoice, Curiosity, resolve_bonuses
from sb3_lwm.models import WorldModel
from sb3_lwm.objectives import Inverse

_REMEDY = "Restore the option, or delete the agent's curiosity attribute to start a new module."


class CuriosityConfig:
    """The parameters are those of ``CuriosityCallback``."""

    def __init__(
        self,
        bonus: BonusChoice,
        world_model: WorldModel | PathLike | Literal[True] | None,
        model_kwargs: dict[str, Any] | None,
        bonus_kwargs: dict[str, Any] | None,
    ) -> None:
        if world_model is not None and model_kwargs:
            raise ValueError(f"model_kwargs={model_kwargs} are for a new world model: remove either them or world_model.")
        self.bonus_classes, option_groups = resolve_bonuses(bonus, bonus_kwargs)
        self.bonus_kwargs = {name: value for group in option_groups for name, value in group.items()}
        self.world_model = world_model
        self.model_kwargs = model_kwargs or {}

    def create_module(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        learning_rate: float | None,
        agent_model: WorldModel | None,
    ) -> Curiosity:
        """:param agent_model: that of the agent's extractor"""
        source = agent_model if self.world_model is True else self.world_model
        if self.world_model is None:
            model, origin = _create_model(observation_space, action_space, self.model_kwargs), None
        elif source is None:
            raise ValueError(
                "world_model=True needs an agent with a WorldModelExtractor, such as PretrainCallback creates for images."
            )
        else:
            model = _load_model(source)
            path = None if model is source else str(source)
            origin = {"digest": hash_arrays(model.parameters()), "path": path}
        model.check_spaces(observation_space, action_space)
        curiosity = Curiosity(model, self.bonus_classes, self.bonus_kwargs)
        curiosity.origin = origin
        options = self.bonus_kwargs | {"learning_rate": learning_rate}
        for name, reason in curiosity.get_unused_options().items():
            if options.get(name) is not None and options[name] is not False:
                raise ValueError(f"The option {name}={options[name]!r} has no effect {reason}.")
        return curiosity

    def check_unchanged(self, curiosity: Curiosity) -> None:
        """Reject options that differ from those that ``curiosity`` was built with."""
        classes: list[type] = [Inverse, *self.bonus_classes]
        stored = {name: value for cls in classes for name, value in get_defaults(cls).items()} | curiosity.bonus_kwargs
        pairs: dict[str, Any] = {"bonus": (curiosity.names, [get_class_name(cls, BONUSES) for cls in self.bonus_classes])}
        pairs |= {f"bonus_kwargs {name}": (stored[name], value) for name, value in self.bonus_kwargs.items()}
        if self.model_kwargs:
            old_model = curiosity.model
            options = {"encoder": old_model.encoder_class, "dynamics": type(old_model.dynamics)} | self.model_kwargs
            with preserve_rng_state(old_model.device):
                new_model = _create_model(old_model.observation_space, old_model.action_space, options)
            stored, requested = (model.options | model.get_class_names() for model in (old_model, new_model))
            pairs |= {f"model_kwargs {name}": (stored.get(name), requested[name]) for name in self.model_kwargs}
        for name, (old, new) in pairs.items():
            # A function or an instance is no longer the same object after loading
            if not (np.array_equal(old, new) or cloudpickle.dumps(old) == cloudpickle.dumps(new)):
                raise ValueError(f"This agent was trained with the {name} {old}, not {new}. {_REMEDY}")
        source = None if self.world_model is True else self.world_model
        if source is not None and not _is_initialized_from(curiosity, source):
            raise ValueError(f"This agent's curiosity module was not initialized from the given world_model. {_REMEDY}")


def _create_model(observation_space: spaces.Space, action_space: spaces.Space, options: dict[str, Any]) -> WorldModel:
    # A running mean image costs more per batch than most bonuses do
    options = {"center_images": False} | options
    return build_network(partial(WorldModel, mark_images_channels_first(observation_space), action_space, **options))


def _load_model(source: WorldModel | PathLike) -> WorldModel:
    return source if isinstance(source, WorldModel) else WorldModel.load(source)


def _is_initialized_from(curiosity: Curiosity, source: WorldModel | PathLike) -> bool:
    origin = curiosity.origin
    if not isinstance(source, WorldModel) and not Path(source).expanduser().exists():
        # The agent stores the weights, so the file may have been deleted
        return origin["path"] == str(source) if origin else curiosity.model.trained_with is not None
    model = _load_model(source)
    if origin is None:
        # Up to format version 2, only the losses of pretraining identify the model
        return bool(model.summary) and model.summary == curiosity.model.summary
    return origin["digest"] == hash_arrays(model.parameters())
