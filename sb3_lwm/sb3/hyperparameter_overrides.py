"""``PretrainCallback``'s ``fine_tuning_overrides``, which replace hyperparameters of a PPO agent that is already built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import FloatSchedule

from sb3_lwm.common.validation import NonNegativeFloat, PositiveInt, UnitInterval, parse_schedule, split_options


@dataclass(frozen=True)
class FineTuningOverrides:
    """The names and types of the overrides. Only those that are given apply."""

    learning_rate: float | str | Callable[[float], float] = 3e-4
    n_steps: PositiveInt = 2048
    batch_size: PositiveInt = 64
    n_epochs: PositiveInt = 10
    gamma: UnitInterval = 0.99
    gae_lambda: UnitInterval = 0.95
    ent_coef: NonNegativeFloat = 0.0


def parse_overrides(overrides: dict[str, Any] | None) -> dict[str, Any]:
    (parsed,) = split_options(overrides, FineTuningOverrides)
    if "learning_rate" in parsed:
        parsed["learning_rate"] = parse_schedule("learning_rate", parsed["learning_rate"])
    return parsed


def apply_overrides(agent: BaseAlgorithm, overrides: dict[str, Any]) -> None:
    """Set the hyperparameters, and the copies of them that SB3 made when it built the agent."""
    assert isinstance(agent, OnPolicyAlgorithm)
    normalizer, buffer = agent.get_vec_normalize_env(), agent.rollout_buffer
    if "gamma" in overrides and normalizer is not None and normalizer.gamma == agent.gamma:
        normalizer.gamma = overrides["gamma"]
    vars(agent).update(overrides)
    if "learning_rate" in overrides:
        agent.lr_schedule = FloatSchedule(agent.learning_rate)
    # Each rollout allocates the buffer's arrays from these
    buffer.buffer_size, buffer.gamma, buffer.gae_lambda = agent.n_steps, agent.gamma, agent.gae_lambda
    if isinstance(buffer, RecurrentRolloutBuffer | RecurrentDictRolloutBuffer):
        buffer.hidden_state_shape = (agent.n_steps, *buffer.hidden_state_shape[1:])
