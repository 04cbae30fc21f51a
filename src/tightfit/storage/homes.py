"""A *home* is a stretch of bytes, in host memory or in a file, that is read and written often."""

from __future__ import annotations

import errno
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tightfit.storage.files import Finish, SpillFile, has_arrived
from tightfit.storage.host import Transfer, wait_for_transfers
from tightfit.storage.mappings import Mapping, is_unwritten, map_whole


@dataclass
class Traffic:
    """In bytes, from a place and to it."""

    read: int = 0
    written: int = 0


class Home:
    """`bytes_` is a vector on the device, and `start` is its position within the home."""

    is_writable = True
    _storage: weakref.ref[torch.UntypedStorage] | None = None

    def fetch(self, start: int, bytes_: Tensor) -> Finish:
        raise NotImplementedError

    def store(self, start: int, bytes_: Tensor) -> Finish:
        raise NotImplementedError

    def expect_a_fetch(self, start: int, nbytes: int) -> None:
        """Starts what can be done with no memory on the device."""

    def storage(self) -> torch.UntypedStorage:
        """Its bytes as the CPU's memory, once all copies have arrived."""
        storage = None if self._storage is None else self._storage()
        if storage is None:
            storage = self._new_storage()
            vars(storage)["home"] = self  # so that its room is not used again meanwhile
            self._storage = weakref.ref(storage)
        return storage

    def _new_storage(self) -> torch.UntypedStorage:
        raise NotImplementedError


class HostHome(Home):
    def __init__(self, memory: Tensor, device: torch.device):
        self._memory, self._device = memory, device

    def fetch(self, start: int, bytes_: Tensor) -> Finish:
        return _copy(bytes_, self._memory[start : start + bytes_.numel()], is_upload=True)

    def store(self, start: int, bytes_: Tensor) -> Finish:
        return _copy(bytes_, self._memory[start : start + bytes_.numel()], is_upload=False)

    def storage(self) -> torch.UntypedStorage:
        if self._device.type != "cpu":
            wait_for_transfers(self._device)
        return super().storage()

    def _new_storage(self) -> torch.UntypedStorage:
        return self._memory.untyped_storage()[:]  # type: ignore[no-any-return]


def _copy(bytes_: Tensor, on_host: Tensor, is_upload: bool) -> Finish:
    if not bytes_.is_cpu:
        return Transfer(bytes_, [on_host], is_upload).finish
    target, source = (bytes_, on_host) if is_upload else (on_host, bytes_)
    target.copy_(source)
    return has_arrived


class FileHome(Home):
    def __init__(self, file: SpillFile, position: int, nbytes: int):
        self._file, self._position, self.nbytes = file, position, nbytes

    def fetch(self, start: int, bytes_: Tensor) -> Finish:
        if bytes_.is_cpu:
            self._file.read_into(bytes_, self._position + start)
            return has_arrived
        self.fetch(start, pinned := _pinned_like(bytes_))
        return Transfer(bytes_, [pinned], is_upload=True).finish

    def store(self, start: int, bytes_: Tensor) -> Finish:
        if bytes_.is_cpu:
            self._file.write(bytes_, self._position + start)
            return has_arrived
        pinned = _pinned_like(bytes_)
        transfer = Transfer(bytes_, [pinned], is_upload=False)

        def finish() -> None:
            transfer.wait_on_the_host()
            self.store(start, pinned)

        return finish

    def expect_a_fetch(self, start: int, nbytes: int) -> None:
        self._file.read_ahead(self._position + start, nbytes)

    def _new_storage(self) -> torch.UntypedStorage:
        if (mapping := _mappings.get(self._file)) is None:
            mapping = _mappings[self._file] = map_whole(self._file.descriptor)
        return torch.frombuffer(
            mapping, dtype=torch.uint8, count=self.nbytes, offset=self._position
        ).untyped_storage()


_mappings: weakref.WeakValueDictionary[SpillFile, mmap.mmap] = weakref.WeakValueDictionary()


def _pinned_like(bytes_: Tensor) -> Tensor:
    """Torch's allocator hands it out again only when its copies have ended."""
    return torch.empty(bytes_.numel(), dtype=torch.uint8, device="cpu", pin_memory=True)


class SourceHome(FileHome):
    """Part of a file of the user's, such as a pretrained model's. It is only ever read."""

    is_writable = False

    def __init__(self, file: SpillFile, position: int, nbytes: int, path: str):
        super().__init__(file, position, nbytes)
        self._path, self._changed_at = path, os.fstat(file.descriptor).st_mtime_ns

    def fetch(self, start: int, bytes_: Tensor) -> Finish:
        if os.fstat(self._file.descriptor).st_mtime_ns != self._changed_at:
            raise OSError(
                errno.ESTALE,
                f"{self._path} has been written to, but offload still reads the model's weights "
                "from it. Write to another file",
            )
        return super().fetch(start, bytes_)


_sources: weakref.WeakValueDictionary[tuple[str, int], SpillFile] = weakref.WeakValueDictionary()


def home_behind(
    storage: torch.UntypedStorage, mappings: Callable[[], Sequence[Mapping]]
) -> FileHome | None:
    """The file that holds a storage's bytes, if it was loaded by mapping that."""
    if isinstance(home := vars(storage).get("home"), FileHome):
        return home
    if storage.device.type != "cpu" or storage.resizable():  # torch has allocated it
        return None
    addresses = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    for mapping in mappings():
        is_within = addresses[0] in mapping.addresses and addresses[-1] in mapping.addresses
        if is_within and is_unwritten(addresses) and (file := _open(mapping)) is not None:
            position = mapping.position + addresses.start - mapping.addresses.start
            return SourceHome(file, position, len(addresses), mapping.path)
    return None


def _open(mapping: Mapping) -> SpillFile | None:
    """None if the file has been removed or replaced."""
    key = mapping.path, mapping.inode
    if (file := _sources.get(key)) is None:
        try:
            file = SpillFile(Path(mapping.path).open("rb", buffering=0))  # noqa: SIM115
        except OSError:
            return None
        if os.fstat(file.descriptor).st_ino != mapping.inode:
            return None
        _sources[key] = file
    return file
