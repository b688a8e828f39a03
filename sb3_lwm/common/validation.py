"""Validation of options given in Python or YAML."""

import difflib
import functools
import importlib
import inspect
import sys
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, cast, get_args, get_origin, get_type_hints, is_protocol

import numpy as np
from pydantic import BeforeValidator, Field, InstanceOf, TypeAdapter, ValidationError
from pydantic_core import PydanticKnownError
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]

# What a value must be, by the prefix of pydantic's error type. The first match applies.
_REQUIREMENTS = {
    "int_": "a whole number",
    "float_": "a number",
    "finite_number": "finite",
    "greater_than_equal": "at least {ge}",
    "greater_than": "above {gt}",
    "less_than_equal": "at most {le}",
    "less_than": "below {lt}",
    "bool_": "true or false",
    "literal_error": "one of {expected}",
    "list_type": "a list",
    "dict_type": "a dict, which in YAML is written {{name: value}}",
    "is_instance_of": "of type {class}",
}


def make_unknown_name_error(category: str, name: Any, valid: Collection[str]) -> ValueError:
    """:return: an error that names the nearest valid choice"""
    nearest = difflib.get_close_matches(str(name), valid, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"Unknown {category} {name!r}.{hint} Choose from: {', '.join(sorted(valid))}.")


def resolve_class(category: str, choice: str | type, table: Mapping[str, type], base: type) -> Any:
    """:return: the class that ``choice`` specifies: a key of ``table``, a dotted path, or a subclass of ``base``"""
    resolved: Any = choice
    if isinstance(choice, str):
        module, _, name = choice.rpartition(".")
        if name and module[:1].isidentifier():
            try:
                resolved = getattr(importlib.import_module(module), name, None)
            except ImportError as error:
                unknown = make_unknown_name_error(category, choice, table)
                raise ValueError(f"{unknown} As a dotted path, it cannot be imported: {error}.") from error
        elif choice in table:
            resolved = table[choice]
        else:
            raise make_unknown_name_error(category, choice, table)
    if not (isinstance(resolved, type) and issubclass(resolved, base)):
        raise ValueError(f"The {category} must be one of {sorted(table)} or a subclass of {base.__name__}, not {choice!r}.")
    return resolved


def get_class_name(cls: type, table: Mapping[str, type]) -> str:
    """The inverse of ``resolve_class`` and of ``find_imported_class``."""
    return next((name for name, entry in table.items() if entry is cls), f"{cls.__module__}.{cls.__qualname__}")


def find_imported_class(category: str, name: str, table: Mapping[str, type], base: type) -> Any:
    """``resolve_class`` for a name that comes from a file: it imports nothing."""
    module, _, attribute = name.rpartition(".")
    # Statically, because a module's __getattr__ may import
    attribute_value = table.get(name) or inspect.getattr_static(sys.modules.get(module), attribute, None)
    if isinstance(attribute_value, type) and issubclass(attribute_value, base):
        return attribute_value
    # Nested and local classes are not attributes of a module. The newest definition wins.
    subclasses = [base]
    for cls in subclasses:
        subclasses += type.__subclasses__(cls)
    for cls in reversed(subclasses):
        if get_class_name(cls, {}) == name:
            return cls
    if not module:
        raise make_unknown_name_error(category, name, table)
    raise ValueError(f"The {category} {name} is not an imported subclass of {base.__name__}. Import {module} first.")


def _parse_number(value: Any) -> Any:
    if isinstance(value, (bool, np.bool_)):
        raise PydanticKnownError("float_type")
    # YAML reads 1e-3 and 5e4 as strings
    if isinstance(value, str) and not value.isdigit():
        with suppress(ValueError):
            return float(value)
    return value


def _reject_string(value: Any) -> Any:
    if isinstance(value, str):
        raise PydanticKnownError("bool_type")
    return value


def _adapt_annotation(hint: Any, in_union: bool = False) -> Any:
    """:return: the type that pydantic validates for ``hint``. A type that no config can hold is checked only in a union."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if isinstance(hint, TypeAliasType):
        return _adapt_annotation(hint.__value__, in_union)
    inner = arguments[0] if origin is Annotated else hint
    if inner in (int, float, bool):
        return Annotated[hint, BeforeValidator(_reject_string if inner is bool else _parse_number)]
    if origin is Annotated:
        return Annotated[_adapt_annotation(inner, in_union), *arguments[1:]]
    if origin is Union:
        if all(_adapt_annotation(member) in (Any, NoneType) for member in arguments):
            return Any
        return Union[*(_adapt_annotation(member, in_union=True) for member in arguments)]
    if origin in (Sequence, list, tuple, dict) and arguments:
        container: Any = list if origin is Sequence else origin
        return container[*(item if item is ... else _adapt_annotation(item) for item in arguments)]
    if origin in (Literal, NoneType):
        return hint
    if isinstance(origin, type) and origin is not Any and not is_protocol(origin) and (in_union or origin is str):
        return InstanceOf[origin]  # type: ignore[misc,valid-type]
    return Any


@functools.cache
def _get_option_adapter(target: Callable[..., Any], name: str) -> TypeAdapter[Any]:
    # A custom class may accept infinity
    is_custom = not target.__module__.startswith("sb3_lwm.")
    return TypeAdapter(_adapt_annotation(_get_option_types(target).get(name)), config={"allow_inf_nan": is_custom})


def _describe_error(error: ValidationError) -> str:
    """:return: the requirement of each member of a union, in one sentence"""
    requirements = []
    for details in error.errors():
        template = next((text for prefix, text in _REQUIREMENTS.items() if details["type"].startswith(prefix)), None)
        requirements.append(template.format_map(details.get("ctx", {})) if template else f"valid ({details['msg']})")
    return "must be " + " or ".join(dict.fromkeys(requirements)).replace("true or false or", "true, false or")


def _get_signature(target: Callable[..., Any]) -> inspect.Signature:
    # A user's class may annotate with names that it imports for type checking only
    return inspect.signature(target, annotation_format=Format.FORWARDREF)


@functools.cache
def _get_option_types(target: Callable[..., Any]) -> dict[str, Any]:
    function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
    return get_type_hints(function, include_extras=True, format=Format.FORWARDREF)


def get_defaults(target: Callable[..., Any]) -> dict[str, Any]:
    """:return: the parameters of a function or class that have a default, which are its options"""
    return {name: p.default for name, p in _get_signature(target).parameters.items() if p.default is not p.empty}


def _validate_option(target: Callable[..., Any], name: str, value: Any) -> Any:
    hint = _get_option_types(target).get(name)
    # The default of a user's ``width: int = None`` comes back from a stored file as an argument
    if hint is None or (value is None and get_defaults(target).get(name, ...) is None):
        return value
    if isinstance(value, str) and value == "None" and NoneType in get_args(hint):
        raise ValueError(f"Bad value 'None' for option {name!r}: YAML reads None as a string. Write null.")
    try:
        return _get_option_adapter(target, name).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"Bad value {value!r} for option {name!r}: {_describe_error(error)}.") from None


def split_options(options: Mapping[str, Any] | None, *targets: Callable[..., Any]) -> list[dict[str, Any]]:
    """:return: for each function or class, the options that it takes, converted to their annotated types"""
    options = options or {}
    accepted = [get_defaults(target) for target in targets]
    valid = {name for names in accepted for name in names}
    for name in options:
        if name not in valid:
            raise make_unknown_name_error("option", name, valid)
    return [
        {name: _validate_option(target, name, value) for name, value in options.items() if name in names}
        for target, names in zip(targets, accepted, strict=True)
    ]


def validate_arguments[F: Callable[..., Any]](function: F) -> F:
    """Decorate a public function or ``__init__`` to refuse unknown options, and convert the rest to their annotated types."""
    signature = _get_signature(function)
    accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if name not in signature.parameters and not accepts_any_keyword:
                raise make_unknown_name_error("option", name, get_defaults(function))
        signature.bind(*args, **kwargs)
        arguments = dict(zip(signature.parameters, args, strict=False)) | kwargs
        return function(**{name: _validate_option(function, name, value) for name, value in arguments.items()})

    return cast(F, wrapper)


def parse_schedule(name: str, value: Any) -> Callable[[float], float]:
    """:return: a function of the progress remaining, from a callable, a number or the Zoo's ``lin_0.01``"""
    if callable(value):
        return value
    is_linear = isinstance(value, str) and value.startswith("lin_")
    adapter = TypeAdapter(_adapt_annotation(NonNegativeFloat), config={"allow_inf_nan": False})
    try:
        start = adapter.validate_python(value.removeprefix("lin_") if is_linear else value)
    except ValidationError:
        requirement = "must be a finite number of at least 0, lin_<number>, or a function"
        raise ValueError(f"Bad value {value!r} for option {name!r}: {requirement}.") from None
    return LinearSchedule(start, 0.0, 1.0) if is_linear else ConstantSchedule(start)
