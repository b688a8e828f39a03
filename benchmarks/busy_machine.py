"""Wall seconds of Zoo commands with default threads, alone and beside one busy process. Run it on an idle machine."""

import subprocess
import sys
import tempfile
import time
from functools import partial

from harness import DEFAULT_THREADS_ENVIRON, MAZE, ROOT, TRAINING_SEEDS, run_jobs

COMMANDS = {
    "maze": ["--env", MAZE, "--gym-packages", "sb3_lwm", "--conf-file", "hyperparams/ppo.yml"],
    "imagination": ["--env", "Pendulum-v1", "-n", "1000", "--conf-file", "hyperparams/ppo_imagination.yml"],
}


def time_command(arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory() as directory:
        options = ["--algo", "ppo", "--seed", str(TRAINING_SEEDS[0]), "--eval-freq", "-1", "-f", directory]
        command, started = [sys.executable, "-m", "rl_zoo3.train", *options, *arguments], time.perf_counter()
        subprocess.run(command, cwd=ROOT, env=DEFAULT_THREADS_ENVIRON, check=True, capture_output=True)
        return round(time.perf_counter() - started)


def run_job(arguments: list[str]) -> dict:
    alone = time_command(arguments)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            return {"alone": alone, "beside a busy process": time_command(arguments)}
        finally:
            busy_process.kill()


run_jobs("busy_machine", {name: partial(run_job, arguments) for name, arguments in COMMANDS.items()})
