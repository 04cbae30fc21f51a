"""Bytes in files that have no name, so that the system frees them however the process ends."""

from __future__ import annotations

import ctypes
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_MOST_DEAD_COPIES = 32
# One class for all sizes: ctypes would make a class for each, which only the collector can free.
_ANY_BYTES = ctypes.c_char * (1 << 48)

Finish = Callable[[], object]
"""Call it before a copy's bytes are used or changed. Until then the copy may overlap other work."""


def has_arrived() -> None:
    """The `Finish` of a copy that has ended already."""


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
    return memoryview(_ANY_BYTES.from_address(bytes_.data_ptr())).cast("B")[: bytes_.numel()]


def nameless_file(directory: Path) -> SpillFile:
    directory.mkdir(parents=True, exist_ok=True)
    return SpillFile(tempfile.TemporaryFile(dir=directory, buffering=0))


def cannot_offload(error: OSError, nbytes: int, directory: object, way_out: str) -> OSError:
    return OSError(
        error.errno,
        f"cannot offload {nbytes:,} bytes to {directory}: {error.strerror}. "
        f"Free some space there, or {way_out}",
    )


class InFile:
    def __init__(self, bytes_: Tensor, file: SpillFile, position: int, spool: Spool):
        file.write(bytes_.cpu(), position)
        self._file, self._position, self._spool = file, position, spool
        self._nbytes = bytes_.numel()

    def expect_a_fetch(self) -> None:
        self._file.read_ahead(self._position, self._nbytes)

    def fetch(self, bytes_: Tensor) -> Finish:
        on_host = bytes_ if bytes_.is_cpu else torch.empty_like(bytes_, device="cpu")
        self._file.read_into(on_host, self._position)
        if on_host is not bytes_:
            bytes_.copy_(on_host)
        return has_arrived


class Spool:
    """Writes copies one after another. Writing over those of an earlier step is the fastest."""

    def __init__(self, directory: Path, way_out: str):
        """`way_out` tells the user how to choose another directory."""
        self._directory, self._way_out = directory, way_out
        self._lock = threading.RLock()
        self._file: SpillFile | None = None
        self._copies: weakref.WeakSet[InFile] = weakref.WeakSet()  # in that file
        self._written = self._position = 0  # copies, and bytes

    def write(self, bytes_: Tensor) -> InFile:
        with self._lock:
            try:
                if not self._copies:
                    self._written = self._position = 0
                elif self._written > _MOST_DEAD_COPIES + 2 * len(self._copies):
                    # Steps overlap, or one copy is kept for good. Its file goes when it does.
                    self._file, self._copies = None, weakref.WeakSet()
                    self._written = self._position = 0
                self._file = self._file or nameless_file(self._directory)
                position, self._position = self._position, self._position + bytes_.numel()
                copy = InFile(bytes_, self._file, position, self)
            except OSError as error:
                nbytes = bytes_.numel()
                raise cannot_offload(error, nbytes, self._directory, self._way_out) from None
            self._copies.add(copy)
            self._written += 1
            return copy


_spools: weakref.WeakValueDictionary[Path, Spool] = weakref.WeakValueDictionary()


def spool_in(directory: Path, way_out: str) -> Spool:
    """It lives for as long as one of its copies does, unless the caller holds it."""
    if (spool := _spools.get(directory)) is None:
        spool = _spools[directory] = Spool(directory, way_out)
    return spool
