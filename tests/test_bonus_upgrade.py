"""A bonus that overrides a hook under its former name is refused for training, but its stored agents load."""

import pickle

import pytest
import torch as th
from helpers import make_agent
from stable_baselines3 import DQN, PPO

from sb3_lwm import CuriosityCallback, WorldModel
from sb3_lwm.curiosity import BONUSES, Bonus, Curiosity, EncodedBatch


class ForwardBonus(Bonus):
    def forward(self, batch):
        return th.ones(len(batch)), {}


class ForwardRND(BONUSES["rnd"]):
    def forward(self, batch):
        return th.ones(len(batch)), {}


class ForgetE3B(BONUSES["e3b"]):
    def forget(self, n_envs):
        pass


CASES = [(ForwardBonus, "compute_bonus"), (ForwardRND, "compute_bonus"), (ForgetE3B, "reset_episodic_state")]


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("bonus_class, new_name", CASES)
def test_training_is_refused_with_the_new_name(algorithm, bonus_class, new_name):
    agent = make_agent(algorithm)
    with pytest.raises(TypeError, match=new_name):
        agent.learn(8, CuriosityCallback(bonus_class))
    assert not hasattr(agent, "curiosity")


@pytest.mark.parametrize("bonus_class, new_name", CASES)
def test_a_stored_agent_loads_but_does_not_resume(bonus_class, new_name, tmp_path):
    agent = make_agent(PPO)
    agent.curiosity = Curiosity(WorldModel(agent.observation_space, agent.action_space), bonus_class)
    agent.save(tmp_path / "agent.zip")
    loaded = PPO.load(tmp_path / "agent.zip", agent.env)
    assert type(loaded.curiosity.bonuses[0]) is bonus_class
    with pytest.raises(TypeError, match=new_name):
        loaded.learn(8, CuriosityCallback(bonus_class))


def test_the_pickled_annotation_of_a_stored_bonus_loads():
    assert pickle.loads(b"csb3_lwm.curiosity.base\nEncoded\n.") is EncodedBatch
