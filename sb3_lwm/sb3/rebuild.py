"""Rebuilds an existing agent on a world model's encoder. All calls of SB3's private ``_setup_model`` are here."""

import functools
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lwm.models import WorldModel
from sb3_lwm.sb3.algorithms import is_off_policy
from sb3_lwm.sb3.attributes import CURIOSITY, REWARD_UNIT
from sb3_lwm.sb3.extractor import WorldModelExtractor
from sb3_lwm.sb3.normalization import get_reward_unit

# SB3 recreates these along with the policy, and the user may have set them
_POLICY_INDEPENDENT_ATTRIBUTES = (
    "lr_schedule",
    "exploration_schedule",
    "rollout_buffer",
    "log_ent_coef",
    "ent_coef_optimizer",
    "ent_coef_tensor",
)


def _rebuild_policy(agent: BaseAlgorithm, world_model: WorldModel, **extractor_kwargs: Any) -> None:
    """Recreate all that ``_setup_model`` builds, with an untrained policy on the model's encoder."""
    # ``load`` builds the policy from policy_kwargs
    agent.policy_kwargs = {
        **agent.policy_kwargs,
        "features_extractor_class": WorldModelExtractor,
        "features_extractor_kwargs": {"world_model": world_model, **extractor_kwargs},
    }
    run_setup_model(agent)


def replace_policy(agent: BaseAlgorithm, world_model: WorldModel, **extractor_kwargs: Any) -> None:
    """Give the agent an untrained policy on the model's encoder, and keep its other attributes."""
    preserved = {name: value for name, value in vars(agent).items() if name in _POLICY_INDEPENDENT_ATTRIBUTES}
    _rebuild_policy(agent, world_model, **extractor_kwargs)
    vars(agent).update(preserved)


@contextmanager
def _ignore_n_steps_warning() -> Iterator[None]:
    """On a second ``_setup_model``, SB3 treats the n-step buffer class that it selected as a custom one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="`n_steps=.*` is ignored")
        yield


@_ignore_n_steps_warning()
def run_setup_model(agent: BaseAlgorithm) -> None:
    agent._setup_model()


@contextmanager
def _preserve_training_state(agent: BaseAlgorithm) -> Iterator[None]:
    """Preserve weights, optimizer states and variables such as the entropy coefficient across ``_setup_model``."""
    parameters = agent.get_parameters()
    variables = {name: recursive_getattr(agent, name) for name in agent._get_torch_save_params()[1]}
    yield
    agent.set_parameters(parameters | {"policy": agent.policy.state_dict() | parameters["policy"]})  # type: ignore[arg-type]
    for name, variable in variables.items():
        if variable is not None:
            recursive_setattr(agent, f"{name}.data", variable.data)
    if agent.use_sde:
        agent.policy.reset_noise()  # type: ignore[operator]


@functools.cache
def _create_unbound_class(algorithm: type[BaseAlgorithm]) -> type[BaseAlgorithm]:
    """:return: a subclass for an agent whose ``n_envs`` is set by its first ``set_env``, after which it is an ``algorithm``"""

    def set_env(self: BaseAlgorithm, env: GymEnv, force_reset: bool = True) -> None:
        venv = self._wrap_env(env, self.verbose)
        has_new_size, self.n_envs = venv.num_envs != self.n_envs, venv.num_envs
        algorithm.set_env(self, venv, force_reset)
        self.__class__ = algorithm
        if has_new_size:
            if is_off_policy(self) and self.replay_buffer is not None and not self.replay_buffer.size():
                self.replay_buffer = None
            with _preserve_training_state(self):
                run_setup_model(self)

    def reduce(self: BaseAlgorithm) -> tuple[Any, ...]:
        return _create_unbound_agent, (algorithm,), vars(self)

    return type(algorithm.__name__, (algorithm,), {"set_env": set_env, "__reduce__": reduce})


def _create_unbound_agent(algorithm: type[BaseAlgorithm]) -> BaseAlgorithm:
    return object.__new__(_create_unbound_class(algorithm))


def to_real_agent[Agent: BaseAlgorithm](agent: Agent, world_model: WorldModel) -> Agent:
    """
    :param agent: trained on an ``ImaginationVecEnv``, with no wrapper that changes observations; it is not modified
    :param world_model: the model of that env
    :return: the same policy on the model's frozen encoder, with the same training state but an empty buffer. It predicts
        on observations as the model was pretrained on them, and its first ``set_env`` accepts any number of envs.
    """
    normalizer = agent.get_vec_normalize_env()
    imagination_env = agent.get_env()
    if (
        imagination_env is None
        or getattr(imagination_env.unwrapped, "model", None) is not world_model
        or imagination_env.observation_space != imagination_env.unwrapped.observation_space
        or (normalizer and normalizer.norm_obs)
    ):
        raise ValueError(
            "The agent must have trained on an ImaginationVecEnv of this world model, with observations unchanged, "
            f"but its env is {imagination_env}."
        )
    if agent.policy.features_extractor_class is not FlattenExtractor:
        raise ValueError(
            f"The agent has features_extractor_class={agent.policy.features_extractor_class.__name__}, which the world "
            "model's encoder would replace. Train it with the default extractor, and set its layers in net_arch."
        )
    file = io.BytesIO()
    agent.save(file)
    file.seek(0)
    with _ignore_n_steps_warning():
        real = type(agent).load(file, device=agent.device)
    real.observation_space, real._last_obs = world_model.observation_space, None
    REWARD_UNIT.set(real, get_reward_unit(imagination_env))
    # Its networks read latents, which the real env does not return
    CURIOSITY.delete(real)
    if is_off_policy(real):
        real.replay_buffer = None
    if isinstance(real.action_noise, VectorizedActionNoise):
        real.action_noise = real.action_noise.base_noise
    if isinstance(real.observation_space, spaces.Dict):
        # SB3 then selects the Dict variant of its default class
        for name in ("rollout_buffer_class", "replay_buffer_class"):
            if vars(real).get(name) in (RolloutBuffer, MaskableRolloutBuffer, ReplayBuffer):
                setattr(real, name, None)
    with _preserve_training_state(real):
        _rebuild_policy(real, world_model)
    real.__class__ = _create_unbound_class(type(real))  # type: ignore[assignment]
    return real
