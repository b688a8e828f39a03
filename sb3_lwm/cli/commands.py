"""The subcommands of ``sb3-lwm``. Each imports the Zoo and the plotting libraries only if it needs them."""

import argparse
import contextlib
import importlib
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import joblib
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_lwm import PretrainCallback, Transitions, WorldModel, collect_transitions, get_world_model
from sb3_lwm.common.serialization import prepare_output_path
from sb3_lwm.common.spaces import has_pixels
from sb3_lwm.common.validation import split_options
from sb3_lwm.sb3.agent_models import collect_agent_transitions
from sb3_lwm.sb3.normalization import freeze_statistics, get_observation_normalizer
from sb3_lwm.training import pretraining


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Fail before any training if an output is not writable, or would overwrite an input or another output."""
    used_paths = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in used_paths:
            raise ValueError(f"Writing {path} would replace an input or another output of this command. Choose another path.")
        used_paths.add(prepare_output_path(path).resolve())


def _load_transitions(args: argparse.Namespace) -> Transitions:
    if args.transitions is not None:
        return Transitions.load(args.transitions)
    from sb3_lwm.data.minari import from_minari

    return from_minari(args.minari)


def _load_states(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        raise ValueError(f"--states {path} is not an array of numbers from numpy.save ({error}).") from error


def _create_env(args: argparse.Namespace) -> tuple[VecEnv, PretrainCallback | None]:
    from sb3_lwm.zoo.config import create_env_from_config

    if args.conf_file is None:
        return create_env_from_config(args.env, None)
    try:
        return create_env_from_config(args.env, args.conf_file)
    except Exception as error:
        # The Zoo executes a config without validating it, so a mistake there can raise any type
        raise ValueError(f"Cannot create {args.env} from {args.conf_file}: {type(error).__name__}: {error}") from error


def run_pretrain(args: argparse.Namespace) -> None:
    _check_outputs([args.out, args.save_transitions], [args.transitions, args.conf_file])
    venv, callback = (None, None) if args.env is None else _create_env(args)
    callback = callback or PretrainCallback("contrastive")
    overrides = {name: value for name in ("objective", "n_steps", "n_updates") if (value := getattr(args, name)) is not None}
    callback_options, pretrain_options = split_options(overrides, PretrainCallback, pretraining.pretrain)
    vars(callback).update(callback_options)
    callback.pretrain_kwargs |= {name: value for name, value in pretrain_options.items() if name not in callback_options}
    seed = next(seed for seed in (args.seed, callback.seed, 0) if seed is not None)
    data = _load_transitions(args) if venv is None else callback.collect(venv, seed)
    if args.save_transitions:
        data.save(args.save_transitions)
    model = callback.fit_to(data, seed, args.device)
    model.save(args.out)
    _print_metrics(model.summary, args.out)


def _load_model_and_data(args: argparse.Namespace) -> tuple[WorldModel, Transitions]:
    n_steps, seed = args.n_steps or 4000, 100 if args.seed is None else args.seed
    if is_agent_path(args.model):
        from sb3_lwm.zoo.agents import load_agent, load_run

        if args.model.is_dir():
            agent = load_run(args.model, args.device)
        else:
            agent = load_agent(args.model, _create_env(args)[0], args.device)
        model = get_world_model(agent)
        if not args.model.is_dir() and get_observation_normalizer(agent.get_env()) and not model.normalization:
            raise ValueError(f"{args.model} lacks the VecNormalize statistics of its policy. Pass the directory of its run.")
        return model, collect_agent_transitions(agent, n_steps, seed)
    model = WorldModel.load(args.model, args.device)
    if args.env is None:
        return model, _load_transitions(args)
    venv = _create_env(args)[0]
    model.check_spaces(venv.observation_space, venv.action_space)
    freeze_statistics(venv, model.normalization)
    return model, collect_transitions(venv, n_steps, seed=seed)


def is_agent_path(path: Path) -> bool:
    return path.is_dir() or zipfile.is_zipfile(path)


def run_inspect(args: argparse.Namespace) -> None:
    from sb3_lwm.analysis.report import write_report

    output_path = args.out or (args.model / "report.html" if args.model.is_dir() else args.model.with_suffix(".html"))
    _check_outputs([output_path], [args.model, args.transitions, args.conf_file, args.states])
    states = _load_states(args.states) if args.states else None
    model, data = _load_model_and_data(args)
    # The layout needs the maze's three planes, which a frame stack or VecNormalize changes
    space = data.observation_space
    is_maze = args.env is not None and gym.spec(args.env).entry_point == gym.spec("LwmMaze-8x8-v0").entry_point
    is_maze = is_maze and has_pixels(space) and space.shape[:-2] == (3,)  # type: ignore[index]
    verdict, metrics = write_report(model, data, output_path, args.model.name, states, is_maze)
    print(verdict, end="\n\n")
    _print_metrics(metrics, output_path)


def _print_metrics(metrics: dict[str, float], output_path: Path) -> None:
    print(*(f"{name:40}{value:,.6g}" for name, value in metrics.items()), f"Wrote {output_path}", sep="\n")


def run_compare(args: argparse.Namespace) -> None:
    from sb3_lwm.analysis.comparison import compare_configs

    arguments = [*args.zoo_arguments, "--gym-packages", *args.gym_packages] if args.gym_packages else args.zoo_arguments
    with contextlib.ExitStack() as stack:
        if args.dask:
            stack.enter_context(importlib.import_module("dask.distributed").Client(args.dask))
            stack.enter_context(joblib.parallel_config(backend="dask"))
        directory = args.out or Path("logs", "compare", args.env)
        table = compare_configs(args.configs, args.algo, args.env, args.seeds, directory, args.metric, arguments, args.n_jobs)
    print(table.to_string(), f"Wrote curves.png, curves.csv and table.csv to {directory}", sep="\n")


def run_hyperparams(args: argparse.Namespace) -> None:
    # The configs are inside the package in a wheel, and next to it in a checkout
    source_directory = next(parent / "hyperparams" for parent in Path(__file__).parents if (parent / "hyperparams").is_dir())
    args.directory.mkdir(parents=True, exist_ok=True)
    for source in sorted(source_directory.glob("*.yml")):
        target = args.directory / source.name
        print(f"Kept the existing {target}" if target.exists() else f"Wrote {shutil.copyfile(source, target)}")
