"""The Zoo's own entry points, called in this process to save the import time."""

import copy
import sys
from pathlib import Path

import pytest
import yaml
from rl_zoo3 import enjoy as enjoy_module
from rl_zoo3 import train as train_module

ROOT = Path(__file__).parent.parent
CONFIGS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob("hyperparams/*.yml"))}


def _run_main(main, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["zoo", *map(str, arguments), "--gym-packages", "sb3_lwm"])
        main()


def write_config(path, entry):
    path.write_text(yaml.safe_dump({"default": entry, "atari": entry}))
    return path


def train(log_directory, entry, *arguments, env="CartPole-v1", algo="ppo"):
    """
    :param entry: hyperparameters, or the path of a config
    :return: the directory of the newest run
    """
    config = entry if isinstance(entry, Path) else write_config(log_directory / "config.yml", entry)
    _run_main(
        train_module.train, "--algo", algo, "--env", env, "-f", log_directory, "--conf-file", config, "--seed", 1, *arguments
    )
    return max((log_directory / algo).glob(f"{env}_*"), default=None)


def enjoy(log_directory, *arguments, env="CartPole-v1", algo="ppo"):
    _run_main(enjoy_module.enjoy, "--algo", algo, "--env", env, "-f", log_directory, *arguments)


def create_entry(*callbacks, **changes):
    """A PPO entry that trains for one rollout."""
    return dict(policy="MlpPolicy", n_envs=2, n_timesteps=64, n_steps=32, callback=list(callbacks)) | changes


def shorten_entry(entry):
    entry = copy.deepcopy(entry) | {"n_envs": 2, "n_timesteps": 64}
    entry |= {"learning_starts": 32, "buffer_size": 100, "batch_size": 8} if "buffer_size" in entry else {"n_steps": 32}
    for callback in entry.get("callback", []):
        if isinstance(callback, dict) and (options := callback.get("sb3_lwm.PretrainCallback")):
            options |= dict(n_steps=40 if options.get("count_steps") else 200, n_updates=2, batch_size=8) | (
                {"n_updates": 40} if options.get("objective") == "grid" else {}
            )
    return entry | ({"n_epochs": 1} if "n_epochs" in entry else {})


def create_pretrain_item(**options):
    return {"sb3_lwm.PretrainCallback": dict(n_steps=200, n_updates=10) | options}
