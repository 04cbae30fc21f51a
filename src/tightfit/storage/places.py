"""Where bytes wait when their device has no room for them: in host memory, or in a folder.

A saved tensor is *parked* there, and read back whole. An optimiser's state gets vectors that it
keeps, and that are ordinary CPU tensors, so `state_dict` and `torch.save` need no help.
"""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from tightfit.storage import system
from tightfit.storage.files import InFile, SpillFile, temporary_folder
from tightfit.storage.host import Transfer, pool_of
from tightfit.storage.pinned import LIMIT_VARIABLE, Extent

HOST = "host"
Arrival = Callable[[], Tensor]  # waits for a copy that is on its way
_ALIGNMENT = 64  # elements
_LEFT_TO_THE_HOST = 2**30  # bytes that parked tensors leave free, for loaders and the system


def offload_target(offload: object) -> str | Path:
    """`HOST`, or the absolute path of a directory."""
    if not isinstance(offload, (str, os.PathLike)):
        raise TypeError(f"offload takes {HOST!r} or a directory, not {offload!r}")
    if offload == "cpu":
        raise ValueError(f"for host memory use offload={HOST!r}; for a directory, './cpu'")
    return HOST if offload == HOST else Path(offload).expanduser().absolute()


class Parked(Protocol):
    def read_into(self, bytes_: Tensor) -> None: ...


class Place:
    """`fetch` and `store` take contiguous vectors that lie within what `allocate` returned."""

    def park(self, bytes_: Tensor) -> Parked:
        """The caller may free the bytes at once."""
        raise NotImplementedError

    def allocate(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """A vector with as many elements as each weight."""
        raise NotImplementedError

    def holds(self, tensor: Tensor) -> bool:
        raise NotImplementedError

    def fetch(self, away: Tensor, device: torch.device) -> Arrival:
        raise NotImplementedError

    def store(self, away: Tensor, values: Tensor) -> None:
        raise NotImplementedError

    def end_batch(self) -> None:
        """Lets go of the device's copies of the batch before this one."""

    def end_step(self) -> None:
        """Returns once all that was stored has arrived."""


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
        self._copy(bytes_, is_upload=False)

    def read_into(self, bytes_: Tensor) -> None:
        self._copy(bytes_, is_upload=True)

    def _copy(self, bytes_: Tensor, is_upload: bool) -> None:
        Transfer(bytes_, [extent.memory for extent in self._extents], is_upload).finish()


class _InPageableMemory:
    """It pins nothing, but the host waits for each copy."""

    def __init__(self, bytes_: Tensor):
        self._host = bytes_.cpu()

    def read_into(self, bytes_: Tensor) -> None:
        bytes_.copy_(self._host)


def park_unpinned(bytes_: Tensor) -> Parked:
    """In host memory while that has room, and then on disk. A CPU's own bytes go to disk."""
    if _host_has_room_for(bytes_):
        return _InPageableMemory(bytes_)
    return InFile(bytes_, temporary_folder(), way_out="set TMPDIR to a directory with room")


def _host_has_room_for(bytes_: Tensor) -> bool:
    return not bytes_.is_cpu and bytes_.numel() + _LEFT_TO_THE_HOST <= system.free_bytes()


class HostMemory(Place):
    """Pinned memory, with copies on the side stream while the device updates another piece."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._leaving: list[Transfer] = []
        self._leaving_earlier: list[Transfer] = []

    def park(self, bytes_: Tensor) -> Parked:
        if _host_has_room_for(bytes_) and (extents := pool_of(bytes_.device).take(bytes_.numel())):
            return _InExtents(bytes_, extents)
        return park_unpinned(bytes_)

    def allocate(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        vectors = []
        for weight in weights:
            if (vector := pool_of(weight.device).take_vector(weight.numel(), dtype)) is None:
                warn_of_a_full_pool()
                vector = torch.empty(weight.numel(), dtype=dtype, device="cpu")
            self._storages.add(vector.untyped_storage())
            vectors.append(vector)
        return vectors

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages

    def fetch(self, away: Tensor, device: torch.device) -> Arrival:
        bytes_ = torch.empty(away.nbytes, dtype=torch.uint8, device=device)
        transfer = Transfer(bytes_, [away.view(torch.uint8)], is_upload=True)
        return lambda: transfer.finish().view(away.dtype)

    def store(self, away: Tensor, values: Tensor) -> None:
        if values.is_cpu:
            away.copy_(values)
        else:
            pinned = [away.view(torch.uint8)]
            self._leaving.append(Transfer(values.view(torch.uint8), pinned, is_upload=False))

    def end_batch(self) -> None:
        self._leaving_earlier, self._leaving = self._leaving, []

    def end_step(self) -> None:
        transfers = self._leaving_earlier + self._leaving
        for device in {transfer.finish().device for transfer in transfers}:
            torch.accelerator.current_stream(device).synchronize()
        self._leaving_earlier, self._leaving = [], []


class Folder(Place):
    """Nameless files, which the state's tensors map into memory.

    An update goes through the file and not the mapping. So the state is no part of the process's
    resident memory, and a disk that fails gives an error instead of killing the process.
    """

    def __init__(self, directory: Path):
        self.directory = directory
        self._files: weakref.WeakKeyDictionary[torch.UntypedStorage, SpillFile]
        self._files = weakref.WeakKeyDictionary()

    @functools.cached_property
    def _reader(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "tightfit.prefetch")

    def park(self, bytes_: Tensor) -> Parked:
        return InFile(bytes_, self.directory, way_out="offload to another directory")

    def allocate(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        counts = [weight.numel() for weight in weights]
        starts = [0, *itertools.accumulate(count + -count % _ALIGNMENT for count in counts)]
        size = starts[-1] * dtype.itemsize
        self.directory.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=self.directory, prefix="tightfit-state-")
        try:
            file = SpillFile(open(descriptor, "r+b", buffering=0))  # noqa: SIM115, PTH123
            zeros = torch.zeros(min(size, 1 << 16), dtype=torch.uint8, device="cpu")
            file.write(zeros[:1], size - 1)
            whole = torch.from_file(name, shared=True, size=starts[-1], dtype=dtype, device="cpu")
        finally:
            Path(name).unlink()
        for position in range(0, size, len(zeros)):  # takes the room now, before any update
            file.write(zeros[: size - position], position)
        self._files[whole.untyped_storage()] = file
        return [whole[start : start + count] for start, count in zip(starts, counts, strict=False)]

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._files

    def _locate(self, away: Tensor) -> tuple[SpillFile, int]:
        return self._files[away.untyped_storage()], int(away.storage_offset()) * away.itemsize

    def fetch(self, away: Tensor, device: torch.device) -> Arrival:
        file, position = self._locate(away)
        # The thread takes its reference out of the list. So once it has finished it holds none,
        # and the memory is freed here, where the meter sees it.
        bytes_ = torch.empty(away.nbytes, dtype=torch.uint8, device="cpu")
        lent = [bytes_]
        reading = self._reader.submit(lambda: file.read_into(lent.pop(), position))

        def arrival() -> Tensor:
            reading.result()
            return bytes_.view(away.dtype).to(device)

        return arrival

    def store(self, away: Tensor, values: Tensor) -> None:
        file, position = self._locate(away)
        file.write(values.cpu().view(torch.uint8), position)
