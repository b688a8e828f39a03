"""RLeXplore's E3B as a callback for the Zoo. It comes from ``pip install --no-deps rllte-core termcolor nvidia-ml-py``."""

import numpy as np
import torch as th
from rllte.xplore.reward import E3B
from stable_baselines3.common.callbacks import BaseCallback


class E3BCallback(BaseCallback):
    """Applies the intrinsic reward as ppo_explore.yml does: centered, annealed, and added before computing advantages."""

    def __init__(self, scale: float):
        super().__init__()
        self.scale = scale

    def _init_callback(self):
        self.e3b = E3B(self.training_env, beta=self.scale)

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer, last_observations, last_dones = self.model.rollout_buffer, self.locals["new_obs"], self.locals["dones"]
        observations = th.as_tensor(np.concatenate([buffer.observations, last_observations[None]])).float()
        dones = th.as_tensor(np.concatenate([buffer.episode_starts[1:], last_dones[None]]))
        samples = dict(observations=observations[:-1], next_observations=observations[1:], actions=th.tensor(buffer.actions))
        bonuses = self.e3b.compute(samples | dict(rewards=th.tensor(buffer.rewards), terminateds=dones, truncateds=dones))
        buffer.rewards += self.model._current_progress_remaining * (bonuses - bonuses.mean()).numpy()
        buffer.compute_returns_and_advantage(self.locals["values"], last_dones)
