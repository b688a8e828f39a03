"""Pong on an idle machine, with two threads for every agent: score and wall time, steps per second, and replay memory."""

import re
from functools import partial

import numpy as np
import torch as th
from harness import (
    PONG,
    TRAINING_SEEDS,
    evaluate_run,
    format_overrides,
    load_results,
    run_jobs,
    summarize_learning,
    train_agent,
)
from sb3_contrib import QRDQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_lwm import PretrainCallback

# From the Zoo's published training log
ZOO_STEPS_TO_SOLVE = 2_150_000
ZOO_SIZES = dict(n_envs=8, n_steps=128, n_epochs=4, batch_size=256)
# Inference speed does not depend on the length of pretraining
SHORT_PRETRAINING = {"n_steps": 2000, "n_updates": 20}
POLICY_KWARGS = "dict(net_arch=[256], activation_fn=nn.ReLU)"
SPEEDS = {
    "zoo": (None, 16_000, {}),
    "frozen keypoints": ("ppo.yml", 40_000, ZOO_SIZES),
    "frozen contrastive": (
        None,
        24_000,
        {"callback": [{"sb3_lwm.PretrainCallback": SHORT_PRETRAINING}], "policy_kwargs": POLICY_KWARGS},
    ),
}
# A machine with a GPU times both of its devices, and stores its results separately
BENCHMARK, DEVICES = ("pong_gpu", ["cpu", "cuda"]) if th.cuda.is_available() else ("pong", ["cpu"])


def measure_speed(device: str, name: str, config: str | None, n_steps: int, hyperparams: dict) -> dict:
    arguments = ["--device", device, "-n", str(n_steps), *(format_overrides(**hyperparams) if hyperparams else [])]
    run = train_agent(f"pong/{device}/{name}", "ppo", PONG, config, TRAINING_SEEDS[0], *arguments, n_threads=2)
    return {"steps_per_second": int(re.findall(r"fps +\| (\d+)", run.log_path.read_text())[-1])}


def measure_learning(device: str, seed: int) -> dict:
    run = train_agent(f"pong/{device}/solve", "ppo", PONG, "ppo.yml", seed, "--device", device, n_threads=2)
    # Sampled actions, as the Zoo evaluates Atari agents
    returns = evaluate_run(run, 20, seed, deterministic=False)
    zoo_seconds = ZOO_STEPS_TO_SOLVE / load_results(BENCHMARK)[f"{device}/speed/zoo"]["steps_per_second"]
    return summarize_learning(run, window=20, threshold=18) | {
        "evaluation": np.mean(returns),
        "worst_game": min(returns),
        "env_steps": run.uncounted_steps + run.read_attribute("num_timesteps"),
        "speedup": round(zoo_seconds / run.seconds, 1),
    }


def measure_learning_on_one_thread(seed: int) -> dict:
    run = train_agent("pong/cpu/solve_one_thread", "ppo", PONG, "ppo.yml", seed, "--device", "cpu")
    returns = evaluate_run(run, 20, seed, deterministic=False)
    return summarize_learning(run, window=20, threshold=18) | {"evaluation": np.mean(returns), "worst_game": min(returns)}


def measure_replay_size(callback: PretrainCallback | None) -> dict:
    venv = VecFrameStack(make_atari_env(f"ale_py:{PONG}", seed=0), 4)
    buffer = QRDQN("CnnPolicy", venv, buffer_size=1000).learn(10, callback).replay_buffer
    return {"bytes_per_step": sum(array.nbytes for array in vars(buffer).values() if isinstance(array, np.ndarray)) // 1000}


jobs = {
    f"{device}/speed/{name}": partial(measure_speed, device, name, *case)
    for device in DEVICES
    for name, case in SPEEDS.items()
}
jobs |= {f"{device}/solve/{seed}": partial(measure_learning, device, seed) for device in DEVICES for seed in TRAINING_SEEDS}
jobs |= {
    "replay/plain": partial(measure_replay_size, None),
    "replay/frozen": partial(measure_replay_size, PretrainCallback(**SHORT_PRETRAINING)),
}
jobs[f"cpu/solve_one_thread/{TRAINING_SEEDS[0]}"] = partial(measure_learning_on_one_thread, TRAINING_SEEDS[0])
run_jobs(BENCHMARK, jobs)
