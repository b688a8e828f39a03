"""
Wall seconds until an agent reaches a return on MuJoCo, with start-up and compilation, and without its evaluations.

Each agent runs alone in a new process, with its default threads, so run this on an idle machine. A peer is stopped at five
times our time on the same seed. SBX_PYTHON names the interpreter of a venv with sbx-rl and mujoco.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial

from harness import DEFAULT_THREADS_ENVIRON, EVALUATION_OFFSET, ROOT, TRAINING_SEEDS, load_results, run_jobs
from wall_time_agents import AGENTS

THRESHOLDS = {"Hopper-v5": 2500, "HalfCheetah-v5": 5000}
OUR_TIMEOUT, PEER_TIMEOUT_RATIO = 1200, 5


def run_job(env_id: str, seed: int, agent: str) -> dict:
    if agent == "ours":
        timeout = OUR_TIMEOUT
    else:
        timeout = PEER_TIMEOUT_RATIO * load_results("wall_time")[f"{env_id}/{seed}/ours"]["seconds"]
    python = os.environ["SBX_PYTHON"] if agent.startswith("sbx") else sys.executable
    options = dict(env_id=env_id, seed=seed, evaluation_seed=seed + EVALUATION_OFFSET, threshold=THRESHOLDS[env_id])
    options |= dict(agent_name=agent, timeout=timeout, start_time=time.time())
    output = subprocess.check_output(
        [python, ROOT / "benchmarks/wall_time_agents.py", json.dumps(options)], env=DEFAULT_THREADS_ENVIRON
    )
    return json.loads(output.splitlines()[-1])


jobs = [(env_id, seed, agent) for seed in TRAINING_SEEDS[:3] for env_id in THRESHOLDS for agent in AGENTS]
run_jobs("wall_time", {"/".join(map(str, job)): partial(run_job, *job) for job in jobs})
