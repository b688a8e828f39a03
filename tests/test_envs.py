import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import zoo
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as sb3_check
from stable_baselines3.common.env_util import make_vec_env

from sb3_lwm.envs import MazeCurriculum, MiniGridSymbols, NoisyTV, jit, native_vec_env
from sb3_lwm.envs import pyramids_physics as physics
from sb3_lwm.envs.maze_maps import compute_distances

ENV_IDS = ["LwmMaze-8x8-v0", "LwmMaze-16x16-v0", "LwmMaze-28x28-v0", "LwmPyramids-v0"]


def create_empty_map(**changes):
    walls = np.ones((8, 8), dtype=bool)
    walls[1:-1, 1:-1] = False
    return {"walls": walls, "goal": (1, 6), "start": (3, 3)} | changes


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_envs_pass_both_checkers(env_id):
    gymnasium_check(gym.make(env_id, render_mode="rgb_array").unwrapped, skip_close_check=True)
    sb3_check(gym.make(env_id), warn=False)


def test_maze_moves_go_clockwise_from_north():
    env = gym.make("LwmMaze-8x8-v0")
    for action, cell in enumerate([(2, 3), (2, 4), (3, 4), (4, 4), (4, 3), (4, 2), (3, 2), (2, 2)]):
        env.reset(options=create_empty_map())
        observation, reward, terminated, _, _ = env.step(action)
        assert (np.argwhere(observation[2]).tolist(), reward, terminated) == ([list(cell)], -0.01, False)


@pytest.mark.parametrize("action, cell, reward", [(0, (0, 5), -1), (2, (1, 6), 1)])
def test_maze_terminates_on_a_wall_or_the_goal(action, cell, reward):
    env = gym.make("LwmMaze-8x8-v0")
    env.reset(options=create_empty_map(start=(1, 5)))
    observation, actual_reward, terminated, _, info = env.step(action)
    assert (observation[2][cell], actual_reward, terminated, info["is_success"]) == (255, reward, True, reward > 0)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"goal": (0, 0)}, "free cell"),
        ({"walls": np.ones((9, 9))}, "8x8"),
        ({"walls": np.zeros((8, 8))}, "border"),
        ({"gaol": 1}, "gaol"),
    ],
)
def test_maze_rejects_an_invalid_map(changes, message):
    with pytest.raises(ValueError, match=message):
        gym.make("LwmMaze-8x8-v0").reset(options=create_empty_map(**changes))


@pytest.mark.parametrize("level", [1, 3, None])
def test_generated_maps_match_the_reference_statistics_and_the_level(level):
    venv = native_vec_env(make_vec_env("LwmMaze-16x16-v0", 1, seed=0))
    venv.env_method("set_level", level)
    maps = np.concatenate([venv.reset() for _ in range(1500)]) > 0
    distances = [compute_distances(walls, *np.argwhere(goal)[0])[agent][0] for walls, goal, agent in maps]
    assert maps[:, 0, 1:-1, 1:-1].mean() == pytest.approx(0.2, abs=0.015)
    assert min(distances) == 1
    assert max(distances) == level if level else np.mean(distances) == pytest.approx(6.8, abs=0.4)


def test_curriculum_level_is_shared_and_restored_on_load(tmp_path):
    venv = make_vec_env("LwmMaze-8x8-v0", 3, seed=0)
    agent = PPO("MlpPolicy", venv, n_steps=64, n_epochs=1, seed=0).learn(384, MazeCurriculum(threshold=0.05, window=5))
    assert agent.maze_level > 1
    assert [env.unwrapped.level for env in venv.envs] == [agent.maze_level] * 3
    agent.save(tmp_path / "agent")
    new_venv = make_vec_env("LwmMaze-8x8-v0", 1)
    PPO.load(tmp_path / "agent", new_venv).learn(1, MazeCurriculum())
    assert new_venv.envs[0].unwrapped.level == agent.maze_level
    PPO.load(tmp_path / "agent", new_venv).learn(1, MazeCurriculum(max_level=1))
    assert new_venv.get_attr("level") == [1]


def create_fixed_pyramids_env():
    """The agent is at the center and faces the switch, along +z. The pyramid appears behind it. There are no stones."""
    env = gym.make("LwmPyramids-v0").unwrapped
    env.reset(seed=0)
    env.simulator.agents[0] = 0
    env.simulator.positions[0, :2] = (0, 10), (0, -30)
    env.simulator.object_types[0, 2:] = physics.ABSENT
    return env


def test_pyramids_rays_and_motion_follow_the_rules():
    env = create_fixed_pyramids_env()
    rays = env.step(physics.IDLE)[0][:-4].reshape(21, 8)
    np.testing.assert_allclose(rays[3], [0, 0, 0, 1, 0, 0, 0, 8 / 35])
    # 46.7 degrees to the right, the ray hits the divider whose face is at x = 16
    np.testing.assert_allclose(rays[5], [0, 1, 0, 0, 0, 0, 0, 16 / np.sin(np.radians(140 / 3)) / 35], rtol=1e-6)
    assert env.step(physics.FORWARD)[0][-1] == pytest.approx(1 - 0.96**5)
    env.step(physics.RIGHT)
    assert env.simulator.agents[0, physics.HEADING] == pytest.approx(np.radians(20))


def test_pyramids_reward_requires_switch_then_pyramid_then_cube():
    env = create_fixed_pyramids_env()
    object_types, agent = env.simulator.object_types[0], env.simulator.agents[0]
    for action, expected in ((physics.FORWARD, physics.BRICK), (physics.BACK, physics.GOAL)):
        for _ in range(30):
            observation, reward, terminated, _, _ = env.step(action)
            assert (reward, terminated) == (0, False)
            if object_types[physics.TARGET_SLOT] == expected:
                break
        assert (object_types[physics.TARGET_SLOT], observation[-4]) == (expected, 1)
    agent[physics.VX : physics.VZ + 1] = 0
    agent[physics.HEADING] = np.arctan2(*(env.simulator.positions[0, physics.TARGET_SLOT] - agent[:2]))
    assert (1.0, True) in [env.step(physics.FORWARD)[1:3] for _ in range(10)]


def test_pyramids_agents_never_enter_a_wall():
    venv = native_vec_env(make_vec_env("LwmPyramids-v0", 16, seed=0))
    venv.reset()
    for actions in np.random.default_rng(0).choice(5, size=(900, 16), p=[0, 0.8, 0, 0.1, 0.1]):
        venv.step(actions)
        positions = venv.unwrapped.backend.agents[:, None, :2]
        assert (np.abs(positions) < 49.5).all()
        assert not (np.abs(positions - physics.WALLS[:, :2]) < physics.WALLS[:, 2:] + 0.499).all(axis=2).any()


@pytest.mark.parametrize("mode, expected_changes", [("always", [True, True]), ("remote", [False, True])])
def test_noisy_tv_resamples_by_mode_and_preserves_the_original_observation(mode, expected_changes):
    reference_env, env = gym.make("CartPole-v1"), NoisyTV(gym.make("CartPole-v1"), mode)
    reference_env.reset(seed=0)
    noise = env.reset(seed=0)[0][4:]
    for action, changed in zip((0, env.action_space.n - 1), expected_changes, strict=True):
        observation = env.step(action)[0]
        np.testing.assert_array_equal(observation[:4], reference_env.step(min(action, 1))[0])
        assert env.observation_space.contains(observation) and (observation[4:] != noise).any() == changed
        noise = observation[4:]


def test_minigrid_symbols_are_lossless():
    reference_env = gym.make("minigrid:MiniGrid-KeyCorridorS3R3-v0")
    bits = MiniGridSymbols(reference_env).reset(seed=0)[0].reshape(7, 7, 20)
    decoded = np.stack([one_hots.argmax(axis=2) for one_hots in np.split(bits, [11, 17], axis=2)], axis=2)
    np.testing.assert_array_equal(decoded, reference_env.reset(seed=0)[0]["image"])


@pytest.mark.parametrize(
    "options, message",
    [({"idle_action": 0}, "idle_action=0 has no effect"), ({"mode": "remote", "idle_action": 2}, "outside")],
)
def test_noisy_tv_rejects_an_unused_or_invalid_idle_action(options, message):
    with pytest.raises(ValueError, match=message):
        NoisyTV(gym.make("CartPole-v1"), **options)


def test_kernels_compile_without_a_writable_cache_directory(tmp_path):
    # Numba may only use its user-wide directory, and that path lies below a regular file
    (tmp_path / "file").touch()
    variables = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator", "XDG_CACHE_HOME": str(tmp_path / "file" / "cache")}
    script = tmp_path / "script.py"
    script.write_text(
        f"import runpy\ncompile_kernel = runpy.run_path({jit.__file__!r})['compile_kernel']\n"
        "kernel = compile_kernel(lambda value: 2 * value)\nprint(kernel(21), kernel.stats.cache_path)"
    )
    result = subprocess.run([sys.executable, script], env=os.environ | variables, capture_output=True, text=True)
    assert result.stdout.split() == ["42", "None"], result.stderr


def test_the_zoo_records_a_video_through_its_custom_envs_module(tmp_path):
    entry = zoo.create_entry(vec_env_wrapper="sb3_lwm.envs.native_vec_env")
    run_directory = zoo.train(tmp_path, entry, "--eval-freq", -1, env="LwmMaze-8x8-v0")
    (tmp_path / "custom_envs.py").write_text("import sb3_lwm")
    arguments = ["-m", "rl_zoo3.record_video", "--env", "LwmMaze-8x8-v0", "-f", run_directory.parents[1], "-n", "5"]
    result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert next(run_directory.glob("videos/*.mp4")).stat().st_size > 0
