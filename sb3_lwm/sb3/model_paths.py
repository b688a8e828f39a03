"""Paths that are pickled with the world model that they name, so that a saved agent or policy needs no other file."""

import copy
import functools
import os
from pathlib import Path
from typing import Any

from sb3_lwm.models import WorldModel


class ModelReference:
    """Mixin of a path type. Saved agents name its subclasses, which a custom extractor can use as it would the original."""

    @functools.cached_property
    def world_model(self) -> WorldModel:
        return WorldModel.load(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), vars(self)


class ModelString(ModelReference, str):
    pass


class ModelPath(ModelReference, Path):
    pass


def snapshot_world_models(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """
    :return: ``policy_kwargs``, or a copy whose ``features_extractor_kwargs`` no longer depend on a model file or on the
        caller's ``WorldModel`` objects. The argument is not modified, since the caller may build more agents from it.
    """
    options = policy_kwargs.get("features_extractor_kwargs") or {}
    path_parameter = getattr(policy_kwargs.get("features_extractor_class"), "model_path_parameter", None)
    snapshots: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, WorldModel):
            snapshots[name] = copy.deepcopy(value)
        elif isinstance(value, (str, os.PathLike)) and not isinstance(value, ModelReference):
            # A custom extractor may pass any of its options on to a nested WorldModelExtractor
            if name == path_parameter or Path(value).suffix == ".lwm":
                snapshots[name] = ModelString(value) if isinstance(value, str) else ModelPath(value)
    return policy_kwargs | {"features_extractor_kwargs": options | snapshots} if snapshots else policy_kwargs
