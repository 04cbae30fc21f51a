"""Where bytes wait when their device has no room for them: in host memory, or in a folder.

A saved tensor is *parked* there once, and read back whole. A weight, a gradient or an optimiser's
state gets a home there, which it keeps.
"""

from __future__ import annotations

import mmap
import os
import shutil
import warnings
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from tightfit.core.views import CACHE_LINE
from tightfit.storage import system
from tightfit.storage.files import (
    Finish,
    SpillFile,
    cannot_offload,
    has_arrived,
    nameless_file,
    spool_in,
    temporary_folder,
)
from tightfit.storage.homes import FileHome, Home, HostHome, Traffic
from tightfit.storage.host import Transfer, pool_of
from tightfit.storage.pinned import LIMIT_VARIABLE, Extent

HOST = "host"
ANOTHER_FOLDER = "offload to another directory"
_LEFT_TO_THE_HOST = 2**30  # bytes that stay free, for loaders and the system


def offload_target(offload: object) -> str | Path:
    """`HOST`, or the absolute path of a directory."""
    if not isinstance(offload, (str, os.PathLike)):
        raise TypeError(f"offload takes {HOST!r} or a directory, not {offload!r}")
    if offload == "cpu":
        raise ValueError(f"for host memory use offload={HOST!r}; for a directory, './cpu'")
    return HOST if offload == HOST else Path(offload).expanduser().absolute()


class Parked(Protocol):
    def fetch(self, bytes_: Tensor) -> Finish: ...
    def expect_a_fetch(self) -> None: ...


class Place:
    def __init__(self) -> None:
        self.traffic = Traffic()  # whoever copies bytes adds them

    def park(self, bytes_: Tensor) -> Parked:
        """The caller may free the bytes at once."""
        raise NotImplementedError

    def new_home(self, nbytes: int, device: torch.device, lead: int = 0) -> Home:
        """For bytes of that device. On a CPU they start `lead` bytes into a cache line."""
        raise NotImplementedError

    def takes_from(self, device: torch.device) -> bool:
        """False if it is that device's own memory."""
        return True

    def free_bytes(self) -> int:
        raise NotImplementedError


def place_for(target: str | Path | None) -> Place:
    """If the user has named none, it is the host."""
    return Folder(target) if isinstance(target, Path) else HostMemory()


def warn_of_a_full_pool() -> None:
    warnings.warn(
        "offload='host' has filled its pinned memory, so the host now waits for further copies. "
        f"To allow more, set {LIMIT_VARIABLE}.",
        stacklevel=1,
    )


class _InExtents:
    def __init__(self, bytes_: Tensor, extents: list[Extent]):
        self._extents = extents
        self._copy(bytes_, is_upload=False)()

    def fetch(self, bytes_: Tensor) -> Finish:
        return self._copy(bytes_, is_upload=True)

    def expect_a_fetch(self) -> None: ...

    def _copy(self, bytes_: Tensor, is_upload: bool) -> Finish:
        return Transfer(bytes_, [extent.memory for extent in self._extents], is_upload).finish


class _InPageableMemory:
    """It pins nothing, but the host waits for each copy."""

    def __init__(self, bytes_: Tensor):
        self._host = bytes_.cpu()

    def fetch(self, bytes_: Tensor) -> Finish:
        bytes_.copy_(self._host)
        return has_arrived

    def expect_a_fetch(self) -> None: ...


def park_unpinned(bytes_: Tensor) -> Parked:
    """In host memory while that has room, and then on disk. A CPU's own bytes go to disk."""
    if _host_has_room_for(bytes_):
        return _InPageableMemory(bytes_)
    return spool_in(temporary_folder(), "set TMPDIR to a directory with room").write(bytes_)


def _host_has_room_for(bytes_: Tensor) -> bool:
    return not bytes_.is_cpu and bytes_.numel() + _LEFT_TO_THE_HOST <= system.free_bytes()


class UnpinnedMemory(Place):
    """For work that is done once, and should leave no pinned memory behind."""

    def park(self, bytes_: Tensor) -> Parked:
        return park_unpinned(bytes_)


class HostMemory(Place):
    """Pinned memory, with copies on the side stream."""

    def __str__(self) -> str:
        return "host memory"

    def park(self, bytes_: Tensor) -> Parked:
        if _host_has_room_for(bytes_) and (extents := pool_of(bytes_.device).take(bytes_.numel())):
            return _InExtents(bytes_, extents)
        return park_unpinned(bytes_)

    def new_home(self, nbytes: int, device: torch.device, lead: int = 0) -> Home:
        if (memory := pool_of(device).take_vector(nbytes)) is None:
            warn_of_a_full_pool()
            memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        return HostHome(memory, device)

    def takes_from(self, device: torch.device) -> bool:
        return device.type != "cpu"

    def free_bytes(self) -> int:
        return max(system.free_bytes() - _LEFT_TO_THE_HOST, 0)


class Folder(Place):
    """Nameless files. Each is as large as all before it, so that few are open.

    Gradients come and go with each iteration, so a home that has died is used again.
    """

    def __init__(self, directory: Path):
        super().__init__()
        self.directory, self._spool = directory, spool_in(directory, ANOTHER_FOLDER)
        self._unused: dict[int, list[tuple[SpillFile, int]]] = defaultdict(list)  # by size
        self._newest: SpillFile | None = None
        self._rest = range(0)  # of the newest file
        self._taken = 0  # bytes, in all files

    def __str__(self) -> str:
        return str(self.directory)

    def park(self, bytes_: Tensor) -> Parked:
        return self._spool.write(bytes_)

    def new_home(self, nbytes: int, device: torch.device, lead: int = 0) -> Home:
        size = nbytes + CACHE_LINE + -(nbytes + CACHE_LINE) % mmap.PAGESIZE
        unused = self._unused[size]
        try:
            file, position = unused.pop() if unused else self._take(size)
        except OSError as error:
            raise cannot_offload(error, nbytes, self.directory, ANOTHER_FOLDER) from None
        home = FileHome(file, position + lead, nbytes)
        weakref.finalize(home, unused.append, (file, position)).atexit = False
        return home

    def free_bytes(self) -> int:
        unused = sum(size * len(homes) for size, homes in self._unused.items())
        return shutil.disk_usage(self.directory).free + unused

    def _take(self, size: int) -> tuple[SpillFile, int]:
        if self._newest is None or size > len(self._rest):
            file, length = nameless_file(self.directory), max(size, self._taken)
            os.ftruncate(file.descriptor, length)  # which takes no room, and lets it be mapped once
            self._newest, self._rest = file, range(length)
        position = self._rest.start
        self._newest.reserve(position, size)
        self._rest, self._taken = self._rest[size:], self._taken + size
        return self._newest, position
