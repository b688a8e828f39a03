from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Figure, TensorBoardOutputFormat

from sb3_lwm.common.serialization import PathLike
from sb3_lwm.common.spaces import Tree, check_supported, map_leaves
from sb3_lwm.common.threads import limit_threads
from sb3_lwm.common.validation import PositiveInt, split_options, validate_arguments
from sb3_lwm.data import Step, Transitions, TransitionStore
from sb3_lwm.imagination.config import ImaginationConfig, get_action_defaults
from sb3_lwm.imagination.exploration import has_reward_signal
from sb3_lwm.imagination.trainer import ImaginationTrainer
from sb3_lwm.sb3.action_sources import REPEAT_PROBABILITY, RandomActions, are_actions_allowed
from sb3_lwm.sb3.adapters import create_adapter
from sb3_lwm.sb3.algorithms import check_algorithm, is_off_policy
from sb3_lwm.sb3.attributes import IMAGINATION
from sb3_lwm.sb3.base_vec_env import build_terminal_info
from sb3_lwm.sb3.callbacks.base import ConfigurableCallback
from sb3_lwm.sb3.callbacks.pretrain import pretraining_transitions
from sb3_lwm.sb3.guarded_actor import GuardedActor
from sb3_lwm.sb3.initial_state import find_policy_modifications
from sb3_lwm.sb3.policy_link import PolicyLink
from sb3_lwm.sb3.state_converter import StateConverter
from sb3_lwm.sb3.steps import check_initial_observations, get_current_step
from sb3_lwm.sb3.suspension import Suspension, end_suspension
from sb3_lwm.training.construction import build_model

# Steps beyond the warm-up without a reward signal
_MAX_UNINFORMATIVE_STEPS = 10_000
_ROUNDS_PER_FIGURE = 10
# Between two calls of ``learn``: the last observations, which a reset replaces, and each env's return so far
_unfinished_episodes: WeakKeyDictionary[BaseAlgorithm, tuple[Tree, np.ndarray]] = WeakKeyDictionary()


class ImaginationCallback(ConfigurableCallback):
    """
    Refits a world model on all real transitions as they arrive, and trains the agent's own policy inside that model.

    The algorithm's own updates are suspended while imagination improves the policy. It then takes over, with its critics
    fitted to imagination's values. The agent's ``imagination`` attribute holds the model, the data and the optimizers, so a
    loaded agent resumes where it was.

    :param max_steps: real steps after which the algorithm takes over at the latest
    :param model_kwargs: for the ``WorldModel``, such as ``n_members`` and ``transition_arch``
    :param transitions: stored steps of this env, or their file, for a new model to start from; by default those of a
        ``PretrainCallback``
    :param options: of ``ImaginationConfig``, above all ``update_ratio`` and ``reward_free``
    """

    @validate_arguments
    def __init__(
        self,
        max_steps: PositiveInt = 50_000,
        model_kwargs: dict[str, Any] | None = None,
        transitions: Transitions | PathLike | None = None,
        verbose: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(verbose)
        self.max_steps = max_steps
        self.transitions = transitions
        self.model_kwargs = model_kwargs or {}
        (self.options,) = split_options(options, ImaginationConfig)
        self._suspension: Suspension | None = None

    def _init_callback(self) -> None:
        check_algorithm(self.model, "ImaginationCallback")
        check_supported(self.model.observation_space, self.model.action_space)
        create_adapter(self.model, "ImaginationCallback")

    def _on_training_start(self) -> None:
        # Not sooner: a PretrainCallback, before or after this one, may yet rebuild the policy
        self.adapter = create_adapter(self.model, "ImaginationCallback")
        self.converter = StateConverter(self.model, self.adapter.actor.extractor)
        self.trainer = self._get_trainer()
        self._suspension, self._guarded_actor = None, GuardedActor(self.adapter, self.trainer)
        last_observations, returns = _unfinished_episodes.pop(self.model, (None, None))
        is_continued = returns is not None and last_observations is self.model._last_obs
        self._episode_returns = np.array(returns) if is_continued else np.zeros(self.training_env.num_envs)
        if self.trainer.stop_reason is not None:
            return
        check_initial_observations(self.training_env, self.model._last_obs, "training")
        self._has_untrained_policy = not (
            self.trainer.n_fitted_steps or self.model._n_updates or find_policy_modifications(self.model)
        )
        self.link = PolicyLink(self.adapter, self.converter, self.trainer)
        if self.trainer.n_fitted_steps:
            self.link.read_actor()
        self.trainer.attach_actor(self.link.actor)
        IMAGINATION.set(self.model, self.trainer)

        self._rng = np.random.default_rng(np.random.randint(2**31))
        self._sample_random_actions = RandomActions(self.training_env, self._rng)
        self._last_step: Step | None = None
        self._round_count = 0
        self._masks = self.converter.get_masks()
        self._observations: Tree = self.model._last_obs
        self._states = self.converter.convert(self._observations, self._masks)
        self.trainer.store.start(self._states)
        self._suspension = Suspension(self.model, self._select_actions)

    def _get_trainer(self) -> ImaginationTrainer:
        stored = IMAGINATION.get(self.model)
        spaces_ = self.converter.state_space, self.model.action_space
        if stored is None:
            model = build_model(*spaces_, "ensemble", self.model_kwargs, None)[0].to(self.model.device)
            defaults = get_action_defaults(self.model.action_space)
            return ImaginationTrainer(model, self._create_store(), ImaginationConfig(**defaults | self.options))
        stored.model.check_spaces(*spaces_)
        changes = [name for name, value in self.model_kwargs.items() if stored.model.options.get(name) != value]
        config = replace(stored.config, **self.options)
        if changes := changes + ["critic_dim"] * (config.critic_dim != stored.config.critic_dim):
            raise ValueError(f"ImaginationCallback cannot change {changes} of an agent that has a world model. Restore them.")
        stored.config = config
        stored.move_to(self.model.device)
        return stored

    def _create_store(self) -> TransitionStore:
        store = TransitionStore(self.converter.state_space, self.model.action_space)
        source = self.transitions
        if source is None and not self.converter.has_masks:
            source = pretraining_transitions.get(self.model)
        if source is not None:
            data = source if isinstance(source, Transitions) else Transitions.load(source)
            self.converter.check_data(data)
            # As one step of many envs: the model trains on single transitions
            store.start(self.converter.convert_stored(data, data.sources))
            states = self.converter.convert_stored(data, data.targets)
            infos: list[dict[str, Any]] = [{}] * len(data)
            for row in data.terminated.nonzero()[0]:
                infos[row] = build_terminal_info(_select_row(states, row), True)
            store.append(Step(data.actions, states, data.rewards, data.terminated, infos))
        return store

    def _select_actions(self) -> np.ndarray:
        if self.trainer.n_fitted_steps:
            return self.link.sample_actions(self.trainer.model.encode(self._states))
        if not self._has_untrained_policy:
            masks = {} if self._masks is None else {"action_masks": self._masks}
            return self.model.predict(self._observations, **masks)[0]  # type: ignore[arg-type]
        actions = self._sample_random_actions(self._states, np.zeros(0), self._masks)
        if self._last_step is not None:
            repeats = (self._rng.random(len(actions)) < REPEAT_PROBABILITY) & ~self._last_step.dones
            if self._masks is not None:
                repeats &= are_actions_allowed(self._last_step.actions, self._masks, self.model.action_space)
            actions[repeats] = self._last_step.actions[repeats]
        return actions

    def _on_rollout_end(self) -> None:
        self._guarded_actor.store_parameters()

    def _on_rollout_start(self) -> None:
        self._guarded_actor.limit_update()
        if self._suspension is None:
            return
        if self.trainer.stop_reason is None:
            self.trainer.stop_reason = self._get_stop_reason()
        if self.trainer.stop_reason is not None:
            self._hand_over()
        else:
            self._suspension.override_next_action()

    def _get_stop_reason(self) -> str | None:
        n_steps = self.trainer.n_real_steps
        if n_steps >= self.max_steps:
            return f"it reached max_steps={self.max_steps:,}"
        if self.trainer.config.reward_free:
            return None
        if self.trainer.is_exploring or not self.trainer.n_fitted_steps:
            has_timed_out = n_steps >= self.trainer.warmup_steps + _MAX_UNINFORMATIVE_STEPS
            return f"{n_steps:,} steps showed next to no difference in reward" if has_timed_out else None
        return self.trainer.progress.get_stop_reason()

    def _hand_over(self) -> None:
        """Between two rollouts, so that an on-policy algorithm's first update has data of one policy."""
        if self.trainer.n_fitted_steps and not self.trainer.is_exploring:
            with limit_threads(self.trainer.model):
                self.link.hand_over()
            self.trainer.start_guard()
        self._end_suspension()
        self.logger.record("imagination/handover_step", self.num_timesteps)
        self.logger.record("imagination/handover_reason", self.trainer.stop_reason, exclude=("stdout", "log"))
        self.logger.info(f"Imagination hands over at step {self.num_timesteps:,}: {self.trainer.stop_reason}.")

    def _on_step(self) -> bool:
        if self._suspension is None:
            if guard := self._guarded_actor.active_guard:
                guard.add_steps(self.training_env.num_envs, self._collect_returns(get_current_step(self)))
            return True
        self._record_step(get_current_step(self))
        # Seeking novelty would undo a trained policy
        may_start = self.trainer.n_fitted_steps or self._has_untrained_policy or self.trainer.config.reward_free
        if self.trainer.is_round_due() and (may_start or has_reward_signal(self.trainer.store)):
            with limit_threads(self.trainer.model):
                self._run_round()
        self._suspension.override_next_action()
        if not is_off_policy(self.model) and self.num_timesteps >= self.model._total_timesteps:
            self._finish_rollout()
            return False
        return True

    def _finish_rollout(self) -> None:
        """Real steps are what imagination saves, so the last rollout ends at the requested number, however long it is."""
        self.model._update_info_buffer(self.locals["infos"], self.locals["dones"])
        self.model._last_obs, self.model._last_episode_starts = self.locals["new_obs"], self.locals["dones"]
        if self.locals["log_interval"] is not None:
            self.model.dump_logs()

    def _collect_returns(self, step: Step) -> list[float]:
        """:return: those of the episodes that this step ends"""
        self._episode_returns += step.rewards
        returns = self._episode_returns[step.dones].tolist()
        self._episode_returns[step.dones] = 0
        return returns

    def _record_step(self, step: Step) -> None:
        infos, previous_masks, self._masks = list(step.infos), self._masks, self.converter.get_masks()
        self._observations, self._states = step.observations, self.converter.convert(step.observations, self._masks)
        for episode_return in self._collect_returns(step):
            self.trainer.progress.add_episode(episode_return, len(self.trainer.store))
        if len(ended := step.dones.nonzero()[0]):
            # The env has been reset, so the mask of the last state is lost
            finals = self.converter.convert(
                step.get_terminal_observations(), None if previous_masks is None else previous_masks[ended]
            )
            for row, env in enumerate(ended):
                infos[env] = infos[env] | {"terminal_observation": _select_row(finals, row)}
        self._last_step = step._replace(actions=step.actions.copy(), observations=self._states, infos=infos)
        self.trainer.store.append(self._last_step)

    def _run_round(self) -> None:
        is_first, gamma = not self.trainer.n_fitted_steps, self.adapter.algorithm.gamma
        metrics = {} if is_first else self.trainer.evaluate_model(gamma)
        if not is_first and self._round_count % _ROUNDS_PER_FIGURE == 0:
            self._record_figures()
        self._round_count += 1
        with th.enable_grad():
            metrics |= self.trainer.refit_model()
            self.link.update_scaling()
            if is_first and not self._has_untrained_policy:
                self.link.read_actor()
            metrics |= self.trainer.train_policy(gamma, self._has_untrained_policy if is_first else self.trainer.is_exploring)
        self.link.write_actor()
        for name, value in metrics.items():
            self.logger.record_mean(f"imagination/{name}", value)

    def _record_figures(self) -> None:
        """Plot the model's rollouts on the transitions that it has not been fitted on."""
        if not any(isinstance(output, TensorBoardOutputFormat) for output in self.logger.output_formats):
            return
        # Matplotlib is slow to import
        from sb3_lwm.imagination.plots import plot_returns, plot_rollout

        model, store = self.trainer.model, self.trainer.store
        steps = np.arange(self.trainer.n_fitted_steps, len(store))
        figures = {
            "rollout": plot_rollout(model, store, steps),
            "returns": plot_returns(model, store, steps, self.trainer.horizon),
        }
        for name, figure in figures.items():
            self.logger.record(f"imagination/{name}", Figure(figure, close=False), exclude=("stdout", "log", "json", "csv"))

    def _on_training_end(self) -> None:
        self._end_suspension()
        # The Zoo also calls this when training failed to start
        if hasattr(self, "_episode_returns"):
            self._guarded_actor.limit_update()
            _unfinished_episodes[self.model] = self.model._last_obs, self._episode_returns

    def _end_suspension(self) -> None:
        end_suspension(self.model)
        self._suspension = None


def _select_row(batch: Tree, row: int) -> Tree:
    return map_leaves(lambda leaf: leaf[row], batch)


def end_stale_suspension(algorithm: BaseAlgorithm, callbacks: list[BaseCallback]) -> None:
    """An exception in an earlier ``learn`` skipped ``_on_training_end``."""
    end_suspension(algorithm)
    if sum(isinstance(callback, ImaginationCallback) for callback in callbacks) > 1:
        raise ValueError("An agent takes one ImaginationCallback, but got several.")
