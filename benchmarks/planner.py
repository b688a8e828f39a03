"""
LatentPlanner and the Zoo's agents on held-out mazes, against two greedy baselines.

VIN_MAPS names an .npz file with the ``walls``, ``goals`` and ``starts`` of the 16x16 test maps of Tamar et al. (2016).
"""

import os
import time
from functools import cache, partial

import gymnasium as gym
import numpy as np
import torch as th
from harness import EVALUATION_OFFSET, MAZE, MAZE_RUNS, TRAINING_SEEDS, run_jobs, train_on_maze
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_lwm import LatentPlanner, collect_transitions, pretrain
from sb3_lwm.envs import native_vec_env
from sb3_lwm.envs.maze import MazeSimulator
from sb3_lwm.envs.maze_maps import MOVES, compute_distances

N_GENERATED = 300


def generate_mazes(size: int) -> list[tuple]:
    mazes = MazeSimulator(N_GENERATED, size)
    mazes.reset(np.arange(N_GENERATED), np.random.default_rng(EVALUATION_OFFSET))
    return list(zip(mazes.walls, mazes.goals, mazes.agents, strict=True))


def generate_dense_mazes() -> list[tuple]:
    """16x16 maps on which each inner cell is a wall with probability 0.4."""
    rng, maps = np.random.default_rng(EVALUATION_OFFSET), []
    while len(maps) < N_GENERATED:
        walls = np.pad(rng.random((14, 14)) < 0.4, 1, constant_values=True)
        goal = rng.choice(np.argwhere(~walls))
        starts = np.argwhere(compute_distances(walls, *goal) > 0)
        maps += [(walls, goal, rng.choice(starts))] if len(starts) else []
    return maps


@cache
def load_map_sets() -> dict[str, list[tuple]]:
    arrays = np.load(os.environ["VIN_MAPS"])
    vin = list(zip(arrays["walls"].astype(bool), arrays["goals"], arrays["starts"], strict=True))
    return {"VIN": vin, "28x28": generate_mazes(28), "40% walls": generate_dense_mazes()}


def evaluate_on_maps(select_action, maps: list[tuple]) -> dict:
    env, outcomes, times = gym.make("LwmMaze-{0}x{0}-v0".format(len(maps[0][0]))), [], []
    for walls, goal, start in maps:
        observation, _ = env.reset(options={"walls": walls, "goal": goal, "start": start})
        done, n_steps = False, 0
        while not done:
            start_time = time.process_time()
            action = select_action(observation)
            times.append(time.process_time() - start_time)
            observation, _, terminated, truncated, info = env.step(action)
            done, n_steps = terminated or truncated, n_steps + 1
        outcomes.append((info["is_success"], info["is_success"] and n_steps == compute_distances(walls, *goal)[tuple(start)]))
    success, shortest = np.mean(outcomes, axis=0).round(4).tolist()
    return {"success": success, "shortest": shortest, "ms_per_decision": round(1000 * np.mean(times), 2)}


def run_greedy(avoids_walls: bool) -> dict:
    def select_action(planes):
        goal, cells = np.argwhere(planes[1])[0], np.argwhere(planes[2])[0] + MOVES
        return np.argmin(np.linalg.norm(cells - goal, axis=1) + avoids_walls * planes[0][tuple(cells.T)].astype(float))

    return {name: evaluate_on_maps(select_action, maps) for name, maps in load_map_sets().items()}


def run_planner(seed: int) -> dict:
    start_time = time.perf_counter()
    data = collect_transitions(native_vec_env(make_vec_env(MAZE, 32)), 50_000, seed=seed)
    model = pretrain(data, "grid", n_updates=1000, seed=seed)
    result = {"env_steps": data.n_env_steps, "training_seconds": round(time.perf_counter() - start_time, 1)}
    predict = LatentPlanner(model).predict
    return result | {name: evaluate_on_maps(lambda planes: predict(planes)[0], maps) for name, maps in load_map_sets().items()}


def run_zoo_agent(config: str, seed: int) -> dict:
    run = train_on_maze(config, seed)
    agent = PPO.load(run.agent_path)
    result = evaluate_on_maps(lambda planes: agent.predict(planes, deterministic=True)[0], load_map_sets()["VIN"])
    return {"env_steps": run.pretraining_steps + agent.num_timesteps, "VIN": result}


th.set_num_threads(1)
jobs = {"greedy/straight": partial(run_greedy, False), "greedy/among free cells": partial(run_greedy, True)}
jobs |= {f"planner/{seed}": partial(run_planner, seed) for seed in TRAINING_SEEDS[:3]}
jobs |= {f"{config}/{seed}": partial(run_zoo_agent, config, seed) for config, seed in MAZE_RUNS}
run_jobs("planner", jobs)
