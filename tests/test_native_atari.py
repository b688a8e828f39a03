"""Native Atari against ale-py's single env and SB3's AtariWrapper."""

import ale_py
import gymnasium as gym
import numpy as np
import psutil
import pygame
import pytest
import torch as th
from ale_py.vector_env import AtariVectorEnv
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from zoo import CONFIGS

from sb3_lwm.envs import native_vec_env

gym.register_envs(ale_py)
PONG, BREAKOUT = "PongNoFrameskip-v4", "BreakoutNoFrameskip-v4"


def create_native_env(env_id, n_envs=1, **env_kwargs):
    return native_vec_env(make_vec_env(env_id, n_envs, seed=0, env_kwargs=env_kwargs))


def measure_frames_per_step(venv):
    venv.reset()
    actions = np.zeros((1, *venv.action_space.shape), venv.action_space.dtype)
    return set(np.diff([venv.step(actions)[3][0]["episode_frame_number"] for _ in range(8)]))


def test_observations_equal_those_of_the_vector_env_across_lives_and_games():
    """No action is replaced after a lost life, and the explicit reset equals ale-py's autoreset."""
    venv, reference = create_native_env(BREAKOUT, 2), AtariVectorEnv("breakout", 2, autoreset_mode="SameStep")
    np.testing.assert_array_equal(venv.reset(), reference.reset(seed=0)[0])
    done_count = game_count = 0
    for actions in np.random.default_rng(0).integers(4, size=(260, 2)):
        observations, rewards, dones, infos = venv.step(actions)
        expected_observations, expected_rewards, game_over, _, expected_info = reference.step(actions)
        np.testing.assert_equal((observations, rewards), (expected_observations, expected_rewards))
        for index in game_over.nonzero()[0]:
            np.testing.assert_array_equal(infos[index]["terminal_observation"], expected_info["final_obs"][index])
            assert (infos[index]["lives"], venv.reset_infos[index]["lives"]) == (0, 5)
        done_count, game_count = done_count + dones.sum(), game_count + game_over.sum()
    assert done_count >= 5 * game_count > 0


def test_episodes_end_at_lives_and_the_monitor_records_whole_unclipped_games():
    keywords = {"info_keywords": ("lives", "episode_frame_number")}
    venv = native_vec_env(make_vec_env("SpaceInvadersNoFrameskip-v4", seed=0, monitor_kwargs=keywords), n_stack=2)
    assert venv.reset().shape == (1, 2, 84, 84) and venv.get_attr("observation_space") == [venv.observation_space]
    rng, clipped_rewards, life_count, info = np.random.default_rng(0), [], 0, {}
    while "episode" not in info:
        _, rewards, dones, (info,) = venv.step(rng.integers(6, size=1))
        clipped_rewards.append(rewards[0])
        life_count += dones[0]
        assert dones[0] == ("terminal_observation" in info) and info["TimeLimit.truncated"] is False
    episode = info["episode"]
    assert (life_count, max(clipped_rewards), episode["l"]) == (3, 1, len(clipped_rewards))
    assert episode["r"] >= 5 * sum(clipped_rewards)
    assert episode["episode_frame_number"] == pytest.approx(4 * episode["l"], abs=30)


@pytest.mark.parametrize(
    "env_id, env_kwargs, frameskip",
    [
        ("ALE/Pong-v5", {"frameskip": 2, "full_action_space": True}, 2),
        ("ALE/Pong-v5", {"frameskip": 8, "continuous": True}, 8),
        ("ALE/Pong-v5", {"frameskip": 1, "max_num_frames_per_episode": None, "mode": None}, 4),
        (PONG, {"max_num_frames_per_episode": 0, "obs_type": "grayscale"}, 4),
    ],
)
def test_settings_are_honored(env_id, env_kwargs, frameskip):
    original_venv = make_vec_env(env_id, env_kwargs=env_kwargs)
    action_space = original_venv.action_space
    venv = native_vec_env(original_venv)
    assert venv.action_space == action_space == venv.backend.single_action_space
    assert measure_frames_per_step(venv) == {frameskip}


@pytest.mark.parametrize(
    "env_id, env_kwargs",
    [
        (PONG, {"max_episode_steps": 80}),
        ("ALE/Pong-v5", {"max_episode_steps": 20}),
        (PONG, {"max_num_frames_per_episode": 80}),
    ],
)
def test_time_limits_truncate_after_80_frames(env_id, env_kwargs):
    venv = create_native_env(env_id, **env_kwargs)
    venv.reset()
    steps = [venv.step(np.zeros(1, int)) for _ in range(40)]
    assert [index for index, step in enumerate(steps, 1) if step[2][0]] == [20, 40]
    assert steps[19][3][0]["TimeLimit.truncated"] is True and steps[19][3][0]["episode"]["l"] == 20


@pytest.mark.parametrize(
    "env_kwargs", [{"mode": 1}, {"difficulty": 1}, {"obs_type": "ram"}, {"frameskip": (2, 5)}, {"sound_obs": True}], ids=str
)
def test_unsupported_settings_are_rejected(env_kwargs):
    with pytest.raises(ValueError, match=f"{next(iter(env_kwargs))}.*AtariWrapper"):
        create_native_env(PONG, **env_kwargs)


def test_differing_envs_and_wrappers_are_rejected():
    with pytest.raises(ValueError, match="repeat_action_probability"):
        native_vec_env(DummyVecEnv([lambda: gym.make(PONG), lambda: gym.make("PongNoFrameskip-v0")]))
    with pytest.raises(ValueError, match="AtariWrapper"):
        native_vec_env(make_vec_env(PONG, wrapper_class=AtariWrapper))


def test_color_observations_are_stacks_of_rgb_planes():
    color, gray = (
        native_vec_env(make_vec_env("ALE/Qbert-v5", 2, 0, env_kwargs={"max_episode_steps": 5}), 2, 42, grayscale)
        for grayscale in (False, True)
    )
    pairs = [(color.reset(), gray.reset())]
    for _ in range(5):
        results = [venv.step(np.array([2, 3])) for venv in (color, gray)]
        pairs.append([result[0] for result in results])
    pairs.append([result[3][1]["terminal_observation"][None] for result in results])
    for planes, expected in pairs:
        assert color.observation_space.contains(planes[0]) and (planes[:, -3] != planes[:, -1]).any()
        luminance = np.einsum("nfchw,c->nfhw", planes.reshape(-1, 2, 3, 42, 42), [0.299, 0.587, 0.114])
        assert np.abs(luminance - expected).mean() < 1


def test_every_shipped_config_emulates_four_frames_per_step():
    keys = ("env_wrapper", "vec_env_wrapper")
    entries = [{key: config["atari"].get(key) for key in keys} for config in CONFIGS.values() if "atari" in config]
    for entry in {str(entry): entry for entry in entries}.values():
        for env_id in (PONG, "ALE/Pong-v5"):
            venv = make_vec_env(env_id, wrapper_class=get_wrapper_class(entry))
            vec_env_wrapper = get_wrapper_class(entry, "vec_env_wrapper")
            assert measure_frames_per_step(vec_env_wrapper(venv) if vec_env_wrapper else venv) == {4}


def test_color_frames_match_the_observations_at_any_render_interval():
    # With sticky actions, game overs, and resets with and without a seed
    venv = native_vec_env(make_vec_env("ALE/Breakout-v5", env_kwargs={"max_episode_steps": 45}))
    assert venv.metadata == ale_py.AtariEnv.metadata
    rng = np.random.default_rng(0)
    for seed, step_counts in ((None, [20]), (None, []), (None, [1, 70]), (5, [30])):
        if seed is not None:
            venv.seed(seed)
        venv.reset()
        venv.step(np.ones(1, int))
        for step_count in step_counts:
            for actions in rng.integers(4, size=(step_count, 1)):
                venv.step(actions)
            # The paddle stops, so that max pooling does not widen it
            for _ in range(5):
                observation = venv.step(np.zeros(1, int))[0][0, -1]
            frame = venv.render()
            assert frame.shape == (210, 160, 3) and (frame[..., 0] != frame[..., 2]).any()
            paddle_columns = frame[191, :, 0] == 200
            expected_columns = np.flatnonzero(observation[76, 5:-5] > 70) + 5
            columns = np.flatnonzero(paddle_columns[10:-10]) + 10
            assert columns.mean() * 84 / 160 == pytest.approx(expected_columns.mean(), abs=2)


def test_human_mode_displays_each_step(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    pygame.display.quit()
    venv = create_native_env(PONG, render_mode="human")
    venv.reset()
    venv.step(np.zeros(1, int))
    assert venv.render("human") is None
    assert np.ptp(pygame.surfarray.array3d(pygame.display.get_surface()), axis=2).any()
    pygame.display.quit()


def test_invalid_actions_and_emulator_access_raise():
    venv = native_vec_env(make_vec_env(PONG, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}))
    venv.reset()
    with pytest.raises(ValueError, match=r"Discrete\(6\)"):
        venv.step(np.array([17]))
    with pytest.raises(AttributeError, match="not available under native_vec_env"):
        venv.env_method("clone_state")
    assert venv.env_method("get_action_meanings")[0][1] == "FIRE" and venv.get_attr("spec")[0].id == PONG


def test_emulator_threads_follow_the_torch_limit_and_end_on_close():
    def get_thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    original_venv, thread_limit = make_vec_env(PONG, 2), th.get_num_threads()
    th.set_num_threads(1)
    initial_ids = get_thread_ids()
    venv = native_vec_env(original_venv)
    started_ids = get_thread_ids() - initial_ids
    th.set_num_threads(thread_limit)
    venv.close()
    assert len(started_ids) == 1 and not started_ids & get_thread_ids()
