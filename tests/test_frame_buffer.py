"""The parts of qrdqn.yml: the replay buffer of frames, the dueling head and the motion encoder."""

import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import CameraEnv, create_image_space, create_noise_venv
from sb3_contrib import QRDQN
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from torch.nn import functional as F

from sb3_lwm import DuelingQRDQNPolicy, ExportablePolicy, FrameReplayBuffer, PretrainCallback, collect_transitions, pretrain
from sb3_lwm.envs import native_vec_env
from sb3_lwm.models.motion import MotionEncoder
from sb3_lwm.sb3.dueling import DuelingLinear

FRAME_SHAPE = (20, 30)


def fill_buffers(n_added, *classes, **options):
    venv = VecFrameStack(create_noise_venv(create_image_space(1, *FRAME_SHAPE), spaces.Discrete(3)), 4, "first")
    buffers = [cls(120, venv.observation_space, venv.action_space, "cpu", 2, **options) for cls in classes]
    observations, rng = venv.reset().copy(), np.random.default_rng(0)
    for _ in range(n_added):
        actions, rewards = rng.integers(3, size=2), rng.random(2)
        results, _, dones, infos = venv.step(actions)
        targets = np.array([info.get("terminal_observation", result) for info, result in zip(infos, results, strict=True)])
        for buffer in buffers:
            buffer.add(observations, targets, actions, rewards, dones, infos)
        observations = results.copy()
    return buffers


@pytest.mark.parametrize("n_added", [5, 60, 150])
def test_samples_equal_those_of_the_n_step_buffer_also_after_pickling(n_added):
    ours, reference = fill_buffers(n_added, FrameReplayBuffer, NStepReplayBuffer, n_steps=3, gamma=0.9)
    samples = []
    for buffer in (pickle.loads(pickle.dumps(ours)), reference):
        np.random.seed(0)
        samples.append(buffer._get_samples(np.arange(300) % buffer.size()))
    assert all(th.equal(*pair) for pair in zip(*samples, strict=True))


@pytest.mark.parametrize("n_added", [40, 100])
@pytest.mark.parametrize("age_exponent, expected", [(1, 0.25), (2, 0.5)])
def test_the_age_exponent_sets_the_share_of_the_newest_quarter(n_added, age_exponent, expected):
    (buffer,) = fill_buffers(n_added, FrameReplayBuffer, age_exponent=age_exponent)
    rewards = buffer.sample(5000).rewards.numpy()
    newest = buffer.rewards[np.arange(buffer.pos - buffer.size() // 4, buffer.pos)]
    assert np.isin(rewards, newest).mean() == pytest.approx(expected, abs=0.03)
    assert set(rewards.flat) == set(buffer.rewards[: buffer.size()].flat)


def test_each_frame_is_stored_once():
    (buffer,) = fill_buffers(200, FrameReplayBuffer)
    # Each episode of seven steps also has a first frame, and the zeros that pad its stack
    assert len(pickle.dumps(buffer)) < 1.8 * 120 * np.prod(FRAME_SHAPE)


def test_returns_shorten_as_transitions_are_added():
    options = dict(n_steps=1, initial_n_steps=4, annealing_steps=80, gamma=0.5)
    discounts = [fill_buffers(count, FrameReplayBuffer, **options)[0].sample(200).discounts.min() for count in (5, 20, 50)]
    assert discounts == [0.5**3, 0.5**2, 0.5]


@pytest.mark.parametrize(
    "space, options, message",
    [
        (spaces.Box(0, 1, (3,)), {}, "planes, height, width"),
        (create_image_space(2, 8, 8), {"optimize_memory_usage": True}, "Remove optimize_memory_usage"),
        (create_image_space(2, 8, 8), {"n_step": 3}, "Did you mean 'n_steps'"),
    ],
)
def test_invalid_buffer_arguments_are_refused(space, options, message):
    with pytest.raises(ValueError, match=message):
        FrameReplayBuffer(10, space, spaces.Discrete(2), **options)


def test_the_dueling_layer_adds_centered_advantages_to_the_value():
    layer = DuelingLinear(1, n_quantiles=2, n_actions=2)
    layer.bias.data = th.tensor([10.0, 1, 3, 20, 5, 5])
    assert layer(th.zeros(1, 1)).tolist() == [[9, 11, 20, 20]]


@pytest.mark.parametrize("act_with_target", [False, True])
def test_a_loaded_or_exported_policy_acts_with_the_chosen_network(act_with_target, tmp_path):
    agent = QRDQN(DuelingQRDQNPolicy, "CartPole-v1", policy_kwargs=dict(n_quantiles=1, act_with_target=act_with_target))
    for action, network in enumerate((agent.quantile_net, agent.quantile_net_target)):
        network.quantile_net[-1].bias.data[1 + action] = 100
    agent.policy.save(tmp_path / "policy")
    loaded = DuelingQRDQNPolicy.load(tmp_path / "policy")
    assert loaded.predict(np.zeros(4))[0] == ExportablePolicy(agent)(th.zeros(1, 4)).item() == int(act_with_target)


@pytest.mark.parametrize("zoom, n_stack", [(1, 1), (2, 2)])
def test_the_motion_encoder_reads_differences_from_the_background_and_between_frames(zoom, n_stack):
    data = collect_transitions(VecFrameStack(make_vec_env(lambda: CameraEnv(zoom, True), 4), n_stack), 200, seed=0)
    model = pretrain(data, model_kwargs={"encoder": "motion"}, n_updates=2, batch_size=8, seed=0)
    inputs = []
    model.encoder.network.branches[0].trunk.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    model.encode(data.observations(data.targets[5:6]))
    # Two squares of 16 pixels in the newest frame, and one that may have moved
    assert inputs[0].shape == (1, 3 * n_stack, 48, 48) and 16 <= inputs[0][0, -3:].any(dim=0).sum() <= 32
    assert inputs[0][0, :-3].any(dim=0).sum() <= 32


@pytest.mark.parametrize("size", [(84, 84), (96, 120), (97, 50)])
def test_downsampling_averages_blocks_of_pixels(size):
    encoder, frames = MotionEncoder(create_image_space(2, *size)), th.rand(3, 2, *size)
    assert th.allclose(encoder.downsample(frames), F.avg_pool2d(frames, encoder.stride, ceil_mode=True), atol=1e-6)


def test_qrdqn_starts_from_the_pretraining_steps_and_loads_with_its_buffer(tmp_path):
    def create_env():
        return native_vec_env(make_vec_env("ale_py:ALE/Seaquest-v5", 2, seed=0), n_stack=3, screen_size=42)

    options = dict(replay_buffer_class=FrameReplayBuffer, buffer_size=500, learning_starts=0, batch_size=8, seed=0)
    agent = QRDQN(DuelingQRDQNPolicy, create_env(), policy_kwargs=dict(n_quantiles=4), **options)
    model_options = dict(model_kwargs={"encoder": "motion"}, n_updates=2, batch_size=8, frozen=False)
    agent.learn(116, PretrainCallback(n_steps=100, count_steps=True, fill_replay_buffer=True, **model_options))
    assert agent.replay_buffer.size() == 58 and agent._n_updates == 2
    agent.save(tmp_path / "agent.zip")
    agent.save_replay_buffer(tmp_path / "buffer.pkl")
    loaded = QRDQN.load(tmp_path / "agent.zip", create_env())
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    observations = agent.replay_buffer.sample(8).observations
    assert th.equal(agent.quantile_net(observations), loaded.quantile_net(observations))
    assert loaded.learn(16, reset_num_timesteps=False).replay_buffer.size() == 66
