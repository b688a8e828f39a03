"""An agent as one module from the env's observations to its actions, for ``torch.export`` and ONNX."""

import copy

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_lwm.common.spaces import Tree, build_tree, get_choice_sizes, get_leaves_by_key
from sb3_lwm.sb3.adapters import create_adapter
from sb3_lwm.sb3.algorithms import get_world_models, is_off_policy
from sb3_lwm.sb3.attributes import HAS_NORMALIZED_OBSERVATIONS
from sb3_lwm.sb3.normalization import get_standardization, get_statistics


def _was_normalized(agent: BaseAlgorithm) -> bool:
    if any(model.normalization for model in get_world_models(agent.policy)):
        return True
    if (is_normalized := HAS_NORMALIZED_OBSERVATIONS.get(agent)) is not None:
        return is_normalized
    # An on-policy algorithm sets this only under a VecNormalize. A plain off-policy one leaves no trace of it.
    return not is_off_policy(agent) and agent._last_original_obs is not None


class _Normalization(nn.Module):
    def __init__(self, mean: np.ndarray, std: np.ndarray, limit: float) -> None:
        super().__init__()
        self.mean, self.std = (nn.Buffer(th.tensor(np.asarray(array), dtype=th.float32)) for array in (mean, std))
        self.limit = limit

    def forward(self, values: th.Tensor) -> th.Tensor:
        return ((values.float() - self.mean) / self.std).clamp(-self.limit, self.limit)


class ExportablePolicy(nn.Module):
    """
    A copy of an agent's deterministic policy on the CPU, with the observation normalization and the action scaling inside.

    It takes a batch of observations from before any VecNormalize, with images channels first, and returns the actions that
    ``predict`` gives. It applies no action mask.

    :param agent: with a feed-forward policy of SB3 or sb3-contrib, trained with or without this package
    :param vec_normalize: the one that the agent was trained under; by default that of its env, which a loaded agent lacks.
        Omitting it raises a ValueError, except for a plain off-policy agent, whose file does not show that it had one.
    """

    def __init__(self, agent: BaseAlgorithm, vec_normalize: VecNormalize | None = None) -> None:
        super().__init__()
        adapter = create_adapter(agent, "ExportablePolicy")
        self.action_space, self.n_quantiles = agent.action_space, adapter.n_quantiles
        self.squashes_actions = adapter.squashes_actions
        self.extractor, self.head = (copy.deepcopy(module).cpu() for module in adapter.get_acting_network())
        self.observation_space, self.normalizes_images = agent.observation_space, agent.policy.normalize_images
        normalizer = vec_normalize or agent.get_vec_normalize_env()
        standardization = get_standardization(normalizer, agent.observation_space)
        self.normalizations = nn.ModuleList()
        for key in get_leaves_by_key(agent.observation_space):
            if normalizer is not None and key in standardization:
                limit = get_statistics(normalizer).get(f"{key}/clip", [normalizer.clip_obs])[0]
                self.normalizations.append(_Normalization(*standardization[key], min(float(limit), 1e30)))
            else:
                self.normalizations.append(nn.Identity())
        if normalizer is None and _was_normalized(agent):
            raise ValueError("This agent was trained under a VecNormalize. Load that, and pass it as vec_normalize.")
        self.requires_grad_(False).eval()

    def forward(self, observations: Tree) -> th.Tensor:
        keys, leaves = get_leaves_by_key(self.observation_space), get_leaves_by_key(observations)
        inputs = build_tree({key: normalize(leaves[key]) for key, normalize in zip(keys, self.normalizations, strict=True)})
        if getattr(self.extractor, "accepts_raw_observations", False):
            features = self.extractor(inputs, is_preprocessed=False)
        else:
            features = self.extractor(preprocess_obs(inputs, self.observation_space, self.normalizes_images))
        return self._select_actions(self.head(features))

    def _select_actions(self, outputs: th.Tensor) -> th.Tensor:
        space = self.action_space
        if isinstance(space, spaces.Box):
            low, high = (outputs.new_tensor(bound.ravel().tolist()) for bound in (space.low, space.high))
            actions = low + (outputs.tanh() + 1) / 2 * (high - low) if self.squashes_actions else outputs
            return actions.maximum(low).minimum(high).reshape(-1, *space.shape)
        if isinstance(space, spaces.Discrete):
            return outputs.reshape(-1, self.n_quantiles, int(space.n)).mean(dim=1).argmax(dim=1)
        sizes = get_choice_sizes(space)
        # MaskablePPO has two logits for each bit
        if outputs.shape[1] != sum(sizes):
            return (outputs > 0).long()
        return th.stack([logits.argmax(dim=1) for logits in outputs.split(sizes, dim=1)], dim=1)
