"""The shipped configs, and the unmodified Zoo's commands on their outputs."""

import subprocess
import sys

import gymnasium as gym
import pytest
import torch as th
import zoo
from helpers import flatten_weights
from rl_zoo3 import cli as zoo_cli
from rl_zoo3.utils import ALGOS
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import load_results
from zoo import CONFIGS, shorten_entry

from sb3_lwm import WorldModelExtractor

ENV_BY_ENTRY = {"atari": "PongNoFrameskip-v4", "default": "CartPole-v1"}
MAZE = "LwmMaze-16x16-v0"


@pytest.mark.parametrize(
    "config, name", [(config, name) for config in CONFIGS if "imagination" not in config for name in CONFIGS[config]]
)
def test_every_shipped_entry_trains_and_runs_in_enjoy(config, name, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_lwm.objectives.VAE.min_latent_std", 0)
    algo, env = config.partition("_")[0], ENV_BY_ENTRY.get(name, name)
    run = zoo.train(tmp_path, shorten_entry(CONFIGS[config][name]), "--eval-freq", -1, env=env, algo=algo)
    agent = ALGOS[algo].load(run / f"{env}.zip")
    assert hasattr(agent, "curiosity") == config.endswith(("icm", "explore"))
    assert hasattr(agent, "pretraining") == ("PretrainCallback" in str(CONFIGS[config][name]))
    zoo.enjoy(tmp_path, "-n", 3, "--no-render", env=env, algo=algo)


@pytest.mark.parametrize("algo, env", [("ppo", "Pendulum-v1"), ("sac", "Pendulum-v1"), ("dqn", "CartPole-v1")])
def test_every_imagination_config_trains_resumes_and_runs_in_enjoy(algo, env, tmp_path):
    entry = CONFIGS[f"{algo}_imagination"]["default"]
    entry = entry | {"n_timesteps": 64, "callback": {entry["callback"]: {"warmup_steps": 60, "update_ratio": 0.01}}}
    run = zoo.train(tmp_path, entry, "--eval-freq", -1, env=env, algo=algo)
    run = zoo.train(tmp_path, entry, "--eval-freq", -1, "-i", run / f"{env}.zip", env=env, algo=algo)
    agent = ALGOS[algo].load(run / f"{env}.zip")
    assert agent._n_updates == 0 and len(agent.imagination.store) == 128 and agent.imagination.n_fitted_steps > 100
    zoo.enjoy(tmp_path, "-n", 3, "--no-render", env=env, algo=algo)


def test_training_with_checkpoints_subprocesses_resume_enjoy_and_plots(tmp_path, monkeypatch, capsys):
    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rl_zoo3", *map(str, arguments)])
        zoo_cli.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    config = zoo.write_config(tmp_path / "config.yml", shorten_entry(CONFIGS["ppo_contrastive"][MAZE]))
    task = f"--algo ppo --env {MAZE} --gym-packages sb3_lwm".split()
    options = ["--conf-file", config, "-n", 640, "--save-freq", 320, "--eval-freq", 320, "--seed", 1]
    subprocess.run([sys.executable, "-m", "rl_zoo3.train", *task, *map(str, options), "--vec-env", "subproc"], check=True)
    first, second = (tmp_path / "logs" / "ppo" / f"{MAZE}_{run_id}" for run_id in (1, 2))
    assert "pretrain/" not in run_command("train", *task, *options, "-i", first / "rl_model_320_steps.zip")
    agents = [PPO.load(path) for path in (first / "best_model.zip", first / f"{MAZE}.zip", second / f"{MAZE}.zip")]
    pretrained = [flatten_weights(agent.policy.features_extractor.world_model) for agent in agents]
    assert all(th.equal(pretrained[0], other) for other in pretrained)
    assert isinstance(agents[2].policy.features_extractor, WorldModelExtractor)
    # The log holds no step of pretraining, and lacks only each env's unfinished episode
    assert 640 - 2 * gym.spec(MAZE).max_episode_steps < load_results(str(first))["l"].sum() <= 640
    assert "Mean reward" in run_command("enjoy", *task, "-f", "logs", "-n", 200, "--load-best")
    run_command("plot_train", "-a", "ppo", "-e", MAZE, "-f", "logs", "-w", 5)
    table = run_command("all_plots", "-a", "ppo", "-e", MAZE, "-f", "logs", "-min", 0, "--no-display")
    assert "+/-" in table


@pytest.mark.parametrize(
    "curiosity_entry", [{"vec_env_wrapper": "sb3_lwm.VecCuriosity"}, {"callback": "sb3_lwm.CuriosityCallback"}]
)
def test_curiosity_resumes_and_enjoy_shows_the_envs_reward(curiosity_entry, tmp_path, capsys):
    entry = zoo.create_entry(normalize=True, **curiosity_entry)
    first = zoo.train(tmp_path, entry, "--eval-freq", 32) / "CartPole-v1.zip"
    second = zoo.train(tmp_path, entry, "-i", first) / "CartPole-v1.zip"
    assert [PPO.load(path).curiosity.scales[0].totals[0] for path in (first, second)] == [64, 128]
    capsys.readouterr()
    zoo.enjoy(tmp_path, "-n", 600, "--no-render")
    lines = capsys.readouterr().out.splitlines()
    rewards, lengths = (
        [float(line.split()[-1]) for line in lines if line.startswith(f"Episode {initial}")] for initial in ("R", "L")
    )
    assert rewards == lengths != []
