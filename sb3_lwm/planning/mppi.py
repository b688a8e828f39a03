from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import Field

from sb3_lwm.common.actions import decode_actions, has_finite_bounds
from sb3_lwm.common.memory import check_available_memory
from sb3_lwm.common.validation import NonNegativeFloat, PositiveFloat, PositiveInt, UnitInterval
from sb3_lwm.models import WorldModel
from sb3_lwm.planning.search import ValueFunction


class MPPIState(NamedTuple):
    """The state that one decision passes to the next, for each env."""

    # (env, step, action), from -1 to 1
    plans: np.ndarray
    # Decisions made in the episode
    step_counts: np.ndarray


@dataclass(eq=False)
class MPPI:
    """
    Planning for continuous actions: sample action sequences, roll them out, and refit a Gaussian to the best, weighted by
    their returns (Williams et al., https://arxiv.org/abs/1509.01149). The next step starts from this one's plan.

    :param model: only its T, R and D are used
    :param value_function: of the latents at the horizon; by default 0
    :param gamma: discount factor
    :param max_depth: planning horizon
    :param max_width: sequences sampled per iteration, at least 2
    :param n_iterations: iterations per decision
    :param temperature: of the softmax over the elite sequences, in standard deviations of their returns
    :param seed: with the step of the episode it determines the draws, so that an env's action depends on no other env
    :param elite_fraction: the fraction of the sequences, but at least 2, to which the Gaussian is refitted
    :param min_std: lower bound on the Gaussian's standard deviation, for actions scaled to [-1, 1]
    :param noise_correlation: between consecutive steps. Independent noise almost never samples a sustained action.
    """

    model: WorldModel
    value_function: ValueFunction | None
    gamma: UnitInterval = 0.99
    max_depth: PositiveInt = 20
    max_width: PositiveInt = 64
    n_iterations: PositiveInt = 2
    temperature: PositiveFloat = 1.0
    seed: int = 0
    elite_fraction: UnitInterval = 0.125
    min_std: NonNegativeFloat = 0.05
    noise_correlation: Annotated[float, Field(ge=0, le=0.99)] = 0.8

    def __post_init__(self) -> None:
        self.space = self.model.action_space
        if not (isinstance(self.space, spaces.Box) and has_finite_bounds(self.space)):
            raise ValueError(f"MPPI needs a bounded Box of actions, but the model has {self.space}.")
        if self.max_width < 2:
            raise ValueError(f"MPPI needs a max_width of at least 2 to compare sequences, but got {self.max_width}.")
        self.elite_count = max(int(self.elite_fraction * self.max_width), 2)
        self._max_layer_width = max((max(weight.shape, default=1) for weight in self.model.dynamics.parameters()), default=1)
        self._check_memory(1)
        steps = th.arange(self.max_depth)
        # ``encode_actions`` gives 0 for an entry whose bounds are equal
        self._limits = th.as_tensor((self.space.high > self.space.low).ravel()).float()
        self._noise_factor = th.linalg.cholesky(self.noise_correlation ** (steps[:, None] - steps).abs())

    def _check_memory(self, batch_size: int) -> None:
        # Noise, sequences and a step's activations each exist about three times, as does the noise covariance
        floats_per_sequence = self.max_depth * spaces.flatdim(self.space) + self._max_layer_width
        float_count = 3 * (batch_size * self.max_width * floats_per_sequence + self.max_depth**2)
        check_available_memory(4 * float_count, "These plans", "Lower max_width or max_depth.", device=self.model.device)

    @th.no_grad()
    def plan(
        self, latents: th.Tensor, state: MPPIState | None, episode_start: np.ndarray | None
    ) -> tuple[np.ndarray, MPPIState]:
        """:return: actions, and the state for the next call"""
        self._check_memory(len(latents))
        plans, step_counts = self._shift_state(state, episode_start, len(latents))
        mean = latents.new_tensor(plans)[:, None]
        std, limits, noise_factor = th.ones_like(mean), self._limits.to(mean), self._noise_factor.to(mean)
        distinct_counts, noise_indices = np.unique(step_counts, return_inverse=True)
        generators = [th.Generator(mean.device).manual_seed(hash((self.seed, count))) for count in distinct_counts.tolist()]
        noise_shape = self.max_width, *plans.shape[1:]
        for _ in range(self.n_iterations):
            noise = th.stack([th.randn(noise_shape, generator=rng, device=mean.device) for rng in generators])
            # The current mean is always a candidate
            noise[:, 0] = 0
            sequences = (mean + std * (noise_factor @ noise)[noise_indices]).clamp(-limits, limits)
            returns, elite_indices = self._compute_returns(latents, sequences).topk(self.elite_count, dim=1)
            return_std = returns.std(dim=1, keepdim=True, correction=0) + 1e-6
            weights = ((returns - returns[:, :1]) / (self.temperature * return_std)).softmax(dim=1)[..., None, None]
            elite_sequences = sequences.take_along_dim(elite_indices[..., None, None], dim=1)
            mean = (weights * elite_sequences).sum(dim=1, keepdim=True)
            std = (weights * (elite_sequences - mean).square()).sum(dim=1, keepdim=True).sqrt().clamp(min=self.min_std)
        return decode_actions(mean[:, 0, 0], self.space), MPPIState(mean[:, 0].cpu().numpy(), step_counts + 1)

    def _shift_state(self, state: MPPIState | None, episode_start: np.ndarray | None, batch_size: int) -> MPPIState:
        """:return: the plans without their executed first action; zeros where an episode starts"""
        plans = np.zeros((batch_size, self.max_depth, spaces.flatdim(self.space)), dtype=np.float32)
        if state is None:
            return MPPIState(plans, np.zeros(batch_size, dtype=np.int64))
        is_running = np.ones(batch_size, dtype=bool) if episode_start is None else np.logical_not(episode_start).reshape(-1)
        if state.plans.shape != plans.shape or len(is_running) != batch_size:
            raise ValueError(
                f"Expected plans of shape {plans.shape} in state and {batch_size} entries in episode_start, but got "
                f"{state.plans.shape} and {len(is_running)}. Pass state=None when the number of envs changes."
            )
        plans[is_running, :-1] = state.plans[is_running, 1:]
        return MPPIState(plans, state.step_counts * is_running)

    def _compute_returns(self, latents: th.Tensor, sequences: th.Tensor) -> th.Tensor:
        latents, dynamics = latents.repeat_interleave(self.max_width, dim=0), self.model.dynamics
        bounds, rewards, termination_logits = dynamics.support.get_latent_bounds(latents), [], []
        for actions in sequences.flatten(0, 1).unbind(dim=1):
            prediction = dynamics(latents, actions)
            latents = prediction.latents if bounds is None else prediction.latents.clamp(*bounds)
            rewards.append(prediction.scaled_rewards)
            termination_logits.append(prediction.termination_logits)
        terminations = dynamics.support.compute_termination_probabilities(th.stack(termination_logits))
        weights = (self.gamma * (1 - terminations)).cumprod(dim=0)
        clamped = dynamics.support.clamp_rewards(th.stack(rewards) * self.model.reward_scale)
        returns = clamped[0] + (weights[:-1] * clamped[1:]).sum(dim=0)
        if self.value_function is not None:
            returns += weights[-1] * self.value_function(latents).flatten()
        return returns.view(-1, self.max_width)
