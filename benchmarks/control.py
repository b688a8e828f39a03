"""
Real steps to -100 on Acrobot and -200 on Pendulum: examples/imagination.py against the Zoo's PPO.

Both act deterministically. Ours is evaluated once, over 100 episodes; the Zoo's every 4,096 steps, over 20.
"""

import runpy
import time
from functools import partial

import numpy as np
import pandas as pd
import torch as th
from harness import EVALUATION_OFFSET, ROOT, TRAINING_SEEDS, downsample_curve, find_threshold_step, run_jobs, train_agent
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_lwm import LatentPlanner

# The return threshold, gamma in imagination, and the Zoo's n_timesteps
TASKS = {"Acrobot-v1": (-100, 0.99, 61_440), "Pendulum-v1": (-200, 0.95, 61_440)}
N_EPISODES, N_ROUNDS = 100, 2
learn_in_imagination = runpy.run_path(str(ROOT / "examples" / "imagination.py"))["learn_in_imagination"]


def compute_mean_return(policy, env_id: str, seed: int) -> float:
    venv = make_vec_env(env_id, N_EPISODES, seed=seed + EVALUATION_OFFSET)
    return round(float(np.mean(evaluate_policy(policy, venv, N_EPISODES, return_episode_rewards=True)[0])), 1)


def run_imagination(env_id: str, seed: int) -> dict:
    start_time = time.perf_counter()
    agent, model = learn_in_imagination(env_id, TASKS[env_id][1], N_ROUNDS, seed)
    result = {"env_steps": model.summary["env_steps"], "seconds": round(time.perf_counter() - start_time)}
    mppi_result = (
        {"mppi": compute_mean_return(LatentPlanner(model, agent, max_depth=5), env_id, seed)}
        if env_id == "Pendulum-v1"
        else {}
    )
    return result | {"imagination": compute_mean_return(agent, env_id, seed)} | mppi_result


def run_zoo(env_id: str, seed: int) -> dict:
    threshold, _, n_timesteps = TASKS[env_id]
    arguments = f"-n {n_timesteps} --eval-freq 4096 --eval-episodes 20 --n-eval-envs 20".split()
    log = np.load(train_agent(f"control/{env_id}", "ppo", env_id, None, seed, *arguments).directory / "evaluations.npz")
    curve = pd.Series(log["results"].mean(axis=1), log["timesteps"])
    return {"env_steps": find_threshold_step(curve, threshold), "curve": downsample_curve(curve)}


AGENTS = {"ours": run_imagination, "zoo": run_zoo}
th.set_num_threads(1)
jobs = [(env_id, agent, seed) for seed in TRAINING_SEEDS[:3] for env_id in TASKS for agent in AGENTS]
run_jobs("control", {f"{env_id}/{agent}/{seed}": partial(AGENTS[agent], env_id, seed) for env_id, agent, seed in jobs})
