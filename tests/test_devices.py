"""Models and agents from one device load and train on another. With a GPU, the other tests' agents run on it too."""

import copy
import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch as th
from helpers import create_default_env, flatten_weights, make_agent
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_lwm import CuriosityCallback, LatentPlanner, PretrainCallback, WorldModel, collect_transitions, pretrain
from sb3_lwm.curiosity import BONUSES

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
parametrize_devices = pytest.mark.parametrize("source_device, target_device", [("cpu", "cuda"), ("cuda", "cpu")])
SETUPS = {
    "frozen": lambda: [PretrainCallback(n_steps=200, n_updates=10)],
    "fine-tuned": lambda: [PretrainCallback("vae", n_steps=200, n_updates=200, frozen=False, lr_scale=0.5, model_updates=1)],
    "curiosity": lambda: [CuriosityCallback(list(BONUSES), combine="sum")],
}


@parametrize_devices
@pytest.mark.parametrize("objective", ["contrastive", "vae", "predictive", "inverse", "grid"])
def test_a_model_predicts_and_resumes_on_another_device(objective, source_device, target_device, tmp_path):
    data = collect_transitions(make_vec_env("LwmMaze-8x8-v0", 4), 1000, seed=0)
    model = pretrain(data, objective, n_updates=200, seed=0, device=source_device)
    model.save(tmp_path / "model.lwm")
    loaded = WorldModel.load(tmp_path / "model.lwm", target_device)
    assert (model.device.type, loaded.device.type) == (source_device, target_device)
    latents, loaded_latents = (world_model.encode(data.observations(data.sources)) for world_model in (model, loaded))
    for pair in ((latents, loaded_latents), (model.next(latents, data.actions), loaded.next(latents, data.actions))):
        th.testing.assert_close(*pair, atol=1e-2, rtol=1e-2, check_device=False)
    resumed = pretrain(data, start_from=model, n_updates=20, seed=0, device=target_device)
    assert resumed.device.type == target_device and not th.equal(flatten_weights(resumed), flatten_weights(model))


@parametrize_devices
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC])
def test_an_agent_predicts_and_resumes_on_another_device(algorithm, setup, source_device, target_device, tmp_path):
    agent = make_agent(algorithm, device=source_device).learn(64, SETUPS[setup]())
    agent.save(tmp_path / "agent")
    loaded = algorithm.load(tmp_path / "agent", create_default_env(algorithm), target_device)
    observations = np.random.default_rng(0).normal(size=(8, *agent.observation_space.shape))
    np.testing.assert_allclose(*(policy.predict(observations, deterministic=True)[0] for policy in (agent, loaded)), atol=1e-4)
    if algorithm is not PPO:
        agent.save_replay_buffer(tmp_path / "buffer")
        loaded.load_replay_buffer(tmp_path / "buffer")
    assert not th.equal(flatten_weights(loaded.learn(64, SETUPS[setup]()).policy), flatten_weights(agent.policy))


@parametrize_devices
@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_planner_takes_an_agent_on_another_device(algorithm, source_device, target_device):
    data = collect_transitions(make_vec_env(lambda: create_default_env(algorithm)), 200, seed=0)
    model = pretrain(data, "predictive", n_updates=10, seed=0, device=source_device)
    agent = make_agent(algorithm, extractor=dict(world_model=model), device=target_device).learn(64)
    action, _ = LatentPlanner(model, agent, max_depth=3).predict(data.observations(data.sources[:1])[0])
    assert agent.action_space.contains(action)


@pytest.mark.parametrize("env_id, expected", [("Pendulum-v1", "cpu"), ("LwmMaze-8x8-v0", "cuda")])
def test_the_default_device_is_the_gpu_only_for_planes(env_id, expected):
    data = collect_transitions(make_vec_env(env_id), 200, seed=0)
    assert pretrain(data, n_updates=10, seed=0).device.type == expected


def test_requests_are_checked_against_free_gpu_memory(pendulum_model):
    data = collect_transitions(make_vec_env("Pendulum-v1"), 100, seed=0)
    total = th.cuda.mem_get_info()[1]
    model = copy.deepcopy(pendulum_model).to("cuda")
    for request in (partial(pretrain, data, batch_size=10**9, device="cuda"), partial(LatentPlanner, model, max_width=10**10)):
        with pytest.raises(MemoryError) as error:
            request()
        free = float(re.search(r"([\d.]+) GB is free", str(error.value))[1]) * 1e9
        assert free <= total and free == pytest.approx(th.cuda.mem_get_info()[0], rel=0.2)


def test_an_agent_from_a_gpu_loads_without_one(tmp_path):
    agent = make_agent(PPO, device="cuda").learn(64, SETUPS["fine-tuned"]() + SETUPS["curiosity"]())
    agent.save(tmp_path / "agent")
    code = (
        "from stable_baselines3 import PPO; agent = PPO.load('agent');"
        "print(agent.device, len(agent.curiosity.names), len(agent.fine_tuning['models']))"
    )
    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=without_gpu, text=True)
    assert output.split() == ["cpu", str(len(BONUSES)), "1"]
