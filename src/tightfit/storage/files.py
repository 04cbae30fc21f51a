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
        with self._lock:
            self._file.seek(position)
            rest = _memory_of(bytes_)
            while rest:
                rest = rest[self._file.write(rest) :]

    def read_into(self, bytes_: Tensor, position: int) -> None:
        with self._lock:
            self._file.seek(position)
            rest = _memory_of(bytes_)
            while rest:
                count = self._file.readinto(rest)
                if not count:
                    raise OSError("an offloaded tensor's file has been cut short")
                rest = rest[count:]


def _memory_of(bytes_: Tensor) -> memoryview:
    return memoryview((ctypes.c_char * bytes_.numel()).from_address(bytes_.data_ptr())).cast("B")


_newest_files: weakref.WeakValueDictionary[Path, SpillFile] = weakref.WeakValueDictionary()


class InFile:
    def __init__(self, bytes_: Tensor, directory: Path, way_out: str):
        """`way_out` tells the user how to choose another directory."""
        try:
            file = _newest_files.get(directory)
            if file is None or file.copies >= _COPIES_PER_FILE:
                directory.mkdir(parents=True, exist_ok=True)
                nameless = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
                file = _newest_files[directory] = SpillFile(nameless)
            self._file, self._position = file, file.append(bytes_.cpu())
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot offload {bytes_.numel():,} bytes to {directory}: {error.strerror}. "
                f"Free some space there, or {way_out}",
            ) from None

    def read_into(self, bytes_: Tensor) -> None:
        on_host = bytes_ if bytes_.is_cpu else torch.empty_like(bytes_, device="cpu")
        self._file.read_into(on_host, self._position)
        if on_host is not bytes_:
            bytes_.copy_(on_host)
