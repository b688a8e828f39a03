"""Memory checks that raise a MemoryError before the out-of-memory killer would end the process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
import psutil
import torch as th
from torch import nn

from sb3_lwm.common.migrations import migrate_keys

# Smaller requests skip the system call
_MAX_UNCHECKED_BYTES = 2**26
# A weight, its gradient, and Adam's two moments
_COPIES_IN_TRAINING = 4
_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which is empty in cgroup v2: the limit's file, the usage's file, and the prefix of the keys in memory.stat
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_available_memory(
    n_bytes: float, request: str, advice: str, allocated_bytes: float = 0, device: th.device | None = None
) -> None:
    """
    :param allocated_bytes: the part of ``n_bytes`` that is allocated already
    :param device: of the allocation; by default main memory
    """
    if n_bytes > _MAX_UNCHECKED_BYTES and n_bytes > (free := get_free_bytes(device) + allocated_bytes):
        raise MemoryError(f"{request} would need {n_bytes / 1e9:,.1f} GB, but {free / 1e9:.1f} GB is free. {advice}")


def get_free_bytes(device: th.device | None = None) -> int:
    if device is not None and device.type == "cuda":
        # Torch's allocator reuses the memory of freed tensors
        return th.cuda.mem_get_info(device)[0] + th.cuda.memory_reserved(device) - th.cuda.memory_allocated(device)
    return min([psutil.virtual_memory().available, *_read_cgroup_free_bytes()])


def _read_cgroup_free_bytes() -> Iterator[int]:
    """Yield the bytes left under each limit of this process's cgroup and its ancestors, as in a container or cluster job."""
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[controller]
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = _CGROUP_ROOT / controller / ancestor
            # A container mounts only part of the hierarchy, and a group without a limit reads "max"
            with suppress(OSError, ValueError):
                limit, usage = (int((directory / file).read_text()) for file in (limit_file, usage_file))
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                page_cache = sum(int(statistics.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                yield max(limit - usage + page_cache, 0)


def build_network[M: nn.Module](factory: Callable[[], M], stored: Mapping[str, np.ndarray] | None = None) -> M:
    """
    :param stored: the arrays that the caller will load, whose shapes the parameters must have
    :return: ``factory()``, after a call on the meta device has shown that training its parameters fits in memory
    """
    # A user's constructor that computes on tensor values fails on the meta device, and is built unchecked
    with suppress(RuntimeError, TypeError), th.device("meta"):
        parameters = {name: tensor for name, tensor in factory().named_parameters() if not nn.parameter.is_lazy(tensor)}
        stored = None if stored is None else migrate_keys(stored, parameters)
        for name, parameter in parameters.items():
            if stored is not None and (name not in stored or stored[name].shape != parameter.shape):
                raise ValueError(
                    f"The options give {name} the shape {tuple(parameter.shape)}, which the stored networks lack."
                )
        n_bytes = _COPIES_IN_TRAINING * sum(parameter.nbytes for parameter in parameters.values())
        check_available_memory(n_bytes, "Training these networks", "Use fewer or narrower layers.")
    return factory()


def estimate_gradient_bytes(forward: Callable[[int], object], batch_size: int) -> float:
    """
    :param forward: computes a loss on a batch of the given size
    :return: the peak bytes of a gradient step at ``batch_size``, extrapolated from three small batches
    """

    def measure_saved_bytes(size: int) -> int:
        saved: list[th.Tensor] = []
        with th.autograd.graph.saved_tensors_hooks(saved.append, th.as_tensor):
            forward(size)
        return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}.values())

    # Losses index with masks, which the meta device cannot run. Some, such as InfoNCE, are quadratic in the batch size.
    per_pair, per_row, _ = np.polyfit((2, 3, 4), [measure_saved_bytes(size) for size in (2, 3, 4)], deg=2).round(1)
    # The backward pass adds about a third to the linear term, and twice the quadratic one
    return 4 / 3 * per_row * batch_size + 3 * max(per_pair, 0) * batch_size**2
