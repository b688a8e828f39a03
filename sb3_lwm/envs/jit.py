from collections.abc import Callable
from typing import Any

from numba import njit


def compile_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Numba's ``njit`` with a disk cache. Without a writable cache directory, each process compiles again."""
    try:
        return njit(function, cache=True, **options)
    except RuntimeError:
        return njit(function, **options)
