import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    ALGORITHMS,
    OBSERVATION_SPACES,
    ClockEnv,
    create_default_env,
    create_noise_venv,
    flatten_weights,
    make_agent,
)
from sb3_contrib import ARS
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_lwm import CuriosityCallback, PlainExtractor, PretrainCallback, WorldModel
from sb3_lwm.sb3.extractor import get_extractors


def create_callback(**options):
    return PretrainCallback(**(dict(n_steps=200, n_updates=10) | options))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_callback_pretrains_once_and_not_on_resume(algorithm, tmp_path):
    callback = create_callback()
    agent = make_agent(algorithm).learn(64, callback)
    assert (agent.num_timesteps, agent.pretraining["env_steps"]) == (64, 200)
    agent.save(tmp_path / "agent")
    resumed = algorithm.load(tmp_path / "agent", create_default_env(algorithm)).learn(48, create_callback())
    assert resumed.pretraining == agent.pretraining
    for extractor in get_extractors(resumed).values():
        assert th.equal(flatten_weights(extractor.world_model), flatten_weights(callback.world_model))


def test_pretraining_steps_are_logged_separately(tmp_path):
    agent = make_agent(PPO, make_vec_env("Pendulum-v1", monitor_dir=str(tmp_path / "monitor")), n_steps=224)
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(224, create_callback(n_steps=450, save_path=tmp_path / "model.lwm"))
    assert load_results(str(tmp_path / "monitor"))["l"].tolist() == [200]
    log = pd.read_csv(tmp_path / "progress.csv")
    assert (
        log["pretrain/env_steps"].max() == 450
        and log["pretrain/seconds"].max() > 0
        and log["pretrain/hinge_loss"].count() == 10
    )
    assert WorldModel.load(tmp_path / "model.lwm").summary["env_steps"] == 450


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_first_step_starts_from_a_reset_observation(algorithm):
    agent, offsets = make_agent(algorithm), []

    def record_offset(*_):
        offsets.append(np.abs(agent._last_obs - agent.env.envs[0].unwrapped.state)[0, [0, 2]].max())
        return False

    agent.learn(32, [ConvertCallback(record_offset), create_callback()])
    # Cart and pole have moved for one step at a starting speed of at most 0.05
    assert offsets[0] <= 0.001


def test_normalization_statistics_are_frozen():
    venv, callback = VecNormalize(make_vec_env("CartPole-v1", 2)), create_callback()
    make_agent(PPO, venv).learn(256, callback)
    np.testing.assert_array_equal(venv.obs_rms.mean, callback.world_model.normalization["/mean"])
    assert venv.obs_rms.var.max() != 1 and venv.training


def test_atari_is_pretrained_on_stacked_frames():
    callback = create_callback(n_steps=64, n_updates=3, batch_size=8)
    venv = VecFrameStack(make_atari_env("ale_py:BreakoutNoFrameskip-v4", 1, seed=0), 4)
    agent = PPO("CnnPolicy", venv, n_steps=16, batch_size=16, seed=0).learn(16, callback)
    assert callback.world_model.observation_space.shape == (4, 84, 84)
    assert agent.rollout_buffer.observations.shape == (16, 256)
    assert agent.predict(venv.reset())[0].shape == (1,)


def test_the_same_seed_gives_the_same_run():
    first, repeated, other = (
        flatten_weights(make_agent(PPO, seed=seed).learn(64, create_callback()).policy) for seed in (1, 1, 2)
    )
    assert th.equal(first, repeated) and not th.equal(first, other)


def test_invalid_options_raise_before_collection():
    for options, message in (
        (dict(objectve="vae"), "'objective'"),
        (dict(frosen=False), "'frozen'"),
        (dict(objective="vea"), "'vae'"),
    ):
        with pytest.raises(ValueError, match=f"Did you mean {message}"):
            PretrainCallback(**options)
    with pytest.raises(ValueError, match="Did you mean 'latent_dim'"):
        make_agent(PPO).learn(32, create_callback(n_steps=10**9, model_kwargs={"latent": 4}))
    with pytest.raises(TypeError, match="ARS"):
        ARS("LinearPolicy", "Pendulum-v1").learn(100, create_callback())
    for extractor, options in ((FlattenExtractor, {}), (PlainExtractor, {"latent_dim": 3})):
        policy_kwargs = dict(features_extractor_class=extractor, features_extractor_kwargs=options)
        with pytest.raises(ValueError, match="features_extractor_class"):
            make_agent(PPO, policy_kwargs=policy_kwargs).learn(32, create_callback())


def test_a_dict_with_an_image_too_small_for_nature_cnn():
    venv = create_noise_venv(OBSERVATION_SPACES["dict"], spaces.Discrete(2))
    agent = make_agent(PPO, venv, policy_kwargs=dict(features_extractor_class=PlainExtractor)).learn(32, create_callback())
    assert get_extractors(agent)


def test_a_trained_policy_is_refused_and_unchanged():
    agent = make_agent(PPO).learn(32)
    trained = flatten_weights(agent.policy)
    with pytest.raises(ValueError, match="would reinitialize"):
        agent.learn(32, create_callback())
    assert th.equal(flatten_weights(agent.policy), trained)


@pytest.mark.parametrize("length", [1, 10**9], ids=["one step", "endless"])
@pytest.mark.parametrize("objective", ["contrastive", "predictive"])
def test_unregistered_envs_with_extreme_episodes_and_a_reused_array(length, objective):
    callbacks = [create_callback(objective=objective), CuriosityCallback(["icm", "e3b"])]
    agent = make_agent(PPO, ClockEnv(lengths=(length,))).learn(64, callbacks)
    assert flatten_weights(agent.policy).isfinite().all()
    assert np.isfinite(list(agent.curiosity.metrics.values())).all()
    assert agent.curiosity.scales[0].totals[0] == 64


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
def test_target_networks_hold_the_pretrained_weights_and_buffers_at_the_first_update(algorithm, frozen):
    agent, callback, states = make_agent(algorithm), create_callback(frozen=frozen), {}
    agent.train = lambda **_: states.update({name: each.encoder.state_dict() for name, each in get_extractors(agent).items()})
    agent.learn(48, callback)
    assert any("target" in name for name in states)
    pretrained = callback.world_model.encoder.state_dict()
    for state in states.values():
        th.testing.assert_close(state, dict(pretrained))


@pytest.mark.parametrize("path", ["directory", "file/model.lwm"])
def test_a_path_that_cannot_be_written_is_refused_before_collecting(path, tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="directory"):
        make_agent(PPO).learn(32, create_callback(n_steps=10**12, save_path=tmp_path / path))


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_observations_that_do_not_start_at_zero(algorithm):
    venv = create_noise_venv(spaces.Discrete(5, start=1), spaces.Discrete(2))
    agent = make_agent(algorithm, venv).learn(64, [create_callback(), CuriosityCallback()])
    assert agent.predict(np.arange(1, 6))[0].shape == (5,)


def test_an_action_space_with_nonzero_start_is_refused():
    venv = create_noise_venv(spaces.Discrete(5), spaces.Discrete(3, start=1))
    for callback in (CuriosityCallback(), create_callback(), create_callback(frozen=False, model_updates=1)):
        with pytest.raises(ValueError, match="start=0"):
            make_agent(PPO, venv).learn(32, callback)
