"""
ppo_explore.yml on MiniGrid, against the same PPO with no bonus, with ICM and with RLeXplore's E3B.

The metric is the extrinsic return, averaged over the last 100 training episodes.
"""

import os
from functools import partial
from pathlib import Path

from harness import TRAINING_SEEDS, format_overrides, read_config_entry, run_jobs, summarize_learning, train_agent

MULTI_ROOM = "MiniGrid-MultiRoom-N4-S5-v0"
SYMBOLS = read_config_entry("ppo_explore.yml", MULTI_ROOM)["env_wrapper"]
# The env, its return threshold, and the Zoo's arguments
TASKS = {
    "MultiRoom": (MULTI_ROOM, 0.7, []),
    "KeyCorridor": ("MiniGrid-KeyCorridorS3R3-v0", 0.85, []),
    "KeyCorridorS6R3": ("MiniGrid-KeyCorridorS6R3-v0", 0.8, []),
    "LockedRoom": ("MiniGrid-LockedRoom-v0", 0.7, []),
    "DoorKey": ("MiniGrid-DoorKey-8x8-v0", 0.9, []),
    "Lava": ("MiniGrid-LavaCrossingS9N1-v0", 0.8, []),
    "ObstructedMaze": ("MiniGrid-ObstructedMaze-2Dlh-v0", 0.8, []),
} | {
    f"TV {mode}": (MULTI_ROOM, 0.7, format_overrides(env_wrapper=[SYMBOLS, {"sb3_lwm.envs.NoisyTV": {"mode": mode}}]))
    for mode in ("always", "remote")
}
LAVA_TIME_LIMIT = 324
SMALL_MODEL = {"latent_dim": 32, "net_arch": [64], "transition_arch": [64]}
# The baselines get the scale of our two bonuses together
BASELINES = {
    "plain": [],
    "icm": [{"sb3_lwm.CuriosityCallback": {"scale": "lin_0.02", "model_kwargs": SMALL_MODEL}}],
    "rlexplore": [{"rlexplore_e3b.E3BCallback": {"scale": 0.02}}],
}


def run_job(task: str, agent: str, seed: int) -> dict:
    env_id, threshold, arguments = TASKS[task]
    arguments = format_overrides(callback=BASELINES[agent]) if agent in BASELINES else arguments
    run = train_agent(f"exploration/{task}/{agent}", "ppo", env_id, "ppo_explore.yml", seed, *arguments)
    deaths = {"deaths": len(run.read_episodes().query(f"r == 0 and l < {LAVA_TIME_LIMIT}"))} if task == "Lava" else {}
    return deaths | summarize_learning(run, 100, threshold)


# Lets the Zoo's processes import rlexplore_e3b
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
pairs = [(task, "ours") for task in TASKS] + [(task, agent) for task in list(TASKS)[:2] for agent in BASELINES]
pairs.append(("Lava", "plain"))
jobs = [(task, agent, seed) for seed in TRAINING_SEEDS[:3] for task, agent in pairs]
run_jobs("exploration", {"/".join(map(str, job)): partial(run_job, *job) for job in jobs})
