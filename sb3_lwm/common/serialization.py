"""The container format of all stored files: safetensors, with a versioned JSON header and a checksum as two more arrays."""

import json
import os
import platform
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import safetensors.numpy
import xxhash
import yaml
from gymnasium import spaces
from safetensors import SafetensorError

from sb3_lwm.common.memory import check_available_memory, get_free_bytes
from sb3_lwm.common.migrations import FORMAT_VERSION, Arrays, Header, migrate_contents
from sb3_lwm.common.stored_spaces import count_value_bytes, deserialize_space

PathLike = str | os.PathLike[str]
_FIRST_VERSION_WITH_CHECKSUM = 3
_PARSING_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# A Box allocates its bounds. A file may declare a 4K image, and more in proportion to its own size.
_MIN_SPACE_BYTES_LIMIT, _SPACE_BYTES_PER_FILE_BYTE = 2**25, 64
# Of the free memory
_MAX_COPIED_FRACTION = 0.25
_NUMPY_DTYPES = {"BOOL": "?"} | {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)}


class Contents(NamedTuple):
    kind: str
    header: Header
    arrays: Arrays

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(self._pack_arrays())

    def save(self, path: PathLike) -> None:
        with write_atomically(path) as temporary:
            safetensors.numpy.save_file(self._pack_arrays(), temporary)

    def compute_digest(self) -> str:
        """:return: the checksum that ``save`` would write, in hexadecimal"""
        return self._pack_arrays()["checksum"].tobytes().hex()

    def read_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        """:return: the header's observation space and action space, after checking their size against the arrays'"""
        descriptions = [self.header["observation_space"], self.header["action_space"]]
        declared, stored = sum(map(count_value_bytes, descriptions)), sum(array.nbytes for array in self.arrays.values())
        if declared > _MIN_SPACE_BYTES_LIMIT + _SPACE_BYTES_PER_FILE_BYTE * stored:
            raise ValueError(f"It declares spaces of {declared:,} bytes per value, but its arrays hold {stored:,} bytes.")
        return deserialize_space(descriptions[0]), deserialize_space(descriptions[1])

    def _pack_arrays(self) -> Arrays:
        header = json.dumps({"kind": self.kind, "version": FORMAT_VERSION, **self.header})
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        arrays["header"] = np.frombuffer(header.encode(), dtype=np.uint8)
        return arrays | {"checksum": _compute_checksum(arrays)}


def _compute_checksum(arrays: Arrays) -> np.ndarray:
    hasher = xxhash.xxh3_128()
    for name, array in sorted(arrays.items()):
        hasher.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        hasher.update(array.ravel().data)
    return np.frombuffer(hasher.digest(), dtype=np.uint8)


@contextmanager
def report_invalid_contents(source: PathLike | bytes, kind: str) -> Iterator[None]:
    """Convert the errors of a block that interprets the contents of ``source`` into a ValueError that names it."""
    try:
        yield
    except (*_PARSING_ERRORS, SafetensorError) as error:
        name = "The stored data" if isinstance(source, bytes) else source
        cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise ValueError(f"{name} cannot be loaded as a {kind} file. {cause}") from error


def _map_arrays(path: Path) -> Arrays:
    """:return: read-only views of the file, whose pages the operating system loads and evicts on demand"""
    # It validates the offsets and shapes
    with safetensors.safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        layout = {name: (_NUMPY_DTYPES[part.get_dtype()], part.get_shape()) for name, part in slices.items()}
    data = np.memmap(path, np.uint8, "r")
    arrays, offset = {}, 8 + int.from_bytes(data[:8], "little")
    for name, (dtype, shape) in layout.items():
        arrays[name] = np.ndarray(shape, dtype, data, offset)
        offset += arrays[name].nbytes
    return arrays


def _load_arrays(source: PathLike | bytes, kind: str, may_map: bool) -> Arrays:
    if isinstance(source, bytes):
        return safetensors.numpy.load(source)
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path.absolute()}. Check the path, or create it with save().")
    # A smaller file is copied, so that overwriting it does not change the loaded data
    is_mapped = may_map and path.stat().st_size > _MAX_COPIED_FRACTION * get_free_bytes()
    if not is_mapped:
        check_available_memory(path.stat().st_size, f"Loading {path}", "Free memory, or use a larger machine.")
    with path.open("rb") as file:
        try:
            return _map_arrays(path) if is_mapped else safetensors.numpy.load_file(path)
        except SafetensorError as error:
            if zipfile.is_zipfile(file):
                raise ValueError(
                    "It is a zip archive, such as an SB3 agent. Load an agent with its algorithm's load(); "
                    "sb3_lwm.get_world_model(agent).save(path) then writes its world model."
                ) from None
            raise ValueError(f"It is truncated or has another format ({error}). Copy or save it again.") from error


def read_contents(source: PathLike | bytes, kind: str, may_map: bool = False) -> Contents:
    """
    Read a file or its bytes, verify its kind and checksum, and migrate it to ``FORMAT_VERSION``.

    :param may_map: memory-map a file that would take much of the free memory
    """
    with report_invalid_contents(source, kind):
        arrays = _load_arrays(source, kind, may_map)
        checksum = arrays.pop("checksum", None)
        header = json.loads(arrays["header"].tobytes())
        if header["kind"] != kind:
            raise ValueError(f"It is a {header['kind']} file.")
        version = header["version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"Its format version must be a positive integer, but is {version!r}.")
        if version > FORMAT_VERSION:
            raise ValueError(f"It has format version {version}, which needs a newer sb3_lwm. Upgrade it.")
        if checksum is not None or version >= _FIRST_VERSION_WITH_CHECKSUM:
            if checksum is None or not np.array_equal(checksum, _compute_checksum(arrays)):
                raise ValueError("It is corrupt: its checksum does not match its contents. Copy or save it again.")
        del arrays["header"]
        migrate_contents(header, arrays)
    return Contents(kind, header, arrays)


def prepare_output_path(path: PathLike) -> Path:
    """
    Create a file's directory. Called before slow work too, so that its result is not lost to a bad path.

    :return: the absolute path, with symbolic links resolved
    """
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Pass the path of a file.")
    if target.is_symlink() or (target.exists() and not target.is_file()):
        raise OSError(f"{path} is not a regular file, so it cannot be replaced. Pass the path of a file.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise type(error)(f"Cannot write {path}, since {target.parent} is not a writable directory ({error}).") from error
    return target


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` once it is complete, so that a kill leaves the old file intact."""
    path = prepare_output_path(path)
    # The name identifies the host, target and process, so that the next write can remove a killed process's temporary files
    prefix = f".{xxhash.xxh3_64_hexdigest(os.fsencode(platform.node() + path.name))}-"
    for sibling in path.parent.glob(f"{prefix}[0-9]*-*"):
        if not psutil.pid_exists(int(sibling.name.split("-")[1])):
            shutil.rmtree(sibling, ignore_errors=True)
    try:
        # A directory, because safetensors writes another temporary file
        with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=path.parent) as directory:
            temporary = Path(directory, f"partial{path.suffix}")
            temporary.touch()
            mode = (path if path.exists() else temporary).stat().st_mode
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            # safetensors makes its files private, which would deny other users access to a shared cache
            temporary.chmod(mode)
            temporary.replace(path)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    except OSError as error:
        # A failed write() or fsync() names no file
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def read_yaml(path: PathLike) -> Any:
    # From the open file, so that an error names it
    with open(path, "rb") as file:
        return yaml.safe_load(file)


def add_key_prefix[T](prefix: str, items: Mapping[str, T]) -> dict[str, T]:
    return {f"{prefix}/{name}": item for name, item in items.items()}


def select_by_prefix[T](prefix: str, items: Mapping[str, T]) -> dict[str, T]:
    """The inverse of ``add_key_prefix``, which drops all other items."""
    return {name.removeprefix(f"{prefix}/"): item for name, item in items.items() if name.startswith(f"{prefix}/")}
