"""Quality metrics of a world model, on which a collapsed model scores poorly."""

import numpy as np
import torch as th

from sb3_lwm.data import Transitions
from sb3_lwm.models import WorldModel
from sb3_lwm.training.evaluation import HORIZONS, compute_ranking_metrics, encode_observations, sample_steps, to_float64_rows


def compute_outcome_metrics(model: WorldModel, data: Transitions) -> dict[str, float]:
    """:return: the reward RMSE and standard deviation, and the termination accuracy on terminal and other steps"""
    steps, terminal_steps = sample_steps(np.arange(len(data))), sample_steps(np.flatnonzero(data.terminated))
    rewards = model.reward(encode_observations(model, data, data.sources[steps]), data.actions[steps]).cpu().numpy()
    result = {
        "reward rmse": float(np.sqrt(np.mean((rewards - data.rewards[steps]) ** 2))),
        "reward sd": float(data.rewards[steps].std()),
    }
    for name, indices in (("ending steps", terminal_steps), ("other steps", steps[~data.terminated[steps]])):
        if len(indices):
            latents = encode_observations(model, data, data.sources[indices])
            predicted = model.termination(latents, data.actions[indices]).cpu().numpy() > 0.5
            result[f"done accuracy on {name}"] = float(np.mean(predicted == data.terminated[indices]))
    return result


def compute_principal_components(latents: th.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """:return: the latents projected onto their principal axes, and the singular values"""
    rows = to_float64_rows(latents)
    left_vectors, singular_values, _ = th.linalg.svd(rows - rows.mean(dim=0), full_matrices=False)
    return (left_vectors * singular_values).numpy(), singular_values.numpy()


def compute_effective_rank(latents: th.Tensor) -> float:
    """:return: the exponential of the entropy of the singular values (Roy and Vetterli, 2007); 0 for a constant"""
    singular_values = compute_principal_components(latents)[1]
    fractions = singular_values[singular_values > 1e-9] / singular_values.sum()
    return float(np.exp(-(fractions * np.log(fractions)).sum())) if len(fractions) else 0.0


def compute_probe_errors(latents: th.Tensor, states: np.ndarray) -> np.ndarray:
    """:return: for each column of true states, the RMSE on the second half of a linear probe fitted to the first half"""
    features = to_float64_rows(latents).numpy()
    features, half = np.column_stack([features, np.ones(len(features))]), len(features) // 2
    weights = np.linalg.lstsq(features[:half], states[:half], rcond=1e-6)[0]
    return np.sqrt(np.mean((features[half:] @ weights - states[half:]) ** 2, axis=0))


def _check_states(states: np.ndarray, n_steps: int) -> None:
    if states.dtype.kind not in "biuf" or states.shape[:1] != (n_steps,) or not states.size:
        raise ValueError(
            f"states must have one numeric row for each of the {n_steps} steps, but has shape {states.shape} and "
            f"dtype {states.dtype}."
        )
    if not np.isfinite(states).all():
        raise ValueError(f"states contains NaN or infinity at step {np.argwhere(~np.isfinite(states))[0, 0]}.")


def evaluate_model(model: WorldModel, data: Transitions, states: np.ndarray | None = None) -> dict[str, float]:
    """
    :param data: held-out transitions
    :param states: the true state before each step, with shape (n_steps, n_values)
    """
    model.check_data(data)
    if states is not None:
        _check_states(states, len(data))
    steps = sample_steps(np.arange(len(data)))
    latents = encode_observations(model, data, data.sources[steps])
    result = {name: value for horizon in HORIZONS for name, value in compute_ranking_metrics(model, data, horizon).items()}
    result |= compute_outcome_metrics(model, data) | {"effective rank": compute_effective_rank(latents)}
    if states is not None:
        targets = states.reshape(len(data), -1)[steps].astype(np.float64)
        for column, error in enumerate(compute_probe_errors(latents, targets)):
            result |= {f"probe rmse of state {column}": float(error), f"sd of state {column}": float(targets[:, column].std())}
    return result
