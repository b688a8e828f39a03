"""Shared benchmark utilities: stored results, and resumable runs of the unmodified Zoo."""

import json
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import yaml
from filelock import FileLock
from matplotlib.figure import Figure
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_lwm.common.serialization import write_atomically
from sb3_lwm.zoo import runs

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
LOGS = ROOT / "logs" / "benchmarks"
TRAINING_SEEDS = (200, 220, 240, 260, 280)
# Added to a training seed, it gives the evaluation seed
EVALUATION_OFFSET = 300
MAZE, PONG = "LwmMaze-16x16-v0", "PongNoFrameskip-v4"
# For a child process that is timed with each library's default thread count
DEFAULT_THREADS_ENVIRON = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
THESIS_AGENTS = ("vanilla", "vae", "contrastive")
MAZE_RUNS = [*(("ppo", seed) for seed in TRAINING_SEEDS[:3]), ("ppo_vanilla", TRAINING_SEEDS[0])]


def load_results(benchmark: str) -> dict:
    path = RESULTS / f"{benchmark}.json"
    return json.loads(path.read_text())["results"] if path.exists() else {}


def store_result(benchmark: str, key: str, result: dict) -> None:
    print(key, json.dumps({name: value for name, value in result.items() if name != "curve"}), flush=True)
    LOGS.mkdir(parents=True, exist_ok=True)
    with FileLock(LOGS / "results.lock"), write_atomically(RESULTS / f"{benchmark}.json") as path:
        results = sorted((load_results(benchmark) | {key: result}).items())
        rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in results)
        path.write_text(f'{{"machine": "{platform.machine()}, {psutil.cpu_count()} cores", "results": {{\n{rows}\n}}}}\n')


def save_figure(figure: Figure, name: str, dpi: int = 80) -> None:
    figure.savefig(ROOT / "docs" / "study" / f"{name}.png", dpi=dpi)


def run_jobs(benchmark: str, jobs: dict[str, Callable[[], dict]]) -> None:
    """Run the jobs that have no stored result. Command-line arguments select the jobs whose keys contain all of them."""
    for key, job in jobs.items():
        if all(substring in key for substring in sys.argv[1:]) and key not in load_results(benchmark):
            store_result(benchmark, key, job())


def train_agent(
    name: str, algo: str, env_id: str, config: str | None, seed: int, *arguments: str, n_threads: int = 1
) -> runs.Run:
    path = config and ROOT / "hyperparams" / config
    return runs.train(LOGS / name / str(seed), algo, env_id, path, seed, arguments, n_threads)


def train_on_maze(config: str, seed: int) -> runs.Run:
    """The plain agent trains for 1M steps, twice its config's n_timesteps."""
    return train_agent(
        f"maze/{config}", "ppo", MAZE, f"{config}.yml", seed, *(["-n", "1000000"] if config == "ppo_vanilla" else [])
    )


def format_overrides(**hyperparams) -> list[str]:
    """:return: the Zoo's arguments that replace these entries of a config"""
    return ["--hyperparams", *(f"{key}:{value!r}" for key, value in hyperparams.items())]


def read_config_entry(config: str, name: str) -> dict:
    return yaml.safe_load((ROOT / "hyperparams" / config).read_text())[name]


def evaluate_run(run: runs.Run, n_episodes: int, seed: int, deterministic: bool, path: Path | None = None) -> list[float]:
    """
    :param path: of a checkpoint; by default the final agent
    :return: its returns on the env that ``enjoy`` builds, with one env per episode
    """
    import rl_zoo3.import_envs  # noqa: F401
    from rl_zoo3.utils import ALGOS, create_test_env, get_saved_hyperparams
    from stable_baselines3.common.vec_env import DummyVecEnv

    hyperparams, stats_path = get_saved_hyperparams(str(run.directory / run.env_id), test_mode=True)
    seed += EVALUATION_OFFSET
    venv = create_test_env(run.env_id, n_episodes, stats_path, seed, None, False, hyperparams, {}, DummyVecEnv)
    agent = ALGOS[run.directory.parent.name].load(path or run.agent_path, seed=seed)
    return [float(value) for value in evaluate_policy(agent, venv, n_episodes, deterministic, return_episode_rewards=True)[0]]


def find_threshold_step(curve: pd.Series, threshold: float) -> int | None:
    return int((curve >= threshold).idxmax()) if (curve >= threshold).any() else None


def find_level_steps(levels: pd.Series) -> list[int | None]:
    return [find_threshold_step(levels, level) for level in range(1, int(levels.max()) + 1)]


def downsample_curve(curve: pd.Series, n_points: int = 30) -> list[tuple[int, float]]:
    curve = curve.dropna()
    indices = np.unique(curve.index.searchsorted(np.linspace(curve.index[0], curve.index[-1], n_points)))
    return [(int(steps), round(float(value), 3)) for steps, value in curve.iloc[indices].items()]


def summarize_learning(run: runs.Run, window: int, threshold: float) -> dict:
    """:return: the rolling mean return of ``window`` training episodes against env steps, pretraining included"""
    curve = run.read_episodes()["r"].rolling(window).mean()
    final = round(float(curve.iloc[-1]), 3)
    return {
        "steps_to_threshold": find_threshold_step(curve, threshold),
        "final": final,
        "seconds": round(run.seconds),
        "curve": downsample_curve(curve),
    }
