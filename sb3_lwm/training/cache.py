"""A directory of pretrained models that several processes and users may share."""

import contextlib
import hashlib
import json
import os
import sys
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.logger import Logger

from sb3_lwm.common.serialization import PathLike
from sb3_lwm.data import TransitionStore
from sb3_lwm.models import DYNAMICS, ENCODERS, WorldModel
from sb3_lwm.objectives import OBJECTIVES
from sb3_lwm.training.pretraining import pretrain

_LIBRARIES = ("numpy", "torch", "gymnasium", "stable-baselines3")
# Environment variables that select the kernels of torch's backends
_BACKEND_PREFIXES = ("ATEN_", "MKL_", "ONEDNN_", "DNNL_", "CUBLAS_", "NVIDIA_TF32_")
# At import, because the files may be edited while this process runs
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()


def _describe_runtime(device: th.device) -> list[Any]:
    """:return: the code, hardware and torch settings that determine a model's weights, bfloat16 support included"""
    cudnn, mkldnn = th.backends.cudnn, th.backends.mkldnn
    return [
        [_SOURCE_DIGEST, sys.version, *map(version, _LIBRARIES), th.__config__.show()],
        [device.type, dict(th.cpu.get_capabilities()), device.type == "cuda" and th.cuda.get_device_name(device)],
        [th.get_num_threads(), str(th.get_default_dtype()), th.is_autocast_enabled(device.type)],
        [th.are_deterministic_algorithms_enabled(), mkldnn.enabled, cudnn.enabled, cudnn.deterministic, cudnn.benchmark],
        [backend.fp32_precision for backend in (mkldnn.matmul, mkldnn.conv, th.backends.cuda.matmul, cudnn.conv)],  # type: ignore[attr-defined]
        {name: value for name, value in os.environ.items() if name.startswith(_BACKEND_PREFIXES)},
    ]


def _compute_key(data: TransitionStore, device: th.device, options: dict[str, Any]) -> str | None:
    """:return: a digest of all that determines the result of ``pretrain``, or None if that cannot be known"""
    objective = OBJECTIVES.get(options["objective"], options["objective"])
    model_kwargs = options.get("model_kwargs") or {}
    # A custom class can depend on anything
    is_builtin = objective in OBJECTIVES.values() and all(
        model_kwargs.get(name) in (None, *table, *table.values())
        for name, table in (("encoder", ENCODERS), ("dynamics", DYNAMICS))
    )
    # So can a backbone's weights
    if options["seed"] is None or not is_builtin or "backbone" in model_kwargs:
        return None
    inputs = [data.compute_digest(), options | {"objective": objective.__qualname__}, _describe_runtime(device)]
    try:
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
    except TypeError:
        # So can an option that JSON cannot represent
        return None


def load_or_pretrain(
    cache_dir: PathLike | None,
    data: TransitionStore,
    *,
    device: th.device,
    logger: Logger | None,
    progress_bar: bool | None,
    **options: Any,
) -> WorldModel:
    """
    Call ``pretrain``, unless the cache holds its result. No state of the cache raises an error.

    Entries are written atomically and need no lock: waiting for another process takes as long as pretraining.

    :param cache_dir: None disables the cache
    :param options: for ``pretrain``, with ``objective`` and ``seed``
    """
    key = cache_dir and _compute_key(data, device, options)
    path = Path(cache_dir, f"WorldModel-{key}.lwm") if cache_dir and key else None
    if path:
        with contextlib.suppress(OSError, ValueError):
            return WorldModel.load(path, device)
    model = pretrain(data, device=device, logger=logger, progress_bar=progress_bar, **options)
    if path:
        try:
            model.save(path)
        except OSError as error:
            warnings.warn(f"The world model was not stored in cache_dir={str(cache_dir)!r}: {error}", stacklevel=2)
    return model
