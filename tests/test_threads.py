import pytest
import torch as th
from helpers import make_agent
from stable_baselines3 import PPO
from torch import nn

from sb3_lwm import ImaginationCallback
from sb3_lwm.common import threads


@pytest.fixture
def _default_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_N_CORES", 2)
    th.set_num_threads(2)
    yield
    th.set_num_threads(1)


def count_threads(network):
    with threads.limit_threads(network):
        return th.get_num_threads()


@pytest.mark.usefixtures("_default_threads")
def test_only_a_small_network_under_default_settings_gets_one_thread(monkeypatch):
    small, large = nn.Linear(2, 2), nn.Linear(2000, 2000, device="meta")
    assert (count_threads(small), count_threads(large)) == (1, 2)
    th.set_num_threads(3)
    assert count_threads(small) == 3
    th.set_num_threads(2)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert count_threads(small) == 2


@pytest.mark.usefixtures("_default_threads")
def test_the_thread_count_is_restored_after_training_and_after_an_error():
    make_agent(PPO).learn(32, ImaginationCallback(warmup_steps=20, update_ratio=0.01))
    with pytest.raises(KeyboardInterrupt), threads.limit_threads(nn.Linear(2, 2)):
        raise KeyboardInterrupt
    assert th.get_num_threads() == 2
