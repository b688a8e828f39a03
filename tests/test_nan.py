"""NaN in an observation or a reward gives an error that names the env and the step."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import make_agent
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lwm import CuriosityCallback, LatentPlanner, collect_transitions, pretrain


class NanInjector(gym.Wrapper):
    """CartPole with one NaN, at the given step of an episode; 0 is the reset. At step 4 the episode ends."""

    def __init__(self, field=None, step=None):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=4))
        self.fault = field, step

    def inject_nan(self, field, value):
        return value * np.nan if self.fault == (field, self.steps) else value

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        self.steps = 0
        return self.inject_nan("observation", observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        return self.inject_nan("observation", observation), self.inject_nan("reward", reward), *rest


def create_venv(fault, normalized):
    venv = DummyVecEnv([NanInjector, lambda: NanInjector(*fault), NanInjector])
    return VecNormalize(venv) if normalized else venv


def expect_nan_error(field, step, activity):
    when = f"at its step {step} of" if step else "before"
    return pytest.raises(ValueError, match=rf"{field} of env 1 \(CartPole-v1\) {when} {activity}")


pytestmark = pytest.mark.filterwarnings("ignore:.*(not within the observation space|NaN value)")
parametrize_fault = pytest.mark.parametrize(
    "fault", [("observation", 0), ("observation", 3), ("observation", 4), ("reward", 3)]
)
parametrize_normalized = pytest.mark.parametrize("normalized", [False, True])


@parametrize_fault
@parametrize_normalized
def test_nan_is_reported_while_collecting(fault, normalized):
    with expect_nan_error(*fault, "collecting"):
        collect_transitions(create_venv(fault, normalized), 300)


@parametrize_fault
@parametrize_normalized
@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("component", ["frozen", "fine-tuned", "curiosity"])
def test_nan_is_reported_while_training(fault, normalized, algorithm, component):
    extractor, callback = None, CuriosityCallback()
    if component != "curiosity":
        model = pretrain(collect_transitions(create_venv((), normalized), 30), n_updates=1)
        extractor, callback = dict(world_model=model, frozen=component == "frozen"), None
    with expect_nan_error(*fault, "training"):
        make_agent(algorithm, create_venv(fault, normalized), extractor).learn(32, callback)


def test_nan_is_reported_while_planning(cartpole_model):
    with pytest.raises(ValueError, match="observation of env 1"):
        LatentPlanner(cartpole_model).predict(create_venv(("observation", 0), False).reset())
