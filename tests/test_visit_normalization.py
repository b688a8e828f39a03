"""Exact visit counts do not depend on the changing statistics of a VecNormalize."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lwm import CuriosityCallback
from sb3_lwm.curiosity import BONUSES


class RingEnv(gym.Env):
    """Cycles through three states, in episodes of seven steps."""

    observation_space = spaces.Box(0, 2, (1,), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.uint8), {}

    def step(self, action):
        self.step_count += 1
        return np.array([self.step_count % 3], np.uint8), 0.0, self.step_count == 7, False, {}


@pytest.mark.parametrize(
    "algorithm, options", [(PPO, dict(n_steps=4, batch_size=4, n_epochs=1)), (DQN, dict(buffer_size=50, learning_starts=50))]
)
def test_visit_counts_ignore_changing_statistics(algorithm, options):
    counts = []

    class RecordedCount(BONUSES["count"]):
        def count_visits(self, batch):
            counts.extend((result := super().count_visits(batch)).tolist())
            return result

    algorithm("MlpPolicy", VecNormalize(DummyVecEnv([RingEnv])), **options).learn(28, CuriosityCallback(RecordedCount))
    # SB3's replay buffer truncates the unnormalized terminal observation, so 0.99999 is stored as 0
    length = 7 if algorithm is PPO else 6
    assert np.reshape(counts, (4, 7))[:, :length].tolist() == [[1, 1, 2, 2, 2, 3, 3][:length]] * 4
