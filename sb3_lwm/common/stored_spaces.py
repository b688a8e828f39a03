"""Spaces as JSON."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lwm.common.spaces import LEAF_SPACES, map_leaves, mark_channels_first


def serialize_space(space: Any) -> dict[str, Any]:
    """:return: the space as JSON"""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": map_leaves(serialize_space, space)}
    if isinstance(space, spaces.Box):
        low, high = (
            bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist() for bound in (space.low, space.high)
        )
        return {"type": "Box", "low": low, "high": high, "shape": space.shape, "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": str(space.dtype)}
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def deserialize_space(description: dict[str, Any]) -> spaces.Space:
    """The inverse of ``serialize_space``. Stored spaces have their channels first."""
    fields = dict(description)
    type_name = fields.pop("type")
    if type_name == "Dict":
        return spaces.Dict(map_leaves(deserialize_space, fields["spaces"]))
    if type_name == "Box":
        fields.update({bound: np.full(fields["shape"], fields[bound], dtype=fields["dtype"]) for bound in ("low", "high")})
    return mark_channels_first({cls.__name__: cls for cls in LEAF_SPACES}[type_name](**fields))


def count_value_bytes(description: dict[str, Any]) -> int:
    """:return: the size of one value of a serialized space, counting only its Box and MultiBinary leaves"""
    if description["type"] == "Dict":
        return sum(map(count_value_bytes, description["spaces"].values()))
    if description["type"] == "MultiBinary":
        return math.prod(map(abs, np.ravel(description["n"]).tolist()))
    if description["type"] != "Box":
        return 0
    return math.prod(abs(int(size)) for size in description["shape"]) * np.dtype(description["dtype"]).itemsize
