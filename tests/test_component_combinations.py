"""Pretraining, curiosity and native envs together with SB3's wrappers, buffers and callbacks."""

import ale_py  # noqa: F401
import gymnasium as gym
import numpy as np
import pytest
import zoo
from helpers import make_agent
from sb3_contrib import QRDQN, TQC
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecVideoRecorder

from sb3_lwm import CuriosityCallback, PretrainCallback
from sb3_lwm.envs import native_vec_env

PRETRAIN_OPTIONS = dict(n_steps=120, n_updates=3, batch_size=16)


@pytest.mark.parametrize(
    "algorithm, create_venv, options",
    [
        (DQN, lambda: VecFrameStack(make_vec_env("CartPole-v1", 2), 3), dict(n_steps=3)),
        (QRDQN, lambda: make_vec_env("CartPole-v1", 2), {}),
        (
            TQC,
            lambda: make_vec_env(lambda: BitFlippingEnv(5, continuous=True, max_steps=5), 2),
            dict(replay_buffer_class=HerReplayBuffer),
        ),
    ],
    ids=["n-step", "plain", "her"],
)
@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored", "ignore:The last trajectory")
def test_off_policy_agent_resumes_with_its_buffer_and_vec_normalize(algorithm, create_venv, options, tmp_path):
    def create_callbacks():
        return [PretrainCallback(**PRETRAIN_OPTIONS), CuriosityCallback(["e3b", "rnd"])]

    venv = VecNormalize(create_venv(), norm_obs=algorithm is not TQC)
    agent = make_agent(algorithm, venv, train_freq=8, **options).learn(64, create_callbacks())
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    venv.save(tmp_path / "vecnormalize.pkl")
    loaded = algorithm.load(tmp_path / "agent", VecNormalize.load(tmp_path / "vecnormalize.pkl", create_venv()))
    loaded.load_replay_buffer(tmp_path / "buffer")
    observations = venv.reset()
    np.testing.assert_array_equal(*(model.predict(observations, deterministic=True)[0] for model in (agent, loaded)))
    loaded.learn(32, create_callbacks(), reset_num_timesteps=False)
    assert loaded.replay_buffer.size() == (64 + 32) // venv.num_envs


def test_zoo_resumes_the_best_model_under_its_pretraining_statistics(tmp_path):
    callbacks = zoo.create_pretrain_item(frozen=False, lr_scale=0.1), {"sb3_lwm.CuriosityCallback": dict(scale="lin_0.01")}
    entry = zoo.create_entry(*callbacks, normalize=True, frame_stack=2, n_epochs=1)
    arguments = "--eval-freq", 32, "--eval-episodes", 1
    first = zoo.train(tmp_path, entry, *arguments)
    second = zoo.train(tmp_path, entry, *arguments, "-i", first / "best_model.zip")
    expected, actual = (
        VecNormalize.load(run / "CartPole-v1/vecnormalize.pkl", make_vec_env("CartPole-v1")).normalize_obs(np.full(4, 50.0))
        for run in (first, second)
    )
    np.testing.assert_array_equal(actual, expected)
    assert first != second and actual.min() > 10


def test_a_redefined_env_class_gets_a_new_cached_model(tmp_path):
    """As in a notebook, both classes have the same name and no source file."""
    for reward in (1, 5):
        env_class = type("Reward", (gym.RewardWrapper,), {"reward": lambda self, _, reward=reward: reward})
        callback = PretrainCallback(cache_dir=tmp_path, seed=0, **PRETRAIN_OPTIONS)
        assert callback.fit(make_vec_env("CartPole-v1", wrapper_class=env_class)).reward_scale == reward


@pytest.mark.parametrize("env_id", ["LwmMaze-8x8-v0", "PongNoFrameskip-v4"])
def test_videos_of_native_envs_have_the_replaced_envs_frame_rate_and_shape(env_id, tmp_path):
    formats = []
    for venv in (make_vec_env(env_id), native_vec_env(make_vec_env(env_id))):
        recorder = VecVideoRecorder(venv, str(tmp_path), lambda _: False)
        recorder.reset()
        formats.append((recorder.frames_per_sec, recorder.render().shape))
    assert formats[0] == formats[1]
