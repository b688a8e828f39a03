"""
Imagination's gradient steps per second on one thread, against a minimal script of the same method at equal sizes.

REFERENCE_SCRIPT names that script, value_gradient.py, which is not in this repository. The two are timed in alternation.
"""

import importlib.util
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from unittest.mock import patch

import numpy as np
import torch as th
from harness import run_jobs
from stable_baselines3 import PPO
from torch.utils.flop_counter import FlopCounterMode

from sb3_lwm import ImaginationCallback
from sb3_lwm.imagination.trainer import ImaginationTrainer

N_STEPS, N_REPEATS, MATRIX_SIZE = 2000, 7, 512


def load_reference(env_id: str, trainer: ImaginationTrainer) -> ModuleType:
    """Importing the script runs it, which fills its replay buffer."""
    model, config = trainer.model, trainer.config
    options = dict(env=env_id, host="ppo", steps=N_STEPS, model_updates=1, policy_updates=1, host_updates=0)
    options |= dict(horizon=trainer.horizon, batch_size=config.n_rollouts, critic_width=config.critic_dim)
    options |= dict(model_width=trainer.dynamics.transition_network.weights[0].shape[-1])
    options |= dict(model_batch_size=trainer.objective.get_default_batch_size(model) // trainer.dynamics.n_members)
    spec = importlib.util.spec_from_file_location("reference", os.environ["REFERENCE_SCRIPT"])
    module = importlib.util.module_from_spec(spec)
    with patch.object(sys, "argv", ["", *(f"--{name}={value}" for name, value in options.items())]):
        spec.loader.exec_module(module)
    return module


def compare_rates(n_updates: int, ours: Callable[[], object], reference: Callable[[], object]) -> dict:
    """``matmul_limit`` is our rate if nothing but our matrix products took time, at the speed of a large one."""
    matrix, seconds = th.randn(MATRIX_SIZE, MATRIX_SIZE), np.zeros((N_REPEATS, 3))
    with FlopCounterMode(display=False) as counter:
        ours()
    for row in seconds:
        for index, function in enumerate((ours, reference, lambda: matrix @ matrix)):
            start_time = time.process_time()
            function()
            row[index] = time.process_time() - start_time
    seconds[:, 2] *= counter.get_total_flops() / (2 * MATRIX_SIZE**3)
    rates = (n_updates / np.median(seconds, axis=0)).round(1).tolist()
    return dict(zip(("ours", "reference", "matmul_limit"), rates, strict=True)) | {"ratio": round(rates[0] / rates[1], 2)}


def run_job(env_id: str) -> dict:
    agent = PPO("MlpPolicy", env_id, seed=0, device="cpu").learn(N_STEPS, ImaginationCallback())
    trainer, config = agent.imagination, agent.imagination.config
    reference = load_reference(env_id, trainer)

    def update_reference_policy() -> None:
        for _ in range(config.policy_updates):
            reference.update_continuous()

    return {
        "model": compare_rates(config.model_updates, trainer.refit_model, partial(reference.fit_model, config.model_updates)),
        "policy": compare_rates(config.policy_updates, partial(trainer.train_policy, agent.gamma), update_reference_policy),
    }


th.set_num_threads(1)
run_jobs("update_speed", {env_id: partial(run_job, env_id) for env_id in ("Hopper-v5", "HalfCheetah-v5")})
