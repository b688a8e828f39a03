"""Argument parsing and error reporting of the ``sb3-lwm`` command."""

import argparse
import importlib
import sys
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import torch as th
import yaml

from sb3_lwm import PretrainingError
from sb3_lwm.cli import commands
from sb3_lwm.objectives import OBJECTIVES

_EXAMPLES = """examples:
  sb3-lwm hyperparams                  copy the shipped configs to ./hyperparams
  sb3-lwm pretrain --env LwmMaze-8x8-v0 --conf-file hyperparams/ppo_contrastive.yml --out maze.lwm
  sb3-lwm inspect maze.lwm --env LwmMaze-8x8-v0 --out maze.html
  sb3-lwm compare hyperparams/ppo.yml hyperparams/ppo_vanilla.yml --env Acrobot-v1 --n-jobs 2"""


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _parse_device(text: str) -> th.device | str:
    try:
        # SB3's get_device replaces a missing GPU by the CPU. Torch's exception type depends on the backend.
        return text if text == "auto" else th.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0]}") from error


def _parse_module_name(text: str) -> str:
    if text.endswith(".py") or not all(part.isidentifier() for part in text.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a module name, such as my_package.envs")
    return text


def _add_data_options(parser: argparse.ArgumentParser, is_required: bool) -> None:
    source = parser.add_argument_group("data, from one of").add_mutually_exclusive_group(required=is_required)
    source.add_argument("--env", help="collect from this Gymnasium id, with a random policy unless there is an agent")
    source.add_argument("--transitions", type=_parse_path, help="a file from Transitions.save or --save-transitions")
    source.add_argument("--minari", metavar="ID", help="a local Minari data set; needs the minari extra")
    parser.add_argument(
        "--conf-file", type=_parse_path, help="a Zoo config, whose entry for --env gives wrappers and settings"
    )
    parser.add_argument("--device", type=_parse_device, default="auto", help="such as cpu or cuda")


def _create_parser() -> argparse.ArgumentParser:
    description = "Pretrain latent world models, evaluate them, and compare RL Zoo configs."
    parser = argparse.ArgumentParser("sb3-lwm", None, description, _EXAMPLES, formatter_class=argparse.RawTextHelpFormatter)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(run=run)
        if name != "hyperparams":
            description = "modules to import, which register your envs or define a model's classes"
            subparser.add_argument("--gym-packages", type=_parse_module_name, nargs="+", default=[], help=description)
        return subparser

    pretrain = add_command("pretrain", commands.run_pretrain, "fit a world model for WorldModelExtractor or LatentPlanner")
    _add_data_options(pretrain, is_required=True)
    pretrain.add_argument("--out", type=_parse_path, required=True, help="the model's file, such as model.lwm")
    pretrain.add_argument("--objective", help=f"{', '.join(OBJECTIVES)}; by default the config's, or contrastive")
    pretrain.add_argument("--n-steps", help="transitions to collect from --env; by default the config's, or 20,000")
    pretrain.add_argument("--n-updates", help="gradient steps; by default the config's or the objective's")
    pretrain.add_argument("--seed", type=int, help="by default the config's, or 0")
    pretrain.add_argument("--save-transitions", type=_parse_path, metavar="FILE", help="also save the collected data")

    inspect = add_command(
        "inspect", commands.run_inspect, "say whether a world model can be trusted, and write an HTML report"
    )
    inspect.add_argument("model", type=_parse_path, help="a model's file, an agent's zip, or the directory of a Zoo run")
    _add_data_options(inspect, is_required=False)
    inspect.add_argument(
        "--out", type=_parse_path, help="by default the model's path with .html, or report.html in a run's directory"
    )
    inspect.add_argument("--n-steps", help="transitions to collect from --env (4000)")
    inspect.add_argument("--seed", type=int, help="for collecting from --env (100)")
    inspect.add_argument(
        "--states", type=_parse_path, help="an .npy file with each stored step's true state, for linear probes"
    )

    compare = add_command("compare", commands.run_compare, "train configs over seeds, reusing unchanged runs, and plot them")
    compare.epilog = "Arguments after -- go to rl_zoo3.train, as in: -- --n-timesteps 50000"
    compare.add_argument("configs", type=_parse_path, nargs="+", help="Zoo configs")
    compare.add_argument("--env", required=True, help="a Gymnasium id")
    compare.add_argument("--algo", default="ppo", help="as the Zoo names it (%(default)s)")
    compare.add_argument("--seeds", type=int, nargs="+", default=[200, 220, 240], help="%(default)s")
    compare.add_argument("--metric", default="r", help="a column of the Monitor logs; by default the training return")
    compare.add_argument("--out", type=_parse_path, help="by default logs/compare/ENV")
    backend = compare.add_mutually_exclusive_group()
    backend.add_argument("--n-jobs", type=int, default=-1, help="concurrent runs; by default one per core")
    backend.add_argument("--dask", metavar="ADDRESS", help="a Dask scheduler whose workers share this file system")

    hyperparams = add_command(
        "hyperparams", commands.run_hyperparams, "copy the shipped Zoo configs to a directory, overwriting no file"
    )
    hyperparams.add_argument(
        "directory", type=_parse_path, nargs="?", default=Path("hyperparams"), help="by default ./hyperparams"
    )
    return parser


def _check_combinations(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Refuse the options that the command would ignore."""
    if args.zoo_arguments and args.run is not commands.run_compare:
        parser.error("only compare takes arguments after --")
    if "--gym-packages" in args.zoo_arguments and args.gym_packages:
        parser.error("--gym-packages is given both before and after --")
    is_inspecting = args.run is commands.run_inspect
    if is_inspecting and args.model.is_dir():
        for name in ("env", "conf_file", "transitions", "minari", "states"):
            if getattr(args, name) is not None:
                parser.error(f"--{name.replace('_', '-')} has no effect on the directory of a run, which names its env")
        return
    if is_inspecting and args.env is None and (commands.is_agent_path(args.model) or not (args.transitions or args.minari)):
        parser.error("an agent's zip needs --env, and a model's file one of --env, --transitions and --minari")
    for name in ("conf_file", "n_steps", *(["seed"] if is_inspecting else [])):
        if getattr(args, name, None) is not None and args.env is None:
            parser.error(f"--{name.replace('_', '-')} needs --env, and has no effect on stored data")
    if getattr(args, "states", None) and args.env is not None:
        parser.error("--states needs --transitions or --minari, whose steps its rows describe")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    parser = _create_parser()
    args = parser.parse_args(arguments[:separator_index], argparse.Namespace(zoo_arguments=arguments[separator_index + 1 :]))
    _check_combinations(parser, args)
    # As under `python -m rl_zoo3.train`, --gym-packages and configs may name modules in the working directory
    sys.path.append(str(Path.cwd()))
    try:
        for package in getattr(args, "gym_packages", []):
            importlib.import_module(package)
        args.run(args)
    except (ValueError, OSError, MemoryError, ImportError, PretrainingError, gym.error.Error, yaml.YAMLError) as error:
        parser.exit(1, f"sb3-lwm: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "sb3-lwm: interrupted\n")
