"""The files and environment variables that a training process depends on, so that a stale run is never reused."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import re
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

# Maps an absolute path, or "$NAME" of an environment variable, to its digest; None if it does not exist
type Inputs = dict[str, str | None]

# Kernel interfaces, bytecode, Numba's cache and lock files change without affecting a result
_VOLATILE_PATH = re.compile(r"^/(proc|sys|dev)(/|$)|__pycache__|\.(pyc\.\d+|pyc|nbi|nbc|lock)$")
_SOURCE_SUFFIXES = (".py", ".yml", ".yaml")
_SCENE_SUFFIXES = (".xml", ".urdf")
_ASSET_ATTRIBUTE = re.compile(r"""(?:file\w*|dir)\s*=\s*["']([^"']+)""")
_LIBRARY_PREFIXES = tuple(
    f"{directory}{os.sep}" for directory in (sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1])
)


def compute_digest(path: str) -> str | None:
    """:return: the digest of a file's content or of a directory's listing; None if ``path`` is neither, or unreadable"""
    with contextlib.suppress(OSError):
        if os.path.isdir(path):
            return xxh3_128_hexdigest(json.dumps(sorted(set(os.listdir(path)) - {"__pycache__"})).encode())
        if os.path.isfile(path):
            stat = os.stat(path)
            return _hash_file(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return None


@functools.cache
def _hash_file(path: str, version: tuple[int, ...]) -> str:
    """:param version: part of the memoization key only. All runs of a comparison share thousands of library files."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()  # type: ignore[arg-type]


def _hash_variable(name: str, environment: Mapping[str, str]) -> str | None:
    # A digest, since the value may be a secret
    return hashlib.sha256(os.fsencode(environment[name])).hexdigest() if name in environment else None


class FileTracer:
    """Appends to ``trace_path`` each path that this process writes, and each that it reads with its digest at that time."""

    def __init__(self, trace_path: str) -> None:
        self._descriptor = os.open(trace_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._recorded: set[tuple[str, str]] = set()

    def install(self) -> None:
        """Record the modules imported so far, and all later accesses. An audit hook cannot be removed."""
        for module in list(sys.modules.values()):
            self._record_access("read", getattr(module, "__dict__", {}).get("__file__"))
        # These locate editable installs
        for directory in site.getsitepackages():
            for path in Path(directory).glob("*.pth"):
                self._record_access("read", path)
        sys.addaudithook(self._handle_event)

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_TRUNC):
                self._record_access("read", path)
            if flags & (os.O_WRONLY | os.O_RDWR):
                self._record_access("write", path)
        elif event in ("os.rename", "os.mkdir"):
            self._record_access("write", arguments[1 if event == "os.rename" else 0])
        elif event == "import":
            # The file name is set for extension modules, which raise no "open" event
            self._record_access("read", arguments[1])
        elif event in ("os.listdir", "os.scandir") and "importlib" not in (sys._getframemodulename(1) or ""):
            self._record_access("read", arguments[0])

    def _record_access(self, access: str, path: Any) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(path))
        if access == "read" and path.endswith(".pyc"):
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        if (access, path) not in self._recorded and not _VOLATILE_PATH.search(path):
            self._recorded.add((access, path))
            digest = compute_digest(path) if access == "read" else None
            os.write(self._descriptor, f"{json.dumps([access, path, digest])}\n".encode())


def collect_inputs(
    trace_path: Path, arguments: Sequence[str], working_directory: Path, environment: Mapping[str, str]
) -> Inputs:
    """:return: the inputs of a finished process, given its trace and what it was started with"""
    accesses: dict[str, Inputs] = defaultdict(dict)
    for access, path, digest in map(json.loads, trace_path.read_text().splitlines()):
        accesses[access].setdefault(path, digest)
    inputs, outputs = accesses["read"], accesses["write"]
    for path in inputs.keys() & outputs.keys():
        inputs[path] = inputs[path] or compute_digest(path)
        if not os.path.exists(path):
            del inputs[path]
    # A listing that the run's outputs change would never match
    for directory in {parent for path in outputs for parent in Path(path).parents}:
        inputs.pop(str(directory), None)
    # Neither os.environ nor native code (MuJoCo, h5py, OpenCV) raises audit events, so every name in the user's sources counts
    for name, directory in set(_find_names(list(inputs), arguments, working_directory)):
        if re.fullmatch(r"[A-Z][A-Z0-9_]+", name):
            inputs[f"${name}"] = _hash_variable(name, environment)
        for base in (directory, working_directory):
            path = os.path.abspath(base / os.path.expanduser(name))
            # A missing file counts too, since code may test whether it exists
            is_file_name = os.path.isfile(path) or (Path(name).suffix and not os.path.exists(path))
            if is_file_name and path not in outputs and not path.endswith((*_SOURCE_SUFFIXES, ".md")):
                inputs.setdefault(path, compute_digest(path))
    scenes = {Path(path) for path, digest in inputs.items() if digest and path.endswith(_SCENE_SUFFIXES)}
    return {str(path): compute_digest(str(path)) for path in _find_scene_assets(scenes) if path.is_file()} | inputs


def _find_scene_assets(paths: set[Path]) -> set[Path]:
    """:return: ``paths``, and the includes, meshes, textures and asset directories of the MuJoCo or URDF files among them"""
    text = "".join(path.read_text(errors="replace") for path in paths if path.suffix in _SCENE_SUFFIXES and path.is_file())
    directories = {path if path.is_dir() else path.parent for path in paths}
    candidates = (directory / name for name in set(_ASSET_ATTRIBUTE.findall(text)) for directory in directories)
    new_paths = {path.resolve() for path in candidates if os.path.exists(path)} - paths
    return _find_scene_assets(paths | new_paths) if new_paths else paths


def _find_names(paths: Sequence[str], arguments: Sequence[str], working_directory: Path) -> Iterator[tuple[str, Path]]:
    """:return: each token of ``arguments`` and of the sources among ``paths`` outside libraries, with its base directory"""
    texts = [(" ".join(arguments), working_directory)] + [
        (Path(path).read_text(errors="replace"), Path(path).parent)
        for path in paths
        if path.endswith(_SOURCE_SUFFIXES) and not path.startswith(_LIBRARY_PREFIXES) and os.path.isfile(path)
    ]
    return ((name, directory) for text, directory in texts for name in re.findall(r"[\w./~-]+", text))


def find_changed_input(inputs: Inputs, environment: Mapping[str, str]) -> str | None:
    """:return: the first of ``inputs`` whose digest differs now, if any"""
    for name, digest in inputs.items():
        if digest != (_hash_variable(name[1:], environment) if name.startswith("$") else compute_digest(name)):
            return name
    return None
