"""Gives a new agent what pretraining's transitions and model offer besides an encoder."""

import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_lwm.common.progress import create_progress_bar
from sb3_lwm.common.spaces import map_leaves
from sb3_lwm.common.threads import limit_threads
from sb3_lwm.data import TransitionStore
from sb3_lwm.imagination.config import ImaginationConfig, get_action_defaults
from sb3_lwm.imagination.exploration import has_reward_signal
from sb3_lwm.imagination.trainer import ImaginationTrainer
from sb3_lwm.models import WorldModel
from sb3_lwm.sb3.adapters import create_adapter, has_adapter
from sb3_lwm.sb3.algorithms import is_off_policy
from sb3_lwm.sb3.frame_buffer import FrameReplayBuffer
from sb3_lwm.sb3.policy_link import PolicyLink
from sb3_lwm.sb3.state_converter import StateConverter

_FILLED_CLASSES = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, FrameReplayBuffer)
_N_ROUNDS = 8
# No real step corrects the model, so the policy stays closer to the data than under ImaginationCallback
_OFFLINE_OPTIONS: dict[str, Any] = {"disagreement_penalty": 0.2, "handover_updates": 500}
# An on-policy algorithm inherits it, and is slow to widen it in order to leave the states that the data covers
_ON_POLICY_OPTIONS: dict[str, Any] = {"action_std": 0.5}


def pretrain_policy(agent: BaseAlgorithm, model: WorldModel, data: TransitionStore, progress_bar: bool | None) -> str | None:
    """
    Train the agent's actor inside the model, and fit its critics to the imagined returns.

    :param model: with the identity encoder and ensemble dynamics, in the env's units
    :return: the reason, if the policy is left as it is
    """
    if not has_adapter(agent):
        return f"imagination cannot train a {type(agent.policy).__name__}"
    if data.terminated.any():
        # On Hopper, PPO needed tens of thousands of steps to unlearn such a policy
        return "random actions end the episodes, so its steps cover only their start"
    adapter = create_adapter(agent, "PretrainCallback")
    converter = StateConverter(agent, adapter.actor.extractor)
    if converter.has_masks:
        return "the model does not predict action masks"
    options = get_action_defaults(agent.action_space) | _OFFLINE_OPTIONS | ({} if is_off_policy(agent) else _ON_POLICY_OPTIONS)
    trainer = ImaginationTrainer(copy.deepcopy(model), data, ImaginationConfig(**options))
    if not has_reward_signal(data):
        return "its steps showed next to no difference in reward"
    link = PolicyLink(adapter, converter, trainer)
    trainer.attach_actor(link.actor)
    with th.enable_grad(), limit_threads(model), create_progress_bar("Imagining", _N_ROUNDS, progress_bar) as progress:
        for _ in range(_N_ROUNDS):
            trainer.train_policy(adapter.algorithm.gamma)
            progress.update()
        link.write_actor()
        link.hand_over()
    return None


def fill_replay_buffer(agent: BaseAlgorithm, data: TransitionStore) -> None:
    """
    Add the steps to an empty replay buffer of SB3's. A custom class, such as HER's, may need infos, which the data lacks.

    :param data: from ``collect_transitions`` on the agent's env
    """
    buffer = agent.replay_buffer if is_off_policy(agent) else None
    if buffer is None or type(buffer) not in _FILLED_CLASSES or buffer.size():
        return
    # The last step of each env is a timeout, and the buffer holds observations from before any VecNormalize
    if not buffer.handle_timeout_termination or buffer.optimize_memory_usage or data.normalization:
        return
    rows = np.arange(len(data)).reshape(buffer.n_envs, -1).T
    timeouts = data.truncated.copy()
    timeouts[rows[-1]] = ~data.terminated[rows[-1]]
    actions = agent.policy.scale_action(data.actions) if isinstance(agent.action_space, spaces.Box) else data.actions
    for steps in rows:
        observations, next_observations = (
            map_leaves(_restore_channel_order, data.observations(indices[steps]), agent.observation_space)
            for indices in (data.sources, data.targets)
        )
        dones, infos = data.terminated[steps] | timeouts[steps], [{"TimeLimit.truncated": flag} for flag in timeouts[steps]]
        buffer.add(observations, next_observations, actions[steps], data.rewards[steps], dones, infos)


def _restore_channel_order(batch: np.ndarray, space: spaces.Space) -> np.ndarray:
    """The data has its channels first, also where SB3 does not transpose them."""
    return batch if batch.ndim != 4 or batch.shape[1:] == space.shape else np.moveaxis(batch, 1, -1)
