import math
from typing import Any

import numpy as np

from sb3_lwm.common.memory import check_available_memory

# Small, because the spare capacity is zero-filled and so resident
GROWTH_FACTOR = 1.125
_MIN_SPARE_BYTES = 4096


class GrowableArray:
    """An array with amortized O(1) appends along its first axis. It uses ``values`` without a copy until it grows."""

    def __init__(self, values: np.ndarray) -> None:
        self._array = values
        # Backs ``_array`` once it has grown. It is resized in place, where copying would double the peak memory.
        self._memory = bytearray()
        self.length = len(values)

    @property
    def values(self) -> np.ndarray:
        """A view, which remains readable after ``extend``."""
        return self._array[: self.length]

    def extend(self, rows: Any, row_count: int) -> None:
        """:param rows: broadcast to ``row_count`` rows"""
        stop = self.length + row_count
        if stop > len(self._array):
            self._reserve(stop)
        self._array[self.length : stop] = rows
        self.length = stop

    def _reserve(self, row_count: int) -> None:
        dtype, row_shape = self._array.dtype, self._array.shape[1:]
        if not self._memory:
            check_available_memory(
                self._array.nbytes, "Appending to these transitions", "Collect the new steps into another file."
            )
        self._memory = self._memory or bytearray(np.ascontiguousarray(self._array).data)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        n_bytes = (int(GROWTH_FACTOR * row_count) + _MIN_SPARE_BYTES // row_bytes) * row_bytes
        del self._array
        try:
            self._memory.resize(n_bytes)
        except BufferError:
            # A caller holds a view, which keeps the previous memory
            self._memory = self._memory.ljust(n_bytes, b"\0")
        finally:
            self._array = np.frombuffer(self._memory, dtype).reshape(-1, *row_shape)
