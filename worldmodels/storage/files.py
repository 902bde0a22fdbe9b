"""Writing a file whole or not at all."""

import contextlib
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_LONGEST_SUFFIX = 16  # writers choose a format by the suffix, but a very long one would overflow the scratch name


def require_replaceable(path: str | Path) -> None:
    """A rename asks only the folder's permission, so the file's own is checked here."""
    target = Path(path)
    if not target.exists():
        return
    if not target.is_file():
        raise OSError(f"Cannot write {path}: it is a folder, a device or a pipe. Name a file.")
    if not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):  # `access` lets root write anything
        raise PermissionError(f"Cannot write {path}: it is read-only. Make it writable, or choose another name.")


@contextlib.contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """An empty scratch file that takes the place of `path` only once it has been written whole."""
    require_replaceable(path)
    target = Path(path).resolve()  # write through a link, not over it
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        for leftover in target.parent.glob(f"{prefix}{'[0-9a-f]' * 12}*"):
            # A lock dies with its process, so a scratch file that can be locked is that of a killed save.
            with contextlib.suppress(OSError), leftover.open("r+b") as file:
                _lock(file, wait=False)
                _release_on_windows(file)
                leftover.unlink()
        with _locked_scratch(target.parent, prefix, target.suffix[:_LONGEST_SUFFIX]) as (scratch, file):
            yield scratch
            os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, scratch)
            _release_on_windows(file)
            scratch.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}. Any earlier file is unchanged.") from error


@contextlib.contextmanager
def _locked_scratch(folder: Path, prefix: str, suffix: str) -> Iterator[tuple[Path, IO[bytes]]]:
    while True:
        scratch = folder / f"{prefix}{uuid.uuid4().hex[:12]}{suffix}"
        try:
            with scratch.open("xb") as file:
                with contextlib.suppress(OSError):  # a file system without locks can still be saved to
                    _lock(file, wait=True)
                if scratch.exists():  # else another save took it for a leftover just before it was locked
                    yield scratch, file
                    return
        finally:
            with contextlib.suppress(OSError):
                scratch.unlink()


def _lock(file: IO[bytes], *, wait: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _release_on_windows(file: IO[bytes]) -> None:
    """Windows neither moves nor deletes an open file, so there holding it open is the lock."""
    if sys.platform == "win32":
        file.close()
