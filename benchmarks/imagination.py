"""
ImaginationCallback with its defaults on a default SB3 agent, beside that agent alone at equal real steps.

The MuJoCo tasks need the mujoco package, and the DeepMind Control tasks dm_control, which installs on Python 3.14 with
--no-deps, plus dm-env, dm-tree, lxml, pyparsing and pyopengl. Evaluation is deterministic, on an env of its own.
"""

import io
import os
import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch as th
from harness import EVALUATION_OFFSET, TRAINING_SEEDS, run_jobs
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_lwm import ImaginationCallback

ALGORITHMS = {"ppo": PPO, "sac": SAC, "dqn": DQN}
N_EVALUATIONS = 5
N_NOISE_FEATURES = 40
# Real steps, evaluation episodes, and algorithms
TASKS = {
    "Pendulum-v1": (1000, 50, ["ppo"]),
    "CartPole-v1": (4000, 20, ["ppo", "dqn"]),
    "Acrobot-v1": (4000, 20, ["ppo"]),
    "PendulumNoVel-v1": (4000, 50, ["ppo"]),
    "MountainCarContinuous-v0": (5000, 20, ["ppo"]),
    "MountainCar-v0": (10_000, 20, ["ppo"]),
    "FrozenLake-v1": (4000, 200, ["ppo"]),
    "NoisyCartPole-v1": (20_000, 20, ["ppo"]),
    "Hopper-v5": (25_000, 10, ["ppo", "sac"]),
    **{env_id: (25_000, 10, ["ppo"]) for env_id in ("Walker2d-v5", "HalfCheetah-v5", "Ant-v5")},
    **{
        name: (25_000, 10, ["ppo"])
        for name in ("cheetah-run", "walker-run", "finger-spin", "reacher-hard", "cartpole-swingup")
    },
    **{name: (25_000, 10, ["ppo"]) for name in ("cartpole-swingup_sparse", "hopper-stand")},
}
# Hopper runs that are restarted from a checkpoint, and continue through the hand-over
CHECKPOINT_STEP, LONG_RUN_STEPS, LONG_RUN_EVALUATIONS = 12_000, 200_000, 16


class ControlSuiteEnv(gym.Env):
    """A DeepMind Control task such as "walker-run". One step repeats its action for two simulator steps, as in TD-MPC2."""

    def __init__(self, name: str) -> None:
        os.environ["MUJOCO_GL"] = "disable"
        from dm_control import suite

        self.env = suite.load(*name.split("-"))
        self.action_space = gym.spaces.Box(-1, 1, self.env.action_spec().shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    @staticmethod
    def flatten(observation: dict) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in observation.values()], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None:
            self.env.task.random.seed(seed)
        return self.flatten(self.env.reset().observation), {}

    def step(self, action: np.ndarray) -> tuple:
        first, second = self.env.step(action), self.env.step(action)
        return self.flatten(second.observation), first.reward + second.reward, False, second.last(), {}


class AppendNoise(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + N_NOISE_FEATURES,))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.concatenate([observation, self.np_random.standard_normal(N_NOISE_FEATURES)], dtype=np.float32)


def make_env(env_id: str, n_envs: int, seed: int) -> VecEnv:
    if env_id == "NoisyCartPole-v1":
        return make_vec_env("CartPole-v1", n_envs, seed, wrapper_class=AppendNoise)
    if env_id.islower():
        return make_vec_env(partial(ControlSuiteEnv, env_id), n_envs, seed)
    if env_id != "PendulumNoVel-v1":
        return make_vec_env(env_id, n_envs, seed)
    hide_velocity = dict(func=lambda observation: observation * np.array([1, 1, 0], np.float32), observation_space=None)
    venv = make_vec_env(
        "Pendulum-v1", n_envs, seed, wrapper_class=gym.wrappers.TransformObservation, wrapper_kwargs=hide_velocity
    )
    return VecFrameStack(venv, 4)


class CurveCallback(BaseCallback):
    def __init__(self, env_id: str, interval: int, n_episodes: int, seed: int) -> None:
        super().__init__()
        self.venv, self.interval, self.seed = make_env(env_id, n_episodes, seed), interval, seed
        self.curve: list[tuple[int, float]] = []
        self.seconds = 0.0

    def _on_step(self) -> bool:
        if self.num_timesteps % self.interval == 0:
            started = time.process_time()
            self.venv.seed(self.seed)
            self.curve.append((self.num_timesteps, round(evaluate_policy(self.model, self.venv, self.venv.num_envs)[0], 2)))
            self.seconds += time.process_time() - started
        return True


def train(
    env_id: str,
    algorithm: str,
    seed: int,
    imagines: bool,
    n_steps: int,
    n_episodes: int,
    n_evaluations: int = N_EVALUATIONS,
    checkpoint_step: int | None = None,
) -> dict:
    """:param checkpoint_step: at which the agent, its env and the callback are replaced by what a checkpoint restores"""
    th.set_num_threads(1)
    started = time.process_time()
    evaluation = CurveCallback(env_id, n_steps // n_evaluations, n_episodes, seed + EVALUATION_OFFSET)

    def create_callbacks() -> list[BaseCallback]:
        return [ImaginationCallback(), evaluation] if imagines else [evaluation]

    agent = ALGORITHMS[algorithm]("MlpPolicy", make_env(env_id, 1, seed), seed=seed, device="cpu")
    if imagines and checkpoint_step:
        checkpoint = io.BytesIO()
        agent.learn(checkpoint_step, create_callbacks()).save(checkpoint)
        agent = type(agent).load(checkpoint, make_env(env_id, 1, seed + 1), device="cpu")
    agent.learn(n_steps - agent.num_timesteps, create_callbacks(), reset_num_timesteps=not agent.num_timesteps)
    curve = evaluation.curve[:n_evaluations]
    result = {"final": curve[-1][1], "cpu_seconds": round(time.process_time() - started - evaluation.seconds), "curve": curve}
    if imagines and agent.imagination.stop_reason:
        result |= {"handover_step": agent.imagination.n_real_steps, "handover_reason": agent.imagination.stop_reason}
    return result


if __name__ == "__main__":
    variants = {"imagination": True, "plain": False}
    jobs = {
        f"{env_id}/{algorithm}/{name}/{seed}": partial(train, env_id, algorithm, seed, imagines, n_steps, n_episodes)
        for seed in TRAINING_SEEDS[:3]
        for env_id, (n_steps, n_episodes, algorithms) in TASKS.items()
        for algorithm in algorithms
        for name, imagines in variants.items()
    }
    jobs |= {
        f"handover/{algorithm}/{seed}/{name}": partial(
            train, "Hopper-v5", algorithm, seed, imagines, LONG_RUN_STEPS, 10, LONG_RUN_EVALUATIONS, CHECKPOINT_STEP
        )
        for seed in TRAINING_SEEDS[:3]
        for algorithm in ("ppo", "sac")
        for name, imagines in variants.items()
    }
    run_jobs("imagination", jobs)
