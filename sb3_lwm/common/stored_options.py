"""The options of custom encoders and objectives as JSON. Decoding imports nothing, and calls only fixed constructors."""

import enum
import functools
import inspect
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_lwm.common.validation import find_imported_class, get_class_name

# The key that marks a JSON object as the encoding of another type
_TYPE_KEY = "__type__"
_CLASS_BASES = {"module class": nn.Module, "enum class": enum.Enum}
_SEQUENCE_TYPES = {cls.__name__: cls for cls in (tuple, set, frozenset)}
# A custom encoder calls its options, so a file may name only these functions
_TORCH_OBJECTS: dict[str, Any] = {
    f"{module.__name__}.{name}": value
    for module in (nn.functional, nn.init)
    for name, value in vars(module).items()
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType))
    and (value.__module__ or "").startswith(("torch.nn.functional", "torch.nn.init", "torch._C._nn"))
    and not name.startswith("_")
}
_TORCH_OBJECTS |= {f"torch.{name}": getattr(th, name) for name in ("relu", "tanh", "sigmoid", "sin", "mean", "amax", "sum")}
_TORCH_OBJECTS |= {str(value): value for value in vars(th).values() if isinstance(value, th.dtype)}
# Activations without weights, which their constructor's arguments determine
_ACTIVATION_NAMES = {*nn.modules.activation.__all__, "Identity"} - {"MultiheadAttention", "PReLU"}
_ACTIVATIONS = {name: getattr(nn, name) for name in _ACTIVATION_NAMES}


def _describe_object(value: Any) -> tuple[str, Any]:
    """:return: the name of the value's decoder, and the argument that it takes"""
    if name := next((name for name, known in _TORCH_OBJECTS.items() if known is value), None):
        return "torch", name
    for type_name, base in _CLASS_BASES.items():
        if isinstance(value, type) and issubclass(value, base):
            return type_name, get_class_name(value, {})
    if type(value) in _ACTIVATIONS.values():
        parameters = inspect.signature(type(value)).parameters
        return "activation", [type(value).__name__, {name: vars(value)[name] for name in parameters if name in vars(value)}]
    if type(value) in _SEQUENCE_TYPES.values() or isinstance(value, th.Size):
        return ("tuple" if isinstance(value, tuple) else type(value).__name__), list(value)
    match value:
        case enum.Enum():
            return "enum", [type(value), value.name]
        case functools.partial():
            return "partial", [value.func, list(value.args), value.keywords]
        case Mapping():
            return "dict", [list(item) for item in value.items()]
        case np.ndarray() | np.generic() if value.dtype.kind in "biuf":
            return "array", [value.tolist(), value.dtype.name]
        case Path() | th.device():
            return ("path" if isinstance(value, Path) else "device"), str(value)
    raise TypeError(f"{value!r} has no encoding")


_DECODERS: dict[str, Any] = {
    **_SEQUENCE_TYPES,
    **{name: functools.partial(find_imported_class, "class", table={}, base=base) for name, base in _CLASS_BASES.items()},
    "torch": _TORCH_OBJECTS.__getitem__,
    "activation": lambda fields: _ACTIVATIONS[fields[0]](**fields[1]),
    "enum": lambda fields: fields[0].__members__[fields[1]],
    "partial": lambda fields: functools.partial(fields[0], *fields[1], **fields[2]),
    "dict": dict,
    "array": lambda fields: np.array(fields[0], dtype=np.dtype(fields[1]).type)[()],
    "path": Path,
    "device": th.device,
}


def _encode_value(value: Any) -> Any:
    if value is None or (isinstance(value, (int, float, str)) and not isinstance(value, enum.Enum)):
        return value
    if type(value) is list:
        return [_encode_value(item) for item in value]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _encode_value(item) for key, item in value.items()}
    type_name, argument = _describe_object(value)
    return {_TYPE_KEY: type_name, "value": _encode_value(argument)}


def _decode_value(value: Any) -> Any:
    if type(value) is list:
        return [_decode_value(item) for item in value]
    if type(value) is not dict:
        return value
    if _TYPE_KEY in value:
        return _DECODERS[value[_TYPE_KEY]](_decode_value(value["value"]))
    return {key: _decode_value(item) for key, item in value.items()}


def encode_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """:return: the options as JSON, with a placeholder for each value that has no encoding, such as a lambda"""
    encoded = {}
    for name, value in options.items():
        try:
            encoded[name] = _encode_value(value)
        except TypeError:
            encoded[name] = {_TYPE_KEY: None}
    return encoded


def find_placeholders(encoded: Mapping[str, Any]) -> list[str]:
    """:return: the names of the options whose values ``encode_options`` could not encode"""
    return [name for name, value in encoded.items() if type(value) is dict and value.get(_TYPE_KEY, "") is None]


def decode_options(encoded: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of ``encode_options``. Values that are decoded already pass through."""
    if names := find_placeholders(encoded):
        raise ValueError(
            f"The options {names} are Python objects that a file cannot hold. Pass them as "
            f"WorldModel.load(path, custom_objects={{{names[0]!r}: ...}})."
        )
    return _decode_value(dict(encoded))
