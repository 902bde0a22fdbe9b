"""The container of every file: a zip of `header.json` and named `.npy` arrays. docs/formats.md describes it.

Loading builds only spaces, arrays and the parts in the manifest. It imports nothing that a file names.
"""

import dataclasses
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from worldmodels.storage import manifest, upgrade
from worldmodels.storage.files import atomic_path
from worldmodels.storage.manifest import FORMAT_VERSION, Part

MAX_ARRAY_BYTES = 16 << 30
MAX_HEADER_BYTES = 64 << 20
MAX_NESTING = 64
_DEFLATE_LIMIT = 1100  # no deflate stream expands more than about 1,032 times
_OPENERS = {"data set": "Transitions.load", "model": "load_model", "checkpoint": "fit(..., checkpoint=)"}


class FileFormatError(ValueError):
    """A file is not what it should be. The message names the file and the cause."""


def write(path: str | Path, kind: str, content: Any) -> None:
    arrays: dict[str, np.ndarray] = {}
    header = {"format": "worldmodels", "kind": kind, "version": FORMAT_VERSION, "content": _pack(content, arrays, ())}
    if sum(array.nbytes for array in arrays.values()) > MAX_ARRAY_BYTES:
        raise ValueError(f"Cannot write {path}: a file holds at most {MAX_ARRAY_BYTES >> 30} GiB. Save it in parts.")
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("header.json", json.dumps(header))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def read[T](path: str | Path, kind: str, build: Callable[[Any], T]) -> T:
    """Open a file of the given kind and pass its content to `build`, whose complaints also name the file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}. Check the path.")
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_sizes(archive, Path(path))
                header = json.loads(archive.read("header.json"))
                _check_header(header, kind, path)
                content = _unpack(header["content"], archive, set(), depth=0)
            return build(manifest.build(upgrade.upgraded(content, header["version"])))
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


def _pack(value: Any, arrays: dict[str, np.ndarray], path: tuple[str, ...]) -> Any:
    """An array is named by its path in the content."""

    def inner(child: Any, key: Any, place: int = 0) -> Any:
        is_plain = isinstance(key, str) and re.fullmatch(
            r"\w[\w. ]{0,99}", key, re.ASCII
        )  # a user's key may be anything
        return _pack(child, arrays, (*path, key if is_plain else f"#{place}"))

    def named(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: inner(item, key) for key, item in entries.items()}

    if isinstance(value, np.ndarray):
        arrays["/".join(path)] = value
        return {"array": "/".join(path)}
    if isinstance(value, list | tuple):
        items = [inner(item, None, place) for place, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {
            "dict": [[inner(key, None), inner(item, key, place)] for place, (key, item) in enumerate(value.items())]
        }
    for name, (cls, arguments) in _SPACES.items():
        if isinstance(value, cls):
            return {"space": name, "fields": named(arguments(value))}
    if dataclasses.is_dataclass(value):
        kind, entries = manifest.as_part(value)
        return {"record": kind, "fields": named(entries)}
    return value.item() if isinstance(value, np.generic) else value


def _unpack(node: Any, archive: zipfile.ZipFile, used: set[str], depth: int) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"it nests deeper than the limit of {MAX_NESTING}")

    def inner(child: Any) -> Any:
        return _unpack(child, archive, used, depth + 1)

    if isinstance(node, list):
        return [inner(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "array" in node:
        if str(node["array"]) in used:  # else a small file could fill memory with copies of one array
            raise ValueError("it uses an array twice")
        used.add(str(node["array"]))
        return _read_array(archive, f"{node['array']}.npy")
    if "tuple" in node:
        return tuple(inner(item) for item in node["tuple"])
    if "dict" in node:
        return {inner(key): inner(item) for key, item in node["dict"]}
    fields = {key: inner(item) for key, item in node["fields"].items()}
    return _SPACES[node["space"]][0](**fields) if "space" in node else Part(node["record"], fields)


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
