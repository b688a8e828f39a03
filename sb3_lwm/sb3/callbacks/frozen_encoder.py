from typing import Any

import numpy as np

from sb3_lwm.common.arrays import hash_arrays
from sb3_lwm.common.spaces import Tree, to_tensors
from sb3_lwm.sb3.algorithms import is_off_policy
from sb3_lwm.sb3.attributes import REWARD_UNIT
from sb3_lwm.sb3.buffers import LatentCache, convert_to_latent_buffer, holds_latents
from sb3_lwm.sb3.callbacks.encoder import EncoderCallback
from sb3_lwm.sb3.extractor import WorldModelExtractor, accepts_latents
from sb3_lwm.sb3.normalization import get_reward_unit
from sb3_lwm.sb3.steps import get_current_step


class FrozenEncoderCallback(EncoderCallback):
    """
    Makes the algorithm encode each observation once.

    :param needs_observations: whether another component reads observations from the buffer
    """

    def __init__(self, extractors: dict[str, WorldModelExtractor], needs_observations: bool) -> None:
        super().__init__(extractors)
        self.needs_observations = needs_observations
        self.buffer: Any = None
        self.cache: LatentCache | None = None

    def _init_callback(self) -> None:
        super()._init_callback()
        self._prepare_buffer()

    def _prepare_buffer(self) -> None:
        buffer, main_extractor = getattr(self.model, self.buffer_name), next(iter(self.extractors.values()))
        if (main_extractor.caches or holds_latents(buffer)) and not self.needs_observations and accepts_latents(self.model):
            self.cache = cache = LatentCache(main_extractor.encode)
            # Off-policy algorithms store observations from before VecNormalize
            normalizer = self.model.get_vec_normalize_env() if is_off_policy(self.model) else None
            device, fingerprint = self.model.device, main_extractor.compute_fingerprint()
            if normalizer is not None and normalizer.norm_obs:
                settings = np.array([normalizer.clip_obs, normalizer.epsilon], dtype=np.float64)
                fingerprint = fingerprint._replace(context=fingerprint.context + hash_arrays([settings]))

            def encode(observations: Tree) -> np.ndarray:
                inputs = observations if normalizer is None else normalizer.normalize_obs(observations)
                return cache(to_tensors(inputs, device)).cpu().numpy()

            buffer = convert_to_latent_buffer(buffer, encode, main_extractor.features_dim, fingerprint)
            setattr(self.model, self.buffer_name, buffer)
        else:
            self._check_buffer_holds_observations()
            self.cache = None
        self.buffer = buffer
        for extractor in self.extractors.values():
            extractor.cache = self.cache

    def _refresh_buffer(self) -> None:
        """Another callback may load a replay buffer, or parameters, which resets the extractors' cache."""
        is_same_buffer = getattr(self.model, self.buffer_name) is self.buffer
        if not is_same_buffer or any(extractor.cache is not self.cache for extractor in self.extractors.values()):
            self._prepare_buffer()

    def _on_rollout_start(self) -> None:
        self._refresh_buffer()

    def _on_step(self) -> bool:
        self._refresh_buffer()
        # Validates the step: a NaN would otherwise surface much later, as an error in the policy's distribution
        get_current_step(self)
        return True

    def _on_rollout_end(self) -> None:
        self._refresh_buffer()
        # For a planner that reads this agent's values after it was loaded without its VecNormalize
        REWARD_UNIT.set(self.model, get_reward_unit(self.training_env))

    def _on_training_end(self) -> None:
        for extractor in self.extractors.values():
            extractor.cache = None
