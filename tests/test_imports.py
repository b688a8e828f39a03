import ast
import subprocess
import sys
from pathlib import Path

import pytest
import rl_zoo3
import sb3_contrib
import stable_baselines3

import sb3_lwm

LIBRARIES = (stable_baselines3, sb3_contrib, rl_zoo3)
PACKAGE_DIRECTORY = Path(sb3_lwm.__file__).parent


def test_importing_the_package_imports_no_slow_dependency():
    code = "import sys, stable_baselines3; old = set(sys.modules); import sb3_lwm; print(*set(sys.modules) - old)"
    added = {name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()}
    assert "sb3_lwm" in added
    assert not added & {"matplotlib", "seaborn", "numba", "optuna", "rl_zoo3", "ale_py", "minari", "rliable"}


@pytest.mark.parametrize("first", ["sb3_lwm", "rl_zoo3.train", "sb3_lwm.zoo.config", "sb3_lwm.zoo.tuning"])
def test_the_zoo_is_patched_once_in_any_import_order(first):
    original = "rl_zoo3.exp_manager.ExperimentManager.objective.__wrapped__"
    code = f"import {first}, rl_zoo3.train, sb3_lwm; print({original}.__code__.co_filename)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip().endswith("exp_manager.py")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def is_self_attribute(node):
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def find_private_definitions(tree):
    """:return: the private functions, classes and attributes that a module defines"""
    names = {node.name for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    names |= {node.attr for node in ast.walk(tree) if is_self_attribute(node) and isinstance(node.ctx, ast.Store)}
    return set(filter(is_private, names))


def find_private_uses(tree, library_names):
    """:return: the private names of the libraries that a module imports, accesses or passes as a string"""
    uses = set()
    local_names = find_private_definitions(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(tuple(library.__name__ for library in LIBRARIES)):
            uses |= set(filter(is_private, [*node.module.split("."), *(alias.name for alias in node.names)]))
        elif isinstance(node, ast.Attribute) and not (is_self_attribute(node) and node.attr in local_names):
            uses |= {node.attr} & library_names
        elif isinstance(node, ast.Constant):
            uses |= {node.value} & library_names
    return uses


def test_only_the_sb3_and_zoo_subpackages_use_private_names_of_those_libraries():
    library_paths = [path for library in LIBRARIES for path in Path(library.__file__).parent.rglob("*.py")]
    library_names = {name for path in library_paths for name in find_private_definitions(ast.parse(path.read_bytes()))}
    uses = {
        path.relative_to(PACKAGE_DIRECTORY): find_private_uses(ast.parse(path.read_bytes()), library_names)
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    assert "_setup_model" in uses[Path("sb3/rebuild.py")]
    assert not {path: names for path, names in uses.items() if names and path.parts[0] not in ("sb3", "zoo")}
