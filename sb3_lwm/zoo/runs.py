"""Runs of ``rl_zoo3.train`` in child processes, reused while their settings and inputs are unchanged."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from sb3_lwm.common.serialization import read_yaml, write_atomically
from sb3_lwm.zoo.run_inputs import collect_inputs, find_changed_input

EPISODES_FILE = "episodes.csv"
TRACE_VARIABLE = "SB3_LWM_TRACE_PATH"
_RECORD_FILE = "finished.json"
_RESERVED_OPTIONS = "--algo --env --seed --conf-file -conf --log-folder -f --optimize-hyperparameters -optimize".split()


@dataclass(frozen=True)
class Run:
    """
    :param directory: the Zoo's log directory of this run, with the agent and the Monitor logs
    :param seconds: wall time of the whole process, imports and pretraining included
    """

    directory: Path
    seconds: float

    @property
    def env_id(self) -> str:
        return next(self.directory.glob("*/args.yml")).parent.name

    @property
    def agent_path(self) -> Path:
        return self.directory / f"{self.env_id}.zip"

    @property
    def log_path(self) -> Path:
        return self.directory.parents[1] / "output.log"

    @property
    def pretraining_steps(self) -> int:
        return self.read_attribute("pretraining", {}).get("env_steps", 0)

    @property
    def uncounted_steps(self) -> int:
        """Pretraining's steps, unless the agent's ``num_timesteps`` includes them."""
        return 0 if self.read_attribute("pretraining", {}).get("count_steps") else self.pretraining_steps

    @property
    def total_timesteps(self) -> int:
        return self.read_attribute("_total_timesteps")

    def read_attribute(self, name: str, default: Any = None) -> Any:
        """:return: a JSON-serializable attribute of the final agent"""
        with zipfile.ZipFile(self.agent_path) as agent:
            return json.loads(agent.read("data")).get(name, default)

    def read_episodes(self) -> pd.DataFrame:
        """:return: the Monitors' columns, indexed by the env steps at each episode's end, pretraining included"""
        if not (self.directory / EPISODES_FILE).exists():
            raise ValueError(f"No episode ended in the run {self.directory}. Increase n_timesteps.")
        episodes = pd.read_csv(self.directory / EPISODES_FILE, index_col="num_timesteps")
        return episodes.set_index(episodes.index + self.uncounted_steps)


def check_config_file(config: Path) -> None:
    """Raise an error unless the Zoo can read ``config``, which it would treat as a module name if its suffix is unknown."""
    if not config.is_file():
        raise FileNotFoundError(f"There is no config at {config}.")
    if config.suffix not in (".yml", ".yaml", ".py"):
        raise ValueError(f"The config {config} has the extension {config.suffix!r}, but the Zoo reads .yml, .yaml and .py.")
    if config.suffix != ".py" and not isinstance(read_yaml(config), dict):
        raise ValueError(f"{config} has no entries. A config starts with an env id or with 'default:'.")


def train(
    directory: Path,
    algo: str,
    env_id: str,
    config: Path | None,
    seed: int,
    arguments: Sequence[str] = (),
    n_threads: int = 1,
    working_directory: Path = Path(),
) -> Run:
    """
    Train in a child process, unless ``directory`` contains a finished run with the same settings and inputs.

    :param directory: the returned run is in its subdirectory ``attempt-*``; other finished runs are kept as ``previous-*``
    :param config: a hyperparameter file; by default the Zoo's
    :param arguments: additional arguments of ``rl_zoo3.train``
    :param working_directory: of the child process, for relative paths in ``config`` and ``arguments``
    """
    _check_arguments(arguments)
    directory, working_directory = directory.absolute(), working_directory.absolute()
    options = ["--algo", algo, "--env", env_id, "--seed", str(seed), "--num-threads", str(n_threads), "--eval-freq", "-1"]
    options += [*(["--conf-file", os.path.abspath(config)] if config else []), *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": str(n_threads)}
    settings = {
        "the arguments": options,
        "the working directory": str(working_directory),
        "the interpreter": [sys.prefix, sys.version],
        "$PYTHONPATH": environment.get("PYTHONPATH"),
    }
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        attempt = _find_reusable_attempt(directory, settings, environment)
        if attempt is None:
            # A unique name, because the process of a killed attempt may still be writing
            attempt = directory / f"attempt-{uuid.uuid4().hex[:8]}"
            record = _run_process(attempt, options, working_directory, environment)
            with write_atomically(attempt / _RECORD_FILE) as path:
                path.write_text(json.dumps({"settings": settings, **record}))
        attempt = _make_current(attempt)
        seconds = json.loads((attempt / _RECORD_FILE).read_text())["seconds"]
        return Run(next(attempt.glob("*/*/")), seconds)


def _check_arguments(arguments: Sequence[str]) -> None:
    for name in (argument.partition("=")[0] for argument in arguments):
        # The Zoo's parser accepts prefixes
        if any(option == name or (len(name) > 2 and option.startswith(name)) for option in _RESERVED_OPTIONS):
            raise ValueError(
                f"{name} cannot be passed to rl_zoo3.train: compare sets each run's algorithm, env, seed, config and "
                "log directory, and does not tune. Use compare's options."
            )


def _find_reusable_attempt(directory: Path, settings: dict[str, Any], environment: dict[str, str]) -> Path | None:
    changes = []
    for path in sorted(directory.glob(f"*/{_RECORD_FILE}")):
        record = json.loads(path.read_text())
        change = next((name for name, value in settings.items() if record["settings"].get(name) != value), None)
        change = change or next((name for name in record["outputs"] if not (path.parent / name).exists()), None)
        change = change or find_changed_input(record["inputs"], environment)
        if change is None:
            print(f"Reusing {directory}, which finished at {time.ctime(path.stat().st_mtime)}.", file=sys.stderr)
            return path.parent
        changes.append(change)
    if changes:
        print(f"Training {directory} again: {changes[0]} changed.", file=sys.stderr)
    return None


def _run_process(attempt: Path, options: list[str], working_directory: Path, environment: dict[str, str]) -> dict[str, Any]:
    attempt.mkdir()
    command = [sys.executable, "-m", "sb3_lwm.zoo.run_process", *options, "--log-folder", str(attempt)]
    log_path, trace_path, start_time = attempt / "output.log", attempt / "trace.jsonl", time.perf_counter()
    with log_path.open("w") as log:
        variables = environment | {TRACE_VARIABLE: str(trace_path)}
        exit_code = subprocess.call(command, stdout=log, stderr=log, cwd=working_directory, env=variables)
    seconds = time.perf_counter() - start_time
    if exit_code or not any(attempt.glob("*/*/*.zip")):
        last_lines = log_path.read_text(errors="replace").strip().splitlines()[-4:]
        raise ChildProcessError("\n".join([f"Training failed with exit code {exit_code}. {log_path} ends with:", *last_lines]))
    inputs = collect_inputs(trace_path, options, working_directory, environment)
    trace_path.unlink()
    run = Run(next(attempt.glob("*/*/")), seconds)
    outputs = [str(path.relative_to(attempt)) for path in (run.agent_path, *run.directory.glob(EPISODES_FILE))]
    # The attempt is renamed when another one supersedes it
    inputs = {name: digest for name, digest in inputs.items() if not name.startswith(str(attempt))}
    return {"seconds": seconds, "outputs": outputs, "inputs": inputs}


def _make_current(attempt: Path) -> Path:
    """Leave ``attempt`` as the only ``attempt-*`` of its directory, deleting only unfinished ones that saved no agent."""
    for other in set(attempt.parent.glob("attempt-*")) - {attempt}:
        if (other / _RECORD_FILE).exists() or any(other.rglob("*.zip")):
            archived = other.rename(other.with_name(other.name.replace("attempt", "previous")))
            print(f"Moved the previous run to {archived}.", file=sys.stderr)
        else:
            shutil.rmtree(other, ignore_errors=True)
    return attempt.rename(attempt.with_name(attempt.name.replace("previous", "attempt")))
