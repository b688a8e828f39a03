"""Correlation between latent distances and shortest-path lengths in one maze."""

from typing import NamedTuple

import numpy as np
import torch as th
from scipy.stats import spearmanr

from sb3_lwm.envs.maze import AGENT, GOAL, WALLS
from sb3_lwm.envs.maze_maps import compute_distances
from sb3_lwm.models import WorldModel


class MazeLayout(NamedTuple):
    """``latents`` and ``goal_distances`` have one row per free cell from which the goal is reachable."""

    latents: th.Tensor
    goal_distances: np.ndarray
    # Spearman's, over all pairs of cells, between latent distance and shortest-path length
    rank_correlation: float


def compute_maze_layout(model: WorldModel, observation: np.ndarray) -> MazeLayout:
    """:param observation: defines the map; the agent is placed on each cell in turn"""
    walls = observation[WALLS] > 0
    distance_map = compute_distances(walls, *np.argwhere(observation[GOAL])[0])
    rows, columns = np.nonzero(distance_map >= 0)
    observations = np.repeat(observation[None], len(rows), axis=0)
    observations[:, AGENT] = 0
    observations[np.arange(len(rows)), AGENT, rows, columns] = 255
    latents = model.encode(observations).flatten(1)
    path_lengths = np.array([compute_distances(walls, *cell)[rows, columns] for cell in np.argwhere(distance_map >= 0)])
    correlation = spearmanr(th.pdist(latents).cpu().numpy(), path_lengths[np.triu_indices(len(rows), 1)]).statistic
    return MazeLayout(latents, distance_map[rows, columns], float(correlation))
