from itertools import islice

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_lwm.common.spaces import count_values, flatten_rows, get_leaves_by_key, hash_rows
from sb3_lwm.common.validation import PositiveInt
from sb3_lwm.curiosity.base import Bonus, BonusResult
from sb3_lwm.curiosity.encoded_batch import EncodedBatch
from sb3_lwm.curiosity.noise_filter import NoiseFilter
from sb3_lwm.models import WorldModel


class VisitCounter(Bonus):
    """
    Counts the visits to each state within an episode.

    :param exact: whether states are identified by their observations, or by a SimHash of their latents. By default the
        former if the observations contain no floats.
    :param n_hash_bits: each is the sign of a random projection of the latent; more bits distinguish more states
    :param ignore_noise: with ``exact``, exclude the features that a ``NoiseFilter`` detects
    :param max_states: per env. A table of this size evicts its least recently visited half.
    """

    is_episodic = True
    uses_latents = False
    projection: th.Tensor

    def __init__(
        self,
        model: WorldModel,
        exact: bool | None = None,
        n_hash_bits: PositiveInt = 24,
        ignore_noise: bool = False,
        max_states: PositiveInt = 2**16,
    ) -> None:
        super().__init__(model)
        is_discrete = all(space.dtype.kind != "f" for space in get_leaves_by_key(model.observation_space).values())
        self.exact = is_discrete if exact is None else exact
        self.uses_latents |= not self.exact
        self.max_states = max_states
        n_features = count_values(model.observation_space)
        self.noise_filter = (
            NoiseFilter(n_features, spaces.flatdim(model.action_space)) if ignore_noise and self.exact else None
        )
        self.register_buffer("projection", th.randn(model.latent_shape[0], n_hash_bits))

    def reset_episodic_state(self, n_envs: int) -> None:
        # In the order of the last visit
        self._visits: list[dict[bytes, int]] = [{} for _ in range(n_envs)]

    def get_unused_options(self) -> dict[str, str]:
        if self.exact:
            return {"n_hash_bits": "when states are matched exactly; set exact=False"}
        return {"ignore_noise": "when states are matched by a hash, which is the default for floats; set exact=True"}

    def _compute_state_keys(self, batch: EncodedBatch) -> list[bytes]:
        """:return: a key for each observation of ``batch``; equal states have equal keys"""
        if not self.exact:
            return hash_rows((batch.all_latents @ self.projection > 0).cpu().numpy())
        rows = flatten_rows(batch.all_observations if batch.raw_observations is None else batch.raw_observations)
        if self.noise_filter is not None:
            features, targets = th.as_tensor(rows.astype(np.float32), device=batch.model.device), batch.target_rows
            is_noise = self.noise_filter(features[: len(targets)], batch.actions, features[targets])
            rows[:, is_noise.cpu().numpy()] = 0
        return hash_rows(rows)

    def count_visits(self, batch: EncodedBatch) -> th.Tensor:
        """:return: for each transition, the next state's visit count in its episode, including this visit"""
        dones, keys = batch.dones, self._compute_state_keys(batch)
        counts = np.empty(dones.size, dtype=np.float32)
        for row, (target, done) in enumerate(zip(batch.target_rows.tolist(), dones.ravel().tolist(), strict=True)):
            visits = self._visits[row % dones.shape[1]]
            if not visits:
                visits[keys[row]] = 1
            counts[row] = visits[keys[target]] = visits.pop(keys[target], 0) + 1
            if done:
                visits.clear()
            elif len(visits) >= self.max_states:
                self._visits[row % dones.shape[1]] = dict(islice(visits.items(), self.max_states // 2, None))
        return th.as_tensor(counts, device=batch.model.device)


class FirstVisit(VisitCounter):
    """1 for reaching a state for the first time in the episode."""

    def compute_bonus(self, batch: EncodedBatch) -> BonusResult:
        return BonusResult((self.count_visits(batch) == 1).float())


class VisitCount(VisitCounter):
    """The inverse square root of the next state's episodic visit count."""

    def compute_bonus(self, batch: EncodedBatch) -> BonusResult:
        return BonusResult(self.count_visits(batch).rsqrt())
