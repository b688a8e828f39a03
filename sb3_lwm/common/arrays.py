"""Conversion and hashing of values that are arrays or tensors on any device."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch as th


def hash_arrays(arrays: Iterable[np.ndarray | th.Tensor]) -> str:
    """:return: the SHA-256 of their concatenated bytes. Saved agents and replay buffers contain these digests."""
    return hashlib.sha256(b"".join(to_array(array).tobytes() for array in arrays)).hexdigest()


def to_array(values: object) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, th.Tensor) else np.asarray(values)
