import os
import random

import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import set_random_seed

from sb3_lwm import collect_transitions, pretrain
from sb3_lwm.envs import native_vec_env

# The tests run in parallel with one thread each, and open no windows
th.set_num_threads(1)
os.environ.update(OMP_NUM_THREADS="1", SDL_VIDEODRIVER="dummy", MPLBACKEND="agg")


@pytest.fixture(autouse=True)
def _seed_generators(monkeypatch):
    """A test draws the same numbers in each run, even where it gives no seed. A subprocess still needs a seed."""
    set_random_seed(0)
    # Where NumPy's and Gymnasium's unseeded generators take their entropy
    monkeypatch.setattr("numpy.random.bit_generator.randbits", random.Random(0).getrandbits)


def pretrain_small_model(env_id):
    return pretrain(collect_transitions(make_vec_env(env_id, 2), 400, seed=0), n_updates=30, seed=0)


@pytest.fixture(scope="session")
def cartpole_model():
    return pretrain_small_model("CartPole-v1")


@pytest.fixture(scope="session")
def pendulum_model():
    return pretrain_small_model("Pendulum-v1")


@pytest.fixture(scope="session")
def maze_data():
    return collect_transitions(native_vec_env(make_vec_env("LwmMaze-8x8-v0", 32)), 20_000, seed=0)


@pytest.fixture(scope="session")
def grid_model(maze_data):
    return pretrain(maze_data, "grid", n_updates=800, seed=0)
