"""Whether a world model's rollouts can be trusted, evaluated on transitions that it was not fitted on."""

from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_lwm.common.spaces import split_into_chunks
from sb3_lwm.data import TransitionStore
from sb3_lwm.imagination.replay import encode_rollouts, replay_actions
from sb3_lwm.models import WorldModel
from sb3_lwm.models.identity import IdentityEncoder
from sb3_lwm.training.evaluation import sample_steps

# About the length of imagination's rollouts
HORIZON = 10
N_SEQUENCES = 256
# The explained fractions from which a model is trusted, and below which it is not
_TRUSTED_FRACTION, _UNTRUSTED_FRACTION = 0.9, 0.8


@dataclass(frozen=True)
class Verdict:
    """
    Each fraction is 1 less the model's squared error relative to a trivial prediction's, so it is negative for a worse model.

    :param explained_states: over ``HORIZON`` steps, against the better of predicting no change and predicting the mean;
        None if the latents never change
    :param explained_returns: against predicting the mean return; None if all returns are equal
    """

    explained_states: float | None
    explained_returns: float | None

    @property
    def label(self) -> str:
        # NumPy's minimum is NaN if any value is
        worst = np.min(
            [fraction for fraction in (self.explained_states or 0.0, self.explained_returns) if fraction is not None]
        )
        if not worst >= _UNTRUSTED_FRACTION:
            return "Do not trust this model"
        is_trusted = worst >= _TRUSTED_FRACTION and self.explained_returns is not None
        return "Trust this model" if is_trusted else "Use this model with care"

    def __str__(self) -> str:
        states = _describe_fraction(self.explained_states, "how the state changes", "Its latents never change.")
        returns = _describe_fraction(self.explained_returns, "how returns differ", "These steps' returns are all equal.")
        return f"{self.label} for rollouts of {HORIZON} steps on data like this. {states} {returns}"


def _describe_fraction(fraction: float | None, subject: str, fallback: str) -> str:
    if fraction is None:
        return fallback
    return (
        f"It explains {fraction:.0%} of {subject}." if fraction > 0 else f"It predicts {subject} worse than a constant does."
    )


def evaluate_trust(model: WorldModel, data: TransitionStore) -> Verdict:
    sums, returns = th.zeros((), dtype=th.float64), []
    steps = sample_steps(np.arange(len(data)), N_SEQUENCES)
    # A chunk's observations stay within the size of one chunk of single steps
    for chunk in np.array_split(steps, min(len(split_into_chunks(steps.repeat(HORIZON), data.observation_space)), len(steps))):
        batch = data.get_batch(chunk, HORIZON, model.device)
        real = encode_rollouts(model, batch)
        imagined = replay_actions(model, batch, real.latents[0])
        targets = real.latents[1:]
        terms = [(imagined.latents[1:] - targets), (real.latents[:1] - targets), targets]
        errors, changes, values = (term[batch.mask].flatten(1).cpu().double() for term in terms)
        sums = sums + th.stack([errors**2, changes**2, values**2, values, th.ones_like(values)]).sum(dim=1)
        returns.append(th.stack([real.compute_returns(), imagined.compute_returns()]).cpu().double())
    errors, changes, squares, totals, counts = sums
    baselines = th.minimum(changes, squares - totals**2 / counts)
    is_varying = baselines > 1e-10 * squares
    # Raw features have any units, so each counts equally
    weights = 1 / baselines if model.encoder_class is IdentityEncoder else th.ones_like(baselines)
    explained_states = 1 - (weights * errors)[is_varying].sum() / (weights * baselines)[is_varying].sum()
    real_returns, imagined_returns = th.cat(returns, dim=1)
    variance = real_returns.var(correction=0)
    explained_returns = 1 - (imagined_returns - real_returns).square().mean() / variance
    has_varying_returns = variance > 1e-10 * real_returns.square().mean()
    return Verdict(
        explained_states.item() if is_varying.any() else None, explained_returns.item() if has_varying_returns else None
    )
