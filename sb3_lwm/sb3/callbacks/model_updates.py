from dataclasses import replace
from typing import ClassVar, NamedTuple
from weakref import WeakKeyDictionary

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_lwm.common.rng import preserve_rng_state
from sb3_lwm.common.spaces import Tree
from sb3_lwm.data import Step, TransitionStore
from sb3_lwm.sb3.callbacks.fine_tuning import FineTuningCallback
from sb3_lwm.sb3.extractor import WorldModelExtractor
from sb3_lwm.training.construction import resume_training
from sb3_lwm.training.learner import Learner


class _PausedRecording(NamedTuple):
    store: TransitionStore
    num_timesteps: int
    observations: Tree


# Transitions that await ``model_updates`` between two calls of ``learn``; too large to be saved with the agent
_paused_recordings: WeakKeyDictionary[BaseAlgorithm, _PausedRecording] = WeakKeyDictionary()


class ModelUpdateCallback(FineTuningCallback):
    """Fine-tuning that also takes the extractors' ``model_updates``, on the agent's most recent transitions."""

    # The number of agent steps that ``model_updates`` refers to
    update_interval: ClassVar[int] = 2048
    # Relative to pretraining, so that the features change no faster than the policy can adapt
    learning_rate_scale: ClassVar[float] = 0.1

    def __init__(self, extractors: dict[str, WorldModelExtractor]) -> None:
        super().__init__(extractors)
        self.learners: dict[str, Learner] = {}
        # The steps since the last updates; None during the warm-up
        self.store: TransitionStore | None = None
        # Whether the envs were reset since the store's last step
        self.is_recording_interrupted = False

    def _init_callback(self) -> None:
        super()._init_callback()
        self.learners = {
            name: self._create_learner(name, extractor)
            for name, extractor in self.optimized_extractors.items()
            if extractor.model_updates
        }
        if paused := _paused_recordings.pop(self.model, None):
            self.store = paused.store
            is_continued = paused.num_timesteps == self.model.num_timesteps and paused.observations is self.model._last_obs
            self.is_recording_interrupted = not is_continued

    def _create_learner(self, name: str, extractor: WorldModelExtractor) -> Learner:
        extractor.world_model.check_spaces(self.model.observation_space)
        with preserve_rng_state(self.model.device):
            model, objective = resume_training(self.state["models"].get(name, extractor.world_model))
        model.encoder = extractor.encoder
        self.state["models"][name] = model.to(self.model.device)
        config = objective.optimizer_config
        config = replace(config, learning_rate=self.learning_rate_scale * config.learning_rate)
        learner = Learner(model, objective.to(self.model.device), config)
        learner.load_state_dict(self.state["optimizer_states"].get(name, {}))
        return learner

    def _count_pending_steps(self) -> int:
        return self.state["steps"] - self.state["updated_steps"]

    def _on_rollout_start(self) -> None:
        super()._on_rollout_start()
        # Between the agent's update and its next rollout, so that on-policy data stays on-policy
        if self.store is not None and (self.is_recording_interrupted or self._count_pending_steps() >= self.update_interval):
            self._update_models(self.store)
        if self.store is None and any(self.state["steps"] >= self.extractors[name].warmup_steps for name in self.learners):
            self.state.setdefault("updated_steps", self.state["steps"])
            model = next(iter(self.learners.values())).model
            self.store = TransitionStore(model.observation_space, model.action_space)
            self.store.start(self.model._last_obs)

    def _record_step(self, step: Step) -> None:
        if self.store is not None:
            self.store.append(step)

    def _on_training_end(self) -> None:
        super()._on_training_end()
        if self.store is None:
            return
        # Pending steps that the store lacks precede a load, so another save and load may follow and discard the store
        if self._count_pending_steps() > max(len(self.store), self.update_interval - 1):
            self._update_models(self.store)
        else:
            _paused_recordings[self.model] = _PausedRecording(self.store, self.model.num_timesteps, self.model._last_obs)

    def _update_models(self, store: TransitionStore) -> None:
        self.store, self.is_recording_interrupted = None, False
        if not len(store):
            return
        step_range = self.state["updated_steps"], self.state["steps"]
        self.state["updated_steps"] = self.state["steps"]
        for name, learner in self.learners.items():
            extractor, batch_size = self.extractors[name], learner.objective.get_default_batch_size(learner.model)
            # Counted from the end of the warm-up, so that no fraction of an update is lost
            start, stop = (
                max(steps - extractor.warmup_steps, 0) * extractor.model_updates // self.update_interval
                for steps in step_range
            )
            # Seeded by the step count, so that a resumed run does not repeat earlier draws
            learner.set_seed(None if self.model.seed is None else [self.model.seed, self.state["steps"]])
            learner.model.train()
            for _ in range(start, stop):
                for stage in learner.objective.stages:
                    for metric, value in learner.update(learner.sample_batch(store, batch_size), stage).items():
                        self.logger.record_mean(f"world_model/{metric}", value)
            learner.model.eval()
            learner.store_objective()
            self.state["optimizer_states"][name] = learner.state_dict()
