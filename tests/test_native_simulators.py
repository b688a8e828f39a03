"""The native maze and Pyramids against a DummyVecEnv of the same envs."""

import copy
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pygame
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecVideoRecorder

from sb3_lwm.envs import native_vec_env
from sb3_lwm.envs.maze import MazeEnv

MAZE, PYRAMIDS = "LwmMaze-8x8-v0", "LwmPyramids-v0"
EMPTY_MAP = {"walls": np.pad(np.zeros((6, 6), bool), 1, constant_values=True), "goal": (1, 6), "start": (3, 3)}


def create_mixed_envs(env_id, *env_kwargs, wrapper=Monitor):
    venv = DummyVecEnv([lambda kwargs=kwargs: wrapper(gym.make(env_id, **kwargs)) for kwargs in env_kwargs])
    venv.seed(1)
    return venv


def assert_same_rollout(expected, actual, step_count=40):
    episode_count = 0
    for actions in np.random.default_rng(0).integers(expected.action_space.n, size=(step_count, expected.num_envs)):
        steps = expected.step(actions), actual.step(actions)
        for info in steps[0][3] + steps[1][3]:
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(steps[1], steps[0])
        assert [array.dtype for array in steps[0][:3]] == [array.dtype for array in steps[1][:3]]
        assert actual.reset_infos == expected.reset_infos
        episode_count += steps[0][2].sum()
    assert episode_count > 0


FACTORIES = {
    "maze": lambda: make_vec_env(MAZE, 3, seed=3, monitor_kwargs={"info_keywords": ("level", "is_success")}),
    "pyramids": lambda: make_vec_env(PYRAMIDS, 3, seed=3, env_kwargs={"max_episode_steps": 9}),
    "rewards and time limits per env": lambda: create_mixed_envs(
        PYRAMIDS, {"step_reward": -1, "max_episode_steps": 5}, {"step_reward": 0.1, "max_episode_steps": 7}, {}
    ),
    "no monitor": lambda: create_mixed_envs(MAZE, {"max_episode_steps": 2}, {}, wrapper=lambda env: env),
    "nested time limits": lambda: create_mixed_envs(
        PYRAMIDS, {"max_episode_steps": 3}, {}, wrapper=lambda env: Monitor(gym.wrappers.TimeLimit(env, 6))
    ),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_rollouts_equal_those_of_the_replaced_envs(name):
    expected, actual = FACTORIES[name](), native_vec_env(FACTORIES[name]())
    for seed in (None, None, 2**32):
        if seed is not None:
            assert actual.seed(seed) == expected.seed(seed)
        np.testing.assert_array_equal(actual.reset(), expected.reset())
        assert_same_rollout(expected, actual)
    if expected.env_is_wrapped(Monitor)[0]:
        for method in ("get_episode_rewards", "get_episode_lengths", "get_total_steps"):
            assert actual.env_method(method) == expected.env_method(method)


OPERATIONS = {
    "level": lambda venv: venv.env_method("set_level", 1, indices=[0, 2]),
    "options": lambda venv: venv.set_options([{}, EMPTY_MAP, {}]),
    "generator": lambda venv: venv.set_attr("np_random", np.random.Generator(np.random.MT19937(0)), indices=1),
}


@pytest.mark.parametrize("is_pending", [True, False])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_reach_the_selected_envs(name, is_pending):
    expected, actual = FACTORIES["maze"](), FACTORIES["maze"]()
    for venv in (expected, actual):
        venv.reset()
    OPERATIONS[name](expected)
    if is_pending:
        OPERATIONS[name](actual)
    actual = native_vec_env(actual)
    if not is_pending:
        OPERATIONS[name](actual)
    for _ in range(2):
        np.testing.assert_array_equal(actual.reset(), expected.reset())
        assert_same_rollout(expected, actual)


@pytest.mark.parametrize("name", ["maze", "pyramids"])
def test_attributes_rendering_and_copies_follow_the_batch(name, tmp_path):
    expected, actual = FACTORIES[name](), native_vec_env(FACTORIES[name]())
    for venv in (expected, actual):
        venv.reset()
        venv.set_attr("label", "second", indices=1)
    assert_same_rollout(expected, actual, 13)
    actual = copy.deepcopy(actual)
    assert actual.get_attr("label", 1) == ["second"] and not actual.has_attr("label")
    for attribute in ("spec", "metadata", "render_mode", "np_random_seed", "observation_space"):
        assert actual.get_attr(attribute) == expected.get_attr(attribute)
    np.testing.assert_equal(actual.env_method("reset", seed=7, indices=2), expected.env_method("reset", seed=7, indices=2))
    assert_same_rollout(expected, actual)
    np.testing.assert_array_equal(actual.render(), expected.render())
    assert VecVideoRecorder(actual, str(tmp_path), lambda _: False).frames_per_sec == 10


def test_human_rendering_needs_no_opencv_window(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    pygame.display.quit()
    venv = native_vec_env(make_vec_env(MAZE, 2, seed=0))
    venv.reset()
    assert venv.render("human") is None
    np.testing.assert_array_equal(pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1), venv.render())
    pygame.display.quit()


@pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, SubprocVecEnv])
def test_each_monitor_log_is_appended_to(vec_env_cls, tmp_path):
    def create_envs(directory, **kwargs):
        monitor_kwargs = {"info_keywords": ("level",), "override_existing": not directory.exists()}
        venv = make_vec_env(f"sb3_lwm:{MAZE}", 2, seed=0, monitor_dir=str(directory), monitor_kwargs=monitor_kwargs, **kwargs)
        venv.env_method("set_level", 2, indices=1)
        return venv

    subprocess_kwargs = {"start_method": "fork"} if vec_env_cls is SubprocVecEnv else None
    for _ in range(2):
        expected = create_envs(tmp_path / "expected")
        actual = native_vec_env(create_envs(tmp_path / "actual", vec_env_cls=vec_env_cls, vec_env_kwargs=subprocess_kwargs))
        np.testing.assert_array_equal(actual.reset(), expected.reset())
        assert_same_rollout(expected, actual)
        for venv in (expected, actual):
            venv.close()
        assert all(writer.file_handler.closed for writer in actual.get_attr("results_writer"))
    logs = [load_results(str(tmp_path / name))[["index", "r", "l", "level"]] for name in ("expected", "actual")]
    assert sorted(logs[0].fillna(0).values.tolist()) == sorted(logs[1].fillna(0).values.tolist())


def test_subprocess_envs_without_a_monitor_keep_their_time_limit():
    factories = [lambda: gym.make(PYRAMIDS, max_episode_steps=4)]
    expected, actual = DummyVecEnv(factories), native_vec_env(SubprocVecEnv(factories, start_method="fork"))
    for venv in (expected, actual):
        venv.seed(0)
        venv.reset()
    assert_same_rollout(expected, actual)


class DoubledRewardMaze(MazeEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 2 * reward, *rest


@pytest.mark.parametrize(
    "create_envs, message",
    [
        (lambda: make_vec_env("CartPole-v1"), "maze, Pyramids or Atari"),
        (lambda: make_vec_env(MAZE, wrapper_class=gym.wrappers.FlattenObservation), "FlattenObservation"),
        (lambda: make_vec_env(MAZE, wrapper_class=lambda env: gym.wrappers.TimeLimit(env, 2)), "TimeLimit"),
        (lambda: make_vec_env(MAZE, wrapper_class=Monitor), "Monitor"),
        (lambda: DummyVecEnv([lambda: gym.make(MAZE), lambda: gym.wrappers.ClipReward(gym.make(MAZE), 0)]), "ClipReward"),
        (lambda: VecFrameStack(make_vec_env(MAZE), 2), "VecFrameStack"),
        (lambda: create_mixed_envs(MAZE, {}, {"size": 9}), "one class and observation space"),
        (lambda: create_mixed_envs(replace(gym.spec(MAZE), entry_point=DoubledRewardMaze), {}), "DoubledRewardMaze.step"),
    ],
)
def test_envs_whose_behavior_would_change_are_rejected(create_envs, message):
    with pytest.raises(ValueError, match=message):
        native_vec_env(create_envs())


def test_n_stack_is_rejected_outside_atari():
    with pytest.raises(ValueError, match="n_stack=4 applies only to Atari"):
        native_vec_env(make_vec_env(MAZE), n_stack=4)


@pytest.mark.parametrize("env_id", [MAZE, PYRAMIDS])
def test_invalid_steps_raise(env_id):
    venv = native_vec_env(make_vec_env(env_id, 2))
    with pytest.raises(RuntimeError, match="reset"):
        venv.step(np.zeros(2, int))
    venv.reset()
    for actions in ([0, 8], [-1, 0], [0], [0, 0, 0]):
        with pytest.raises(ValueError, match=r"must be in|one action for each"):
            venv.step(np.array(actions))
