"""Random draws that neither depend on nor advance torch's global generators, which all threads share."""

from contextlib import AbstractContextManager
from typing import Any

import torch as th
from torch.utils._python_dispatch import TorchDispatchMode


def preserve_rng_state(device: th.device) -> AbstractContextManager[None]:
    """:return: a context that restores torch's global generators on exit"""
    return th.random.fork_rng(devices=[device] if device.type == "cuda" else [])


class PrivateRng(TorchDispatchMode):
    """
    Seeded generators, one per device. As a context, it redirects this thread's draws from the global generators to them,
    which costs a Python call per operator.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self._generators: dict[str, th.Generator] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch disables torch.compile through a global flag, which interleaved threads leave set
        return True

    def get_generator(self, device: th.device) -> th.Generator:
        if device.type not in self._generators:
            self._generators[device.type] = th.Generator(device).manual_seed(self.seed)
        return self._generators[device.type]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        values = (*args, *kwargs.values())
        if th.Tag.nondeterministic_seeded not in operator.tags or any(isinstance(value, th.Generator) for value in values):
            return operator(*args, **kwargs)
        device = kwargs.get("device") or next((value.device for value in values if th.is_tensor(value)), th.device("cpu"))
        if device.type == "meta":
            return operator(*args, **kwargs)
        overloads, generator = operator.overloadpacket, self.get_generator(device)
        if any("generator" in str(getattr(overloads, name)._schema) for name in overloads.overloads()):
            return overloads(*args, **kwargs | {"generator": generator})
        # Fused kernels, such as CUDA's dropout, take no generator
        with preserve_rng_state(device):
            seed = int(th.randint(2**62, (), generator=generator, device=device))
            (th.default_generator.manual_seed if device.type == "cpu" else th.manual_seed)(seed)
            return operator(*args, **kwargs)
