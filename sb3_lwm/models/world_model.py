import copy
import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.common.migrations import check_renamed_hooks, migrate_keys
from sb3_lwm.common.serialization import PathLike, read_contents, report_invalid_contents
from sb3_lwm.common.spaces import Tree, check_supported, has_same_layout, has_same_values, to_channels_first, to_tensors
from sb3_lwm.common.stored_options import encode_options, find_placeholders
from sb3_lwm.common.validation import get_class_name, get_defaults, resolve_class, split_options, validate_arguments
from sb3_lwm.data.transitions import Transitions, are_arrays_close
from sb3_lwm.models.dynamics import Dynamics, LatentSpec, Prediction
from sb3_lwm.models.encoder import Encoder, ScaledEncoder
from sb3_lwm.models.frames import CombinedEncoder, FrameEncoder, get_image_keys
from sb3_lwm.models.model_file import FILE_KIND, TrainedWith, deserialize_model, serialize_model
from sb3_lwm.models.registry import DYNAMICS, ENCODERS

_RENAMED_DYNAMICS_HOOKS = {"next": "predict_next", "successors": "predict_successors", "fingerprints": "compute_state_keys"}


class WorldModel(nn.Module):
    """
    A latent world model: an encoder E, and transition, reward and termination networks T, R and D on its latents.

    ``pretrain`` builds and trains one. The models that it and ``load`` return need no ``torch.no_grad``.

    :param observation_space: the env's, in either channel order
    :param action_space: the env's
    :param encoder: a key of ``ENCODERS``, or a subclass of ``Encoder`` or its dotted path
    :param center_images: subtract the data's mean image from large images; by default as the encoder declares
    :param dynamics: a key of ``DYNAMICS``, or a subclass of ``Dynamics`` or its dotted path; by default "dense" for a vector
        latent and "grid" for a spatial one
    :param options: for the encoder and the dynamics, such as ``latent_dim``, ``net_arch`` and ``transition_arch``
    """

    reward_scale: th.Tensor

    @validate_arguments
    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        encoder: str | type[Encoder] = "flat",
        center_images: bool | None = None,
        dynamics: str | type[Dynamics] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        check_supported(observation_space, action_space)
        self.observation_space = to_channels_first(observation_space)
        self.action_space = action_space
        encoder_class = resolve_class("encoder", encoder, ENCODERS, Encoder)
        if center_images is None:
            center_images = encoder_class.uses_image_centering
        # The default dynamics depend on the latent, so the other options are validated after the encoder is built
        given_options = {name: options[name] for name in get_defaults(encoder_class) if name in options}
        (encoder_options,) = split_options(given_options, encoder_class)
        self.encoder_class: type[Encoder] = encoder_class
        if issubclass(encoder_class, FrameEncoder) and set(get_image_keys(self.observation_space)) - {""}:
            network = CombinedEncoder(self.observation_space, encoder_class, encoder_options)
        else:
            network = encoder_class(self.observation_space, **encoder_options)
        encoder_options |= network.resolved_options
        self.encoder = ScaledEncoder(self.observation_space, network, center_images)
        self.latent_shape = network.latent_shape
        latent_spec = LatentSpec(self.latent_shape, network.group_sizes, network.has_binary_latents)
        dynamics_class = _resolve_dynamics(dynamics, latent_spec, encoder_class)
        _, dynamics_options = split_options(options, encoder_class, dynamics_class)
        self.dynamics: Dynamics = dynamics_class(latent_spec, action_space, **dynamics_options)
        check_renamed_hooks(self.dynamics, _RENAMED_DYNAMICS_HOOKS)
        # With the defaults, so that a stored model does not depend on those of a later release
        self.options = self._get_default_options() | encoder_options | dynamics_options | {"center_images": center_images}
        self.register_buffer("reward_scale", th.ones(()))
        # Statistics of the VecNormalize that its observations must pass through, if any
        self.normalization: dict[str, np.ndarray] = {}
        self.trained_with: TrainedWith | None = None
        # The cost of pretraining, and its held-out losses
        self.summary: dict[str, float] = {}

    @property
    def device(self) -> th.device:
        return self.reward_scale.device

    @property
    def is_builtin(self) -> bool:
        """Whether neither the encoder nor the dynamics is a custom class."""
        return self.encoder_class in ENCODERS.values() and type(self.dynamics) in DYNAMICS.values()

    def get_class_names(self) -> dict[str, str]:
        """:return: the constructor's ``encoder`` and ``dynamics``, each as a key of its table or a dotted path"""
        return {
            "encoder": get_class_name(self.encoder_class, ENCODERS),
            "dynamics": get_class_name(type(self.dynamics), DYNAMICS),
        }

    def _get_default_options(self) -> dict[str, Any]:
        return get_defaults(self.encoder_class) | get_defaults(type(self.dynamics))

    def set_trainable(self, is_trainable: bool) -> Self:
        """Set ``requires_grad`` and the training mode, except in the encoder's frozen part."""
        self.dynamics.requires_grad_(is_trainable)
        self.encoder.set_trainable(is_trainable)
        return self.train(is_trainable)

    def encode(self, observations: Tree) -> th.Tensor:
        """E. :param observations: a batch, as the env returns them"""
        self.encoder.check_batch(observations)
        return self.encoder(to_tensors(observations, self.device))

    def predict(self, latents: th.Tensor, actions: np.ndarray | th.Tensor) -> Prediction:
        """The mean or mode of T, R and D, in their training units."""
        return self.dynamics(latents.to(self.device), encode_actions(to_tensors(actions, self.device), self.action_space))

    def next(self, latents: th.Tensor, actions: np.ndarray | th.Tensor) -> th.Tensor:
        """T. :param actions: a batch, as the env takes them"""
        return self.predict(latents, actions).latents

    def reward(self, latents: th.Tensor, actions: np.ndarray | th.Tensor) -> th.Tensor:
        """R, in the env's units."""
        return self.predict(latents, actions).scaled_rewards * self.reward_scale

    def termination(self, latents: th.Tensor, actions: np.ndarray | th.Tensor) -> th.Tensor:
        """D: the probability that the step terminates the episode. A time limit is not a termination."""
        return self.predict(latents, actions).termination_logits.sigmoid()

    def check_spaces(self, observation_space: spaces.Space | None = None, action_space: spaces.Space | None = None) -> None:
        """Raise a ValueError unless this model was built for the given spaces."""
        for space_name, expected, given, is_equal in (
            ("observation", self.observation_space, observation_space, has_same_layout),
            ("action", self.action_space, action_space, has_same_values),
        ):
            if given is not None and not is_equal(expected, given):
                raise ValueError(
                    f"The world model was built for the {space_name} space {expected}, but the env has {given}. "
                    "Pretrain on this env, with the same wrappers and frame stack."
                )

    def check_data(self, data: Transitions) -> None:
        """Raise a ValueError unless ``data`` has this model's spaces and passed through the same VecNormalize statistics."""
        self.check_spaces(data.observation_space, data.action_space)
        if not are_arrays_close(self.normalization, data.normalization):
            sources = ["VecNormalize statistics" if item.normalization else "no VecNormalize" for item in (data, self)]
            raise ValueError(
                f"The normalization of the transitions ({sources[0]}) differs from the world model's ({sources[1]}). "
                "Collect them through the env that the model was pretrained on, with the same VecNormalize statistics."
            )

    def _get_stored_options(self) -> dict[str, Any]:
        # A default that has no encoding, such as a lambda, comes from the class again
        placeholders, defaults = find_placeholders(encode_options(self.options)), self._get_default_options()
        return {name: value for name, value in self.options.items() if name not in placeholders or value is not defaults[name]}

    def save(self, path: PathLike) -> None:
        """Write the weights, architecture, spaces and input scaling to one file, atomically."""
        contents = serialize_model(self, self._get_stored_options(), get_state_arrays(self))
        contents.save(path)
        _, objective_options = contents.header["objective"] or (None, {})
        if names := find_placeholders(contents.header["options"]) + find_placeholders(objective_options):
            warnings.warn(f"{path} cannot hold the options {names}: pass them to load() as custom_objects.", stacklevel=2)

    @classmethod
    def load(
        cls, path: PathLike | bytes, device: th.device | str = "cpu", custom_objects: Mapping[str, Any] | None = None
    ) -> Self:
        """
        Read a saved model. The file runs no code and imports nothing: a custom class must have been imported.

        :param custom_objects: the values of options that a file cannot hold, such as a lambda, by name. "encoder" and
            "dynamics" give a custom class that has moved.
        """
        contents = read_contents(path, FILE_KIND)
        with report_invalid_contents(path, FILE_KIND):
            model = deserialize_model(contents, cls, custom_objects or {})
        return model.set_trainable(False).to(get_device(device))

    def __reduce__(self) -> tuple[Callable[..., WorldModel], tuple[Any, ...]]:
        # Agent zips pickle their attributes. The versioned file keeps them independent of this class's attributes.
        options, objective = self._get_stored_options(), self.trained_with
        objects = {} if self.is_builtin else options | {"dynamics": type(self.dynamics)}
        objective_objects, modules = objective.get_pickle_arguments() if objective and "." in objective.name else ({}, [])
        data = serialize_model(self, options, get_state_arrays(self)).to_bytes()
        return _unpickle, (data, self.encoder_class, objects, objective_objects, modules)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The default implementation would go through __reduce__
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone


def _resolve_dynamics(dynamics: str | type[Dynamics] | None, latent_spec: LatentSpec, encoder_class: type[Encoder]) -> Any:
    if dynamics is None and hasattr(encoder_class, "dynamics_class"):
        raise TypeError(f"{encoder_class.__name__}.dynamics_class has no effect. Pass it as dynamics, in model_kwargs.")
    ndim = len(latent_spec.shape)
    default = "dense" if ndim == 1 else "grid"
    dynamics_class = resolve_class("dynamics", default if dynamics is None else dynamics, DYNAMICS, Dynamics)
    if dynamics_class.latent_ndim != ndim or (dynamics_class.has_discrete_latents and not latent_spec.is_binary):
        raise ValueError(
            f"{dynamics_class.__name__} needs {'binary ' * dynamics_class.has_discrete_latents}latents with "
            f"ndim={dynamics_class.latent_ndim}, but {encoder_class.__name__} has latent_shape={latent_spec.shape} and "
            f"has_binary_latents={latent_spec.is_binary}. Pass another encoder or dynamics."
        )
    return dynamics_class


def _unpickle(
    data: bytes,
    encoder_class: type[Encoder],
    objects: dict[str, Any] | None = None,
    objective_objects: dict[str, Any] | None = None,
    modules: Sequence[str] = (),
) -> WorldModel:
    """
    Agent zips name this function.

    :param encoder_class: an argument so that unpickling imports a custom one
    :param objects: a custom model's dynamics class and options, which pickle can restore whatever their type
    :param objective_objects: the objective's options that have no encoding
    :param modules: the module of a custom objective, which only further training needs
    """
    for module in modules:
        with suppress(ImportError):
            importlib.import_module(module)
    model = WorldModel.load(data, custom_objects={"encoder": encoder_class, **(objects or {})})
    if model.trained_with is not None:
        model.trained_with.options.update(objective_objects or {})
    return model


def get_state_arrays(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in module.state_dict().items()}


def load_state_arrays(module: nn.Module, arrays: dict[str, np.ndarray]) -> None:
    module.load_state_dict({name: th.tensor(array) for name, array in migrate_keys(arrays, module.state_dict()).items()})
