"""The child process of ``runs.train``: ``rl_zoo3.train``, with its file accesses and its episodes recorded."""

import os
import signal
from pathlib import Path
from typing import Any

import pandas as pd
from rl_zoo3 import train
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_lwm.zoo.run_inputs import FileTracer
from sb3_lwm.zoo.runs import EPISODES_FILE, TRACE_VARIABLE


class EpisodeRecorder(BaseCallback):
    """Records each episode with ``num_timesteps`` at its end, which Monitor logs lack."""

    def __init__(self) -> None:
        super().__init__()
        self.episodes: list[dict[str, Any]] = []

    def _on_step(self) -> bool:
        self._record_episodes([info["episode"] for info in self.locals.get("infos", ()) if "episode" in info])
        return True

    def _on_rollout_end(self) -> None:
        # ARS passes no infos to callbacks, and refills this buffer for each population
        if "infos" not in self.locals:
            self._record_episodes(list(self.model.ep_info_buffer or ()))

    def _record_episodes(self, episodes: list[dict[str, Any]]) -> None:
        self.episodes += [{"num_timesteps": self.model.num_timesteps, **episode} for episode in episodes]


class RecordingManager(ExperimentManager):
    def learn(self, model: BaseAlgorithm) -> None:
        self.callbacks.append(recorder := EpisodeRecorder())
        super().learn(model)
        if recorder.episodes:
            pd.DataFrame(recorder.episodes).to_csv(Path(self.save_path, EPISODES_FILE), index=False)


# The workers of a SubprocVecEnv import this module as __mp_main__
if __name__ in ("__main__", "__mp_main__"):
    FileTracer(os.environ[TRACE_VARIABLE]).install()

if __name__ == "__main__":
    # The Zoo treats Ctrl-C as the end of training and exits as if it had finished
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    train.ExperimentManager = RecordingManager  # type: ignore[misc]
    train.train()
