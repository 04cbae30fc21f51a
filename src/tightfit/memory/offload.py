"""Stores tensors away from their device: in pinned host memory, or in files."""

from __future__ import annotations

import ctypes
import functools
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tightfit.memory.saved import ChangeGuard, Store, Stored
from tightfit.memory.views import View, byte_range, bytes_of, is_plain, is_weight, storage_bytes
from tightfit.torch_private import version_of

HOST = "host"
_COPIES_PER_FILE = 32  # few open files, yet disk space comes back while steps overlap
_SMALL_VIEW = 8  # a view of under 1/8 of its storage, such as a batch of a data set, goes alone


class _InHostMemory:
    """Copied on a stream of its own, so that the forward goes on meanwhile."""

    def __init__(self, bytes_: Tensor):
        self._device = bytes_.device
        self._host = torch.empty(bytes_.shape, dtype=torch.uint8, device="cpu", pin_memory=True)
        stream = _copy_stream(self._device)
        stream.wait_stream(torch.accelerator.current_stream(self._device))
        with stream:
            self._host.copy_(bytes_, non_blocking=True)
        bytes_.record_stream(stream)  # the allocator must not reuse the source before the copy ends
        self._copied = stream.record_event()

    def load(self) -> Tensor:
        torch.accelerator.current_stream(self._device).wait_event(self._copied)
        return self._host.to(self._device, non_blocking=True)


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class _SpillFile:
    """A file with no name, so that the system frees it however the process ends."""

    def __init__(self, directory: Path):
        directory.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self.copies = 0

    def append(self, bytes_: Tensor) -> int:
        with self._lock:
            position, rest = self._file.seek(0, 2), _memory_of(bytes_)
            self.copies += 1
            while rest:
                rest = rest[self._file.write(rest) :]
        return position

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


_newest_files: weakref.WeakValueDictionary[Path, _SpillFile] = weakref.WeakValueDictionary()


class _InFile:
    def __init__(self, bytes_: Tensor, directory: Path):
        self._device, self._size = bytes_.device, bytes_.numel()
        try:
            file = _newest_files.get(directory)
            if file is None or file.copies >= _COPIES_PER_FILE:
                file = _newest_files[directory] = _SpillFile(directory)
            self._file, self._position = file, file.append(bytes_.cpu())
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot offload {self._size:,} bytes to {directory}: {error.strerror}. "
                "Free some space there, or offload to another directory",
            ) from None

    def load(self) -> Tensor:
        bytes_ = torch.empty(self._size, dtype=torch.uint8, device="cpu")
        self._file.read_into(bytes_, self._position)
        return bytes_.to(self._device)


class _StorageCopy:
    """One copy of a storage, shared by all its views both while it is away and once it is back."""

    def __init__(self, tensor: Tensor, target: str | Path):
        storage, self.part = tensor.untyped_storage(), byte_range(tensor)
        if len(self.part) * _SMALL_VIEW >= storage.nbytes():
            self.part = range(storage.nbytes())
        self._source, self._version = weakref.ref(storage), version_of(tensor)
        bytes_ = storage_bytes(tensor, self.part)
        self._away = _InHostMemory(bytes_) if target == HOST else _InFile(bytes_, Path(target))
        self._loaded: weakref.ref[torch.UntypedStorage] | None = None

    def covers(self, tensor: Tensor) -> bool:
        part = byte_range(tensor)
        return (
            self._source() is tensor.untyped_storage()
            and self._version == version_of(tensor)
            and self.part.start <= part.start
            and part.stop <= self.part.stop
        )

    def load(self) -> Tensor:
        storage = None if self._loaded is None else self._loaded()
        if storage is not None:
            return bytes_of(storage)
        bytes_ = self._away.load()
        self._loaded = weakref.ref(bytes_.untyped_storage())
        return bytes_


@dataclass(slots=True)
class _Offloaded:
    copy: _StorageCopy
    view: View
    guard: ChangeGuard

    def load(self) -> Tensor:
        self.guard.check()
        return self.view.over(self.copy.load())


_copies: weakref.WeakValueDictionary[tuple[int, str | Path], _StorageCopy]
_copies = weakref.WeakValueDictionary()


def offload(target: str | Path, tensor: Tensor, beneath: Store) -> Stored:
    """A stage that moves tensors to `HOST` or to a directory. Weights stay where they are."""
    at_home = target == HOST and tensor.is_cpu
    if at_home or not is_plain(tensor) or is_weight(tensor) or tensor.numel() == 0:
        return beneath(tensor)
    key = id(tensor.untyped_storage()), target
    copy = _copies.get(key)
    if copy is None or not copy.covers(tensor):
        copy = _copies[key] = _StorageCopy(tensor, target)
    return _Offloaded(copy, View.of(tensor, copy.part.start), ChangeGuard(tensor))
