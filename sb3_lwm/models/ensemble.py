"""Stochastic ensemble dynamics, after PETS (Chua et al., https://arxiv.org/abs/1805.12114)."""

import math
from collections.abc import Sequence

import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_lwm.common.validation import PositiveInt
from sb3_lwm.models.categorical import CategoricalFeatures
from sb3_lwm.models.dynamics import LEARNED_TERMINATION_THRESHOLD, Dynamics, LatentSpec, Prediction
from sb3_lwm.models.ensemble_mlp import EnsembleMLP

# The linear model's memory grows with the square of it
_MAX_STATE_DIM = 4096
_MIN_LOG_STD, _MAX_LOG_STD = -5.0, 1.0
# Most steps do not terminate
_TERMINATION_PRIOR_LOGIT = -4.0
# The logit of a discrete feature that the linear model is sure of
_LINEAR_LOGIT = 3.0
# A value that the data reaches this often is a limit of the env, such as an empty stock
_MIN_LIMIT_COUNT = 3
# The noise on T's training inputs, relative to T's mean error, and its limit in units of the linear model's residual
_INPUT_NOISE_RATIO, _MAX_INPUT_NOISE = 1.5, 0.3
_ERROR_MOMENTUM = 0.02
# Unpredictable features together have the variance of at most this many standardized ones
_MAX_NOISE_VARIANCE = 4


class EnsembleDynamics(Dynamics):
    """
    T is a linear model plus each member's distribution of its residual: Gaussian for continuous features, and categorical
    for one-hots and bits. R and D also read the next state, of which most rewards and terminations are simple functions.

    :param n_members: of the ensemble
    :param transition_arch: hidden layers of T
    :param reward_arch: hidden layers of the network that is R and D
    """

    termination_threshold = LEARNED_TERMINATION_THRESHOLD
    state_mean: th.Tensor
    state_scale: th.Tensor
    state_bounds: th.Tensor
    linear_weight: th.Tensor
    linear_bias: th.Tensor
    residual_scale: th.Tensor
    feature_weights: th.Tensor
    mean_error: th.Tensor
    reward_mean: th.Tensor
    reward_std: th.Tensor
    reward_bounds: th.Tensor
    termination_rate: th.Tensor

    def __init__(
        self,
        latent_spec: LatentSpec,
        action_space: spaces.Space,
        n_members: PositiveInt = 3,
        transition_arch: Sequence[PositiveInt] = (192, 192, 192),
        reward_arch: Sequence[PositiveInt] = (64, 64),
    ) -> None:
        super().__init__()
        (state_dim,) = latent_spec.shape
        if state_dim > _MAX_STATE_DIM:
            raise ValueError(
                f"The ensemble dynamics take up to {_MAX_STATE_DIM:,} features, but the latent has {state_dim:,}. For images, "
                "pretrain an encoder with another objective."
            )
        input_dim = state_dim + spaces.flatdim(action_space)
        self.n_members = n_members
        self.transition_network = EnsembleMLP(n_members, [input_dim, *transition_arch, 2 * state_dim])
        self.outcome_network = EnsembleMLP(n_members, [input_dim + state_dim, *reward_arch, 2])
        self.categorical = CategoricalFeatures(latent_spec.group_sizes)
        shapes = dict.fromkeys(
            ("state_mean", "state_scale", "linear_bias", "residual_scale", "feature_weights", "mean_error"), latent_spec.shape
        )
        shapes |= dict.fromkeys(("reward_mean", "reward_std", "termination_rate"), ())
        shapes |= {"state_bounds": (2, state_dim), "reward_bounds": (2,), "linear_weight": (input_dim, state_dim)}
        for name, shape in shapes.items():
            self.register_buffer(name, th.ones(shape) if name.endswith(("scale", "std", "weights")) else th.zeros(shape))

    def fit_statistics(
        self, states: th.Tensor, actions: th.Tensor, rewards: th.Tensor, terminated: th.Tensor, next_states: th.Tensor
    ) -> None:
        """Fit all that needs no gradients: the scaling, the plausible ranges and the linear model."""
        all_states = th.cat([states, next_states])
        self.state_mean, self.state_scale = all_states.mean(dim=0), _compute_scale(all_states)
        bounds = _compute_bounds(next_states, self.state_scale)
        self.state_bounds = th.stack(th.cat([bounds, states]).aminmax(dim=0))
        self.categorical.detect_bits(all_states)

        inputs = F.pad(th.cat([self.standardize(states), actions], dim=1), (0, 1), value=1.0)
        # In float64, so on the CPU: the frames of a stack are nearly collinear
        design, changes = inputs.cpu().double(), (next_states - states).cpu().double()
        gram = design.T @ design + 1e-4 * len(design) * th.eye(design.shape[1])
        solution = th.linalg.solve(gram, design.T @ changes).float().to(states.device)
        self.linear_weight, self.linear_bias = solution[:-1], solution[-1]
        residuals = next_states - states - inputs @ solution
        self.residual_scale = _compute_scale(residuals, 0.0).clamp(1e-3 * self.state_scale, 2 * self.state_scale)
        self._attenuate_unpredictable_features()

        # Constant rewards have no spread, and then their size is the unit
        self.reward_mean = rewards.mean()
        self.reward_std = th.maximum(rewards.std(correction=0), 0.1 * rewards.abs().mean()).clamp(min=1e-12)
        low, high = _compute_bounds(rewards, rewards.std(correction=0))
        self.reward_bounds = th.stack(
            [low.clamp(min=0) if rewards.min() >= 0 else low, high.clamp(max=0) if rewards.max() <= 0 else high]
        )
        self.termination_rate = terminated.float().mean()

    def _attenuate_unpredictable_features(self) -> None:
        """Many of them, such as contact forces, would otherwise dominate the inputs of all networks, and T's loss."""
        is_noise = ((self.residual_scale / self.state_scale - 0.75) / 0.2).clamp(0, 1) * ~self.categorical.is_discrete
        divisors = 1 + is_noise * ((is_noise.sum() / _MAX_NOISE_VARIANCE).sqrt().clamp(min=1) - 1)
        self.state_scale, self.feature_weights = self.state_scale * divisors, 1 / divisors
        self.linear_weight[: len(divisors)] *= divisors[:, None]

    def standardize(self, states: th.Tensor) -> th.Tensor:
        return (states - self.state_mean) / self.state_scale

    def _predict_linear(self, states: th.Tensor, inputs: th.Tensor) -> th.Tensor:
        return states + F.linear(inputs, self.linear_weight.T, self.linear_bias)

    def _build_outcome_inputs(self, states: th.Tensor, actions: th.Tensor, next_states: th.Tensor) -> th.Tensor:
        return th.cat([self.standardize(states), actions, self.standardize(next_states)], dim=-1)

    def compute_losses(
        self,
        states: th.Tensor,
        actions: th.Tensor,
        rewards: th.Tensor,
        terminated: th.Tensor,
        next_states: th.Tensor,
        termination_log_odds: float,
        generator: th.Generator | None,
    ) -> dict[str, th.Tensor]:
        """
        Each argument has a batch for each member along its first axis.

        :param termination_log_odds: the log of the factor by which the batches oversample terminations
        """
        # T learns to undo this noise, so its errors decay in a rollout (Sanchez-Gonzalez et al., https://arxiv.org/abs/2002.09405)
        noise = th.randn_like(states, generator=generator) * th.rand_like(states[..., :1], generator=generator)
        noise_scale = (_INPUT_NOISE_RATIO * self.mean_error).clamp(max=_MAX_INPUT_NOISE) * self.residual_scale
        noisy_states = states + noise_scale * ~self.categorical.is_discrete * noise
        inputs = th.cat([self.standardize(noisy_states), actions], dim=-1)
        means, raw_log_stds = self.transition_network(inputs).chunk(2, dim=-1)
        linear, log_stds = self._predict_linear(noisy_states, inputs), _bound_log_stds(raw_log_stds)
        errors = (next_states - linear) / self.residual_scale - means
        if errors.requires_grad:
            self.mean_error.lerp_(errors.detach().abs().mean(dim=(0, 1)), _ERROR_MOMENTUM)
        # beta-NLL with beta = 0.5 (Seitzer et al., https://arxiv.org/abs/2203.09168)
        transition = ((errors * (-log_stds).exp()).square() / 2 + log_stds) * log_stds.detach().exp()
        if self.categorical.is_discrete.any():
            cross_entropy = self.categorical.compute_cross_entropy(_compute_logits(linear, means), next_states)
            transition = th.where(self.categorical.is_discrete, cross_entropy, transition)
        predicted_rewards, logits = self.outcome_network(self._build_outcome_inputs(states, actions, next_states)).unbind(-1)
        logits = logits + (_TERMINATION_PRIOR_LOGIT + termination_log_odds)
        return {
            "transition": (transition * self.feature_weights).mean(),
            "reward": F.mse_loss(predicted_rewards, (rewards - self.reward_mean) / self.reward_std),
            "termination": F.binary_cross_entropy_with_logits(logits, terminated.float()),
        }

    def _build_states(self, linear: th.Tensor, outputs: th.Tensor, noise_shape: tuple[int, ...] | None) -> th.Tensor:
        residuals = means = outputs[..., : linear.shape[-1]]
        if noise_shape is not None:
            stds = _bound_log_stds(outputs.detach()[..., linear.shape[-1] :]).exp()
            residuals = th.addcmul(means, stds, th.randn(noise_shape, device=means.device))
        states = th.addcmul(linear, self.residual_scale, residuals).clamp(*self.state_bounds)
        if not self.categorical.is_discrete.any():
            return states
        noise = None if noise_shape is None else th.rand(noise_shape, device=means.device)
        return th.where(self.categorical.is_discrete, self.categorical.select(_compute_logits(linear, means), noise), states)

    def predict_next(self, latents: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """:return: the members' mean, and the most likely value of each discrete feature"""
        inputs = th.cat([self.standardize(latents), actions], dim=-1)
        return self._build_states(
            self._predict_linear(latents, inputs), self.transition_network.forward_all(inputs).mean(0), None
        )

    def sample_next(self, latents: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """
        Sample each row from a random member.

        :param latents: (batch, features), or (batch, alternatives, features) for alternatives that share member and noise
        """
        inputs = th.cat([self.standardize(latents), actions], dim=-1)
        size, offset = len(inputs), int(th.randint(len(inputs), ()))
        rows = th.arange(offset, offset + math.ceil(size / self.n_members) * self.n_members, device=inputs.device) % size
        outputs = self.transition_network(inputs.index_select(0, rows).view(self.n_members, -1, inputs.shape[-1]))
        outputs = outputs.view(len(rows), *inputs.shape[1:-1], -1)[:size].roll(offset, 0)
        noise_shape = (size, *[1] * (latents.ndim - 2), latents.shape[-1])
        return self._build_states(self._predict_linear(latents, inputs), outputs, noise_shape)

    def predict_outcome(self, states: th.Tensor, actions: th.Tensor, next_states: th.Tensor) -> Prediction:
        """R and D. The reward is lowered by the members' mean deviation, so that their disagreement is never rewarded."""
        rewards, logits = self.outcome_network.forward_all(self._build_outcome_inputs(states, actions, next_states)).unbind(-1)
        mean = rewards.mean(dim=0)
        rewards = (mean - (rewards - mean).abs().mean(dim=0)) * self.reward_std + self.reward_mean
        logits = th.where(self.termination_rate > 0, logits.mean(dim=0) + _TERMINATION_PRIOR_LOGIT, -30.0)
        return Prediction(next_states, rewards.clamp(*self.reward_bounds), logits)

    def forward(self, latents: th.Tensor, actions: th.Tensor) -> Prediction:
        return self.predict_outcome(latents, actions, self.predict_next(latents, actions))

    def sample(self, latents: th.Tensor, actions: th.Tensor) -> Prediction:
        return self.predict_outcome(latents, actions, self.sample_next(latents, actions))

    def compute_disagreement(self, states: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """:return: the variance of the members' means, in units of the linear model's residual"""
        means = self.transition_network.forward_all(th.cat([self.standardize(states), actions], dim=-1)).chunk(2, dim=-1)[0]
        return (means - means.mean(dim=0)).square().mean(dim=(0, -1))


def _compute_scale(values: th.Tensor, constant_scale: float = 1.0) -> th.Tensor:
    """:return: the standard deviation, but enough that no rare value is magnified"""
    low, high = values.aminmax(dim=0)
    scale = th.maximum(values.std(dim=0, correction=0), (high - low) / 12)
    return th.where(scale > 1e-6 * values.abs().amax(dim=0), scale, constant_scale)


def _compute_bounds(values: th.Tensor, margin: th.Tensor) -> th.Tensor:
    """:return: the range of the values, widened by ``margin`` on each side that is no limit of the env"""
    low, high = values.aminmax(dim=0)
    is_open_below, is_open_above = (
        ((values - extreme).abs() <= 1e-5 * margin).sum(dim=0) < _MIN_LIMIT_COUNT for extreme in (low, high)
    )
    return th.stack([low - margin * is_open_below, high + margin * is_open_above])


def _bound_log_stds(raw: th.Tensor) -> th.Tensor:
    return _MIN_LOG_STD + F.softplus(_MAX_LOG_STD - _MIN_LOG_STD - F.softplus(_MAX_LOG_STD + 1 - raw))


def _compute_logits(linear: th.Tensor, outputs: th.Tensor) -> th.Tensor:
    return _LINEAR_LOGIT * (2 * linear - 1 + outputs)
