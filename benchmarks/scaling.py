"""CPU seconds and peak NumPy memory of each stage from collection to the report, by number of transitions."""

import tempfile
import time
import tracemalloc
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch as th
from harness import run_jobs
from stable_baselines3.common.env_util import make_vec_env

from sb3_lwm import Transitions, collect_transitions, pretrain
from sb3_lwm.analysis.report import write_report
from sb3_lwm.common.serialization import write_atomically
from sb3_lwm.envs import native_vec_env

# Each env with the objective that suits it
CASES = {"LwmPyramids-v0": "predictive", "LwmMaze-16x16-v0": "grid"}
SIZES = (10_000, 100_000, 1_000_000)
# The fastest pass is reported, since the first also compiles the env
N_PASSES = 3


def run_stages(env_id: str, size: int, directory: Path):
    """Yields the name of each stage when it completes."""
    data = collect_transitions(native_vec_env(make_vec_env(env_id, 64)), size, seed=0)
    yield "collect"
    data.save(directory / "data.lwm")
    del data
    yield "save"
    data = Transitions.load(directory / "data.lwm")
    yield "load"
    model = pretrain(data, CASES[env_id], n_updates=100, seed=0)
    yield "100 updates"
    write_report(model, data, directory / "report.html", env_id)
    yield "report"
    del data
    # Baselines for saving and loading, since raw I/O time is not linear in the file size
    contents = (directory / "data.lwm").read_bytes()
    yield "plain read"
    with write_atomically(directory / "copy") as path:
        path.write_bytes(contents)
    yield "plain write"


def run_job(env_id: str, size: int) -> dict:
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(N_PASSES):
            start_time = time.process_time()
            for name in run_stages(env_id, size, Path(directory)):
                times[name].append(time.process_time() - start_time)
                start_time = time.process_time()
        result = {name: {"seconds": float(f"{min(seconds):.3g}")} for name, seconds in times.items()}
        # One more pass, because tracing slows Python down
        tracemalloc.start()
        for name in run_stages(env_id, size, Path(directory)):
            result[name]["megabytes"] = round(tracemalloc.get_traced_memory()[1] / 1e6, 1)
            tracemalloc.reset_peak()
        tracemalloc.stop()
    return result


th.set_num_threads(1)
run_jobs("scaling", {f"{env_id}/{size}": partial(run_job, env_id, size) for env_id in CASES for size in SIZES})
