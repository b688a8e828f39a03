"""The number of PyTorch's threads for small networks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch as th
from torch import nn

_MAX_SMALL_PARAMETERS = 1_000_000
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# PyTorch's default
_N_CORES = min(psutil.cpu_count(logical=False) or 1, os.process_cpu_count() or 1)


@contextmanager
def limit_threads(network: nn.Module, enabled: bool = True) -> Iterator[None]:
    """
    Run a small network on one thread, unless the user has chosen a number.

    Its operations are too short to gain much from more. Each also waits for the slowest thread, so one busy core would slow
    them all severalfold.
    """
    count = th.get_num_threads()
    is_default = count == _N_CORES > 1 and not any(name in os.environ for name in _THREAD_VARIABLES)
    if not (enabled and is_default) or sum(map(th.numel, network.parameters())) > _MAX_SMALL_PARAMETERS:
        yield
        return
    th.set_num_threads(1)
    try:
        yield
    finally:
        th.set_num_threads(count)
