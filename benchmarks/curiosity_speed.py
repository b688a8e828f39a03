"""
Transitions per second for ICM's intrinsic reward and update on one thread, against RLeXplore's.

Both get the same recorded rollout, networks of the same layers and the same batch size, and train on each transition once.
RLeXplore comes from ``pip install --no-deps rllte-core termcolor nvidia-ml-py``.
"""

import time
from functools import partial

import numpy as np
import torch as th
from harness import run_jobs
from rllte.xplore.reward import ICM
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_lwm import CuriosityCallback
from sb3_lwm.envs import native_vec_env
from sb3_lwm.models.convolutions import has_fast_bfloat16

N_STEPS = 128
# RLeXplore's default, and ours
BATCH_SIZES = (256, 512)
CASES = {
    "4x84x84 images": ("ale_py:PongNoFrameskip-v4", 8, dict(conv_arch=[32, 64, 64], net_arch=[]), 8),
    "172 floats": ("LwmPyramids-v0", 64, dict(net_arch=[256]), 30),
}


class TimedCuriosityCallback(CuriosityCallback):
    """Times the callback's work per rollout, including the copy at each step."""

    seconds = 0.0

    def _time_call(self, method):
        start_time = time.perf_counter()
        result = method()
        self.seconds += time.perf_counter() - start_time
        return result

    def _on_step(self):
        return self._time_call(super()._on_step)

    def _on_rollout_end(self):
        self._time_call(super()._on_rollout_end)


class ComparisonCallback(BaseCallback):
    def __init__(self, curiosity: TimedCuriosityCallback, baseline: ICM):
        super().__init__()
        self.curiosity, self.baseline, self.timings = curiosity, baseline, []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        observations = th.as_tensor(np.concatenate([buffer.observations, self.locals["new_obs"][None]])).float()
        samples = dict.fromkeys(("rewards", "terminateds", "truncateds"), th.zeros(buffer.rewards.shape))
        samples |= dict(observations=observations[:-1], next_observations=observations[1:], actions=th.tensor(buffer.actions))
        start_time = time.perf_counter()
        self.baseline.compute(samples)
        self.timings.append((self.curiosity.seconds, time.perf_counter() - start_time))
        self.curiosity.seconds = 0.0


def run_job(env_id: str, n_envs: int, encoder: dict, n_rollouts: int, batch_size: int) -> dict:
    venv = native_vec_env(make_vec_env(env_id, n_envs, seed=0))
    model_kwargs = dict(latent_dim=128, transition_arch=[256], **encoder)
    curiosity = TimedCuriosityCallback(batch_size=batch_size, model_kwargs=model_kwargs, bonus_kwargs={"inverse_arch": [256]})
    comparison = ComparisonCallback(curiosity, ICM(venv, batch_size=batch_size))
    agent = PPO("MlpPolicy", venv, n_steps=N_STEPS, n_epochs=1, batch_size=1024, policy_kwargs={"net_arch": []}, device="cpu")
    agent.learn(n_rollouts * N_STEPS * n_envs, [curiosity, comparison])
    our_rate, baseline_rate = N_STEPS * n_envs / np.median(comparison.timings[1:], axis=0)
    return {"ours": round(our_rate), "rlexplore": round(baseline_rate), "ratio": round(our_rate / baseline_rate, 2)}


th.set_num_threads(1)
jobs = {f"{name}/{size}": partial(run_job, *case, size) for name, case in CASES.items() for size in BATCH_SIZES}
run_jobs("curiosity_speed" if has_fast_bfloat16("cpu") else "curiosity_speed_float32", jobs)
