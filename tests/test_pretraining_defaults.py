"""What PretrainCallback does when it is given no option of the model."""

import time

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    OBSERVATION_SPACES,
    CameraEnv,
    ClockEnv,
    FunctionEnv,
    create_image_space,
    create_noise_venv,
    flatten_weights,
    make_agent,
)
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_lwm import ImaginationCallback, PlainExtractor, PretrainCallback, collect_transitions
from sb3_lwm.common import progress
from sb3_lwm.common.spaces import flatten_rows
from sb3_lwm.envs import native_vec_env
from sb3_lwm.sb3.extractor import get_extractors
from sb3_lwm.sb3.pretraining_defaults import select_method
from sb3_lwm.sb3.warm_start import fill_replay_buffer


def create_sparkling_env():
    def observe(step, rng):
        return np.uint8(255 * (rng.random((64, 64, 3)) < 0.005))

    return FunctionEnv(create_image_space(64, 64, 3), observe)


def create_jittering_env():
    def observe(step, rng):
        image, left = np.zeros((64, 64, 3), np.uint8), 30 + rng.integers(2)
        image[10:40, left : left + 6] = 255
        return image

    return FunctionEnv(create_image_space(64, 64, 3), observe)


@pytest.mark.parametrize(
    "create_env, objective, reason",
    [
        (lambda: gym.make("FrozenLake-v1"), "ensemble", "vectors"),
        (CameraEnv, "keypoints", "few objects"),
        (lambda: VecFrameStack(make_vec_env(lambda: CameraEnv(has_proprioception=True)), 2), "keypoints", "few objects"),
        (create_sparkling_env, "contrastive", "objects or more"),
        (create_jittering_env, "contrastive", "move too little"),
        (lambda: create_noise_venv(create_image_space(48, 48, 3), spaces.Discrete(2)), "contrastive", "background"),
        (lambda: create_noise_venv(OBSERVATION_SPACES["dict"], spaces.Discrete(2)), "contrastive", "small"),
        (lambda: create_noise_venv(OBSERVATION_SPACES["float image"], spaces.Discrete(2)), "contrastive", "no 8-bit"),
    ],
)
def test_the_method_follows_from_the_data(create_env, objective, reason):
    method = select_method(collect_transitions(create_env(), 200, seed=0))
    assert method.objective == objective and reason in method.reason


@pytest.mark.parametrize("game, reason", [("Pong", "few objects"), ("Breakout", "change the background")])
def test_keypoints_may_mask_a_score_but_not_bricks(game, reason):
    venv = native_vec_env(make_vec_env(f"ale_py:ALE/{game}-v5", 2), n_stack=2)
    assert reason in select_method(collect_transitions(venv, 2500, seed=0)).reason


@pytest.mark.parametrize("create_env, expected", [(CameraEnv, (1, 16)), (create_sparkling_env, (2, 8))])
def test_fine_tuning_overrides_apply_only_to_a_fine_tuned_encoder(create_env, expected, tmp_path):
    def create_callback():
        return PretrainCallback(n_steps=30, fine_tuning_overrides={"n_epochs": 2, "batch_size": 8})

    agent = make_agent(PPO, create_env(), n_epochs=1, batch_size=16).learn(1, create_callback())
    assert (agent._n_updates, agent.batch_size) == expected
    agent.save(tmp_path / "agent")
    # As the Zoo resumes, with the hyperparameters of the config
    resumed = PPO.load(tmp_path / "agent", create_env(), n_epochs=1, batch_size=16).learn(0, create_callback())
    assert (resumed.n_epochs, resumed.batch_size) == expected


@pytest.mark.parametrize("algorithm", [PPO, RecurrentPPO])
def test_fine_tuning_overrides_train_the_same_agent_as_the_constructors_arguments(algorithm):
    hyperparameters = dict(n_steps=12, batch_size=6, n_epochs=2, gamma=0.8, gae_lambda=0.5, ent_coef=0.1)

    def train(overrides, **kwargs):
        venv = VecNormalize(make_vec_env("Pendulum-v1"), norm_obs=False, gamma=kwargs.get("gamma", 0.99))
        callback = PretrainCallback("predictive", n_steps=50, n_updates=2, frozen=False, fine_tuning_overrides=overrides)
        return flatten_weights(make_agent(algorithm, venv, **kwargs).learn(36, callback).policy)

    expected = train(None, learning_rate=lambda progress: 0.01 * progress, **hyperparameters)
    th.testing.assert_close(train(hyperparameters | {"learning_rate": "lin_0.01"}), expected)


def test_invalid_fine_tuning_overrides_are_rejected():
    with pytest.raises(ValueError, match="clip_range"):
        PretrainCallback(fine_tuning_overrides={"clip_range": 0.1})
    with pytest.raises(ValueError, match="learning_rate"):
        PretrainCallback(fine_tuning_overrides={"learning_rate": "fast"})
    with pytest.raises(ValueError, match="only to PPO"):
        make_agent(DQN).learn(1, PretrainCallback(fine_tuning_overrides={"batch_size": 8}))


def test_a_policy_on_vectors_starts_trained_and_vec_normalize_keeps_updating(tmp_path):
    venv = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    agent = PPO("MlpPolicy", venv, n_steps=64, seed=0).learn(0, PretrainCallback())
    assert not get_extractors(agent) and agent.pretraining["env_steps"] == 1000
    # A random policy gets about -1,200
    assert evaluate_policy(agent, venv, 10)[0] > -800
    assert 3000 < venv.obs_rms.count < 3100
    # The critic is in the units of the normalized reward
    value = agent.policy.predict_values(agent.policy.obs_to_tensor(venv.normalize_obs(np.array([-1.0, 0, 0])))[0]).item()
    assert -900 < venv.unnormalize_reward(value) < -100

    agent.save(tmp_path / "agent")
    resumed = PPO.load(tmp_path / "agent", venv).learn(0, callback := PretrainCallback())
    assert th.equal(flatten_weights(resumed.policy), flatten_weights(agent.policy))
    assert th.equal(flatten_weights(callback.world_model), flatten_weights(agent.world_model))
    with pytest.raises(ValueError, match="n_steps=50"):
        resumed.learn(0, PretrainCallback(n_steps=50))


@pytest.mark.parametrize("algorithm, env_id", [(PPO, "CartPole-v1"), (PPO, "MountainCar-v0"), (RecurrentPPO, "Pendulum-v1")])
def test_a_policy_that_the_model_cannot_improve_is_left_as_it_is(algorithm, env_id):
    agent = make_agent(algorithm, gym.make(env_id))
    weights = flatten_weights(agent.policy)
    assert th.equal(flatten_weights(agent.learn(0, PretrainCallback(n_steps=100)).policy), weights)


def test_imagination_starts_from_the_pretraining_steps_on_a_camera():
    agent = make_agent(SAC, CameraEnv())
    agent.learn(10, [ImaginationCallback(update_ratio=0.02, warmup_steps=50), PretrainCallback(n_steps=100)])
    assert all(extractor.frozen for extractor in get_extractors(agent).values())
    assert (agent.imagination.n_initial_steps, agent.imagination.n_fitted_steps, agent.replay_buffer.size()) == (100, 101, 110)


def test_the_replay_buffer_gets_each_envs_steps_in_order():
    agent = make_agent(DQN, DummyVecEnv([lambda index=index: ClockEnv(index) for index in range(2)]))
    fill_replay_buffer(agent, collect_transitions(agent.env, 16, seed=0))
    buffer = agent.replay_buffer
    assert buffer.size() == 8 and (buffer.observations[:8, :, 0] == [0, 1]).all()
    assert buffer.next_observations[:8, 1, 2].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert (buffer.dones[:8, 1].nonzero()[0].tolist(), buffer.timeouts[:8, 1].nonzero()[0].tolist()) == ([2, 5, 7], [5, 7])
    assert (buffer.rewards == buffer.actions[..., 0]).all()


@pytest.mark.parametrize("name", ["vector", "float image", "channels last", "dict"])
def test_the_replay_buffer_holds_the_steps_as_the_algorithm_would_store_them(name):
    space = OBSERVATION_SPACES[name]
    options = {"features_extractor_class": PlainExtractor}
    agents = [make_agent(SAC, create_noise_venv(space, spaces.Box(-2, 2, (1,))), policy_kwargs=options) for _ in range(2)]
    data = collect_transitions(agents[0].env, 20, seed=0)
    fill_replay_buffer(agents[0], data)
    agents[1].env.seed(0)
    agents[1].learn(20)
    filled, expected = (flatten_rows(agent.replay_buffer.next_observations) for agent in agents)
    np.testing.assert_array_equal(filled, expected)
    np.testing.assert_allclose(2 * agents[0].replay_buffer.actions[:10, 0], data.actions[:10], atol=1e-6)


def test_count_steps_puts_pretraining_on_the_axis_and_in_the_budget(tmp_path):
    agent = make_agent(PPO)
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(264, PretrainCallback(n_steps=200, n_updates=2, count_steps=True))
    assert pd.read_csv(tmp_path / "progress.csv")["time/total_timesteps"].dropna().tolist() == [232, 264]
    with pytest.raises(ValueError, match="leave none of total_timesteps=200"):
        make_agent(PPO).learn(200, PretrainCallback(n_steps=200, count_steps=True))


@pytest.mark.parametrize("progress_bar, is_expected", [(None, True), (False, False)])
def test_piped_output_shows_progress_as_lines(progress_bar, is_expected, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_INTERVAL_SECONDS", 0.05)
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: time.sleep(0.01) or reward)
    collect_transitions(env, 30, progress_bar=progress_bar)
    output = capsys.readouterr().err
    assert (output.count("Collecting: ") > 1) == is_expected and "\r" not in output
