"""A request that exceeds the available memory raises a MemoryError with its estimated size."""

import itertools
import re
import tracemalloc
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import create_image_space, create_noise_venv, flatten_weights, make_agent
from stable_baselines3 import PPO

from sb3_lwm import (
    CuriosityCallback,
    ImaginationVecEnv,
    LatentPlanner,
    PlainExtractor,
    PretrainCallback,
    Transitions,
    WorldModel,
    collect_transitions,
    pretrain,
)
from sb3_lwm.common import memory


@pytest.fixture(scope="module")
def data():
    return collect_transitions(gym.make("Pendulum-v1"), 100, seed=0)


def get_estimated_bytes(request, *args, **kwargs):
    with pytest.raises(MemoryError) as error:
        request(*args, **kwargs)
    return float(re.search(r"would need ([\d,.]+) GB", str(error.value))[1].replace(",", "")) * 1e9


@pytest.mark.parametrize(
    "space, n_steps",
    [(create_image_space(1, 84, 84), 1000), (create_image_space(3, 5, 5), 2000), (spaces.Discrete(2), 5000)],
    ids=str,
)
def test_collecting_is_rejected_with_its_actual_size(space, n_steps):
    venv = create_noise_venv(space, spaces.Discrete(2))
    estimate = get_estimated_bytes(collect_transitions, venv, 10**12) / 10**12
    tracemalloc.start()
    collect_transitions(venv, n_steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert estimate == pytest.approx(peak / n_steps, rel=0.25)


def test_a_file_is_rejected_with_its_size(tmp_path):
    with (tmp_path / "data.lwm").open("wb") as sparse:
        sparse.truncate(4 * 10**12)
    with pytest.raises(MemoryError, match=r"would need 4,000\.0 GB"):
        WorldModel.load(tmp_path / "data.lwm")
    with pytest.raises(ValueError, match="truncated or has another format"):
        Transitions.load(tmp_path / "data.lwm")


@pytest.mark.parametrize("space", [spaces.Box(0, 255, (1, 128, 128), np.uint8), spaces.Box(-1, 1, (4096,))])
def test_transitions_larger_than_the_free_memory_are_mapped_and_give_the_same_model(space, tmp_path, monkeypatch):
    data = collect_transitions(create_noise_venv(space, spaces.Discrete(2), 8), 4800, seed=0)
    data.save(tmp_path / "data.lwm")
    options = dict(model_kwargs={"net_arch": [], "latent_dim": 4}, n_updates=3, batch_size=8, seed=0, device="cpu")
    expected = pretrain(data, **options)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=data.nbytes // 2))
    tracemalloc.start()
    mapped = Transitions.load(tmp_path / "data.lwm")
    model = pretrain(mapped, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 2 and th.equal(flatten_weights(model), flatten_weights(expected))
    with pytest.raises(MemoryError, match="Appending to these transitions"):
        mapped.start(np.zeros((1, *space.shape), space.dtype))


@pytest.mark.parametrize("options, power", [({"loss": "hinge"}, 1), ({"loss": "infonce"}, 2)])
def test_a_batch_is_rejected_with_its_actual_size(options, power, data):
    estimate = get_estimated_bytes(pretrain, data, objective_kwargs=options, batch_size=10**9)
    with th.profiler.profile(profile_memory=True) as profile:
        pretrain(data, objective_kwargs=options, batch_size=5000, n_updates=1, seed=0, device="cpu")
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert estimate * (5000 / 10**9) ** power == pytest.approx(peak, rel=0.35)


@pytest.mark.parametrize("component", ["pretraining", "curiosity", "plain"])
def test_networks_are_rejected_with_the_size_of_all_their_layers(component):
    wide = {"net_arch": [10**6] * 3}
    if component == "plain":
        estimate = get_estimated_bytes(PlainExtractor, spaces.Box(0, 1, (4,)), **wide)
    else:
        callback = (PretrainCallback if component == "pretraining" else CuriosityCallback)(model_kwargs=wide)
        estimate = get_estimated_bytes(make_agent(PPO).learn, 32, callback)
    # Two layers of 10**12 floats, with their gradients and Adam's two moments
    assert estimate == pytest.approx(2 * 10**12 * 4 * 4, rel=0.01)


def test_plans_and_imagined_episodes_are_rejected(pendulum_model, data):
    assert get_estimated_bytes(LatentPlanner, pendulum_model, max_width=10**10) > 4 * 20 * 10**10
    assert get_estimated_bytes(LatentPlanner, pendulum_model, max_depth=10**7) > 4 * 10**14
    assert get_estimated_bytes(ImaginationVecEnv, pendulum_model, data, n_envs=10**12) > 4 * 10**12


def test_a_search_that_keeps_growing_stops_before_memory_runs_out(cartpole_model, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**8))
    planner = LatentPlanner(cartpole_model, max_width=10**9, resolution=1e-7)
    with pytest.raises(MemoryError, match="Lower max_width"):
        planner.predict(gym.make("CartPole-v1").reset(seed=0)[0])


@pytest.mark.parametrize(
    "membership, mount, limit_file, usage_file, prefix, unlimited",
    [
        ("0::/job/step", "", "memory.max", "memory.current", "", "max"),
        ("5:cpu,cpuacct:/\n4:memory:/job/step", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63),
    ],
    ids=["v2", "v1"],
)
@pytest.mark.parametrize("limited_group", ["", "job", "job/step"])
def test_a_cgroup_limit_is_respected(
    membership, mount, limit_file, usage_file, prefix, unlimited, limited_group, tmp_path, monkeypatch
):
    (tmp_path / "cgroup").write_text(membership)
    # A container mounts its own group as the root
    for group in ("", "job", "job/step") if limited_group else ("",):
        directory = tmp_path / mount / group
        directory.mkdir(exist_ok=True)
        (directory / limit_file).write_text(f"{5 * 10**8 if group == limited_group else unlimited}\n")
        (directory / usage_file).write_text(f"{4 * 10**8}\n")
        (directory / "memory.stat").write_text(f"anon 7\n{prefix}inactive_file {10**8}\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    memory.check_available_memory(1.9e8, "This", "")
    with pytest.raises(MemoryError, match=r"0\.2 GB is free"):
        memory.check_available_memory(2.1e8, "This", "")
