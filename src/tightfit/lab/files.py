"""Writes files so that they are whole or absent, however the process ends."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from tightfit.lab.errors import UsageError, say_once

_LOCK = ".lock"


def user_path(text: str) -> Path:
    """Expands `~` as a shell does, which leaves the name of an unknown user as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111, because pathlib would raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is all on the disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file that can be made again. It is empty if the file is absent or damaged."""
    if not path.exists():
        return {}
    with suppress(ValueError):
        if isinstance(stored := json.loads(path.read_bytes()), dict):
            return stored
    say_once(f"warning: {path} is damaged, and is ignored")
    return {}


def remove_partial_files(folder: Path) -> None:
    """Removes those that a killed process has left."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


@contextmanager
def sole_use_of(folder: Path) -> Iterator[None]:
    """Refuses a folder that another process is training in, where the file system can tell."""
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"another process is training in {folder}") from None
    except OSError:  # the file system has no locks, or the folder can only be read
        pass
    try:
        yield
    finally:
        lock.release()
