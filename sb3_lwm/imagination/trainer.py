"""The state of learning in imagination, and one round of it."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_lwm.common import serialization
from sb3_lwm.common.actions import encode_actions
from sb3_lwm.data import TransitionStore
from sb3_lwm.imagination.actor import Actor
from sb3_lwm.imagination.actor_critic import ActorCritic
from sb3_lwm.imagination.config import ImaginationConfig
from sb3_lwm.imagination.evaluation import compute_model_metrics
from sb3_lwm.imagination.exploration import compute_novelty_weight
from sb3_lwm.imagination.guard import UpdateGuard
from sb3_lwm.imagination.progress import Progress
from sb3_lwm.imagination.task import ImaginedTask
from sb3_lwm.models import WorldModel
from sb3_lwm.models.ensemble import EnsembleDynamics
from sb3_lwm.objectives import Ensemble
from sb3_lwm.training.learner import Learner

_KIND = "imagination state"
# The first round starts from untrained networks
_FIRST_ROUND_FACTOR = 4
# Of the env's reward, beside the full weight of novelty
_MIN_REWARD_WEIGHT = 0.05
# The weight of a start state, relative to the previous step of its episode
_EARLY_STEP_DECAY = 0.9
# The newest steps, by which a policy is judged too cautious, and the limit of their rewards' relative standard deviation
_CAUTION_WINDOW_STEPS, _MAX_IDLE_REWARD_STD = 500, 0.6
# Factors of ``horizon_scale`` per round while the policy is too cautious and while it is not, and its minimum
_HORIZON_SHRINKAGE, _HORIZON_RECOVERY, _MIN_HORIZON_SCALE = 0.75, 1.06, 0.15


class ImaginationTrainer:
    """
    An agent's ``imagination`` attribute: the world model, all real transitions, the critic and the optimizers.

    :param model: with ``EnsembleDynamics``
    :param store: grows as the agent steps
    """

    def __init__(self, model: WorldModel, store: TransitionStore, config: ImaginationConfig) -> None:
        self.model, self.store, self.config = model.set_trainable(False), store, config
        self.objective = Ensemble(model)
        self.learner = Learner(model, self.objective, seed=np.random.randint(2**31))
        self.progress = Progress()
        # Transitions that the last round had
        self.n_fitted_steps = 0
        # Those that the agent did not collect
        self.n_initial_steps = len(store)
        self.stop_reason: str | None = None
        # From the hand-over on
        self.guard: UpdateGuard | None = None
        # Of the last round, from 0 to 1
        self.novelty_weight = 0.0
        # Multiplies the discount horizon where episodes terminate
        self.horizon_scale = 1.0
        self._actor_critic: ActorCritic | None = None
        self._stored_actor_critic: dict[str, np.ndarray] = {}
        self._rng = self.learner.rng

    @property
    def dynamics(self) -> EnsembleDynamics:
        assert isinstance(self.model.dynamics, EnsembleDynamics)
        return self.model.dynamics

    @property
    def actor_critic(self) -> ActorCritic:
        assert self._actor_critic is not None
        return self._actor_critic

    def move_to(self, device: th.device) -> None:
        self.model.to(device)
        # Loading puts the optimizer's state on the device of the parameters
        self.learner.load_state_dict(self.learner.state_dict())

    def attach_actor(self, actor: Actor) -> None:
        """The critic and the optimizer continue from where they were with the last actor."""
        stored = self._get_actor_critic_arrays()
        self._create_actor_critic(actor)
        if stored:
            self.actor_critic.load_arrays(stored)

    def _create_actor_critic(self, actor: Actor) -> None:
        self._actor_critic = ActorCritic(actor, self.model.latent_shape[0], self.config).to(self.model.device)

    def _get_actor_critic_arrays(self) -> dict[str, np.ndarray]:
        return self._stored_actor_critic if self._actor_critic is None else self._actor_critic.get_arrays()

    @property
    def n_real_steps(self) -> int:
        return len(self.store) - self.n_initial_steps

    @property
    def warmup_steps(self) -> int:
        n_inputs = self.model.latent_shape[0] + spaces.flatdim(self.model.action_space)
        return self.config.warmup_steps or min(max(50 * n_inputs, 200), 2000)

    @property
    def is_exploring(self) -> bool:
        return self.novelty_weight > 0

    @property
    def has_terminations(self) -> bool:
        return bool(self.dynamics.termination_rate > 0)

    @property
    def horizon(self) -> int:
        return self.config.horizon or (12 if self.has_terminations else 8)

    def is_round_due(self) -> bool:
        if self.n_fitted_steps:
            interval = min(max(self.n_fitted_steps // 12, self.warmup_steps // 4, 1), self.config.max_round_steps)
            return len(self.store) >= self.n_fitted_steps + interval
        return len(self.store) >= self.warmup_steps

    def evaluate_model(self, gamma: float) -> dict[str, float]:
        """Measure the model on the transitions that arrived since the last round."""
        steps = np.arange(self.n_fitted_steps, len(self.store))
        batch = self.store.get_batch(self._rng.permutation(steps)[:256], self.horizon, self.model.device)
        metrics = compute_model_metrics(self.model, batch, gamma)
        self.progress.add_explained_variance(metrics["explained_variance"])
        return metrics

    def _count_updates(self, n_updates: int, is_first_round: bool) -> int:
        return math.ceil(n_updates * self.config.update_ratio * (_FIRST_ROUND_FACTOR if is_first_round else 1))

    def _get_step_pool(self) -> np.ndarray:
        """:return: indices of transitions, in which the newest are repeated"""
        steps, fraction = np.arange(len(self.store)), self.config.recent_fraction
        recent = steps[-max(len(steps) // 8, 1) :]
        return np.concatenate([steps, np.resize(recent, round(len(steps) * fraction / (1 - fraction)))])

    def refit_model(self) -> dict[str, float]:
        pool = self.objective.prepare_training(self.model, self.store, self._get_step_pool(), self._rng)
        n_updates, batch_size = (
            self._count_updates(self.config.model_updates, not self.n_fitted_steps),
            self.objective.get_default_batch_size(self.model),
        )
        self.model.set_trainable(True)
        for update in range(n_updates):
            self.learner.set_learning_rate(self.learner.config.learning_rate * _compute_decay(update, n_updates))
            losses = self.learner.update(self.learner.sample_batch(self.store, batch_size, pool))
        self.model.set_trainable(False)
        return losses

    def _sample_steps(self, size: int) -> np.ndarray:
        return self._rng.choice(self._get_step_pool(), size)

    def _get_states(self, steps: np.ndarray) -> th.Tensor:
        return self.model.encode(self.store.observations(self.store.sources[steps]))

    def sample_states(self, size: int) -> th.Tensor:
        return self._get_states(self._sample_steps(size))

    def _sample_start_states(self, size: int) -> th.Tensor:
        """
        Two kinds of rare states get extra weight: those with a high reward, which a policy that settles for less would forget,
        and the first ones of episodes, on which every return depends.
        """
        steps, rewards = self._sample_steps(size), self.store.rewards.astype(float)
        for weights in ((rewards - rewards.mean()).clip(min=0) ** 2, _EARLY_STEP_DECAY**self.store.timesteps):
            if weights.any():
                is_replaced = self._rng.random(size) < self.config.rare_start_fraction
                steps[is_replaced] = self._rng.choice(len(weights), is_replaced.sum(), p=weights / weights.sum())
        return self._get_states(steps)

    def _update_horizon_scale(self) -> None:
        """
        A policy that never terminates and earns a steady reward below the data's mean is in a local optimum, such as standing
        still. A shorter horizon makes it risk terminations, and so collect the data from which to learn a faster behavior.
        """
        rewards, recent = self.store.rewards, slice(-_CAUTION_WINDOW_STEPS, None)
        is_idle = rewards[recent].mean() < rewards.mean() and rewards[recent].std() < _MAX_IDLE_REWARD_STD * rewards.std()
        is_too_cautious = is_idle and not self.store.terminated[recent].any()
        factor = _HORIZON_SHRINKAGE if is_too_cautious and self.has_terminations else _HORIZON_RECOVERY
        self.horizon_scale = min(max(self.horizon_scale * factor, _MIN_HORIZON_SCALE), 1.0)

    def _create_task(self, gamma: float) -> ImaginedTask:
        config, steps = self.config, self._sample_steps(512)
        actions = encode_actions(th.as_tensor(self.store.actions[steps], device=self.model.device), self.model.action_space)
        horizon_factor = config.terminal_horizon_factor ** min(len(self.store) / config.horizon_ramp_steps, 1)
        return ImaginedTask(
            self.dynamics,
            self.horizon,
            max(1 - (1 - gamma) / (horizon_factor * self.horizon_scale), gamma / 2) if self.has_terminations else gamma,
            config.termination_sharpness,
            config.max_action_cost,
            config.disagreement_penalty,
            self.dynamics.compute_disagreement(self._get_states(steps), actions).sqrt().mean().item(),
            self.novelty_weight,
            0.0 if config.reward_free else 1 - (1 - _MIN_REWARD_WEIGHT) * self.novelty_weight,
        )

    def train_policy(self, gamma: float, may_explore: bool = False) -> dict[str, float]:
        """
        End the round by updating the actor and the critic, under the agent's ``gamma``.

        :param may_explore: reward novelty while the env's reward is still unknown
        """
        was_exploring = self.is_exploring
        if self.config.reward_free:
            self.novelty_weight = 1.0
        else:
            self.novelty_weight = compute_novelty_weight(self.store) if may_explore else 0.0
        if isinstance(self.model.action_space, spaces.Box):
            self._update_horizon_scale()
        task, is_new_task = self._create_task(gamma), not self.n_fitted_steps or was_exploring != self.is_exploring
        if is_new_task:
            self._create_actor_critic(self.actor_critic.actor)
            self.actor_critic.critic.value_std = 3 * task.reward_scale
            self.progress = Progress(window_start=len(self.store), best_step=len(self.store))
        self._update_actor_critic(
            task, self._count_updates(self.config.policy_updates, is_new_task), self.config.learning_rate
        )
        self.n_fitted_steps = len(self.store)
        return {"value": self.actor_critic.critic.value_mean.item(), "novelty_weight": self.novelty_weight}

    def evaluate_policy(self, gamma: float) -> ImaginedTask:
        """Make the critic estimate the returns that the agent's algorithm does. :return: that task"""
        task = replace(
            self._create_task(gamma), gamma=gamma, termination_sharpness=1.0, max_action_cost=0.0, disagreement_penalty=0.0
        )
        self._update_actor_critic(task, math.ceil(self.config.handover_updates / 3), actor_learning_rate=0.0)
        return task

    def start_guard(self) -> None:
        """A policy from a model that cannot predict the env is not worth slowing the algorithm for."""
        duration = round(self.config.guard_ratio * self.n_real_steps)
        if duration and self.progress.first_return is not None and not self.progress.has_poor_model:
            self.guard = UpdateGuard(self.progress.first_return, duration)

    def _update_actor_critic(self, task: ImaginedTask, n_updates: int, actor_learning_rate: float) -> None:
        for update, states in enumerate(self._sample_start_states(n_updates * self.actor_critic.n_rollouts).chunk(n_updates)):
            self.actor_critic.update(task, states, actor_learning_rate * _compute_decay(update, n_updates))

    def __reduce__(self) -> tuple[Callable[..., ImaginationTrainer], tuple[Any, ...]]:
        header = {
            "config": asdict(self.config),
            "progress": asdict(self.progress),
            "n_fitted_steps": self.n_fitted_steps,
            "n_initial_steps": self.n_initial_steps,
            "novelty_weight": self.novelty_weight,
            "horizon_scale": self.horizon_scale,
            "stop_reason": self.stop_reason,
        }
        arrays = serialization.add_key_prefix("learner", self.learner.state_dict())
        arrays |= serialization.add_key_prefix("actor_critic", self._get_actor_critic_arrays())
        if self.guard is not None:
            header["guard"] = vars(self.guard) | {"accepted": None}
            arrays |= {} if self.guard.accepted is None else {"accepted_actor": self.guard.accepted.numpy(force=True)}
        return _unpickle, (serialization.Contents(_KIND, header, arrays).to_bytes(), self.model, self.store)


def _compute_decay(update: int, n_updates: int) -> float:
    """:return: a factor of the learning rate. It decays within a round, whose last weights are then free of gradient noise."""
    return min(1.5, 3.1 - 3 * update / n_updates)


def _unpickle(data: bytes, model: WorldModel, store: TransitionStore) -> ImaginationTrainer:
    """Agent zips name this function."""
    _, header, arrays = serialization.read_contents(data, _KIND)
    trainer = ImaginationTrainer(model, store, ImaginationConfig(**header["config"]))
    trainer.progress = Progress(**header["progress"])
    trainer.n_fitted_steps, trainer.n_initial_steps = header["n_fitted_steps"], header["n_initial_steps"]
    trainer.novelty_weight, trainer.stop_reason = header["novelty_weight"], header["stop_reason"]
    trainer.horizon_scale = header["horizon_scale"]
    if "guard" in header:
        trainer.guard = UpdateGuard(**header["guard"])
        trainer.guard.accepted = th.tensor(arrays["accepted_actor"]) if "accepted_actor" in arrays else None
    trainer.learner.load_state_dict(serialization.select_by_prefix("learner", arrays))
    trainer._stored_actor_critic = serialization.select_by_prefix("actor_critic", arrays)
    return trainer
