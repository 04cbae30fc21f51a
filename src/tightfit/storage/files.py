"""Bytes in files that have no name, so that the system frees them however the process ends."""

from __future__ import annotations

import ctypes
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_COPIES_PER_FILE = 32  # few open files, yet disk space comes back while steps overlap


def temporary_folder() -> Path:
    # /tmp is often held in memory, and /var/tmp is not.
    use_var_tmp = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if use_var_tmp else tempfile.gettempdir())


class SpillFile:
    def __init__(self, file: IO[bytes]):
        self._file: Any = file
        self.descriptor = file.fileno()
        weakref.finalize(self, file.close)
        self._lock = threading.RLock()
        self.copies = 0

    def append(self, bytes_: Tensor) -> int:
        with self._lock:
            self.copies += 1
            position: int = self._file.seek(0, 2)
            self.write(bytes_, position)
        return position

    def write(self, bytes_: Tensor, position: int) -> None:
        rest = _memory_of(bytes_)
        while rest:
            count = self._write_at(rest, position)
            rest, position = rest[count:], position + count

    def read_into(self, bytes_: Tensor, position: int) -> None:
        rest = _memory_of(bytes_)
        while rest:
            if not (count := self._read_at(rest, position)):
                raise OSError("an offloaded tensor's file has been cut short")
            rest, position = rest[count:], position + count

    # A forked worker shares the file's position, so these use none. Windows has no fork.

    def _write_at(self, memory: memoryview, position: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self.descriptor, memory, position)
        with self._lock:
            self._file.seek(position)
            return int(self._file.write(memory))

    def _read_at(self, memory: memoryview, position: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [memory], position)
        with self._lock:
            self._file.seek(position)
            return int(self._file.readinto(memory))

    def read_ahead(self, position: int, nbytes: int) -> None:
        """The system starts to read these bytes into its cache, and this returns at once."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, position, nbytes, os.POSIX_FADV_WILLNEED)

    def reserve(self, position: int, nbytes: int) -> None:
        """Takes the room on the disk now, so that a later write finds it."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.descriptor, position, nbytes)


def _memory_of(bytes_: Tensor) -> memoryview:
    return memoryview((ctypes.c_char * bytes_.numel()).from_address(bytes_.data_ptr())).cast("B")


def nameless_file(directory: Path) -> SpillFile:
    directory.mkdir(parents=True, exist_ok=True)
    return SpillFile(tempfile.TemporaryFile(dir=directory, buffering=0))


def cannot_offload(error: OSError, nbytes: int, directory: object, way_out: str) -> OSError:
    return OSError(
        error.errno,
        f"cannot offload {nbytes:,} bytes to {directory}: {error.strerror}. "
        f"Free some space there, or {way_out}",
    )


_newest_files: weakref.WeakValueDictionary[Path, SpillFile] = weakref.WeakValueDictionary()


class InFile:
    def __init__(self, bytes_: Tensor, directory: Path, way_out: str):
        """`way_out` tells the user how to choose another directory."""
        try:
            file = _newest_files.get(directory)
            if file is None or file.copies >= _COPIES_PER_FILE:
                file = _newest_files[directory] = nameless_file(directory)
            self._file, self._position = file, file.append(bytes_.cpu())
        except OSError as error:
            raise cannot_offload(error, bytes_.numel(), directory, way_out) from None

    def read_into(self, bytes_: Tensor) -> None:
        on_host = bytes_ if bytes_.is_cpu else torch.empty_like(bytes_, device="cpu")
        self._file.read_into(on_host, self._position)
        if on_host is not bytes_:
            bytes_.copy_(on_host)
