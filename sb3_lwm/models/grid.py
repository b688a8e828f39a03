"""A spatial latent for grid worlds: a few bits per cell, and local dynamics."""

from typing import cast

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.spaces import get_feature_shape, is_exporting, is_planar
from sb3_lwm.common.validation import PositiveInt
from sb3_lwm.models.dynamics import LEARNED_TERMINATION_THRESHOLD, Dynamics, LatentSpec, Prediction
from sb3_lwm.models.encoder import Encoder

# The encoder has one hidden unit per cell type
MAX_CELL_TYPES = 32
_PROJECTION_CANDIDATE_COUNT = 256
# Between two projected cell types, relative to the largest projection; float32 cannot resolve less
_MIN_GAP = 1e-5


class GridDynamics(Dynamics):
    """
    T predicts bit flips from each cell's 3x3 neighborhood. R and D read only the cells that change, so that no prediction
    depends on the size of the map or on distant cells.

    :param transition_dim: hidden channels of T
    :param reward_dim: hidden units of R and D
    """

    latent_ndim = 3
    termination_threshold = LEARNED_TERMINATION_THRESHOLD
    has_discrete_latents = True

    def __init__(
        self,
        latent_spec: LatentSpec,
        action_space: spaces.Space,
        transition_dim: PositiveInt = 32,
        reward_dim: PositiveInt = 32,
    ) -> None:
        super().__init__()
        if not isinstance(action_space, spaces.Discrete):
            raise ValueError(f"The grid model needs Discrete actions, but got {action_space}. Use another objective.")
        self.n_bits, self.n_actions = latent_spec.shape[0], int(action_space.n)
        self.neighborhood_conv = nn.Conv2d(self.n_bits, transition_dim, 3, padding=1)
        self.flip_head = nn.Linear(transition_dim, self.n_actions * self.n_bits)
        # Most cells never change
        nn.init.constant_(self.flip_head.bias, -4.0)
        self.cell_outcome = nn.Sequential(nn.Linear(2 * self.n_bits, reward_dim), nn.ReLU(), nn.Linear(reward_dim, 2))
        self.action_outcome = nn.Linear(self.n_actions, 2)

    def compute_flip_logits(self, latents: th.Tensor, actions: th.Tensor) -> th.Tensor:
        weight = (actions @ self.flip_head.weight.view(self.n_actions, -1)).view(len(actions), self.n_bits, -1)
        bias = actions @ self.flip_head.bias.view(self.n_actions, -1)
        hidden = F.relu(self.neighborhood_conv(latents.contiguous(memory_format=th.channels_last)), inplace=True)
        return th.baddbmm(bias[..., None], weight, hidden.flatten(2)).view(latents.shape)

    def predict_from_flips(self, latents: th.Tensor, actions: th.Tensor, flips: th.Tensor) -> Prediction:
        """:param flips: which bits change"""
        next_latents = th.where(flips, 1 - latents, latents)
        rows, *cells = flips.any(dim=1).nonzero(as_tuple=True)
        before, after = (planes[rows, :, cells[0], cells[1]] for planes in (latents, next_latents))
        changes = th.cat([before, after], dim=1)
        return Prediction(next_latents, *self._predict_reward_and_termination(self.action_outcome(actions), rows, changes))

    def _predict_reward_and_termination(
        self, action_outcomes: th.Tensor, rows: th.Tensor, changes: th.Tensor
    ) -> tuple[th.Tensor, ...]:
        """:param changes: each changed cell's bits before and after the step; ``rows`` holds its batch index"""
        return action_outcomes.index_add(0, rows, self.cell_outcome(changes)).unbind(dim=1)

    def forward(self, latents: th.Tensor, actions: th.Tensor) -> Prediction:
        return self.predict_from_flips(latents, actions, self.compute_flip_logits(latents, actions) > 0)

    def predict_successors(self, latents: th.Tensor, actions: th.Tensor) -> Prediction:
        # Few bits flip, and NumPy handles those several times faster than torch
        planes = self.compute_state_keys(latents)
        patches, patch_indices = _extract_distinct_patches(planes)
        inputs = th.from_numpy(patches.astype(np.float32)).to(actions)
        hidden = F.linear(inputs.flatten(1), self.neighborhood_conv.weight.flatten(1), self.neighborhood_conv.bias).relu_()
        flips = (self.flip_head(hidden).cpu().numpy() > 0).reshape(-1, self.n_actions, self.n_bits)

        patch_has_flips = np.zeros(len(patches), dtype=bool)
        patch_has_flips[np.flatnonzero(flips) // flips[0].size] = True
        active_cells = np.flatnonzero(patch_has_flips.take(patch_indices))
        local_flips = flips[patch_indices.take(active_cells)]
        active_indices, action_indices = local_flips.any(axis=2).nonzero()
        states, cells = np.divmod(active_cells[active_indices], patch_indices.shape[1])

        rows = states * self.n_actions + action_indices
        next_planes = planes.reshape(len(planes), self.n_bits, -1).repeat(self.n_actions, axis=0)
        before = next_planes[rows, :, cells]
        after = next_planes[rows, :, cells] = before ^ local_flips[active_indices, action_indices]
        changes = th.from_numpy(np.concatenate([before, after], axis=1)).to(actions)
        outcomes = self._predict_reward_and_termination(
            self.action_outcome(actions).repeat(len(planes), 1), th.from_numpy(rows).to(actions.device), changes
        )
        return Prediction(th.from_numpy(next_planes.reshape(-1, *planes.shape[1:])), *outcomes)

    def compute_state_keys(self, latents: th.Tensor, resolution: float = 1.0) -> np.ndarray:
        return latents.cpu().numpy().astype(bool, order="C", copy=False)


def _extract_distinct_patches(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    The states of a search differ in few cells, so most neighborhoods equal those of the preceding state.

    :return: the remaining ones, as (patch, bit, 3, 3), and the patch index of each state's cells, as (state, cell)
    """
    n_states, n_bits, height, width = planes.shape
    padded = np.zeros((n_states, n_bits, height + 2, width + 2), dtype=bool)
    padded[..., 1:-1, 1:-1] = planes
    differs = np.ones((n_states, height + 2, width + 2), dtype=bool)
    (padded[1:] != padded[:-1]).any(axis=1, out=differs[1:])
    differs = differs[:, :-2] | differs[:, 1:-1] | differs[:, 2:]
    changed_cells = np.flatnonzero(differs[..., :-2] | differs[..., 1:-1] | differs[..., 2:])
    states, rows, columns = np.unravel_index(changed_cells, (n_states, height, width))
    patch_indices = np.zeros((n_states, height * width), dtype=np.int32)
    patch_indices.flat[changed_cells] = np.arange(len(changed_cells))
    # One flat gather is several times faster than indexing a sliding window view
    offsets = np.ravel_multi_index(np.ix_(range(n_bits), range(3), range(3)), padded.shape[1:])
    corners = np.ravel_multi_index((states, 0, rows, columns), padded.shape)
    return padded.take(corners[:, None] + offsets.ravel()).reshape(-1, n_bits, 3, 3), np.maximum.accumulate(patch_indices)


class GridEncoder(Encoder):
    """
    Maps each pixel to a binary code, independently of the others. So equal states have equal latents, on maps of any size.

    :param latent_dim: bits per cell
    """

    has_binary_latents = True
    supports_any_size = True

    def __init__(self, observation_space: spaces.Space, latent_dim: PositiveInt = 4) -> None:
        super().__init__()
        if not is_planar(observation_space):
            raise ValueError(f"The grid model needs one image with one pixel per cell, but got {observation_space}.")
        self.n_channels, *map_shape = get_feature_shape(observation_space)
        self.latent_shape = (latent_dim, *map_shape)
        self.code_logits = nn.Sequential(
            nn.Linear(self.n_channels, MAX_CELL_TYPES), nn.ReLU(inplace=True), nn.Linear(MAX_CELL_TYPES, latent_dim)
        )

    def assign_codes(self, pixels: np.ndarray, codes: np.ndarray, rng: np.random.Generator) -> None:
        """
        Solve for weights that map ``pixels`` to ``codes``; gradient descent tends to merge cell types. Each logit is a
        piecewise linear function of a scalar projection, with a knot at the projection of each pixel.

        :param pixels: distinct and scaled, as (cell type, channel)
        :param codes: as (cell type, bit)
        """
        directions = rng.normal(size=(_PROJECTION_CANDIDATE_COUNT, self.n_channels))
        projections = directions @ pixels.T
        gaps = np.diff(np.sort(projections)).min(axis=1, initial=np.inf)
        best = gaps.argmax()
        if gaps[best] < _MIN_GAP * np.abs(projections[best]).max():
            raise ValueError("Some cell types differ only by a rounding error. Round the observations with a wrapper.")
        knots = np.resize(np.sort(projections[best]), MAX_CELL_TYPES)
        hidden = np.maximum(projections[best, :, None] - knots, 0)
        solution = np.linalg.lstsq(np.pad(hidden, ((0, 0), (0, 1)), constant_values=1), 2.0 * codes - 1, rcond=None)[0]
        weights = {"0.weight": np.tile(directions[best], (MAX_CELL_TYPES, 1)), "0.bias": -knots}
        weights |= {"2.weight": solution[:-1].T, "2.bias": solution[-1]}
        self.code_logits.load_state_dict({name: th.as_tensor(values) for name, values in weights.items()})

    def forward(self, planes: th.Tensor) -> th.Tensor:
        pixels = planes.movedim(1, 3)
        # An exported graph cannot raise
        if not is_exporting() and (is_unknown := self.find_unknown_cells(pixels)).any():
            sample, row, column = np.argwhere(is_unknown)[0]
            raise ValueError(
                f"The grid model has no code for the cell at row {row}, column {column} of observation {sample}: its "
                f"pretraining data lacks the scaled pixel {pixels[sample, row, column].tolist()}. Collect data that contains "
                "this cell type (more n_steps, or another policy), and pretrain again or with start_from."
            )
        return (self.code_logits(pixels) > 0).movedim(3, 1).float()

    def find_unknown_cells(self, pixels: th.Tensor) -> np.ndarray:
        """:return: for (..., channel), which pixels were not given to ``assign_codes``: those at none of its knots"""
        # NumPy has less overhead than torch on a single observation
        layer = cast(nn.Linear, self.code_logits[0])
        weight, bias, values = (tensor.numpy(force=True) for tensor in (layer.weight, layer.bias, pixels))
        if (weight[0] != weight[1]).any():
            # The weights do not come from ``assign_codes``, so they list no pixels
            return np.zeros(values.shape[:-1], dtype=bool)
        distances = np.add.outer(np.unique(bias), np.einsum("...c,c", values, weight[0]))
        return np.abs(distances, out=distances).min(axis=0) > _MIN_GAP / 2 * np.abs(bias).max()
