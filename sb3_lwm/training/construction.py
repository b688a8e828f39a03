"""Building a trainable world model with its objective, new or from a pretrained model."""

import copy
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lwm.common.memory import build_network
from sb3_lwm.common.migrations import check_renamed_hooks
from sb3_lwm.common.stored_options import decode_options
from sb3_lwm.common.validation import find_imported_class, get_class_name, resolve_class, split_options
from sb3_lwm.models import DYNAMICS, ENCODERS, Dynamics, Encoder, WorldModel
from sb3_lwm.models.flat import FlatEncoder
from sb3_lwm.models.world_model import TrainedWith, load_state_arrays
from sb3_lwm.objectives import OBJECTIVES, Objective

# An encoder's are checked only for training, since a stored model computes the same latents without them
_RENAMED_ENCODER_HOOKS = {"reads_any_size": "supports_any_size", "likes_channels_last": "uses_channels_last"}
_RENAMED_OBJECTIVE_HOOKS = {
    "losses": "compute_loss",
    "prepare": "prepare_training",
    "batch": "create_batch",
    "default_batch_size": "get_default_batch_size",
    "reconstruct": "decode_latents",
    "forward_errors": "compute_forward_errors",
    "inverse": "compute_inverse_loss",
    "learning_rate": "optimizer_config",
    "min_spread": "min_latent_std",
    "wants_alternatives": "requires_counterfactuals",
}


def resolve_encoder(objective: str | type[Objective], model_kwargs: dict[str, Any] | None) -> type[Encoder]:
    default = resolve_class("objective", objective, OBJECTIVES, Objective).encoder
    return resolve_class("encoder", (model_kwargs or {}).get("encoder", default), ENCODERS, Encoder)


def build_model(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    objective: str | type[Objective],
    model_kwargs: dict[str, Any] | None,
    objective_kwargs: dict[str, Any] | None,
) -> tuple[WorldModel, Objective]:
    """:return: an untrained model and its objective"""
    objective_class = resolve_class("objective", objective, OBJECTIVES, Objective)
    (options,) = split_options(objective_kwargs, objective_class)
    model_kwargs = {"encoder": objective_class.encoder, "dynamics": objective_class.dynamics, **(model_kwargs or {})}
    model = build_network(partial(WorldModel, observation_space, action_space, **model_kwargs))
    network = model.encoder.network
    if type(network) is FlatEncoder and model.options["conv_arch"] and not network.image_size:
        raise ValueError(f"The option 'conv_arch' has no effect on {observation_space}. Remove it from model_kwargs.")
    instance = _attach_objective(model, objective_class, options)
    instance.check_options(model, options)
    return model, instance


def resume_training(
    model: WorldModel, objective: str | type[Objective] | None = None, objective_kwargs: dict[str, Any] | None = None
) -> tuple[WorldModel, Objective]:
    """
    :param objective: by default that of ``model.trained_with``. Another one starts with new networks.
    :param objective_kwargs: override the stored options. Only these are checked for having an effect.
    :return: a trainable copy of a pretrained model, and its objective
    """
    if model.trained_with is None:
        raise ValueError("Cannot resume training: `model.trained_with` is None. Pass a model that pretrain() has fitted.")
    name, stored_options, weights = model.trained_with
    if objective is None:
        objective_class = find_imported_class("objective", name, OBJECTIVES, Objective)
    else:
        objective_class = resolve_class("objective", objective, OBJECTIVES, Objective)
    is_same = objective is None or get_class_name(objective_class, OBJECTIVES) == name
    objective_kwargs = objective_kwargs or {}
    (options,) = split_options(decode_options((stored_options if is_same else {}) | objective_kwargs), objective_class)
    model = copy.deepcopy(model).set_trainable(True)
    instance = _attach_objective(model, objective_class, options, weights if is_same else None)
    instance.check_options(model, objective_kwargs)
    return model, instance.to(model.device)


def check_same_architecture(model: WorldModel, model_kwargs: dict[str, Any]) -> None:
    """Raise a ValueError if ``model_kwargs`` differs from the options of ``model``."""
    encoder_class, dynamics_class = model.encoder_class, type(model.dynamics)
    options, encoder_options, dynamics_options = split_options(model_kwargs, WorldModel, encoder_class, dynamics_class)
    options = {name: value for name, value in options.items() if value is not None}
    for name, cls, table, base in (
        ("encoder", encoder_class, ENCODERS, Encoder),
        ("dynamics", dynamics_class, DYNAMICS, Dynamics),
    ):
        if resolve_class(name, options.pop(name, cls), table, base) is not cls:
            raise ValueError(f"start_from has a {cls.__name__}, so it cannot take {name}={model_kwargs[name]!r}.")
    for name, value in (options | encoder_options | dynamics_options).items():
        stored = model.options[name]
        if not np.array_equal(np.array(value, dtype=object), np.array(stored, dtype=object)):
            raise ValueError(f"start_from has {name}={stored!r}, so it cannot take {name}={value!r}.")


def _attach_objective(
    model: WorldModel, objective_class: type[Objective], options: dict[str, Any], weights: dict[str, np.ndarray] | None = None
) -> Objective:
    """Build an objective and record it in ``model.trained_with``. :param weights: of its networks, if it resumes"""
    name = get_class_name(objective_class, OBJECTIVES)
    if len(model.latent_shape) > 1 and objective_class.encoder == "flat":
        raise ValueError(
            f"The {name} objective needs an encoder whose latent is a vector, but latent_shape is {model.latent_shape}. "
            "For the grid encoder, use objective='grid'."
        )
    model.trained_with = TrainedWith(name, options, weights or {})
    objective = build_network(partial(objective_class, model, **options), weights)
    check_renamed_hooks(objective, _RENAMED_OBJECTIVE_HOOKS)
    check_renamed_hooks(model.encoder.network, _RENAMED_ENCODER_HOOKS)
    if weights is not None:
        try:
            load_state_arrays(objective, weights)
        except RuntimeError as error:
            raise ValueError(
                f"The options {options} do not fit the stored networks of the {name} objective. {error}"
            ) from error
    return objective
