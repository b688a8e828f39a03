"""Plots of a model's rollouts against real ones, for reports and for TensorBoard."""

import math

import numpy as np
import torch as th
from matplotlib.figure import Figure

from sb3_lwm.common.rng import PrivateRng
from sb3_lwm.data import TransitionStore
from sb3_lwm.imagination.replay import encode_rollouts, replay_actions
from sb3_lwm.models import WorldModel
from sb3_lwm.models.ensemble import EnsembleDynamics
from sb3_lwm.models.identity import IdentityEncoder

_N_SAMPLES, _N_COLUMNS, _MAX_FEATURES, _MAX_LATENTS = 40, 4, 31, 7
_PLOTTED_STEPS = 30


def plot_rollout(model: WorldModel, data: TransitionStore, steps: np.ndarray) -> Figure:
    """
    Plot each feature and the reward over one real sequence, beside the model's prediction from its first observation.

    :param steps: candidates for the first step, of which the first with the longest sequence is taken
    """
    lengths = data.get_sequences(steps, _PLOTTED_STEPS)[1].sum(axis=0)
    has_band = isinstance(model.dynamics, EnsembleDynamics)
    batch = data.get_batch(steps[lengths.argmax()].repeat(_N_SAMPLES if has_band else 1), lengths.max(), model.device)
    real = encode_rollouts(model, batch)
    with PrivateRng(0):
        rollouts = [real, replay_actions(model, batch, real.latents[0])]
        rollouts += [replay_actions(model, batch, real.latents[0], is_sampled=True)] if has_band else []
    features = th.stack([rollout.latents.flatten(2) for rollout in rollouts]).cpu().numpy()
    rewards = th.stack([rollout.rewards for rollout in rollouts]).cpu().numpy()
    name, limit = ("feature", _MAX_FEATURES) if model.encoder_class is IdentityEncoder else ("latent", _MAX_LATENTS)
    indices = np.sort(np.argsort(-features[0, :, 0].std(axis=0), kind="stable")[:limit])
    panels = {"reward": rewards} | {f"{name} {index}": features[..., index] for index in indices}
    n_rows = math.ceil(len(panels) / _N_COLUMNS)
    figure = Figure(figsize=(2.8 * _N_COLUMNS, 2.1 * n_rows + 0.6), layout="constrained")
    for position, (title, (actual, predicted, *sampled)) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(n_rows, _N_COLUMNS, position, title=title)
        times = np.arange(len(actual)) + (title == "reward")
        axes.plot(times, actual[:, 0], "k", label="real")
        axes.plot(times, predicted[:, 0], "C0", label="predicted")
        axes.axhline(actual[0, 0], color="gray", linestyle=":", label="nothing changes")
        if has_band:
            axes.fill_between(
                times, *np.quantile(sampled[0], [0.05, 0.95], axis=1), alpha=0.2, label="90% of the ensemble's samples"
            )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("steps since the last real observation", fontsize="medium")
    return figure


def plot_returns(model: WorldModel, data: TransitionStore, steps: np.ndarray, horizon: int) -> Figure:
    """Plot the imagined against the real return of the sequences that start at ``steps``."""
    batch = data.get_batch(steps, horizon, model.device)
    real = encode_rollouts(model, batch)
    returns = [rollout.compute_returns().cpu().numpy() for rollout in (real, replay_actions(model, batch, real.latents[0]))]
    figure = Figure(figsize=(4.8, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel=f"real return of {horizon} steps", ylabel="imagined return of the same actions")
    axes.scatter(returns[0], returns[1], s=10, alpha=0.5)
    axes.axline((returns[0][0], returns[0][0]), slope=1, color="k", linewidth=1, label="exact")
    axes.legend(frameon=False)
    return figure
