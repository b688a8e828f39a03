from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from stable_baselines3.common.type_aliases import Schedule

from sb3_lwm.common.serialization import PathLike
from sb3_lwm.common.validation import PositiveFloat, PositiveInt, parse_schedule, validate_arguments
from sb3_lwm.curiosity import Curiosity
from sb3_lwm.curiosity.config import CuriosityConfig
from sb3_lwm.curiosity.module import BonusChoice
from sb3_lwm.data import Batch
from sb3_lwm.models import WorldModel
from sb3_lwm.sb3.algorithms import apply_pretraining_normalization, check_algorithm, is_off_policy
from sb3_lwm.sb3.attributes import CURIOSITY
from sb3_lwm.sb3.callbacks.base import ConfigurableCallback
from sb3_lwm.sb3.extractor import get_extractors
from sb3_lwm.sb3.replay_augmenter import ReplayRewardAugmenter
from sb3_lwm.sb3.reward_augmenters import RolloutRewardAugmenter
from sb3_lwm.sb3.steps import check_initial_observations, get_current_step

_MAX_FORGONE_STEPS = 100
# The initial default ``scale``, as a fraction of the range of the env's rewards
_RELATIVE_SCALE = 0.004


class CuriosityCallback(ConfigurableCallback):
    """
    Adds an intrinsic reward to the rewards that the agent trains on. Monitors and evaluation do not include it.

    The module is the agent's ``curiosity`` attribute, so it is saved and resumed with the agent. ``bonus``,
    ``world_model``, ``model_kwargs`` and ``bonus_kwargs`` define it, so they cannot change on resume.

    :param bonus: a key of ``BONUSES`` or a subclass of ``Bonus``, or a list of them
    :param scale: the typical intrinsic reward per step, in the units of the agent's rewards: a number, ``lin_0.01`` for
        a linear decay, or a function of the progress remaining, whose negative values count as 0. By default it
        decays linearly from 0.4% of the range of the rewards seen so far, or from 0.004 while those are all equal.
    :param cap: the maximum intrinsic reward, as a multiple of ``scale``
    :param center: subtract each batch's mean intrinsic reward. This removes the incentive to prolong an episode. A
        termination without a reward is charged the mean intrinsic return that it forgoes, which removes that to shorten it.
    :param combine: how several bonuses are combined
    :param world_model: a pretrained model or its file, which initializes the encoder and the forward model. True takes
        the one that the agent's extractor is built on, as after a ``PretrainCallback``.
    :param model_kwargs: otherwise, options of a new ``WorldModel``
    :param bonus_kwargs: options of the bonuses, and of the ``Inverse`` objective that trains the encoder
    :param learning_rate: of the module; by default 0.001, or that of the agent's module
    :param batch_size: transitions per update of the module, by default 512. Off-policy it trains on the agent's batches.
    """

    curiosity: Curiosity
    augmenter: RolloutRewardAugmenter | ReplayRewardAugmenter
    _rollout_start_timesteps = 0

    @validate_arguments
    def __init__(
        self,
        bonus: BonusChoice = "icm",
        scale: float | str | Schedule | None = None,
        cap: Annotated[float, Field(gt=0, allow_inf_nan=True)] = 5.0,
        combine: Literal["product", "sum"] = "product",
        world_model: WorldModel | PathLike | Literal[True] | None = None,
        model_kwargs: dict[str, Any] | None = None,
        bonus_kwargs: dict[str, Any] | None = None,
        learning_rate: PositiveFloat | None = None,
        batch_size: PositiveInt | None = None,
        verbose: int = 0,
        center: bool = True,
    ) -> None:
        super().__init__(verbose)
        self.config = CuriosityConfig(bonus, world_model, model_kwargs, bonus_kwargs)
        if combine == "sum" and len(self.config.bonus_classes) == 1:
            raise ValueError(f"The option combine={combine!r} has no effect with the single bonus {bonus!r}. Remove it.")
        self.scale = self._compute_default_scale if scale is None else parse_schedule("scale", scale)
        self.cap = cap
        self.center = center
        self.combine = combine
        self.learning_rate = learning_rate
        self.batch_size = batch_size

    def _init_callback(self) -> None:
        check_algorithm(self.model, "Curiosity")
        if self.batch_size is not None and is_off_policy(self.model):
            raise ValueError(
                f"Curiosity's batch_size={self.batch_size} has no effect with {type(self.model).__name__}: the module trains "
                "on the batches that the agent replays. Remove it, or set the algorithm's batch_size."
            )

    def _on_training_start(self) -> None:
        # Not earlier: a PretrainCallback, before or after this one, may still rebuild the agent's buffer
        if (curiosity := CURIOSITY.get(self.model)) is None:
            agent_model = next((extractor.world_model for extractor in get_extractors(self.model).values()), None)
            curiosity = self.config.create_module(
                self.model.observation_space, self.model.action_space, self.learning_rate, agent_model
            )
        else:
            self.config.check_unchanged(curiosity)
        curiosity.prepare_training(self.model.device)
        if curiosity.model.trained_with is not None:
            apply_pretraining_normalization(self.model, curiosity.model)
        check_initial_observations(self.training_env, self.model._last_obs, "training")
        self.curiosity = curiosity
        CURIOSITY.set(self.model, curiosity)
        if self.learning_rate is not None:
            curiosity.learner.set_learning_rate(self.learning_rate)
        arguments = self.model, curiosity, self._compute_bonuses, self._compute_rewards
        if is_off_policy(self.model):
            self.augmenter = ReplayRewardAugmenter(*arguments)
        else:
            self.augmenter = RolloutRewardAugmenter(*arguments, self.batch_size or RolloutRewardAugmenter.batch_size)
        self.augmenter.on_training_start(self.num_timesteps > 0 and curiosity.last_observations is self.model._last_obs)

    def _compute_bonuses(self, batch: Batch, **kwargs: Any) -> np.ndarray:
        """Call the module, and log its metrics."""
        bonuses = self.curiosity(batch, **kwargs)
        for name, value in self.curiosity.metrics.items():
            self.logger.record_mean(f"curiosity/{name}", value)
        return bonuses

    def _compute_default_scale(self, progress_remaining: float) -> float:
        low, high = self.curiosity.reward_bounds or (0.0, 0.0)
        reward_range = np.array(high - low or 1.0)
        if (normalizer := self.model.get_vec_normalize_env()) is not None:
            reward_range = normalizer.normalize_reward(reward_range)
        return _RELATIVE_SCALE * progress_remaining * (float(reward_range) if high > low else max(float(reward_range), 1.0))

    def _compute_rewards(self, bonuses: np.ndarray, env_rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """:return: the normalized ``bonuses``, given as (bonuses, transitions), combined, capped and scaled"""
        combined = bonuses.prod(axis=0) if self.combine == "product" else bonuses.sum(axis=0)
        # Not `_current_progress_remaining`, which keeps the last value of the previous `learn` during the first rollout
        step_count = self.model.num_timesteps if is_off_policy(self.model) else self._rollout_start_timesteps
        progress_remaining = max(1 - step_count / self.model._total_timesteps, 0.0)
        if not np.isfinite(scale := self.scale(progress_remaining)):
            raise ValueError(f"scale must return a finite number, but returned {scale} at {progress_remaining=}.")
        rewards = max(scale, 0.0) * np.minimum(combined, self.cap)
        self.logger.record_mean("curiosity/bonus", float(rewards.mean()))
        if not self.center:
            return rewards
        # Late in an episode the centered reward is negative, so a failure would otherwise be a gain. Where steps have a cost,
        # a termination without a reward is the goal.
        failures = terminated & (env_rewards == 0) & (env_rewards.min() >= 0)
        horizon = 1 / max(1 - self.model.gamma, 1 / _MAX_FORGONE_STEPS)  # type: ignore[attr-defined]
        return rewards - rewards.mean() * (1 + horizon * failures)

    def _on_rollout_start(self) -> None:
        self._rollout_start_timesteps = self.model.num_timesteps
        self.curiosity.last_observations = self.model._last_obs
        self.augmenter.on_rollout_start()

    def _on_step(self) -> bool:
        step = get_current_step(self)
        self.curiosity.update_reward_bounds(step.rewards)
        self.augmenter.on_step(step)
        # If training stops before the rollout ends, the episodic state misses this rollout's episode ends
        is_current = self.curiosity.last_observations is not None and not np.count_nonzero(step.dones)
        self.curiosity.last_observations = self.model._last_obs if is_current else None
        return True

    def _on_rollout_end(self) -> None:
        self.augmenter.on_rollout_end(self.locals)
        self.curiosity.last_observations = self.model._last_obs

    def _on_training_end(self) -> None:
        # The Zoo also calls this when training failed to start
        if hasattr(self, "augmenter"):
            self.augmenter.on_training_end()
