"""
PretrainCallback with its defaults, beside the plain algorithm at equal real steps, pretraining included.

Each curve holds the mean return of the training episodes that end in each tenth of the steps. The MuJoCo tasks need the
mujoco package, and from pixels also a headless OpenGL: MUJOCO_GL=osmesa with Debian's libosmesa6.
"""

import time
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import rl_zoo3.import_envs  # noqa: F401
import torch as th

# Before OSMesa is loaded, whose LLVM makes the import of Triton crash
import torch._dynamo
from harness import EVALUATION_OFFSET, TRAINING_SEEDS, run_jobs
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_lwm import ImaginationCallback, PretrainCallback

N_INTERVALS = 10


class CorridorEnv(gym.Env):
    """A position in [0, 50] drifts toward 0. The target is in [30, 45], far beyond the reach of a random policy."""

    observation_space = gym.spaces.Box(-5, 5, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.state = np.array([0, self.np_random.uniform(30, 45)])
        return np.float32(self.state / 25 - 1), {}

    def step(self, action: np.ndarray) -> tuple:
        self.state[0] = np.clip(self.state[0] + 2 * np.clip(action[0], -1, 1) - 0.6, 0, 50)
        return np.float32(self.state / 25 - 1), -np.ptp(self.state) / 25, False, False, {}


gym.register("Corridor-v0", CorridorEnv, max_episode_steps=100)


def create_agent(algorithm: type, env_id: str, seed: int, normalize: bool = False, **options) -> BaseAlgorithm:
    venv = make_vec_env(env_id, 1, seed)
    return algorithm("MlpPolicy", VecNormalize(venv) if normalize else venv, seed=seed, device="cpu", **options)


def create_recurrent_agent(env_id: str, seed: int) -> BaseAlgorithm:
    """The Zoo's config, with its schedules ending where they would be after 40% of its 100k steps."""
    networks = dict(ortho_init=False, activation_fn=th.nn.ReLU, lstm_hidden_size=64, net_arch=[64])
    schedules = dict(learning_rate=LinearSchedule(1e-3, 6e-4, 1), clip_range=LinearSchedule(0.2, 0.12, 1))
    options = dict(n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98, n_epochs=20, policy_kwargs=networks, **schedules)
    return RecurrentPPO("MlpLstmPolicy", VecNormalize(make_vec_env(env_id, 8, seed), gamma=0.98), seed=seed, **options)


# Real steps, and the agent
VECTOR_TASKS = {
    "Pendulum-v1": (6000, partial(create_agent, SAC, learning_rate=1e-3)),
    "HalfCheetah-v5": (100_000, partial(create_agent, PPO, normalize=True)),
    "Hopper-v5": (100_000, partial(create_agent, PPO, normalize=True)),
    "Corridor-v0": (50_000, partial(create_agent, PPO)),
    "CartPoleNoVel-v1": (40_000, create_recurrent_agent),
    "Acrobot-v1": (30_000, partial(create_agent, PPO)),
    "Reacher-v5": (30_000, partial(create_agent, PPO, normalize=True)),
    "CartPole-v1": (30_000, partial(create_agent, DQN)),
}


class ReturnRecorder(BaseCallback):
    def __init__(self, n_steps: int) -> None:
        super().__init__()
        self.n_steps = n_steps
        self.returns: list[list[float]] = [[] for _ in range(N_INTERVALS)]

    def _on_step(self) -> bool:
        if self.num_timesteps <= self.n_steps:
            interval = (self.num_timesteps - 1) * N_INTERVALS // self.n_steps
            self.returns[interval] += [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        return self.num_timesteps < self.n_steps


def train(agent: BaseAlgorithm, n_steps: int, callbacks: list[BaseCallback]) -> dict:
    th.set_num_threads(1)
    started, recorder = time.process_time(), ReturnRecorder(n_steps)
    agent.learn(n_steps, [*callbacks, recorder])
    curve = [round(float(np.mean(returns)), 1) if returns else None for returns in recorder.returns]
    return {"final": curve[-1], "cpu_seconds": round(time.process_time() - started), "curve": curve}


def train_on_vectors(env_id: str, seed: int, pretrains: bool) -> dict:
    n_steps, create = VECTOR_TASKS[env_id]
    return train(create(env_id, seed), n_steps, [PretrainCallback(count_steps=True, progress_bar=False)] * pretrains)


def make_camera_env(env_id: str, n_envs: int, seed: int) -> VecEnv:
    """Three stacked 64x64 RGB frames."""

    def create_env() -> gym.Env:
        if env_id == "Pendulum-v1":
            env = gym.wrappers.AddRenderObservation(gym.make(env_id, render_mode="rgb_array"))
            return gym.wrappers.ResizeObservation(env, (64, 64))
        env = gym.make(env_id, render_mode="rgb_array", width=64, height=64)
        # Software rendering spends nearly all its time on shadows and multisampling
        env.unwrapped.model.vis.quality.shadowsize = env.unwrapped.model.vis.quality.offsamples = 0
        return gym.wrappers.AddRenderObservation(env)

    return VecFrameStack(make_vec_env(create_env, n_envs, seed), 3)


def train_on_pixels(env_id: str, n_steps: int, algorithm: Callable, seed: int, options: dict | None, imagines: bool) -> dict:
    """``final`` is the mean of 20 deterministic episodes."""
    callbacks = [] if options is None else [PretrainCallback(count_steps=True, progress_bar=False, **options)]
    agent = algorithm("CnnPolicy", make_camera_env(env_id, 1, seed), seed=seed, device="cpu")
    result = train(agent, n_steps, callbacks + [ImaginationCallback()] * imagines)
    score = evaluate_policy(agent, make_camera_env(env_id, 1, seed + EVALUATION_OFFSET), 20)[0]
    return result | {"final": round(float(score), 1)}


if __name__ == "__main__":
    # With one update per two steps, as in DrQ-v2
    sac = partial(SAC, buffer_size=10_000, batch_size=64, train_freq=2)
    keypoints = dict(objective="keypoints", n_steps=4000, repeat_probability=0.7)
    backbone = dict(backbone="timm/resnet18.a1_in1k", model_kwargs={"image_size": 64})
    flat = keypoints | dict(objective="contrastive", n_updates=1000, frozen=False)
    methods = {"default": {}, "keypoints": keypoints, "flat": flat, "backbone": backbone, "plain": None}
    pixel_runs = {
        "pixels/Pendulum-v1/imagination": ("Pendulum-v1", 10_000, PPO, {}, True),
        "pixels/Pendulum-v1/sac": ("Pendulum-v1", 10_000, sac, None, False),
        **{
            f"pixels/InvertedPendulum-v5/{name}": ("InvertedPendulum-v5", 25_000, PPO, options, False)
            for name, options in methods.items()
        },
    }
    jobs = {}
    for seed in TRAINING_SEEDS[:3]:
        for env_id in VECTOR_TASKS:
            for name, pretrains in (("pretrained", True), ("plain", False)):
                jobs[f"vectors/{env_id}/{name}/{seed}"] = partial(train_on_vectors, env_id, seed, pretrains)
        for name, (env_id, n_steps, algorithm, options, imagines) in pixel_runs.items():
            jobs[f"{name}/{seed}"] = partial(train_on_pixels, env_id, n_steps, algorithm, seed, options, imagines)
    run_jobs("pretraining", jobs)
