"""A killed process loses no earlier file, and the next run succeeds."""

import multiprocessing
import os
import signal

import pytest
import torch as th
from helpers import flatten_weights, make_agent
from stable_baselines3 import PPO

from sb3_lwm import PretrainCallback, WorldModel
from sb3_lwm.training.learner import Learner


def train_agent(directory, seed):
    callback = PretrainCallback(
        n_steps=100, n_updates=5, seed=seed, cache_dir=directory / "cache", save_path=directory / "model.lwm"
    )
    # A forked process cannot use CUDA
    make_agent(PPO, device="cpu").learn(32, callback)
    return flatten_weights(callback.world_model)


@pytest.mark.parametrize(
    "target, name, completed_calls",
    [(Learner, "update", 2), (os, "fsync", 0), (os, "fsync", 1)],
    ids=["pretraining", "writing the cache", "saving"],
)
def test_sigkill_leaves_existing_files_intact(target, name, completed_calls, tmp_path):
    def run_until_sigkill():
        original, calls = getattr(target, name), iter(range(completed_calls + 1))
        setattr(
            target,
            name,
            lambda *args: original(*args) if next(calls) < completed_calls else signal.raise_signal(signal.SIGKILL),
        )
        train_agent(tmp_path, seed=2)

    expected = train_agent(tmp_path, seed=1)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.lwm")}
    process = multiprocessing.get_context("fork").Process(target=run_until_sigkill)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert all(path.read_bytes() == contents for path, contents in files.items())
    assert th.equal(flatten_weights(WorldModel.load(tmp_path / "model.lwm")), expected)
    assert th.equal(train_agent(tmp_path, seed=2), train_agent(tmp_path / "uninterrupted", seed=2))
    assert not list(tmp_path.rglob(".*"))
