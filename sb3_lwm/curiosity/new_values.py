import numpy as np
import torch as th

from sb3_lwm.common.spaces import count_features, get_leaves_by_key, has_pixels
from sb3_lwm.curiosity.base import Bonus, BonusResult
from sb3_lwm.curiosity.encoded_batch import EncodedBatch
from sb3_lwm.models import WorldModel

# One for each bit of a byte
_N_LEVELS = 8


def _quantize_observations(batch: EncodedBatch) -> np.ndarray:
    """:return: the quantization level of each feature of each observation"""
    observations, levels = get_leaves_by_key(batch.all_observations), []
    for key, space in get_leaves_by_key(batch.model.observation_space).items():
        if has_pixels(space) and observations[key].dtype.kind != "f":
            leaf_levels = observations[key].astype(np.uint8, copy=False) // (256 // _N_LEVELS)
        else:
            scaled = get_leaves_by_key(batch.all_inputs)[key]
            leaf_levels = (scaled + 1).mul_(_N_LEVELS / 2).clamp_(0, _N_LEVELS - 1).byte().cpu().numpy()
        levels.append(leaf_levels.reshape(len(leaf_levels), -1))
    return np.concatenate(levels, axis=1)


class NewValues(Bonus):
    """
    Novelty of width 1 (Lipovetzky and Geffner, 2012): a bonus when a feature of the observation takes a value for the
    first time in the episode. A value that occurred in few episodes has a higher weight.

    New combinations of known values get no bonus, so it decays quickly on rearranged objects and on a noisy TV. Floats
    and pixels are quantized to eight levels.
    """

    is_episodic = True
    uses_latents = False
    n_episodes: th.Tensor
    n_episodes_by_level: th.Tensor

    def __init__(self, model: WorldModel) -> None:
        super().__init__(model)
        self.register_buffer("n_episodes", th.zeros((), dtype=th.int64))
        shape = count_features(model.observation_space), _N_LEVELS
        self.register_buffer("n_episodes_by_level", th.zeros(shape, dtype=th.int64))

    def reset_episodic_state(self, n_envs: int) -> None:
        # A bit for each level that has occurred in the episode
        self._visited_bits = np.zeros((n_envs, len(self.n_episodes_by_level)), dtype=np.uint8)

    def _find_first_occurrences(self, levels: np.ndarray, next_levels: np.ndarray, dones: np.ndarray) -> np.ndarray:
        """:return: whether each level is new in its episode, as (observation or next observation, step, env, feature)"""
        level_bits = 1 << np.stack([levels, next_levels]).reshape(2, *dones.shape, -1)
        for step, step_dones in enumerate(dones):
            for bits in level_bits[:, step]:
                bits &= ~self._visited_bits
                self._visited_bits |= bits
            self._visited_bits[step_dones] = 0
        return level_bits > 0

    def compute_bonus(self, batch: EncodedBatch) -> BonusResult:
        dones, targets = batch.dones, batch.target_rows
        levels = _quantize_observations(batch)
        self.n_episodes += int((~self._visited_bits.any(axis=1)).sum() + dones[:-1].sum())
        is_new = self._find_first_occurrences(levels[: len(targets)], levels[targets], dones)
        is_next, rows, features = np.unravel_index(np.flatnonzero(is_new), (2, len(targets), levels.shape[1]))
        bins = features * _N_LEVELS + levels[np.where(is_next, targets[rows], rows), features]
        counts = self.n_episodes_by_level.view(-1)
        counts += th.as_tensor(np.bincount(bins, minlength=len(counts)), device=counts.device)
        weights = np.sqrt(self.n_episodes.item() / counts.cpu().numpy()[bins])
        return BonusResult(th.as_tensor(np.bincount(rows, weights * is_next, len(targets)).astype(np.float32)).sqrt())
