"""Files of every format version load and give the same outputs. The samples are never regenerated."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm import CuriosityCallback, Transitions, WorldModel
from sb3_lwm.curiosity import create_batch
from sb3_lwm.sb3.callbacks.model_updates import ModelUpdateCallback

STORED = Path(__file__).parent / "stored"
MODELS = {1: ["flat", "grid", "keypoints"], 2: ["centered"], 3: ["flat", "grid", "identity", "keypoints"]}


@pytest.mark.parametrize("version, encoder", [(n, name) for n in MODELS for name in MODELS[n]])
def test_stored_model_gives_the_same_predictions(version, encoder):
    directory = STORED / str(version)
    model, data = WorldModel.load(directory / f"{encoder}.lwm"), Transitions.load(directory / f"{encoder}_transitions.lwm")
    latents = model.encode(data.observations(data.sources))
    outputs = [
        method(latents, data.actions).reshape(len(data), -1) for method in (model.next, model.reward, model.termination)
    ]
    np.testing.assert_allclose(th.cat(outputs, dim=1), np.load(directory / "expected.npz")[encoder], atol=1e-4)


@pytest.mark.parametrize("version, step_count", [(1, 64), (3, 2112)])
def test_stored_agent_with_curiosity_gives_the_same_values_and_intrinsic_rewards_and_resumes(version, step_count):
    directory = STORED / str(version)
    agent, expected = PPO.load(directory / "agent.zip", gym.make("CartPole-v1"), "cpu"), np.load(directory / "expected.npz")
    data = Transitions.load(directory / "flat_transitions.lwm")
    observations, next_observations = data.observations(data.sources), data.observations(data.targets)
    np.testing.assert_allclose(agent.policy.predict_values(th.as_tensor(observations)).detach(), expected["values"], atol=1e-4)
    bonuses = agent.curiosity(create_batch(observations, data.actions, next_observations), learn=False)
    np.testing.assert_allclose(bonuses, expected["bonuses"], atol=1e-4)
    assert agent.learn(32, CuriosityCallback(agent.curiosity.names)).curiosity.scales[0].totals[0] == step_count + 32


def test_stored_agent_resumes_the_optimizer_of_its_world_model(monkeypatch):
    agent = PPO.load(STORED / "3" / "agent.zip", gym.make("CartPole-v1"), "cpu")
    initial_count = int(agent.fine_tuning["optimizer_states"]["features_extractor"]["optimizer0/step"])
    monkeypatch.setattr(ModelUpdateCallback, "update_interval", 32)
    agent.learn(32, CuriosityCallback(agent.curiosity.names), reset_num_timesteps=False)
    # Two updates per interval, for the 64 pending steps and the 32 new ones
    assert agent.fine_tuning["optimizer_states"]["features_extractor"]["optimizer0/step"] == initial_count + 6


AGENTS = {
    "fine_tuned": (PPO, "CartPole-v1"),
    "fine_tuned_sac": (SAC, "Pendulum-v1"),
    "plain": (PPO, "CartPole-v1"),
    "grid": (PPO, "LwmMaze-8x8-v0"),
    "keypoints": (PPO, None),
    "normalized": (PPO, None),
}
REPLAY_BUFFERS = ["latent_replay", "latent_n_step_replay", "planned_replay", "curious_replay"]
BONUSES = ["icm", "rnd", "disagreement", "ride", "e3b", "first_visit", "count", "new_values"]
AGENTS |= {name: (DQN, "CartPole-v1") for name in REPLAY_BUFFERS} | {f"bonus_{name}": (PPO, None) for name in BONUSES}
EXPECTED = dict(np.load(STORED / "2" / "expected_agents.npz"))


def load_agent(name, env=None):
    return AGENTS[name][0].load(STORED / "2" / f"{name}.zip", env, "cpu")


@th.no_grad()
def compute_outputs(agent, observations):
    policy, inputs = agent.policy, th.as_tensor(observations)
    policy.set_training_mode(False)
    if isinstance(agent, SAC):
        return policy.actor(inputs, deterministic=True)
    return policy.q_net(inputs) if isinstance(agent, DQN) else policy.predict_values(inputs)


@pytest.mark.parametrize("name", AGENTS)
def test_stored_agent_gives_the_same_outputs_also_after_saving_again(name, tmp_path):
    load_agent(name).save(tmp_path / "agent")
    for agent in (load_agent(name), AGENTS[name][0].load(tmp_path / "agent", device="cpu")):
        outputs = compute_outputs(agent, EXPECTED[f"{name}/observations"])
        np.testing.assert_allclose(outputs, EXPECTED[f"{name}/outputs"], atol=1e-4)


@pytest.mark.parametrize("name", ["fine_tuned", "fine_tuned_sac", "plain", "grid"])
def test_stored_agent_resumes_training(name):
    agent = load_agent(name, gym.make(AGENTS[name][1])).learn(32, reset_num_timesteps=False)
    assert not np.allclose(compute_outputs(agent, EXPECTED[f"{name}/observations"]), EXPECTED[f"{name}/outputs"], atol=1e-6)


def test_stored_vec_normalize_gives_its_agent_the_same_observations_after_resuming():
    venv = VecNormalize.load(STORED / "2" / "normalized.pkl", make_vec_env("CartPole-v1", 2))
    load_agent("normalized", venv).learn(64)
    observations = venv.normalize_obs(EXPECTED["normalized/raw_observations"])
    np.testing.assert_allclose(observations, EXPECTED["normalized/observations"], atol=1e-5)


@pytest.mark.parametrize("name", REPLAY_BUFFERS)
def test_stored_replay_buffer_keeps_its_transitions_when_training_resumes(name):
    agent = load_agent(name, gym.make("CartPole-v1"))
    agent.load_replay_buffer(STORED / "2" / f"{name}.pkl")
    options = dict(model_kwargs=dict(latent_dim=4, net_arch=[8], transition_arch=[8], reward_arch=[4]))
    callback = CuriosityCallback(["icm", "count"], bonus_kwargs=dict(inverse_arch=[4]), **options)
    buffer = agent.learn(8, callback if name == "curious_replay" else None, reset_num_timesteps=False).replay_buffer
    assert buffer.size() == 48
    np.testing.assert_array_equal(buffer.observations[:40], EXPECTED[f"{name}/buffer_observations"])
    np.testing.assert_array_equal(buffer.rewards[:40], EXPECTED[f"{name}/buffer_rewards"])
    if name == "curious_replay":
        np.testing.assert_array_equal(buffer.episodic_bonuses[:, :40], EXPECTED[f"{name}/episodic_bonuses"])


@pytest.mark.parametrize("bonus", BONUSES)
def test_stored_curiosity_gives_the_same_intrinsic_rewards_and_resumes(bonus):
    name = f"bonus_{bonus}"
    agent = load_agent(name, gym.make("CartPole-v1"))
    fields = (EXPECTED[f"bonus/{field}"] for field in ("actions", "next_observations", "dones"))
    agent.curiosity.reset_episodic_state(1)
    rewards = agent.curiosity(create_batch(EXPECTED[f"{name}/observations"], *fields), learn=False)
    np.testing.assert_allclose(rewards, EXPECTED[f"{name}/bonuses"], rtol=1e-3, atol=1e-4)
    curiosity = agent.curiosity
    assert agent.learn(32, CuriosityCallback(bonus)).curiosity is curiosity
