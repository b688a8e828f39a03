import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_lwm.common.arrays import to_array
from sb3_lwm.common.spaces import Tree, get_leaves_by_key, map_leaves
from sb3_lwm.common.validation import split_options
from sb3_lwm.data.step import check_finite
from sb3_lwm.models import WorldModel
from sb3_lwm.planning import MPPI, GraphSearch
from sb3_lwm.planning.search import check_search_options
from sb3_lwm.sb3.adapters import create_adapter
from sb3_lwm.sb3.attributes import REWARD_UNIT
from sb3_lwm.sb3.extractor import accepts_latents, get_extractors
from sb3_lwm.sb3.normalization import apply_model_statistics


class LatentPlanner:
    """
    Acts by planning with a world model's encoder and dynamics. It has SB3's ``predict``, so ``evaluate_policy`` takes it.

    :param model: preferably trained with the "grid" or "predictive" objective
    :param agent: one trained on this model's frozen encoder, whose value function gives each plan's terminal value
    :param env: the env to act in. Its spaces and its VecNormalize are checked against the model's.
    :param options: of ``GraphSearch`` for discrete actions, or of ``MPPI`` for continuous ones. Both take ``gamma``,
        ``max_depth`` and ``max_width``.
    """

    def __init__(
        self, model: WorldModel, agent: BaseAlgorithm | None = None, *, env: VecEnv | None = None, **options: Any
    ) -> None:
        if not isinstance(model, WorldModel):
            raise ValueError(f"LatentPlanner needs a WorldModel, but got {model!r}. Read a file with WorldModel.load.")
        self.model = model
        self.observation_space, self.action_space = model.observation_space, model.action_space
        method = MPPI if isinstance(model.action_space, spaces.Box) else GraphSearch
        (options,) = split_options(options, method)
        check_search_options(model, options)
        value_function = None if agent is None else _AgentValueFunction(agent, model)
        if value_function is not None:
            options.setdefault("gamma", value_function.adapter.algorithm.gamma)
        self.method = method(model, value_function, **options)
        if env is not None:
            # The size of a grid is free, and ``predict`` checks its observations
            model.check_spaces(None if model.encoder.network.supports_any_size else env.observation_space, env.action_space)
            apply_model_statistics(env, model.normalization)
        elif model.normalization:
            warnings.warn(
                "The world model was fitted under VecNormalize, so predict() needs observations that are normalized with "
                "the same statistics. Pass env= to LatentPlanner to have that checked.",
                stacklevel=2,
            )

    @th.no_grad()
    def predict(
        self,
        observation: Tree,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """
        :param observation: one, or a batch, as the env returns them
        :param state: the previous call's, from which MPPI warm-starts
        :param episode_start: which envs have just been reset
        :param deterministic: ignored; the planner always takes its best action
        :param action_masks: the legal actions, as for MaskablePPO; by default the model's prediction of them
        :return: the actions, and the state for the next call
        """
        given, space = (next(iter(get_leaves_by_key(tree).values())) for tree in (observation, self.observation_space))
        is_single = np.ndim(given) == len(space.shape)
        batch = map_leaves(lambda leaf: np.asarray(leaf)[None], observation) if is_single else observation
        check_finite("observation", map_leaves(to_array, batch), lambda: "that the planner got")
        latents = self.model.encode(batch)
        if isinstance(self.method, GraphSearch):
            actions, state = self.method.plan(latents, action_masks), None
        elif action_masks is None:
            actions, state = self.method.plan(latents, state, episode_start)
        else:
            raise ValueError(f"action_masks needs discrete actions, but the model has {self.action_space}.")
        return actions[0] if is_single else actions, state


class _AgentValueFunction(nn.Module):
    """An agent's state values of latents, in the env's reward units."""

    def __init__(self, agent: BaseAlgorithm, model: WorldModel) -> None:
        super().__init__()
        self.adapter = create_adapter(agent, "LatentPlanner")
        extractor = next(iter(get_extractors(agent).values()), None)
        expected, actual = model.encoder.state_dict(), {} if extractor is None else extractor.encoder.state_dict()
        shares_encoder = expected.keys() == actual.keys() and all(
            th.equal(tensor.cpu(), actual[name].cpu()) for name, tensor in expected.items()
        )
        if extractor is None or extractor.search or not shares_encoder:
            raise ValueError(
                "LatentPlanner needs an agent that was trained on the latents of the same world model, with plan=False."
            )
        if not accepts_latents(agent):
            raise ValueError(
                "The planner's agent must read the latents directly: its WorldModelExtractor must be frozen, not nested in "
                "another extractor, and not override forward."
            )
        # A submodule, so that a change of its weights invalidates a search's cache
        self.policy = agent.policy
        self.reward_unit = REWARD_UNIT.get(agent) or 1.0

    def forward(self, latents: th.Tensor) -> th.Tensor:
        if self.policy.training:
            self.policy.set_training_mode(False)
        return self.reward_unit * self.adapter.compute_values(latents.flatten(1).to(self.policy.device)).to(latents.device)
