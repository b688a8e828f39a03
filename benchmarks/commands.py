"""CPU seconds of commands of the Zoo and of sb3-lwm on one thread, imports included."""

import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import yaml
from harness import ROOT, run_jobs

ZOO = "python -m rl_zoo3.{} --algo ppo --env CartPole-v1 -f logs"
TRAIN = ZOO.format("train") + " --eval-freq -1 --seed 0 --conf-file {}.yml"
PRETRAIN = "sb3-lwm pretrain --n-updates 100 --out model.lwm"
GAME = "SpaceInvadersNoFrameskip-v4"
FRAMES = f"--env {GAME} --conf-file plain_frames.yml"
CALLBACKS = {
    "plain": [],
    "frozen": [{"sb3_lwm.PretrainCallback": {"n_steps": 10_000, "n_updates": 100}}],
    "fine-tuned": [{"sb3_lwm.PretrainCallback": {"n_steps": 10_000, "n_updates": 100, "frozen": False}}],
    "curious": ["sb3_lwm.CuriosityCallback"],
}
# Each job's commands run sequentially in a temporary directory
JOBS = {
    "start": {
        "import SB3": "python -c __import__('stable_baselines3')",
        "import sb3_lwm": "python -c __import__('sb3_lwm')",
        "the Zoo's help": "python -m rl_zoo3.train --help",
        "hyperparams": "sb3-lwm hyperparams",
    },
    "frames": {"pretrain": f"{PRETRAIN} {FRAMES} --n-steps 10000", "inspect": f"sb3-lwm inspect model.lwm {FRAMES}"},
    "compare": {
        "first": (compare := "sb3-lwm compare plain64.yml frozen64.yml --env CartPole-v1 --seeds 0"),
        "again": compare,
    },
}
for size in (10_000, 1_000_000):
    JOBS[f"floats/{size}"] = {
        "pretrain": f"{PRETRAIN} --env CartPole-v1 --n-steps {size} --save-transitions data.lwm",
        "pretrain on the file": f"{PRETRAIN} --transitions data.lwm",
        "inspect": "sb3-lwm inspect model.lwm --transitions data.lwm",
    }
for name in CALLBACKS:
    for n_envs in (1, 64):
        JOBS[f"zoo/{name}/{n_envs}"] = {
            "train": TRAIN.format(f"{name}{n_envs}"),
            "enjoy": ZOO.format("enjoy") + " --no-render -n 1000",
        }
    JOBS[f"zoo/{name}/frames"] = {"train": TRAIN.format(f"{name}_frames").replace("CartPole-v1", GAME)}
for size in (8, 28):
    maze = f"LwmMaze-{size}x{size}-v0 --gym-packages sb3_lwm"
    JOBS[f"zoo/planning/{size}"] = {"train": TRAIN.format(ROOT / "hyperparams" / "ppo").replace("CartPole-v1", maze)}


def write_configs(directory: Path) -> None:
    entry = {"policy": "MlpPolicy", "n_timesteps": 20_480, "batch_size": 256}
    frames = entry | {"policy": "CnnPolicy", "n_envs": 8, "n_steps": 128, "n_epochs": 4, "n_timesteps": 10_240}
    frames["vec_env_wrapper"] = "sb3_lwm.envs.native_vec_env"
    for name, callbacks in CALLBACKS.items():
        for n_envs in (1, 64):
            sized_entry = entry | {"n_envs": n_envs, "n_steps": 2048 // n_envs, "callback": callbacks}
            (directory / f"{name}{n_envs}.yml").write_text(yaml.safe_dump({"default": sized_entry}))
        (directory / f"{name}_frames.yml").write_text(yaml.safe_dump({"atari": frames | {"callback": callbacks}}))


def time_command(command: str, directory: str) -> float:
    def get_cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    program, *arguments = command.split()
    start_seconds, environment = get_cpu_seconds(), os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(
        [Path(sys.executable).with_name(program), *arguments], cwd=directory, env=environment, check=True, capture_output=True
    )
    return round(get_cpu_seconds() - start_seconds, 1)


def run_job(commands: dict[str, str]) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        write_configs(Path(directory))
        return {name: time_command(command, directory) for name, command in commands.items()}


run_jobs("commands", {name: partial(run_job, commands) for name, commands in JOBS.items()})
