"""Loading a trained agent with an env, from its zip or from the Zoo's directory of its run."""

import contextlib
import importlib
import io
from pathlib import Path

import rl_zoo3.import_envs  # noqa: F401
import torch as th
import yaml
from rl_zoo3.utils import create_test_env, get_saved_hyperparams
from sb3_contrib import QRDQN, TQC, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

_N_ENVS = 8
# One for each family of policies. RecurrentPPO's is a subclass of PPO's.
_ALGORITHMS: tuple[type[BaseAlgorithm], ...] = (RecurrentPPO, PPO, MaskablePPO, SAC, TQC, CrossQ, TD3, DQN, QRDQN)


def load_agent(path: Path, venv: VecEnv, device: th.device | str = "auto") -> BaseAlgorithm:
    """A zip does not name its algorithm, so the agent is loaded by one that has its policy class. It is only for acting."""
    data = load_from_zip_file(path, device="cpu")[0] or {}
    for algorithm in _ALGORITHMS:
        if issubclass(data.get("policy_class", object), tuple(algorithm.policy_aliases.values())):
            return algorithm.load(path, venv, device, custom_objects={"buffer_size": 1, "verbose": 0})
    raise ValueError(f"{path} holds no agent of SB3 or sb3-contrib.")


def load_run(directory: Path, device: th.device | str = "auto") -> BaseAlgorithm:
    """:return: the final agent of a run such as ``logs/ppo/Pendulum-v1_1``, on the env that ``rl_zoo3.enjoy`` builds"""
    settings_directory = next((path.parent for path in directory.glob("*/args.yml")), None)
    if settings_directory is None or not (path := directory / f"{settings_directory.name}.zip").is_file():
        raise FileNotFoundError(f"{directory} is not the directory of a finished Zoo run, such as logs/ppo/Pendulum-v1_1.")
    # The Zoo dumps an OrderedDict
    arguments = yaml.unsafe_load((settings_directory / "args.yml").read_text())
    for package in arguments["gym_packages"]:
        importlib.import_module(package)
    hyperparams, stats_path = get_saved_hyperparams(str(settings_directory), test_mode=True)
    env_kwargs = arguments["env_kwargs"] or hyperparams.get("env_kwargs")
    with contextlib.redirect_stdout(io.StringIO()):
        venv = create_test_env(arguments["env"], _N_ENVS, stats_path, 0, None, False, hyperparams, env_kwargs, DummyVecEnv)
    return load_agent(path, venv, device)
