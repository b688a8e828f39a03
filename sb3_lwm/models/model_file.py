"""The contents of a world model's file."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_lwm.common.migrations import Arrays, migrate_keys
from sb3_lwm.common.serialization import Contents, add_key_prefix, select_by_prefix
from sb3_lwm.common.stored_options import decode_options, encode_options, find_placeholders
from sb3_lwm.common.stored_spaces import serialize_space
from sb3_lwm.common.validation import find_imported_class, make_unknown_name_error
from sb3_lwm.models.backbone import BackboneEncoder
from sb3_lwm.models.dynamics import Dynamics
from sb3_lwm.models.encoder import Encoder
from sb3_lwm.models.registry import DYNAMICS, ENCODERS

FILE_KIND = "world model"
# An option may declare layers that have no weights, such as conv_arch for a vector observation
_MAX_UNUSED_LAYERS = 64


class TrainedWith(NamedTuple):
    """The objective that trained a model, with the weights of its networks, so that training can resume."""

    name: str
    # Still encoded after loading, so that a model loads even if its objective's classes are not imported
    options: dict[str, Any]
    weights: Arrays

    def get_pickle_arguments(self) -> tuple[dict[str, Any], list[str]]:
        """:return: of a custom objective, the options that have no encoding, and its module if that is imported"""
        objects, modules = {name: self.options[name] for name in find_placeholders(encode_options(self.options))}, []
        with suppress(ValueError):
            modules.append(find_imported_class("objective", self.name, {}, th.nn.Module).__module__)
        return objects, modules


def serialize_model(model: Any, options: dict[str, Any], weights: Arrays) -> Contents:
    """:param model: a ``WorldModel``, whose module imports this one"""
    objective = model.trained_with
    header = {
        "observation_space": serialize_space(model.observation_space),
        "action_space": serialize_space(model.action_space),
        **model.get_class_names(),
        "options": encode_options(options),
        "objective": objective and [objective.name, encode_options(objective.options)],
        "summary": model.summary,
    }
    arrays = add_key_prefix("weights", weights) | add_key_prefix("normalization", model.normalization)
    return Contents(FILE_KIND, header, arrays | add_key_prefix("objective", objective.weights if objective else {}))


def deserialize_model(contents: Contents, model_class: Callable[..., Any], custom_objects: Mapping[str, Any]) -> Any:
    """The inverse of ``serialize_model``. The model is allocated only if its shapes match those of the stored weights."""
    header, objects = contents.header, dict(custom_objects)
    encoder = objects.pop("encoder", None) or find_imported_class("encoder", header["encoder"], ENCODERS, Encoder)
    # Up to format version 2 the encoder's class determined the dynamics
    dynamics = objects.pop("dynamics", None) or (
        find_imported_class("dynamics", header["dynamics"], DYNAMICS, Dynamics)
        if "dynamics" in header
        else getattr(encoder, "dynamics_class", None)
    )
    objective_name, objective_options = header["objective"] or (None, {})
    for name in objects.keys() - header["options"].keys() - objective_options.keys():
        raise make_unknown_name_error("option", name, header["options"] | objective_options)
    options = decode_options({name: objects.get(name, value) for name, value in header["options"].items()})
    if encoder is BackboneEncoder and not options.get("architecture"):
        raise ValueError("Its backbone lacks the option architecture, and loading a file must not start a download.")
    objective_options |= {name: objects[name] for name in find_placeholders(objective_options) if name in objects}
    weights = select_by_prefix("weights", contents.arrays)
    tensors = {name: th.tensor(array) for name, array in weights.items()}
    is_builtin = encoder in ENCODERS.values() and dynamics in (None, *DYNAMICS.values())
    for name, value in options.items():
        # Even on the meta device, each layer takes time and memory
        if is_builtin and isinstance(value, (list, tuple)) and len(value) > max(len(weights), _MAX_UNUSED_LAYERS):
            raise ValueError(f"Its option {name} declares {len(value):,} layers, but it holds {len(weights)} arrays.")
    build, meta_model = functools.partial(model_class, *contents.read_spaces(), encoder, dynamics=dynamics, **options), None
    # A user's constructor that computes on tensor values fails on the meta device, and is built unchecked
    with suppress(*(() if is_builtin else (RuntimeError, TypeError))), th.device("meta"):
        meta_model = build().requires_grad_(False)
    if meta_model is not None:
        meta_model.load_state_dict(migrate_keys(tensors, meta_model.state_dict()), assign=True)
    with th.random.fork_rng(devices=[]):
        model = build()
    model.load_state_dict(migrate_keys(tensors, model.state_dict()))
    # A buffer may hold infinite bounds, and a custom class's may hold anything
    invalid = [name for name, parameter in model.named_parameters() if not parameter.isfinite().all()]
    invalid += [name for name, array in contents.arrays.items() if is_builtin and np.isnan(array).any()]
    if invalid or not 0 < weights["reward_scale"] < np.inf:
        name = [*invalid, "reward_scale"][0]
        raise ValueError(f"Its array {name} has invalid values: the file is corrupt, or the model diverged.")
    model.normalization, model.summary = select_by_prefix("normalization", contents.arrays), dict(header["summary"])
    if objective_name is not None:
        objective_weights = select_by_prefix("objective", contents.arrays)
        model.trained_with = TrainedWith(str(objective_name), objective_options, objective_weights)
    return model
