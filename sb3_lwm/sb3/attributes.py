"""The attributes that this package adds to SB3's agents and replay buffers, which are saved under these names."""

from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_lwm.curiosity import Curiosity
from sb3_lwm.imagination.trainer import ImaginationTrainer
from sb3_lwm.models import WorldModel


@dataclass(frozen=True)
class AgentAttribute[Value]:
    """Typed access to an attribute that ``BaseAlgorithm`` does not declare."""

    name: str

    def get(self, agent: BaseAlgorithm) -> Value | None:
        return getattr(agent, self.name, None)

    def set(self, agent: BaseAlgorithm, value: Value) -> None:
        setattr(agent, self.name, value)

    def delete(self, agent: BaseAlgorithm) -> None:
        vars(agent).pop(self.name, None)


class PretrainingRecord(TypedDict, total=False):
    env_steps: int
    seconds: float
    # Whether the agent's num_timesteps includes env_steps
    count_steps: bool
    # The options of PretrainCallback that determine the model and the extractor, by dotted name
    options: dict[str, Any]
    # The only key while pretraining runs: the digest of the untrained policy
    initial_digest: str


class FineTuningState(TypedDict, total=False):
    """Its dicts are keyed by the extractor's module name."""

    # Agent steps so far; the Zoo resets num_timesteps when it resumes
    steps: int
    # The value of ``steps`` up to which ``model_updates`` were made
    updated_steps: int
    models: dict[str, WorldModel]
    # As arrays, which load on any device
    optimizer_states: dict[str, dict[str, np.ndarray]]


class CuriosityReplayBuffer(ReplayBuffer):
    """For annotations only: the attributes that curiosity adds to any replay buffer. They are pickled with it."""

    # As (bonuses, rows, envs). They depend on the preceding steps, so they are computed once.
    episodic_bonuses: np.ndarray
    # By (row, env). ``optimize_memory_usage`` overwrites them with the next episode's first observation.
    terminal_observations: dict[tuple[int, int], np.ndarray]
    # The names of the bonuses, the row up to which the two above are valid, and a digest of the row before it
    curiosity_cursor: tuple[list[str], int, list[bytes]]


PRETRAINING = AgentAttribute[PretrainingRecord]("pretraining")
# Of PretrainCallback, where no extractor holds it
WORLD_MODEL = AgentAttribute[WorldModel]("world_model")
CURIOSITY = AgentAttribute[Curiosity]("curiosity")
IMAGINATION = AgentAttribute[ImaginationTrainer]("imagination")
FINE_TUNING = AgentAttribute[FineTuningState]("fine_tuning")
# The env reward that VecNormalize scales to 1
REWARD_UNIT = AgentAttribute[float]("reward_unit")
# Whether the agent last trained under a VecNormalize of its observations, which SB3 does not store
HAS_NORMALIZED_OBSERVATIONS = AgentAttribute[bool]("has_normalized_observations")
MAZE_LEVEL = AgentAttribute[int]("maze_level")
