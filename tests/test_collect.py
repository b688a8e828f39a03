import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ClockEnv, NoiseEnv, create_image_space, create_noise_venv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_lwm import Transitions, collect_transitions
from sb3_lwm.envs import native_vec_env


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 9) | st.just(10**6), min_size=1, max_size=3), st.integers(1, 3), st.integers(2, 60))
def test_episode_boundaries_are_preserved(lengths, n_envs, n_steps):
    venv = DummyVecEnv([lambda env_id=env_id: ClockEnv(env_id, lengths) for env_id in range(n_envs)])
    data = collect_transitions(venv, n_steps, seed=0)
    before, after = data.observations(data.sources), data.observations(data.targets)
    assert n_steps <= len(data) == data.n_env_steps < n_steps + n_envs
    np.testing.assert_array_equal(after - before, np.tile([0, 0, 1], (len(data), 1)))
    np.testing.assert_array_equal(data.rewards, data.actions)
    episodes = after[:, 1].astype(int)
    is_last = after[:, 2] == np.take(lengths, episodes, mode="wrap")
    np.testing.assert_array_equal(data.terminated, is_last & (episodes % 2 == 0))
    np.testing.assert_array_equal(data.truncated, is_last & (episodes % 2 == 1))
    np.testing.assert_array_equal(data.episodes, np.unique(before[:, :2], axis=0, return_inverse=True)[1].ravel())

    sequences, mask = data.get_sequences(np.arange(len(data)), 4)
    assert (data.episodes[sequences] == data.episodes).all()
    assert (before[sequences, 2] == before[:, 2] + np.arange(4)[:, None])[mask].all()
    training, held_out = data.split(0.2, np.random.default_rng(0))
    assert len(training) and len(held_out) and sorted([*training, *held_out]) == list(range(len(data)))
    assert len(set(data.episodes[training]) & set(data.episodes[held_out])) <= 1


def test_stacked_atari_frames_are_stored_once_and_restored_exactly():
    def create_venv():
        return VecFrameStack(make_atari_env("ale_py:PongNoFrameskip-v4", 1), 4)

    data = collect_transitions(create_venv(), 300, seed=1)
    assert data.nbytes / len(data) * 100_000 < 1e9
    venv = create_venv()
    venv.seed(1)
    venv.reset()
    for step in range(20):
        observation = venv.step(data.actions[[step]])[0]
        np.testing.assert_array_equal(data.observations(data.targets[[step]]), observation.transpose(0, 3, 1, 2))


def test_saving_and_joining_preserve_every_step(tmp_path):
    space = spaces.Dict(image=create_image_space(2, 5, 5), gear=spaces.Discrete(3))
    first, second = (collect_transitions(create_noise_venv(space, spaces.Discrete(2)), 20, seed=seed) for seed in (0, 5))
    (first + second).save(tmp_path / "data é.lwm")
    joined = Transitions.load(tmp_path / "data é.lwm")
    assert (len(joined), joined.n_env_steps, joined.episodes[20]) == (40, 40, first.episodes[-1] + 1)
    for key in space.spaces:
        expected = np.concatenate([data.observations(data.targets)[key] for data in (first, second)])
        np.testing.assert_array_equal(joined.observations(joined.targets)[key], expected)


@pytest.mark.parametrize("monitor_type", ["dummy", "subproc", "vec monitor"])
def test_monitors_skip_the_collected_episodes_and_then_resume(monitor_type, tmp_path):
    if monitor_type == "vec monitor":
        venv = VecMonitor(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2), str(tmp_path))
    else:
        venv = make_vec_env(
            "CartPole-v1", 2, monitor_dir=str(tmp_path), vec_env_cls=SubprocVecEnv if monitor_type == "subproc" else None
        )
    assert collect_transitions(venv, 300, seed=0).terminated.any()
    venv.reset()
    n_episodes = sum(venv.step(np.zeros(2, dtype=int))[2].sum() for _ in range(15))
    assert len(load_results(str(tmp_path))) == n_episodes > 0
    venv.close()


def test_an_atari_game_does_not_carry_over_into_training():
    venv = make_atari_env("ale_py:BreakoutNoFrameskip-v4", 1)
    collect_transitions(venv, 70, seed=0)
    ale = venv.envs[0].unwrapped.ale
    assert ale.lives() < 5
    venv.reset()
    assert ale.lives() == 5


def test_normalization_is_calibrated_counted_and_then_frozen():
    venv = VecNormalize(make_vec_env("Pendulum-v1", 2))
    data = collect_transitions(venv, 1000, seed=0)
    assert data.n_env_steps == 1000
    assert data.rewards.min() < -5, "rewards are not normalized"
    mean, reward_count = venv.obs_rms.mean.copy(), venv.ret_rms.count
    assert collect_transitions(venv, 200, seed=1).n_env_steps == 200
    np.testing.assert_array_equal(venv.obs_rms.mean, mean)
    assert venv.ret_rms.count == reward_count < 1
    venv.step(np.zeros((2, 1)))
    assert venv.ret_rms.count > reward_count


@pytest.mark.parametrize("wrap", [lambda venv: venv, native_vec_env])
def test_alternatives_are_other_neighbors_and_count_as_steps(wrap):
    data = collect_transitions(wrap(make_vec_env("LwmMaze-8x8-v0", 2)), 100, alternatives=True, seed=0)
    source, target, other = (
        np.argwhere(data.observations(indices)[:, 2])[:, 1:] for indices in (data.sources, data.targets, data.alternatives)
    )
    assert (np.abs(other - source).max(axis=1) == 1).all() and (other != target).any(axis=1).all()
    assert data.n_env_steps >= 200


def test_alternatives_are_not_collected_through_wrappers_that_change_observations():
    venv = VecFrameStack(make_vec_env("LwmMaze-8x8-v0"), 2)
    assert collect_transitions(venv, 20, alternatives=True).alternatives is None


def test_policy_masks_and_repeats_determine_the_actions():
    agent = PPO("MlpPolicy", "CartPole-v1")
    agent.policy.action_net.bias.data[1] = 100
    assert collect_transitions(gym.make("CartPole-v1"), 50, policy=agent).actions.all()
    masked = NoiseEnv(spaces.Discrete(2), spaces.Discrete(4))
    masked.action_masks = lambda: np.array([False, True, False, True])
    assert set(collect_transitions(masked, 50, seed=0).actions) == {1, 3}
    actions = collect_transitions(ClockEnv(lengths=[10**6]), 500, repeat_probability=0.9, seed=0).actions
    assert 0.01 < np.mean(np.diff(actions) != 0) < 0.1


def test_an_unsupported_space_is_named_in_the_error():
    with pytest.raises(ValueError, match="Tuple"):
        collect_transitions(gym.make("Blackjack-v1"), 10)
