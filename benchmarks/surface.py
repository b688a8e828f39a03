"""CPU milliseconds of each Python feature on one thread, on a small and a large env that no setting was tuned on."""

import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch as th
from harness import run_jobs
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_lwm import CuriosityCallback, LatentPlanner, WorldModel, WorldModelExtractor, collect_transitions, pretrain
from sb3_lwm.curiosity import BONUSES
from sb3_lwm.envs import native_vec_env
from sb3_lwm.objectives import OBJECTIVES

ENVS = {
    "floats": "CartPole-v1",
    "frames": "ale_py:SpaceInvadersNoFrameskip-v4",
    "maze": "LwmMaze-28x28-v0",
    "continuous": "MountainCarContinuous-v0",
}
SIZES = ("floats", "frames")
ENV_OF_OBJECTIVE = {"ensemble": ("floats",), "grid": ("maze",), "keypoints": ("frames",)}


def time_call(function, min_seconds: float = 0.5) -> float:
    """:return: the mean CPU milliseconds per call over ``min_seconds``, after one warm-up call"""
    function()
    start_time, n_calls = time.process_time(), 0
    while (elapsed := time.process_time() - start_time) < min_seconds:
        function()
        n_calls += 1
    return float(f"{1000 * elapsed / n_calls:.3g}")


@cache
def get_venv(env: str, n_envs: int):
    venv = make_vec_env(ENVS[env], n_envs, seed=0)
    return native_vec_env(venv) if env in ("frames", "maze") else venv


@cache
def get_data(env: str):
    return collect_transitions(get_venv(env, 64), 50_000 if env == "maze" else 4000, seed=0)


@cache
def get_model(env: str, objective: str = "contrastive", n_updates: int | None = 10) -> WorldModel:
    return pretrain(get_data(env), objective, n_updates=n_updates, seed=0)


def create_agent(env: str, n_envs: int, frozen_model: WorldModel | None) -> PPO:
    extractor = dict(features_extractor_class=WorldModelExtractor, features_extractor_kwargs=dict(world_model=frozen_model))
    policy = "CnnPolicy" if env == "frames" else "MlpPolicy"
    kwargs = dict(n_steps=512 // n_envs, batch_size=512, n_epochs=0, seed=0)
    return PPO(policy, get_venv(env, n_envs), policy_kwargs=frozen_model and extractor, **kwargs)


def time_collection(env: str, n_envs: int) -> dict:
    """Times 2,048 steps."""
    envs = get_venv(env, n_envs)
    actions = np.random.default_rng(0).integers(envs.action_space.n, size=(2048 // n_envs, n_envs))

    def step_envs() -> None:
        envs.reset()
        for row in actions:
            envs.step(row)

    return {"bare env": time_call(step_envs), "ours": time_call(partial(collect_transitions, envs, 2048))}


def time_update(objective: str, env: str) -> dict:
    """Times one gradient step at the default batch size, and the fixed overhead of pretraining."""
    # An undertrained VAE would fail the collapse check
    unchecked = type(objective, (OBJECTIVES[objective],), {"min_latent_std": 0})
    short_run, long_run = (time_call(partial(pretrain, get_data(env), unchecked, n_updates=n, seed=0), 0.2) for n in (2, 22))
    return {"update": round((long_run - short_run) / 20, 2), "setup": round(short_run - (long_run - short_run) / 10)}


def time_prediction(env: str, batch: int) -> dict:
    observations = get_data(env).observations(get_data(env).sources[:batch])
    agents = {"SB3": create_agent(env, 1, None), "ours": create_agent(env, 1, get_model(env))}
    return {name: time_call(partial(policy.predict, observations)) for name, policy in agents.items()}


def time_planning(env: str, objective: str, batch: int) -> dict:
    """Times a call on observations that are not in the planner's cache."""
    model = get_model(env, objective, None if objective == "grid" else 500)
    batches = iter(np.random.default_rng(0).choice(get_data(env).sources, (1000, batch)))
    return {"ours": time_call(lambda: LatentPlanner(model).predict(get_data(env).observations(next(batches))), 1)}


def time_bonus(bonus: str, env: str, n_envs: int) -> dict:
    """Times the callback's overhead on a PPO rollout of 512 steps, including its updates."""
    durations = []

    def add_timer(method):
        def call(self):
            start_time = time.process_time()
            result = method(self)
            durations.append(time.process_time() - start_time)
            return result

        return call

    hooks = {name: add_timer(getattr(CuriosityCallback, name)) for name in ("_on_step", "_on_rollout_end")}
    agent, callback = create_agent(env, n_envs, None), type("Timed", (CuriosityCallback,), hooks)(bonus)
    agent.train = lambda: None
    agent.learn(512, callback)
    durations.clear()
    agent.learn(1024, callback)
    return {"ours": round(1000 * sum(durations) / 2, 1)}


def time_import() -> dict:
    """Times the import on top of SB3's, as the median of seven processes."""
    code = "import time, stable_baselines3; t = time.perf_counter(); import sb3_lwm; print(time.perf_counter() - t)"
    return {"ours": round(1000 * np.median([float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)]))}


def time_serialization(env: str) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        artifacts = {
            "model": get_model(env),
            "SB3's agent": create_agent(env, 1, None),
            "our agent": create_agent(env, 1, get_model(env)),
        }
        path, result = Path(directory, "stored.zip"), {}
        for name, artifact in artifacts.items():
            result[f"save {name}"] = time_call(partial(artifact.save, path))
            result[f"load {name}"] = time_call(partial(artifact.load, path))
        return result


jobs = {"import": time_import} | {f"save and load/{env}": partial(time_serialization, env) for env in SIZES}
for name in OBJECTIVES:
    jobs |= {f"objective/{name}/{env}": partial(time_update, name, env) for env in ENV_OF_OBJECTIVE.get(name, SIZES)}
for n_envs in (1, 64):
    for env in SIZES:
        jobs[f"collect/{env}/{n_envs}"] = partial(time_collection, env, n_envs)
        jobs[f"predict/{env}/{n_envs}"] = partial(time_prediction, env, n_envs)
        jobs |= {f"bonus/{name}/{env}/{n_envs}": partial(time_bonus, name, env, n_envs) for name in BONUSES}
    for env, objective in (("maze", "grid"), ("floats", "predictive"), ("continuous", "predictive")):
        jobs[f"plan/{env}/{n_envs}"] = partial(time_planning, env, objective, n_envs)
th.set_num_threads(1)
run_jobs("surface", jobs)
