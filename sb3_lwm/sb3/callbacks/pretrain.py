import time
from contextlib import nullcontext
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_lwm.common.devices import select_device
from sb3_lwm.common.rng import PrivateRng
from sb3_lwm.common.serialization import PathLike, prepare_output_path
from sb3_lwm.common.spaces import check_supported
from sb3_lwm.common.validation import (
    NonNegativeInt,
    PositiveInt,
    UnitInterval,
    get_defaults,
    make_unknown_name_error,
    split_options,
    validate_arguments,
)
from sb3_lwm.data import Transitions
from sb3_lwm.models import WorldModel
from sb3_lwm.objectives import Objective
from sb3_lwm.sb3.action_sources import REPEAT_PROBABILITY
from sb3_lwm.sb3.algorithms import check_algorithm, restart_episodes
from sb3_lwm.sb3.attributes import PRETRAINING, WORLD_MODEL
from sb3_lwm.sb3.callbacks.base import ConfigurableCallback
from sb3_lwm.sb3.collect import collect_transitions
from sb3_lwm.sb3.extractor import WorldModelExtractor, get_extractors
from sb3_lwm.sb3.hyperparameter_overrides import apply_overrides, parse_overrides
from sb3_lwm.sb3.initial_state import check_policy_is_replaceable, compute_policy_digest
from sb3_lwm.sb3.normalization import use_raw_observations
from sb3_lwm.sb3.pretraining_defaults import Method, get_default_step_count, is_vector_space, select_method
from sb3_lwm.sb3.pretraining_options import (
    EXTRACTOR_OPTIONS,
    PRETRAIN_OPTIONS,
    check_resumed_options,
    describe_options,
)
from sb3_lwm.sb3.rebuild import replace_policy
from sb3_lwm.sb3.warm_start import fill_replay_buffer, pretrain_policy
from sb3_lwm.training.cache import load_or_pretrain
from sb3_lwm.training.construction import build_model, resolve_encoder
from sb3_lwm.training.pretraining import pretrain

# For the other callbacks of the same ``learn`` call, until its first rollout
pretraining_transitions: WeakKeyDictionary[BaseAlgorithm, Transitions] = WeakKeyDictionary()
# The default ``n_steps`` where the options determine the objective
_FIXED_STEP_COUNT = 20_000
# An agent's usual learning rate would destroy a backbone's features
_BACKBONE_LR_SCALE = 0.1


class PretrainCallback(ConfigurableCallback):
    """
    Before the agent's first step: collect random transitions, fit a world model, and start the agent from it.

    Without ``objective``, ``backbone`` and ``options``, the method follows from the spaces and the data. On images the policy
    is rebuilt on a pretrained encoder. On vectors it keeps its layers, and is pretrained inside the model. With any of the
    three, the policy is always rebuilt on the model's encoder.

    Pretraining's steps are excluded from Monitor logs. They are logged as ``pretrain/env_steps``, with ``pretrain/seconds``,
    and stored in the agent's ``pretraining`` attribute. An agent that already has a world model, such as a resumed one, keeps
    it; options that differ from its stored ones raise a ValueError.

    :param objective: a key of ``OBJECTIVES``, or a subclass of ``Objective`` or its dotted path; with ``options``, by default
        "contrastive"
    :param n_steps: random transitions to collect; by default 1,000 to 4,000, or 20,000 with ``objective`` or ``options``
    :param repeat_probability: probability that the random policy repeats its last action; by default 0.7, or 0 with
        ``objective`` or ``options``
    :param seed: for the data and the model; by default drawn from the agent's
    :param save_path: a file to which the world model is also saved
    :param cache_dir: the directory where runs with equal data and options share models; False disables it in tuning too
    :param progress_bar: by default a bar on a terminal, and elsewhere a line every five seconds
    :param verbose: 1 prints the env steps and the duration of pretraining
    :param backbone: a pretrained vision model of timm for the images, by name or as a local directory
    :param count_steps: add pretraining's steps to ``num_timesteps``, and so to TensorBoard's axis and the budget of ``learn``
    :param fill_replay_buffer: add pretraining's transitions to an off-policy algorithm's empty buffer; by default only where
        the method follows from the data
    :param fine_tuning_overrides: PPO's ``learning_rate``, ``n_steps``, ``batch_size``, ``n_epochs``, ``gamma``,
        ``gae_lambda`` and ``ent_coef`` in case the encoder is fine-tuned, so that one config suits either choice
    :param options: ``model_kwargs``, ``objective_kwargs``, ``n_updates``, ``batch_size``, ``learning_rate`` and
        ``held_out`` of ``pretrain``; ``frozen`` and the other options of ``WorldModelExtractor``
    """

    @validate_arguments
    def __init__(
        self,
        objective: str | type[Objective] | None = None,
        n_steps: PositiveInt | None = None,
        repeat_probability: UnitInterval | None = None,
        seed: NonNegativeInt | None = None,
        save_path: PathLike | None = None,
        cache_dir: PathLike | Literal[False] | None = None,
        progress_bar: bool | None = None,
        verbose: int = 0,
        backbone: PathLike | None = None,
        count_steps: bool = False,
        fill_replay_buffer: bool | None = None,
        fine_tuning_overrides: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(verbose)
        valid_names = {*get_defaults(PretrainCallback), *PRETRAIN_OPTIONS, *EXTRACTOR_OPTIONS}
        for name in options.keys() - valid_names:
            raise make_unknown_name_error("option", name, valid_names)
        self.pretrain_kwargs, self.extractor_kwargs = split_options(options, pretrain, WorldModelExtractor)
        self.objective = objective
        self.backbone = backbone
        if method := self._get_given_method():
            split_options(self.pretrain_kwargs.get("objective_kwargs"), method.objective_class)
        self.n_steps = n_steps
        self.repeat_probability = repeat_probability
        self.seed = seed
        self.save_path = save_path
        self.cache_dir = cache_dir
        self.progress_bar = progress_bar
        self.count_steps = count_steps
        self.fill_replay_buffer = fill_replay_buffer
        self.fine_tuning_overrides = parse_overrides(fine_tuning_overrides)
        self.world_model: WorldModel | None = None

    def _get_given_method(self) -> Method | None:
        """:return: None if the arguments leave the method to the data"""
        if self.backbone is not None:
            model_kwargs = {"encoder": "backbone", "backbone": str(self.backbone)} | (
                self.pretrain_kwargs.get("model_kwargs") or {}
            )
            defaults = {} if self.extractor_kwargs.get("frozen", True) else {"lr_scale": _BACKBONE_LR_SCALE}
            return Method(
                self.objective or "backbone",
                self.pretrain_kwargs | {"model_kwargs": model_kwargs},
                defaults | self.extractor_kwargs,
            )
        if self.objective is None and not self.pretrain_kwargs and not self.extractor_kwargs:
            return None
        return Method("contrastive" if self.objective is None else self.objective, self.pretrain_kwargs, self.extractor_kwargs)

    def _get_data_options(self, venv: VecEnv) -> dict[str, Any]:
        defaults = {"n_steps": _FIXED_STEP_COUNT, "repeat_probability": 0.0}
        if self.backbone is not None or self._get_given_method() is None:
            check_supported(venv.observation_space, venv.action_space)
            n_steps = get_default_step_count(venv.observation_space, venv.action_space)
            defaults = {"n_steps": n_steps, "repeat_probability": REPEAT_PROBABILITY}
        return defaults | {name: value for name in defaults if (value := getattr(self, name)) is not None}

    def _init_callback(self) -> None:
        check_algorithm(self.model, "PretrainCallback")
        if self.fine_tuning_overrides and not hasattr(self.model, "n_epochs"):
            raise ValueError(f"fine_tuning_overrides applies only to PPO variants, but got {type(self.model).__name__}.")
        if extractor := next(iter(get_extractors(self.model).values()), None):
            self._resume(extractor.world_model, extractor.options)
        elif (world_model := WORLD_MODEL.get(self.model)) is not None:
            self._resume(world_model, {})
        else:
            self._pretrain()
        if self.fine_tuning_overrides and not all(extractor.frozen for extractor in get_extractors(self.model).values()):
            self.logger.info(f"The encoder is fine-tuned, so fine_tuning_overrides apply: {self.fine_tuning_overrides}.")
            apply_overrides(self.model, self.fine_tuning_overrides)

    def _pretrain(self) -> None:
        agent, venv = self.model, self.training_env
        check_policy_is_replaceable(agent)
        if self.count_steps and (n_steps := self._get_data_options(venv)["n_steps"]) >= agent._total_timesteps:
            raise ValueError(
                f"With count_steps=True, pretraining's n_steps={n_steps:,} leave none of total_timesteps="
                f"{agent._total_timesteps:,} for the agent."
            )
        if self.save_path is not None:
            prepare_output_path(self.save_path)
        # The Zoo saves an agent whose pretraining was interrupted. This identifies its loaded weights as initial ones.
        PRETRAINING.set(agent, {"initial_digest": compute_policy_digest(agent)})
        start_time, seed = time.perf_counter(), self._derive_seed(agent.seed)
        data = self.collect(venv, seed)
        method = self._get_given_method() or select_method(data)
        if method.reason:
            encoder = resolve_encoder(method.objective, method.model_kwargs).__name__
            self.logger.info(f"Pretraining with the objective {method.objective} and {encoder}, because {method.reason}.")
        self.world_model = model = self._fit_with(method, data, seed, agent.device, self.logger)
        if self.save_path is not None:
            model.save(self.save_path)
        if agent.seed is None:
            # Otherwise the env would continue from the pretraining seed, which may be the same in every run
            venv.seed(int(np.random.randint(2**30)))
        self._start_agent(model, method, data)
        env_steps, seconds = int(model.summary["env_steps"]), time.perf_counter() - start_time
        options = self._describe_options(model, method)
        PRETRAINING.set(agent, dict(env_steps=env_steps, seconds=seconds, options=options, count_steps=self.count_steps))
        restart_episodes(agent)
        if self.count_steps:
            agent.num_timesteps = agent._num_timesteps_at_start = agent.num_timesteps + env_steps
        agent.start_time = time.time_ns()
        self.logger.record("pretrain/env_steps", env_steps)
        self.logger.record("pretrain/seconds", seconds)
        self.logger.dump(0)
        if self.verbose:
            print(f"Pretrained a world model on {env_steps:,} env steps in {seconds:.1f} s")

    def _start_agent(self, model: WorldModel, method: Method, data: Transitions) -> None:
        if method.extractor_kwargs is not None:
            replace_policy(self.model, model, **method.extractor_kwargs)
        else:
            WORLD_MODEL.set(self.model, model)
            if reason := pretrain_policy(self.model, model, data, self.progress_bar):
                self.logger.info(f"Pretraining leaves the policy as it is: {reason}.")
        if method.reason if self.fill_replay_buffer is None else self.fill_replay_buffer:
            fill_replay_buffer(self.model, data)
        pretraining_transitions[self.model] = data

    def _on_rollout_start(self) -> None:
        pretraining_transitions.pop(self.model, None)

    _on_training_end = _on_rollout_start

    def _resume(self, model: WorldModel, extractor_options: dict[str, Any]) -> None:
        if self.world_model is model:
            return
        arguments = {name: value for name, value in self.get_arguments().items() if value is not None}
        if method := self._get_given_method():
            # With what the stored model inferred, which needs neither data nor a download
            is_same_encoder = resolve_encoder(method.objective, method.model_kwargs) is model.encoder_class
            inferred = {name: model.options[name] for name in model.encoder_class.inferred_options if is_same_encoder}
            requested = self._describe_options(_build_untrained_model(self.training_env, method, inferred)[0], method)
        else:
            requested = describe_options(model, arguments, None)
        check_resumed_options(
            self.model, model, extractor_options, requested, arguments, method.objective_class if method else None
        )
        if self.save_path is not None:
            model.save(self.save_path)
        self.world_model = model

    def _describe_options(self, model: WorldModel, method: Method) -> dict[str, Any]:
        """:return: every option that determines the model or the extractor, defaults included"""
        values = get_defaults(pretrain) | get_defaults(WorldModelExtractor) | {"seed": self.seed}
        values |= self._get_data_options(self.training_env) | method.pretrain_kwargs | (method.extractor_kwargs or {})
        return describe_options(model, values, method.objective_class)

    def _derive_seed(self, agent_seed: int | None) -> int:
        # Not the agent's, so that the data does not contain its first episodes
        return int(np.random.default_rng(agent_seed).integers(2**30)) if self.seed is None else self.seed

    def fit(
        self, venv: VecEnv, seed: int | None = None, device: th.device | str = "auto", logger: Logger | None = None
    ) -> WorldModel:
        """
        Collect transitions and pretrain with this callback's options, without an agent.

        :param seed: the agent's seed, from which one is derived if the callback's ``seed`` is None
        """
        seed = self._derive_seed(seed)
        return self.fit_to(self.collect(venv, seed), seed, device, logger)

    def collect(self, venv: VecEnv, seed: int | None) -> Transitions:
        """Never cached, since an env can depend on anything."""
        options: dict[str, Any] = self._get_data_options(venv) | {"seed": seed, "progress_bar": self.progress_bar}
        if method := self._get_given_method():
            # A dry run, so that invalid options raise before collection
            model, objective = _build_untrained_model(venv, method, {})
            with PrivateRng(0):
                WorldModelExtractor(venv.observation_space, world_model=model, **method.extractor_kwargs or {})
            return collect_transitions(venv, alternatives=objective.requires_counterfactuals, **options)
        # A policy that reads observations needs statistics that follow them, so those are not frozen
        with use_raw_observations(venv) if is_vector_space(venv.observation_space) else nullcontext():
            return collect_transitions(venv, **options)

    def fit_to(
        self, data: Transitions, seed: int | None, device: th.device | str = "auto", logger: Logger | None = None
    ) -> WorldModel:
        return self._fit_with(self._get_given_method() or select_method(data), data, seed, device, logger)

    def _fit_with(
        self, method: Method, data: Transitions, seed: int | None, device: th.device | str, logger: Logger | None
    ) -> WorldModel:
        options: dict[str, Any] = dict(objective=method.objective, seed=seed, **method.pretrain_kwargs)
        device = select_device(device, data.observation_space)
        return load_or_pretrain(
            self.cache_dir or None, data, device=device, logger=logger, progress_bar=self.progress_bar, **options
        )

    def _on_step(self) -> bool:
        return True


def _build_untrained_model(venv: VecEnv, method: Method, defaults: dict[str, Any]) -> tuple[WorldModel, Objective]:
    """:param defaults: of ``model_kwargs``"""
    model_kwargs, objective_kwargs = defaults | method.model_kwargs, method.pretrain_kwargs.get("objective_kwargs")
    with PrivateRng(0):
        return build_model(venv.observation_space, venv.action_space, method.objective, model_kwargs, objective_kwargs)
