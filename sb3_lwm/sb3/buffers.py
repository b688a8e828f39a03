"""Rollout and replay buffers that hold a frozen encoder's features in place of observations."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from stable_baselines3.common import buffers

from sb3_lwm.common.spaces import Tree, get_leaves_by_key, map_leaves

_OBSERVATIONS_PER_CHUNK = 1024
_CACHED_BATCH_COUNT = 4


class Latents(th.Tensor):
    """Marks a batch as already encoded, so that the extractor returns it unchanged."""


class Fingerprint(NamedTuple):
    """Identifies the function from observations to features."""

    encoder: str
    # Of the VecNormalize statistics, and with ``plan`` of the dynamics and the search options
    context: str


class LatentCache:
    """
    Caches the features of the latest batches, since action selection, bootstrapping and the buffer request the same ones.

    :param encode: from a batch of raw tensors to features
    """

    def __init__(self, encode: Callable[[Tree], th.Tensor]) -> None:
        self.encode = encode
        self._recent: deque[tuple[list[bytes], th.Tensor]] = deque(maxlen=_CACHED_BATCH_COUNT)

    def __call__(self, observations: Tree) -> th.Tensor:
        # By content, because envs may reuse their arrays
        key = [leaf.cpu().numpy().tobytes() for leaf in get_leaves_by_key(observations).values()]
        for cached_key, features in self._recent:
            if cached_key == key:
                return features
        self._recent.appendleft((key, self.encode(observations)))
        return self._recent[0][1]


class _LatentBufferMixin:
    # From observations as the algorithm stores them to features; set each time learning starts
    encode: Callable[[Tree], np.ndarray] | None = None
    # The fields of the ``Fingerprint`` that the rows were encoded under. Buffers before format version 3 lack the second.
    fingerprint: str
    context_fingerprint: str | None = None

    def _encode_observations(self, observations: Tree) -> np.ndarray:
        if self.encode is None:
            raise ValueError("This buffer holds latents, so it needs an agent with the frozen world model that computed them.")
        return self.encode(observations)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "encode": None}


class _LatentRolloutMixin(_LatentBufferMixin):
    def add(self, *args: Any, **kwargs: Any) -> None:
        super().add(self._encode_observations(args[0]), *args[1:], **kwargs)  # type: ignore[misc]

    def _get_samples(self, *args: Any, **kwargs: Any) -> Any:
        samples = super()._get_samples(*args, **kwargs)  # type: ignore[misc]
        return samples._replace(observations=samples.observations.as_subclass(Latents))


class _LatentReplayMixin(_LatentBufferMixin):
    def add(self, obs: Tree, next_obs: Tree, *args: Any, **kwargs: Any) -> None:
        super().add(self._encode_observations(obs), self._encode_observations(next_obs), *args, **kwargs)  # type: ignore[misc]

    def _get_samples(self, *args: Any, **kwargs: Any) -> Any:
        samples = super()._get_samples(*args, **kwargs)  # type: ignore[misc]
        return samples._replace(
            observations=samples.observations.as_subclass(Latents),
            next_observations=samples.next_observations.as_subclass(Latents),
        )

    @staticmethod
    def _normalize_obs(obs: Any, env: Any = None) -> Any:
        # Observations were normalized before encoding, with frozen statistics
        return obs


class LatentRolloutBuffer(_LatentRolloutMixin, buffers.RolloutBuffer):
    pass


class LatentMaskableRolloutBuffer(_LatentRolloutMixin, MaskableRolloutBuffer):
    pass


class LatentRecurrentRolloutBuffer(_LatentRolloutMixin, RecurrentRolloutBuffer):
    pass


class LatentReplayBuffer(_LatentReplayMixin, buffers.ReplayBuffer):
    pass


class LatentNStepReplayBuffer(_LatentReplayMixin, buffers.NStepReplayBuffer):
    pass


_LATENT_CLASSES: dict[type, Any] = {
    buffers.RolloutBuffer: LatentRolloutBuffer,
    buffers.DictRolloutBuffer: LatentRolloutBuffer,
    MaskableRolloutBuffer: LatentMaskableRolloutBuffer,
    MaskableDictRolloutBuffer: LatentMaskableRolloutBuffer,
    RecurrentRolloutBuffer: LatentRecurrentRolloutBuffer,
    RecurrentDictRolloutBuffer: LatentRecurrentRolloutBuffer,
    buffers.ReplayBuffer: LatentReplayBuffer,
    buffers.DictReplayBuffer: LatentReplayBuffer,
    buffers.NStepReplayBuffer: LatentNStepReplayBuffer,
}


def holds_latents(buffer: Any) -> bool:
    return isinstance(buffer, _LatentBufferMixin)


def _check_fingerprint(buffer: Any, expected: Fingerprint) -> None:
    if buffer.fingerprint != expected.encoder:
        difference = "another encoder"
    elif buffer.context_fingerprint not in (None, expected.context):
        difference = "other dynamics, plan options or VecNormalize settings"
    else:
        return
    raise ValueError(
        f"This replay buffer holds latents that were computed with {difference}. Use it with the agent that filled it, "
        "call replay_buffer.reset(), or fill it with cache=False, which stores observations."
    )


def convert_to_latent_buffer(
    buffer: Any, encode: Callable[[Tree], np.ndarray], features_dim: int, fingerprint: Fingerprint
) -> Any:
    """
    :return: a buffer with the settings and contents of the given one, which holds latents. One of a custom class, such
        as HER's, which reads its observations, is returned unchanged.
    """
    attributes = dict(encode=encode, fingerprint=fingerprint.encoder, context_fingerprint=fingerprint.context)
    if holds_latents(buffer):
        # A rollout buffer is cleared before it is read again
        if isinstance(buffer, buffers.ReplayBuffer) and buffer.size():
            _check_fingerprint(buffer, fingerprint)
        vars(buffer).update(attributes)
        return buffer
    if type(buffer) not in _LATENT_CLASSES:
        return buffer
    latent = object.__new__(_LATENT_CLASSES[type(buffer)])
    vars(latent).update(vars(buffer) | attributes, obs_shape=(features_dim,))
    latent.observation_space = spaces.Box(-np.inf, np.inf, latent.obs_shape)
    if isinstance(buffer, buffers.RolloutBuffer):
        latent.reset()
        return latent
    # With optimize_memory_usage, the newest next observation is in the following row
    n_rows = min(buffer.size() + (buffer.optimize_memory_usage and buffer.size() > 0), buffer.buffer_size)
    rows_per_chunk = max(_OBSERVATIONS_PER_CHUNK // buffer.n_envs, 1)
    for name in {"observations", "next_observations"} & vars(buffer).keys():
        features = np.zeros((buffer.buffer_size, buffer.n_envs, features_dim), dtype=np.float32)
        for start in range(0, n_rows, rows_per_chunk):
            rows = slice(start, min(start + rows_per_chunk, n_rows))
            stored = map_leaves(lambda leaf, rows=rows: leaf[rows].reshape(-1, *leaf.shape[2:]), getattr(buffer, name))
            features[rows] = encode(stored).reshape(-1, buffer.n_envs, features_dim)
        setattr(latent, name, features)
    return latent
