"""Features extractors on a world model's encoder. Saved agents pickle this module's path."""

import copy
import json
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_lwm.common.arrays import hash_arrays
from sb3_lwm.common.memory import build_network
from sb3_lwm.common.migrations import migrate_keys
from sb3_lwm.common.serialization import PathLike
from sb3_lwm.common.spaces import Tree, check_supported, is_exporting, to_channels_first
from sb3_lwm.common.validation import NonNegativeFloat, NonNegativeInt, get_defaults, split_options, validate_arguments
from sb3_lwm.models import WorldModel
from sb3_lwm.models.backbone import BackboneEncoder
from sb3_lwm.models.encoder import ScaledEncoder
from sb3_lwm.models.flat import FlatEncoder
from sb3_lwm.planning.search import GraphSearch
from sb3_lwm.sb3.buffers import Fingerprint, LatentCache, Latents
from sb3_lwm.sb3.model_paths import ModelReference

# Of the features that mark the planner's best actions. Saved policies depend on it.
_BEST_ACTION_FEATURE = 4.0


class _EncoderExtractor(BaseFeaturesExtractor):
    """An extractor that preprocesses raw observations itself, so that its encoder gets the same inputs as in pretraining."""

    encoder: ScaledEncoder

    @property
    def accepts_raw_observations(self) -> bool:
        """False for a subclass that overrides ``forward``, which gets the output of ``preprocess_obs`` as SB3 specifies."""
        return type(self).forward is _EncoderExtractor.forward

    def forward(self, observations: Tree, is_preprocessed: bool = True) -> th.Tensor:
        """:param is_preprocessed: whether ``observations`` went through SB3's ``preprocess_obs``"""
        if is_preprocessed:
            return self._compute_features(self.encoder.encode_preprocessed, observations)
        return self._extract_from_raw(observations)

    def encode(self, observations: Tree) -> th.Tensor:
        """:return: the features of a batch of raw tensors"""
        return self._compute_features(self.encoder, observations)

    def _extract_from_raw(self, observations: Tree) -> th.Tensor:
        return self.encode(observations)

    def _compute_features(self, encode: Callable[[Tree], th.Tensor], observations: Tree) -> th.Tensor:
        raise NotImplementedError


class WorldModelExtractor(_EncoderExtractor):
    """
    A pretrained world model's encoder as a features extractor. A saved agent contains the model.

    :param observation_space: passed by the policy
    :param path: a file from ``WorldModel.save``
    :param world_model: the model itself, instead of a path; it is copied, never modified
    :param frozen: keep the encoder's weights fixed. Otherwise the agent's loss fine-tunes it.
    :param cache: when frozen, encode each observation once and store latents in the rollout or replay buffer
    :param plan: when frozen, give the policy the planner's value of each action instead of the latent. A dict holds
        options of ``GraphSearch``.
    :param lr_scale: when fine-tuning, the encoder's learning rate as a multiple of the agent's
    :param warmup_steps: when fine-tuning, agent steps for which the encoder stays frozen
    :param model_updates: when fine-tuning, gradient steps on the pretraining objective per 2,048 agent steps
    """

    model_path_parameter: ClassVar[str] = "path"
    # A copy of the model as it was pretrained
    world_model: WorldModel

    @validate_arguments
    def __init__(
        self,
        observation_space: spaces.Space,
        path: PathLike | None = None,
        world_model: WorldModel | None = None,
        frozen: bool = True,
        cache: bool = True,
        plan: bool | dict[str, Any] = False,
        lr_scale: NonNegativeFloat = 1.0,
        warmup_steps: NonNegativeInt = 0,
        model_updates: NonNegativeInt = 0,
    ) -> None:
        if (path is None) == (world_model is None):
            raise ValueError(
                f"WorldModelExtractor needs either path or world_model, but got {'neither' if path is None else 'both'}. "
                "To pretrain as well, use PretrainCallback."
            )
        if path is not None:
            world_model = path.world_model if isinstance(path, ModelReference) else WorldModel.load(path)
        assert world_model is not None
        model = copy.deepcopy(world_model).set_trainable(False)
        model.check_spaces(observation_space)
        if frozen and (lr_scale != 1 or warmup_steps or model_updates):
            raise ValueError(
                f"{lr_scale=}, {warmup_steps=} and {model_updates=} apply only to fine-tuning: "
                "set frozen=False, or remove them."
            )
        search = _create_search(model, plan)
        if not frozen and (search or len(model.latent_shape) > 1):
            raise ValueError(
                f"Fine-tuning needs plan=False and a vector latent, but got {plan=} and "
                f"latent_shape={model.latent_shape}: set frozen=True."
            )
        super().__init__(observation_space, 2 * search.n_actions if search else math.prod(model.latent_shape))
        self.frozen, self.caches, self.search = frozen, cache and frozen, search
        self.lr_scale, self.warmup_steps, self.model_updates = lr_scale, warmup_steps, model_updates
        self.options: dict[str, Any] = dict(
            frozen=frozen, cache=cache, plan=plan, lr_scale=lr_scale, warmup_steps=warmup_steps, model_updates=model_updates
        )
        # Not a submodule, so that the policy's optimizer and target updates do not reach it
        vars(self)["world_model"] = model
        self.encoder = copy.deepcopy(model.encoder).set_trainable(not frozen)
        if frozen:
            convert_frozen_parameters_to_buffers(self.encoder)
        # Both are set while the agent learns
        self.cache: LatentCache | None = None
        self.warming_up = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"cache": None, "warming_up": False, "search": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.search = _create_search(self.world_model, self.options["plan"])

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        # SB3 applies its orthogonal initialization with this method, which would overwrite the pretrained weights
        for child in self.children():
            if child is not self.encoder:
                child.apply(fn)
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            if child is not self.encoder:
                child.train(mode)
        # Only on a change: ``predict`` sets the mode at each call, and visiting the modules takes as long as a small network
        if self.encoder.training != (trains_encoder := mode and not self.frozen and not self.warming_up):
            self.encoder.train(trains_encoder)
        return self

    def compute_fingerprint(self) -> Fingerprint:
        """:return: hashes of everything that determines the features of an unnormalized observation"""
        weights = hash_arrays(self.encoder.state_dict().values())
        arrays: list[np.ndarray | th.Tensor] = [self._get_statistics()]
        if self.search is not None:
            plan = self.options["plan"]
            (options,) = split_options(plan if isinstance(plan, dict) else {}, GraphSearch)
            defaults = get_defaults(GraphSearch)
            overrides = {name: options[name] for name in sorted(options) if options[name] != defaults[name]}
            arrays += [np.array(json.dumps(overrides)), *self.world_model.state_dict().values()]
        return Fingerprint(f"{self.features_dim}-{weights}", hash_arrays(arrays))

    def _extract_from_raw(self, observations: Tree) -> th.Tensor:
        if isinstance(observations, Latents):
            return observations.as_subclass(th.Tensor)
        # A cache hit would be exported as a constant
        return self.encode(observations) if self.cache is None or is_exporting() else self.cache(observations)

    def _compute_features(self, encode: Callable[[Tree], th.Tensor], observations: Tree) -> th.Tensor:
        with th.no_grad() if self.warming_up and not is_exporting() else nullcontext():
            latents = encode(observations)
        if self.search is None:
            return latents.flatten(1)
        if is_exporting():
            raise NotImplementedError(
                f"Cannot export a policy with plan={self.options['plan']}: its search builds a different graph for "
                "each observation. Deploy the saved agent, or train one with plan=False."
            )
        values = self.search.action_values(latents.to(self.world_model.device)).to(latents.device)
        # Values differ by as little as one step's discount, which a policy is slow to learn to discriminate
        is_best = values == values.amax(dim=1, keepdim=True)
        return th.cat([values / self.world_model.reward_scale, _BEST_ACTION_FEATURE * is_best], dim=1)

    def _get_statistics(self) -> th.Tensor:
        """:return: the VecNormalize statistics of pretraining as one vector, which is empty if there were none"""
        arrays = [np.ravel(array) for _, array in sorted(self.world_model.normalization.items())]
        return th.as_tensor(np.concatenate([np.empty(0), *arrays]), dtype=th.float32)

    def _get_backbone_weights(self, prefix: str) -> dict[str, th.Tensor]:
        """:return: the world model's, under this extractor's keys"""
        return {
            key: tensor
            for name, module in self.world_model.encoder.named_modules(prefix=f"{prefix}encoder")
            if isinstance(module, BackboneEncoder)
            for key, tensor in module.backbone.state_dict(prefix=f"{name}.backbone.").items()
        }

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        """A digest stands for a frozen backbone, since a saved agent holds its weights in the world model already."""
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        weights = self._get_backbone_weights(prefix) if self.frozen else {}
        if weights and all(th.equal(state[key].cpu(), tensor.cpu()) for key, tensor in weights.items()):
            for key in weights:
                del state[key]
            state[f"{prefix}backbone_digest"] = _compute_digest(weights)
        return state

    def _restore_backbone_weights(self, state_dict: dict[str, th.Tensor], prefix: str) -> None:
        if (digest := state_dict.pop(f"{prefix}backbone_digest", None)) is not None:
            weights = self._get_backbone_weights(prefix)
            if not th.equal(digest.cpu(), _compute_digest(weights)):
                raise RuntimeError(
                    "These parameters were saved with another backbone than this agent's. Load their agent with load()."
                )
            state_dict.update(weights)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Add what the features depend on besides the encoder."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.world_model.normalization:
            destination[f"{prefix}normalization"] = self._get_statistics()
        if self.search is not None:
            self.world_model.state_dict(destination=destination, prefix=f"{prefix}world_model.")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self._restore_backbone_weights(state_dict, prefix)
        # RuntimeError is what ``load_state_dict`` raises, and ``BaseAlgorithm.load`` misreads a ValueError
        statistics, expected = state_dict.pop(f"{prefix}normalization", None), self._get_statistics()
        model_keys = [key for key in state_dict if key.startswith(f"{prefix}world_model.")]
        current = self.encoder.state_dict(prefix=f"{prefix}encoder.")
        loaded = migrate_keys(state_dict, current)
        replaces_frozen_encoder = self.frozen and any(
            not th.equal(tensor.cpu(), loaded.get(key, tensor).cpu()) for key, tensor in current.items()
        )
        # Parameters saved before format version 3 have neither entry, so they need their agent's world model
        if statistics is None:
            statistics = th.empty(0) if replaces_frozen_encoder else expected
        if statistics.shape != expected.shape or not th.allclose(statistics.cpu(), expected):
            raise RuntimeError(
                "These parameters were not saved under the VecNormalize statistics of this agent's world model. "
                "Build the agent on their world model, or load their agent with load()."
            )
        if self.search is not None and model_keys:
            self.world_model.load_state_dict(
                {key.removeprefix(f"{prefix}world_model."): state_dict.pop(key) for key in model_keys}
            )
            self.search = _create_search(self.world_model, self.options["plan"])
        elif self.search is not None and replaces_frozen_encoder:
            raise RuntimeError(
                "These parameters hold another world model's encoder without the dynamics that plan needs. "
                "Load their agent with load(), and take its get_parameters()."
            )
        self.cache = None
        super()._load_from_state_dict(state_dict, prefix, *args)


class PlainExtractor(_EncoderExtractor):
    """
    The default encoder with no pretraining, for a plain agent that serves as the baseline of a world-model agent.

    :param options: for ``FlatEncoder``
    """

    def __init__(self, observation_space: spaces.Space, **options: Any) -> None:
        check_supported(observation_space, spaces.Discrete(1))
        space = to_channels_first(observation_space)
        network = build_network(partial(FlatEncoder, space, **split_options(options, FlatEncoder)[0]))
        super().__init__(observation_space, network.latent_shape[0])
        self.encoder = ScaledEncoder(space, network)

    def _compute_features(self, encode: Callable[[Tree], th.Tensor], observations: Tree) -> th.Tensor:
        return encode(observations).relu()


def _compute_digest(weights: dict[str, th.Tensor]) -> th.Tensor:
    return th.tensor(list(bytes.fromhex(hash_arrays(weights.values()))), dtype=th.uint8)


def _create_search(model: WorldModel, plan: bool | dict[str, Any]) -> GraphSearch | None:
    if isinstance(plan, dict):
        return GraphSearch(model, None, **split_options(plan, GraphSearch)[0])
    return GraphSearch(model, None) if plan else None


def convert_frozen_parameters_to_buffers(module: nn.Module) -> None:
    """Optimizers, target updates and TRPO skip buffers. TRPO fails on a parameter with ``requires_grad=False``."""
    for child in module.modules():
        for name, parameter in list(child.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(child, name)
                child.register_buffer(name, parameter.detach())


def get_extractors(algorithm: BaseAlgorithm) -> dict[str, WorldModelExtractor]:
    """:return: the policy's world-model extractors by their paths; actor, critic and their targets may each have one"""
    return {name: module for name, module in algorithm.policy.named_modules() if isinstance(module, WorldModelExtractor)}


def accepts_latents(algorithm: BaseAlgorithm) -> bool:
    """:return: whether every network of the policy reads the features of one frozen encoder directly, as from ``Latents``"""
    networks = (module for module in algorithm.policy.modules() if isinstance(module, BaseModel))
    extractors = {network.features_extractor for network in networks} - {None} | set(get_extractors(algorithm).values())
    direct = [
        extractor
        for extractor in extractors
        if isinstance(extractor, WorldModelExtractor) and extractor.frozen and extractor.accepts_raw_observations
    ]
    return len(direct) == len(extractors) and len({extractor.compute_fingerprint() for extractor in direct}) == 1
