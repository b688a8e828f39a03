import copy
import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.common.memory import check_available_memory
from sb3_lwm.common.spaces import to_tensors
from sb3_lwm.common.validation import PositiveInt, validate_arguments
from sb3_lwm.data import Transitions
from sb3_lwm.models import WorldModel
from sb3_lwm.sb3.base_vec_env import build_terminal_info, pop_reset_arguments
from sb3_lwm.training.evaluation import encode_observations

_MAX_START_STATES = 2**16


class ImaginationVecEnv(VecEnv):
    """
    A VecEnv that samples a world model's dynamics instead of stepping the real env. Its observations are flat latents.

    Rewards and latents are clamped to the range of the data. If the model was fitted on an env with ``action_masks``, this
    one has them too. Other attributes and methods are the model's, which all envs share.

    Any SB3 algorithm trains on it; ``to_real_agent`` then gives the agent that acts in the real env.

    :param model: preferably trained with the "predictive" or "grid" objective
    :param data: episodes start from its observations
    :param n_envs: number of parallel episodes
    :param horizon: steps after which an episode is truncated, before the model's errors accumulate
    """

    @validate_arguments
    def __init__(self, model: WorldModel, data: Transitions, n_envs: PositiveInt = 64, horizon: PositiveInt = 32) -> None:
        model.check_data(data)
        # Each episode holds a few copies of its latent, and two dicts
        check_available_memory(
            n_envs * (16 * math.prod(model.latent_shape) + 200), f"Imagining {n_envs:,} episodes", "Lower n_envs."
        )
        self.model = model
        self.horizon = horizon
        self.render_mode = None
        sources = data.sources[:: math.ceil(len(data) / _MAX_START_STATES)]
        self._start_latents = encode_observations(model, data, sources).detach()
        self._support = copy.deepcopy(model.dynamics.support)
        self._support.extend_ranges(th.as_tensor(data.rewards, dtype=th.float32, device=model.device), self._start_latents)
        self._step_counts = np.zeros(n_envs, dtype=np.int64)
        self._rng = np.random.default_rng()
        super().__init__(n_envs, spaces.Box(-np.inf, np.inf, (math.prod(model.latent_shape),)), model.action_space)

    def _get_observations(self) -> np.ndarray:
        return self._latents.flatten(1).cpu().numpy().copy()

    def reset(self) -> np.ndarray:
        seeds, _ = pop_reset_arguments(self)
        if seeds[0] is not None:
            self._rng = np.random.default_rng(seeds[0])
        self._latents = self._start_latents[self._rng.integers(len(self._start_latents), size=self.num_envs)]
        # Staggered, so that the episodes are not all truncated on the same step
        self._step_counts = self._rng.integers(self.horizon, size=self.num_envs)
        return self._get_observations()

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    @th.no_grad()
    def step_wait(self) -> VecEnvStepReturn:
        actions = encode_actions(to_tensors(self.actions, self.model.device), self.action_space)
        latents, scaled_rewards, termination_logits = self.model.dynamics.sample(self._latents, actions)
        bounds = self._support.get_latent_bounds(self._latents)
        self._latents = latents if bounds is None else latents.clamp(*bounds)
        rewards = self._support.clamp_rewards(scaled_rewards * self.model.reward_scale)
        self._step_counts += 1
        terminations = self._support.compute_termination_probabilities(termination_logits)
        terminated = self._rng.random(self.num_envs) < terminations.cpu().numpy()
        dones = terminated | (self._step_counts >= self.horizon)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        done_indices = dones.nonzero()[0]
        for index, terminal_observation in zip(done_indices, self._get_observations()[done_indices], strict=True):
            infos[index] = build_terminal_info(terminal_observation, terminated[index])
        self._latents[done_indices] = self._start_latents[self._rng.integers(len(self._start_latents), size=len(done_indices))]
        self._step_counts[done_indices] = 0
        return self._get_observations(), rewards.cpu().numpy(), dones, infos

    def has_attr(self, attr_name: str) -> bool:
        return self._support.has_action_masks if attr_name == "action_masks" else super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = getattr(self if attr_name == "render_mode" else self.model, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if self._count_selected_envs(attr_name, indices):
            setattr(self.model, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name == "action_masks" and self._support.has_action_masks:
            masks = self._support.predict_action_masks(self._latents, self.action_space)
            return [masks[index] for index in self._get_indices(indices)]
        env_count = self._count_selected_envs(method_name, indices)
        return [getattr(self.model, method_name)(*args, **kwargs)] * env_count if env_count else []

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def close(self) -> None:
        pass

    def _count_selected_envs(self, name: str, indices: VecEnvIndices) -> int:
        selected = list(self._get_indices(indices))
        if 0 < len(set(selected)) < self.num_envs:
            raise ValueError(f"All envs of {type(self).__name__} share {name!r}, so indices={selected} cannot be honored.")
        return len(selected)
