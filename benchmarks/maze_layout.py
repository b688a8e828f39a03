"""Rank correlation between latent distance and shortest-path length, on one 8x8 map per seed."""

from functools import partial

import numpy as np
import torch as th
from harness import TRAINING_SEEDS, run_jobs, save_figure

from sb3_lwm import collect_transitions, pretrain
from sb3_lwm.analysis.maze_layout import compute_maze_layout
from sb3_lwm.analysis.pictures import plot_latent_pca
from sb3_lwm.envs.maze import MazeEnv
from sb3_lwm.envs.maze_maps import compute_distances

# An affine transition model, so that an action translates all latents equally
MODEL = {"latent_dim": 10, "conv_arch": [], "net_arch": [128], "transition_arch": [], "reward_arch": [16]}
OBJECTIVES = {
    "infonce": dict(objective="contrastive", objective_kwargs={"loss": "infonce"}, n_updates=500),
    "hinge": dict(objective="contrastive", n_updates=500),
    "vae": dict(objective="vae"),
}


class FixedMapMazeEnv(MazeEnv):
    """The first map that ``seed`` generates, with a random start cell per episode."""

    def __init__(self, seed: int):
        super().__init__(size=8)
        super().reset(seed=seed)
        self.map = {"walls": self.simulator.walls[0].copy(), "goal": self.simulator.goals[0].copy()}
        self.starts = np.argwhere(compute_distances(self.map["walls"], *self.map["goal"]) > 0)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options=self.map | {"start": self.np_random.choice(self.starts)})


def run_job(objective: str, seed: int) -> dict:
    data = collect_transitions(FixedMapMazeEnv(seed), 5000, alternatives=objective == "hinge", seed=seed)
    model = pretrain(data, model_kwargs=MODEL, seed=seed, **OBJECTIVES[objective])
    layout = compute_maze_layout(model, data.observations(data.sources[:1])[0])
    if seed == TRAINING_SEEDS[0]:
        save_figure(plot_latent_pca(layout.latents, layout.goal_distances, "moves to the goal"), f"layout_{objective}", dpi=50)
    return {"rank_correlation": round(layout.rank_correlation, 3), "cells": len(layout.latents)}


th.set_num_threads(1)
jobs = [(objective, seed) for seed in TRAINING_SEEDS for objective in OBJECTIVES]
run_jobs("maze_layout", {f"{objective}/{seed}": partial(run_job, objective, seed) for objective, seed in jobs})
