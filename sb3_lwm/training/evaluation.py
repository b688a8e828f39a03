"""Ranking metrics of a world model on held-out transitions."""

import numpy as np
import torch as th

from sb3_lwm.common.spaces import flatten_rows, hash_rows, split_into_chunks
from sb3_lwm.data import TransitionStore
from sb3_lwm.models import WorldModel

HORIZONS = (1, 5, 10)


def sample_steps(steps: np.ndarray, max_count: int = 1000) -> np.ndarray:
    """:return: the same random subset in each call"""
    return np.sort(np.random.default_rng(0).permutation(steps)[:max_count])


def encode_observations(model: WorldModel, data: TransitionStore, indices: np.ndarray) -> th.Tensor:
    """:param indices: observation indices, which are encoded in chunks to bound the memory use"""
    chunks = split_into_chunks(indices, data.observation_space)
    return th.cat([model.encode(data.observations(chunk)) for chunk in chunks])


def to_float64_rows(latents: th.Tensor) -> th.Tensor:
    """:return: the flattened latents in float64, on the CPU because MPS has no float64"""
    return latents.detach().flatten(1).cpu().double()


def compute_ranking_metrics(model: WorldModel, data: TransitionStore, horizon: int) -> dict[str, float]:
    """
    Roll the transition model out, and rank the true state among up to 1,000 distinct ones by distance to the prediction,
    as C-SWM does (https://arxiv.org/abs/1911.12247). Ties count against the model.

    :return: Hits@1 and the mean reciprocal rank; empty if no episode has ``horizon`` steps
    """
    sequences, mask = data.get_sequences(np.arange(len(data)), horizon)
    starts = sample_steps(np.flatnonzero(mask[-1]))
    if not len(starts):
        return {}
    predicted = encode_observations(model, data, data.sources[starts])
    for steps in sequences[:, starts]:
        predicted = model.next(predicted, data.actions[steps])
    targets = data.targets[sequences[-1, starts]]
    keys = hash_rows(flatten_rows(data.observations(targets)))
    _, unique_indices, true_indices = np.unique(keys, return_index=True, return_inverse=True)
    candidates = encode_observations(model, data, targets[unique_indices])
    distances = th.cdist(to_float64_rows(predicted), to_float64_rows(candidates)).numpy()
    ranks = (~(distances > distances[np.arange(len(starts)), true_indices, None])).sum(axis=1)
    return {f"hits@1 at {horizon}": float((ranks == 1).mean()), f"mrr at {horizon}": float((1 / ranks).mean())}
