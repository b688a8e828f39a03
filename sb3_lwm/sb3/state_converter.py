"""Between what an agent observes and the states that its world model imagines."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_lwm.common.spaces import (
    Tree,
    build_tree,
    get_choice_sizes,
    get_leaves_by_key,
    has_same_layout,
    map_leaves,
    split_into_chunks,
    to_tensors,
)
from sb3_lwm.data import TransitionStore
from sb3_lwm.sb3.adapters import PolicyNetwork
from sb3_lwm.sb3.extractor import WorldModelExtractor
from sb3_lwm.sb3.network_copy import Affine
from sb3_lwm.sb3.normalization import get_standardization
from sb3_lwm.sb3.standardization import StandardizingExtractor

# Sorts after every other key, so a state ends with its mask
_MASK_KEY = "~action_mask"


class StateConverter:
    """
    A state is the observation from before any VecNormalize, or its features where the policy has a world model's encoder.
    MaskablePPO's states also hold the action mask, which the model so learns to predict.

    :param extractor: the actor's
    """

    def __init__(self, algorithm: BaseAlgorithm, extractor: nn.Module | None) -> None:
        assert algorithm.env is not None
        self.algorithm, self.venv = algorithm, algorithm.env
        self.encoder = extractor if isinstance(extractor, WorldModelExtractor) else None
        self.observation_space: spaces.Space = algorithm.observation_space
        if self.encoder is not None:
            if self.encoder.search is not None or self.encoder.model_updates:
                raise ValueError(
                    "ImaginationCallback needs an encoder whose features stay fixed: remove plan and model_updates."
                )
            self.observation_space = spaces.Box(-np.inf, np.inf, (self.encoder.features_dim,))
        elif isinstance(extractor, StandardizingExtractor):
            # Its statistics would first change at the hand-over, and with them the trained policy
            raise ValueError("ImaginationCallback standardizes the policy's inputs itself: remove StandardizingExtractor.")
        elif any(map(is_image_space, get_leaves_by_key(self.observation_space).values())):
            raise ValueError(
                f"ImaginationCallback reads images through a pretrained encoder, but the policy for {self.observation_space} "
                "has none. Add PretrainCallback, or use WorldModelExtractor with a saved model."
            )
        self.has_masks = isinstance(algorithm, MaskablePPO) and self.venv.has_attr("action_masks")
        leaves = get_leaves_by_key(map_leaves(_to_float_space, self.observation_space))
        if self.has_masks:
            leaves[_MASK_KEY] = spaces.MultiBinary(sum(get_choice_sizes(algorithm.action_space)))
        self.state_space = spaces.Dict(leaves) if list(leaves) != [""] else leaves[""]
        # States hold their leaves in sorted order, and SB3's extractors in the order of the space
        self._sizes = {key: spaces.flatdim(space) for key, space in get_leaves_by_key(self.observation_space).items()}
        indices = dict(zip(self._sizes, th.arange(sum(self._sizes.values())).split(list(self._sizes.values())), strict=True))
        self._policy_keys = list(self.observation_space.keys()) if isinstance(self.observation_space, spaces.Dict) else [""]
        self.feature_indices = th.cat([indices[key] for key in self._policy_keys]).to(algorithm.device)

    def _get_statistics(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {} if self.encoder else get_standardization(self.algorithm.get_vec_normalize_env(), self.observation_space)

    def get_normalization(self) -> Affine:
        """:return: what now standardizes the features of a state before the policy reads them"""
        statistics = self._get_statistics()
        pairs = [statistics.get(key, (np.zeros(self._sizes[key]), np.ones(self._sizes[key]))) for key in self._policy_keys]
        columns = (np.concatenate([part.ravel() for part in column]) for column in zip(*pairs, strict=True))
        return Affine(*(th.tensor(column, dtype=th.float32, device=self.algorithm.device) for column in columns))

    def get_masks(self) -> np.ndarray | None:
        return get_action_masks(self.venv).reshape(self.venv.num_envs, -1) if self.has_masks else None

    @th.no_grad()
    def _encode(self, observations: Tree) -> np.ndarray:
        self.algorithm.policy.set_training_mode(False)
        tensors = to_tensors(observations, self.algorithm.device)
        return BaseModel.extract_features(self.algorithm.policy, tensors, self.encoder).cpu().numpy()  # type: ignore[arg-type]

    def convert_stored(self, data: TransitionStore, indices: np.ndarray) -> Tree:
        """:param indices: of observations in ``data``, which ``check_data`` accepted"""
        if self.encoder is None:
            return self._build_states(data.observations(indices))
        chunks = split_into_chunks(indices, data.observation_space)
        return np.concatenate([self._encode(data.observations(chunk)) for chunk in chunks])

    def convert_transitions(self, data: TransitionStore, space: spaces.Space) -> TransitionStore:
        """
        :param data: as the policy reads it
        :param space: of the result; ``state_space``, or that without the action mask
        """
        indices, masks = np.arange(data.targets.max() + 1), None
        if _MASK_KEY in get_leaves_by_key(space):
            assert data.action_masks is not None
            masks = np.zeros((len(indices), data.action_masks.shape[1]), bool)
            # The mask of an episode's last state is unknown
            masks[data.targets], masks[data.sources] = data.action_masks, data.action_masks
        chunks = split_into_chunks(indices, data.observation_space)
        states = [self.convert(data.observations(chunk), None if masks is None else masks[chunk]) for chunk in chunks]
        return data.replace_observations(space, map_leaves(lambda *parts: np.concatenate(parts), *states))

    def check_data(self, data: TransitionStore) -> None:
        expected = self.algorithm.observation_space, self.algorithm.action_space
        if not (has_same_layout(data.observation_space, expected[0]) and data.action_space == expected[1]):
            raise ValueError(
                f"The transitions have the spaces {data.observation_space, data.action_space}, but the env has {expected}."
            )
        if self.has_masks:
            raise ValueError("ImaginationCallback cannot start MaskablePPO from stored transitions: they lack the next masks.")
        if self.encoder is not None:
            self.encoder.world_model.check_data(data)
        elif data.normalization:
            raise ValueError("ImaginationCallback needs transitions in the env's units. Collect them without VecNormalize.")

    def _build_states(self, observations: Tree, masks: np.ndarray | None = None) -> Tree:
        leaves = get_leaves_by_key(observations) | ({} if masks is None else {_MASK_KEY: masks})
        spaces_ = get_leaves_by_key(self.state_space)
        return build_tree({key: leaf.reshape(len(leaf), *spaces_[key].shape) for key, leaf in leaves.items()})

    def convert(self, observations: Tree, masks: np.ndarray | None = None) -> Tree:
        """:param observations: a batch as the policy reads it at this step"""
        if self.encoder is not None:
            observations = self._encode(observations)
        leaves = get_leaves_by_key(observations)
        leaves |= {key: leaves[key] * std + mean for key, (mean, std) in self._get_statistics().items()}
        return self._build_states(build_tree(leaves), masks)

    def get_layers(self, network: PolicyNetwork) -> tuple[nn.Sequential, bool]:
        """:return: the policy's layers from a state's features on, and whether they start with a custom extractor"""
        if self.encoder is not None or type(network.extractor) in (FlattenExtractor, CombinedExtractor):
            return network.head, False
        return nn.Sequential(_FlatInputExtractor(network.extractor, self.observation_space), *network.head), True


class _FlatInputExtractor(nn.Module):
    """Gives a custom extractor its preprocessed observations from flat features. Further features, actions, pass through."""

    def __init__(self, extractor: nn.Module, space: Any) -> None:
        super().__init__()
        self.extractor = extractor
        leaves = space.spaces if isinstance(space, spaces.Dict) else {"": space}
        is_shaped = (spaces.Box, spaces.MultiBinary)
        self.shapes = {
            key: leaf.shape if isinstance(leaf, is_shaped) else (spaces.flatdim(leaf),) for key, leaf in leaves.items()
        }

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        *parts, rest = inputs.split([*sizes, inputs.shape[1] - sum(sizes)], dim=1)
        leaves = {key: part.unflatten(1, shape) for (key, shape), part in zip(self.shapes.items(), parts, strict=True)}
        return th.cat([self.extractor(build_tree(leaves)), rest], dim=1)


def _to_float_space(space: spaces.Space) -> spaces.Space:
    """Undoing a VecNormalize gives floats, also for a Box of integers. Three axes would be taken for an image."""
    if not isinstance(space, spaces.Box):
        return space
    return spaces.Box(-np.inf, np.inf, space.shape if len(space.shape) < 3 else (spaces.flatdim(space),))
