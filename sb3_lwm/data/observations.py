"""Observation storage that holds each distinct image plane once, however many frame stacks contain it."""

import itertools
from typing import Self

import numpy as np
from gymnasium import spaces

from sb3_lwm.common.spaces import hash_rows, is_planar, match_channel_order
from sb3_lwm.data.growable_array import GrowableArray


class Column:
    """
    One leaf of every stored observation.

    :param rows: the values, or with ``planes`` the distinct planes
    :param planes: for each observation, the row index of each of its planes
    """

    def __init__(self, rows: np.ndarray, planes: np.ndarray | None = None) -> None:
        self._rows = GrowableArray(rows)
        self._planes = None if planes is None else GrowableArray(planes)
        self._dtype = rows.dtype
        # Built by the first ``extend``
        self.row_by_digest: dict[bytes, int] = {}

    @classmethod
    def create_empty(cls, space: spaces.Space) -> Self:
        """:param space: a leaf space, channels first"""
        # float64 is used only once a value needs it
        shape, dtype = tuple(space.shape or ()), np.float32 if space.dtype == np.float64 else space.dtype
        if is_planar(space) and len(shape) >= 3:
            return cls(np.empty((0, *shape[1:]), dtype), np.empty((0, shape[0]), np.int32))
        return cls(np.empty((0, *shape), dtype))

    @property
    def rows(self) -> np.ndarray:
        return self._rows.values

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The constructor's arguments."""
        return {"rows": self.rows} | ({} if self._planes is None else {"planes": self._planes.values})

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.rows[indices if self._planes is None else self._planes.values[indices]]

    def __len__(self) -> int:
        return (self._planes or self._rows).length

    def __add__(self, other: Column) -> Column:
        rows = np.concatenate([self.rows, other.rows])
        if self._planes is None or other._planes is None:
            return Column(rows)
        return Column(rows, np.concatenate([self._planes.values, other._planes.values + len(self.rows)]))

    def _cast(self, batch: np.ndarray, space: spaces.Space) -> np.ndarray:
        """
        Cast to the storage dtype, and widen that if a value would change: VecNormalize returns floats for an integer Box.
        Only a float32 space rounds, as SB3's buffers do.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            cast = batch.astype(self._dtype)
        if space.dtype == np.float32 or np.array_equal(cast, batch):
            return cast
        self._dtype = np.promote_types(self._dtype, batch.dtype) if len(self) else batch.dtype
        self._rows, self.row_by_digest = GrowableArray(self.rows.astype(self._dtype)), {}
        return batch.astype(self._dtype)

    def extend(self, batch: np.ndarray, space: spaces.Space) -> np.ndarray:
        """:return: the indices of the appended values"""
        batch = match_channel_order(np.asarray(batch), space)
        if batch.dtype != self._dtype:
            batch = self._cast(batch, space)
        target = self._planes or self._rows
        start = target.length
        target.extend(batch if self._planes is None else self._deduplicate_planes(batch), len(batch))
        return np.arange(start, target.length)

    def _deduplicate_planes(self, batch: np.ndarray) -> np.ndarray:
        """Append the planes that are new. :return: the row index of each plane"""
        known, row_count = self.row_by_digest, self._rows.length
        if row_count and not known:
            known.update(zip(hash_rows(self.rows), range(row_count), strict=True))
        planes = np.ascontiguousarray(batch).reshape(-1, *batch.shape[2:])
        digests = hash_rows(planes)
        if new := {digest: index for index, digest in enumerate(digests) if digest not in known}:
            self._rows.extend(planes[list(new.values())], len(new))
            known.update(zip(new, itertools.count(row_count)))
        return np.fromiter(map(known.__getitem__, digests), np.int32, len(digests)).reshape(batch.shape[:2])
