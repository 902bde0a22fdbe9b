"""The one file format: a zip of `header.json` and `.npy` arrays. docs/formats.md describes it.

Loading builds only spaces, arrays and the dataclasses marked `@record`. It imports nothing that a file names.
"""

import dataclasses
import json
import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from worldmodels.storage.files import atomic_path

FORMAT_VERSION = 1
MAX_ARRAY_BYTES = 16 << 30
MAX_HEADER_BYTES = 64 << 20
MAX_NESTING = 64
_DEFLATE_LIMIT = 1100  # no deflate stream expands more than about 1,032 times
_OPENERS = {"data set": "Transitions.load", "model": "load_model"}
_RECORDS: dict[str, type] = {}

T = TypeVar("T")


class FileFormatError(ValueError):
    """A file is not what it should be. The message names the file and the cause."""


def record(cls: type[T]) -> type[T]:
    """Let a dataclass be stored. Its name and fields become part of the file format."""
    _RECORDS[cls.__name__] = cls
    return cls


def write(path: str | Path, kind: str, content: Any) -> None:
    arrays: list[np.ndarray] = []
    header = {"format": "worldmodels", "kind": kind, "version": FORMAT_VERSION, "content": _pack(content, arrays)}
    if sum(array.nbytes for array in arrays) > MAX_ARRAY_BYTES:
        raise ValueError(f"Cannot write {path}: a file holds at most {MAX_ARRAY_BYTES >> 30} GiB. Save it in parts.")
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("header.json", json.dumps(header))
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def read(path: str | Path, kind: str, build: Callable[[Any], T]) -> T:
    """Open a file of the given kind and pass its content to `build`, whose complaints also name the file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}. Check the path.")
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_sizes(archive, Path(path))
                header = json.loads(archive.read("header.json"))
                _check_header(header, kind, path)
                return build(_unpack(header["content"], archive, set(), depth=0))
        except FileFormatError:
            raise
        except (
            *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, AssertionError, ArithmeticError),
            *(ValueError, LookupError, TypeError, AttributeError),
        ) as error:
            cause = " ".join(str(error).split())[:200]
            raise FileFormatError(
                f"{path} is damaged, cut off or not a worldmodels {kind} ({cause}). Copy or save it again."
            ) from error


def _check_sizes(archive: zipfile.ZipFile, path: Path) -> None:
    declared = sum(member.file_size for member in archive.infolist())
    if declared > min(MAX_ARRAY_BYTES + MAX_HEADER_BYTES, _DEFLATE_LIMIT * path.stat().st_size):
        raise ValueError(f"it declares {declared:,} bytes, more than it can hold or than {MAX_ARRAY_BYTES >> 30} GiB")
    if archive.getinfo("header.json").file_size > MAX_HEADER_BYTES:
        raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")


def _check_header(header: dict[str, Any], kind: str, path: str | Path) -> None:
    if header["format"] != "worldmodels":
        raise ValueError("its header names another format")
    if header["version"] > FORMAT_VERSION:
        raise FileFormatError(
            f"{path} has format version {header['version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade sgan-worldmodels."
        )
    if header["kind"] != kind:
        raise FileFormatError(f"{path} is a {header['kind']}, not a {kind}. Open it with {_OPENERS[header['kind']]}.")


# Each space by name, with the arguments that rebuild it.
_SPACES: dict[str, tuple[type, Callable[[Any], dict[str, Any]]]] = {
    "Box": (spaces.Box, lambda s: {"low": s.low, "high": s.high, "dtype": s.dtype.name}),
    "Discrete": (spaces.Discrete, lambda s: {"n": s.n, "start": s.start, "dtype": s.dtype.name}),
    "MultiDiscrete": (spaces.MultiDiscrete, lambda s: {"nvec": s.nvec, "start": s.start, "dtype": s.dtype.name}),
    "MultiBinary": (spaces.MultiBinary, lambda s: {"n": s.n}),
    "Tuple": (spaces.Tuple, lambda s: {"spaces": s.spaces}),
    "Dict": (spaces.Dict, lambda s: {"spaces": list(s.spaces.items())}),  # pairs keep their order; a dict is sorted
}


def _pack(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, list):
        return [_pack(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _pack(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": [[_pack(key, arrays), _pack(item, arrays)] for key, item in value.items()]}
    for name, (cls, arguments) in _SPACES.items():
        if isinstance(value, cls):
            return {"space": name, "fields": {key: _pack(item, arrays) for key, item in arguments(value).items()}}
    if dataclasses.is_dataclass(value):
        fields = {field.name: _pack(getattr(value, field.name), arrays) for field in dataclasses.fields(value)}
        return {"record": type(value).__name__, "fields": fields}
    return value.item() if isinstance(value, np.generic) else value


def _unpack(node: Any, archive: zipfile.ZipFile, used: set[int], depth: int) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"it nests deeper than the limit of {MAX_NESTING}")

    def inner(child: Any) -> Any:
        return _unpack(child, archive, used, depth + 1)

    if isinstance(node, list):
        return [inner(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "array" in node:
        if int(node["array"]) in used:  # else a small file could fill memory with copies of one array
            raise ValueError("it uses an array twice")
        used.add(int(node["array"]))
        return _read_array(archive, f"{int(node['array'])}.npy")
    if "tuple" in node:
        return tuple(inner(item) for item in node["tuple"])
    if "dict" in node:
        return {inner(key): inner(item) for key, item in node["dict"]}
    cls = _SPACES[node["space"]][0] if "space" in node else _RECORDS[node["record"]]
    return cls(**{key: inner(item) for key, item in node["fields"].items()})


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if dtype.kind not in "biuf":
            raise ValueError(f"{name} holds {dtype} where only numbers are allowed; pickles are never loaded")
        if math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size - member.tell():
            raise ValueError(f"{name} declares the shape {shape}, which it does not hold")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)
