import math

import numpy as np
import torch as th

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.data import Batch, TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.models.ensemble import EnsembleDynamics
from sb3_lwm.objectives.base import Loss, Objective, OptimizerConfig

# Of the steps that are sampled; rarer terminations are repeated up to it
_MIN_TERMINAL_FRACTION = 0.05
_MAX_STATISTICS_STEPS = 2**15


class Ensemble(Objective):
    """The likelihood of the next state, the reward and the termination under ``EnsembleDynamics``. It trains no encoder."""

    encoder = "identity"
    dynamics = "ensemble"
    n_updates = 3000
    # For each member
    batch_size = 128
    optimizer_config = OptimizerConfig(2.5e-3, max_grad_norm=1.0, weight_decay=0.1, betas=(0.9, 0.99))
    # The latents are in the env's units
    min_latent_std = 0.0

    def __init__(self, model: WorldModel) -> None:
        super().__init__(model)
        if not isinstance(model.dynamics, EnsembleDynamics):
            raise ValueError(f"The ensemble objective needs dynamics='ensemble', but got {type(model.dynamics).__name__}.")
        self.n_members = model.dynamics.n_members
        self.termination_log_odds = 0.0

    def get_default_batch_size(self, model: WorldModel) -> int:
        return self.batch_size * self.n_members

    def prepare_training(
        self, model: WorldModel, data: TransitionStore, steps: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        assert isinstance(model.dynamics, EnsembleDynamics)
        distinct = np.unique(steps)
        terminal, other = distinct[data.terminated[distinct]], distinct[~data.terminated[distinct]]
        sample = np.concatenate([rng.permutation(part)[:_MAX_STATISTICS_STEPS] for part in (terminal, other)])
        model.dynamics.fit_statistics(*_get_columns(model, data.get_batch(sample, 1, model.device)))
        n_terminal = int(data.terminated[steps].sum())
        n_repeats = max(round(_MIN_TERMINAL_FRACTION * len(steps)) - n_terminal, 0) if n_terminal else 0
        self.termination_log_odds = math.log1p(n_repeats / max(n_terminal, 1))
        return np.concatenate([steps, np.resize(terminal, n_repeats)])

    def compute_loss(self, model: WorldModel, batch: Batch, stage: str) -> Loss:
        assert isinstance(model.dynamics, EnsembleDynamics)
        columns = _get_columns(model, batch)
        # Each member trains on its own part of the batch, which is padded with its first rows
        rows = th.arange(math.ceil(len(batch) / self.n_members) * self.n_members, device=model.device) % len(batch)
        states, actions, rewards, terminated, next_states = (column[rows.view(self.n_members, -1)] for column in columns)
        losses = model.dynamics.compute_losses(
            states, actions, rewards, terminated, next_states, self.termination_log_odds, self.generator
        )
        return Loss.from_terms(losses, columns[0])


@th.no_grad()
def _get_columns(model: WorldModel, batch: Batch) -> tuple[th.Tensor, th.Tensor, th.Tensor, th.Tensor, th.Tensor]:
    states, next_states = batch.split_rows(model.encoder(batch.all_observations))
    actions = encode_actions(batch.actions[0], model.action_space)
    return states, actions, batch.rewards[0] / model.reward_scale, batch.terminated[0], next_states
