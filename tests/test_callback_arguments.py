"""Arguments of collection and of the callbacks are refused only if they cannot be honored, with the cause."""

import math
import warnings

import pytest
from gymnasium import spaces
from helpers import create_noise_venv, make_agent
from stable_baselines3 import DQN, PPO

from sb3_lwm import CuriosityCallback, ImaginationVecEnv, PretrainCallback, collect_transitions, pretrain, to_real_agent

VECTOR = spaces.Box(-1, 1, (3,))


def test_pretraining_accepts_normalize_images_false():
    venv = create_noise_venv(spaces.Box(0, 1, (1, 36, 36)), spaces.Discrete(2))
    agent = PPO("CnnPolicy", venv, n_steps=8, batch_size=8, n_epochs=1, policy_kwargs=dict(normalize_images=False))
    agent.learn(8, PretrainCallback(n_steps=40, n_updates=1, batch_size=4))
    assert agent.pretraining["env_steps"] >= 40


@pytest.mark.parametrize("action_space", [spaces.Discrete(5), spaces.Box(-1, 1, (2,))])
def test_collection_refuses_a_policy_with_other_actions(action_space):
    agent = PPO("MlpPolicy", create_noise_venv(VECTOR, action_space))
    with pytest.raises(ValueError, match="policy has the action space"):
        collect_transitions(create_noise_venv(VECTOR, spaces.Discrete(2)), 8, policy=agent)


def test_collection_refuses_a_path_as_policy():
    with pytest.raises(ValueError, match="policy needs a predict method"):
        collect_transitions(create_noise_venv(VECTOR, spaces.Discrete(2)), 8, policy="agent.zip")


def test_to_real_agent_does_not_warn_about_n_steps():
    data = collect_transitions(create_noise_venv(VECTOR, spaces.Discrete(2)), 40, seed=0)
    model = pretrain(data, "predictive", n_updates=1, batch_size=4, seed=0)
    agent = DQN("MlpPolicy", ImaginationVecEnv(model, data, n_envs=2), n_steps=3, buffer_size=10)
    with warnings.catch_warnings(action="error"):
        assert to_real_agent(agent, model).n_steps == 3


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_scale_schedule_is_refused(value):
    with pytest.raises(ValueError, match="scale must return a finite number"):
        make_agent(PPO).learn(8, CuriosityCallback(scale=lambda _: value))
