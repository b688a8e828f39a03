"""The Python blocks, configs and commands in the docs run, with reduced step counts."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest
import yaml
import zoo

from sb3_lwm import cli

PAGES = {page.name: page.read_text() for page in (zoo.ROOT / "README.md", *sorted(zoo.ROOT.glob("docs/*.md")))}
# Stubs that print each command after shell expansion
SHELL_STUBS = 'python() { echo "$@"; }; sb3-lwm() { echo sb3-lwm "$@"; }'
SHORTENED_ARGUMENTS = {
    "--n-trials 100": "--n-trials 2 --n-evaluations 1 --eval-episodes 1 --no-optim-plots --seed 3",
    "--trial-id 17": "--trial-id 1",
    "--objective vae": "--objective vae --n-updates 5",
    "--seeds 200 220 240 -- -n 60000": "--seeds 200 -- -n 1100",
    "rl_zoo3.enjoy": "rl_zoo3.enjoy -n 3",
    "ppo_imagination.yml -n 1000": "ppo_imagination.yml -n 50",
}


def find_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def find_pages(language):
    return [page for page in PAGES if find_code_blocks(page, language)]


def write_shortened_config(path, config):
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump({name: zoo.shorten_entry(entry) for name, entry in config.items()}))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", find_pages("python"))
def test_python_blocks_run(page):
    code = "\n".join(find_code_blocks(page, "python"))
    # Step counts, written with an underscore, are divided by 100
    namespace = {"__name__": "__main__"}
    exec(re.sub(r"\b(\d+)_000\b", r"\g<1>0", code), namespace)
    assert any(
        type(value).__module__.startswith(("sb3_lwm", "stable_baselines3", "sb3_contrib")) for value in namespace.values()
    )


@pytest.mark.parametrize("path", ["models.Encoder", "models.Dynamics", "objectives.Objective", "curiosity.Bonus"])
def test_documented_hooks_exist_and_the_example_overrides_only_those(path):
    base = pkgutil.resolve_name(f"sb3_lwm.{path}")
    section = PAGES["extending.md"].split(f"\n## {base.__name__}\n")[1].split("\n## ")[0]
    first_column = "".join(re.findall(r"^\| (.+?) \|", section, re.MULTILINE))
    hooks = set(re.findall(r"`(\w+)", first_column))
    assert hooks and hooks <= {*dir(base), *inspect.get_annotations(base)}
    (example,) = (
        node
        for node in ast.parse(re.search("```python\n(.*?)```", section, re.DOTALL)[1]).body
        if isinstance(node, ast.ClassDef)
    )
    overrides = {node.name for node in example.body if isinstance(node, ast.FunctionDef)} - {"__init__"}
    overrides |= {node.targets[0].id for node in example.body if isinstance(node, ast.Assign)}
    assert overrides and overrides <= hooks


def test_minimal_config_trains(tmp_path):
    (config,) = map(yaml.safe_load, find_code_blocks("training-agents.md", "yaml"))
    assert any(zoo.train(tmp_path, zoo.shorten_entry(config["default"])).glob("*.zip"))


# The study's commands are those of a benchmark, and take too long even when shortened
@pytest.mark.parametrize("page", [page for page in find_pages("sh") if page != "study.md"])
def test_shell_commands_run(page, monkeypatch):
    monkeypatch.setattr("sb3_lwm.objectives.VAE.min_latent_std", 0)
    for name, config in zoo.CONFIGS.items():
        write_shortened_config(Path("hyperparams", f"{name}.yml"), config)
    write_shortened_config(Path("tune.yml"), yaml.safe_load(find_code_blocks("tuning.md", "yaml")[0]))
    # Skip the setup of a venv or a database server. test_minari.py covers --minari.
    script = "".join(block for block in find_code_blocks(page, "sh") if not block.startswith(("make", "sudo")))
    commands = subprocess.check_output(["bash", "-ec", f"{SHELL_STUBS}\n{script}"], text=True)
    for original, replacement in SHORTENED_ARGUMENTS.items():
        commands = commands.replace(original, replacement)
    for program, *arguments in (line.split() for line in commands.splitlines() if "--minari" not in line):
        if program == "sb3-lwm":
            cli.main(arguments)
        else:
            monkeypatch.setattr("sys.argv", arguments)
            getattr(importlib.import_module(arguments[0]), arguments[0].removeprefix("rl_zoo3."))()
    assert any(Path("logs").rglob("*.zip"))
