"""Seconds of pretraining in two trials of ``rl_zoo3.train --optimize`` that share their model settings."""

import sys
import tempfile
from functools import partial
from unittest.mock import patch

from harness import ROOT, TRAINING_SEEDS, format_overrides, read_config_entry, run_jobs
from rl_zoo3.train import train
from stable_baselines3.common.callbacks import BaseCallback

CASES = {"Acrobot-v1": "ppo_contrastive.yml", "LwmMaze-16x16-v0": "ppo.yml"}
seconds = []


class PretrainingTimer(BaseCallback):
    """Records the duration of pretraining, and stops before the agent trains."""

    def _on_step(self):
        seconds.append(self.model.pretraining["seconds"])
        return False


def run_two_trials(env_id: str, config: str) -> dict:
    seconds.clear()
    callbacks = [*read_config_entry(config, env_id)["callback"], "__main__.PretrainingTimer"]
    with tempfile.TemporaryDirectory() as directory:
        command = f"train --algo ppo --env {env_id} --seed {TRAINING_SEEDS[0]} --num-threads 1 --optimize --n-trials 2"
        paths = ["--conf-file", str(ROOT / "hyperparams" / config), "--log-folder", directory]
        with patch.object(sys, "argv", [*command.split(), "--no-optim-plots", *paths, *format_overrides(callback=callbacks)]):
            train()
    first, second = seconds
    return {"first": round(first, 2), "second": round(second, 2), "ratio": round(second / first, 4)}


run_jobs("tuning_cache", {env_id: partial(run_two_trials, env_id, config) for env_id, config in CASES.items()})
