"""During collection, a policy on a world model reads observations that are normalized as in pretraining."""

import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm import LatentPlanner, PretrainCallback, collect_transitions
from sb3_lwm.data.transitions import are_arrays_close


def create_env(normalize):
    venv = make_vec_env("CartPole-v1", 2)
    return VecNormalize(venv) if normalize else venv


def pretrain_agent(normalize):
    callback = PretrainCallback(n_steps=60, n_updates=3, batch_size=8)
    return PPO("MlpPolicy", create_env(normalize), n_steps=8, batch_size=16, seed=0).learn(0, callback), callback.world_model


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    agent, model = pretrain_agent(normalize=True)
    agent.save(path := tmp_path_factory.mktemp("agent") / "agent.zip")
    return path, model


POLICIES = {
    "no env": lambda path, model: PPO.load(path),
    "new env": lambda path, model: PPO.load(path, create_env(normalize=True)),
    "network": lambda path, model: PPO.load(path).policy,
    "planner": lambda path, model: LatentPlanner(model, env=create_env(normalize=True), max_depth=1),
}


@pytest.mark.parametrize("name", POLICIES)
def test_a_new_normalizer_gets_the_model_statistics_and_other_envs_are_refused(name, stored):
    policy, model = POLICIES[name](*stored), stored[1]
    data = collect_transitions(create_env(normalize=True), 8, policy=policy)
    assert are_arrays_close(data.normalization, model.normalization)
    with pytest.raises(ValueError, match="pretrained with observations normalized"):
        collect_transitions(create_env(normalize=False), 8, policy=policy)
    collect_transitions(other_env := create_env(normalize=True), 40)
    with pytest.raises(ValueError, match="statistics that differ"):
        collect_transitions(other_env, 8, policy=policy)


def test_a_model_without_statistics_is_refused_on_a_normalized_env():
    with pytest.raises(ValueError, match="pretrained without observations normalized"):
        collect_transitions(create_env(normalize=True), 8, policy=pretrain_agent(normalize=False)[0])
