"""Stores tensors away from their device: in host memory, or in files."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tightfit.core.torch_private.backward import backward_number
from tightfit.core.torch_private.tensors import base_of, version_of
from tightfit.core.versions import WeaklyVersioned
from tightfit.core.views import View, byte_range, bytes_of, is_plain, is_weight, storage_bytes
from tightfit.storage.host import CopyGroup, InPinnedMemory, current_group, pool_of
from tightfit.storage.places import HOST as HOST
from tightfit.storage.places import Folder, Parked, park_unpinned, warn_of_a_full_pool
from tightfit.storage.places import offload_target as offload_target
from tightfit.storage.saved import Store, Stored

UNPINNED = "unpinned"  # for planning, which stores too much to pin it
_SMALL_VIEW = 8  # a view of under 1/8 of its storage, such as a batch of a data set, goes alone


@dataclass(slots=True)
class _Away:
    parked: Parked
    size: int
    device: torch.device

    def load(self) -> Tensor:
        bytes_ = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        self.parked.fetch(bytes_)()
        return bytes_


def _send(bytes_: Tensor, source: Tensor, target: str | Path) -> Stored:
    if target == HOST:
        if (extents := pool_of(bytes_.device).take(bytes_.numel())) is not None:
            return InPinnedMemory(bytes_, source, extents)
        warn_of_a_full_pool()
    parked = Folder(target).park(bytes_) if isinstance(target, Path) else park_unpinned(bytes_)
    return _Away(parked, bytes_.numel(), bytes_.device)


class _StorageCopy:
    """One copy of a storage, shared by all its views both while it is away and once it is back."""

    def __init__(self, tensor: Tensor, target: str | Path):
        storage, self.part = tensor.untyped_storage(), byte_range(tensor)
        if len(self.part) * _SMALL_VIEW >= storage.nbytes():
            self.part = range(storage.nbytes())
        self._source, self._version = weakref.ref(storage), version_of(tensor)
        self._base, self._view = weakref.ref(base_of(tensor)), View.of(tensor)
        self.away = _send(storage_bytes(tensor, self.part), tensor, target)
        self._loaded: weakref.ref[torch.UntypedStorage] | None = None

    def covers(self, tensor: Tensor) -> bool:
        """Another base has its own version, and NumPy may have filled another part since."""
        storage, part = tensor.untyped_storage(), byte_range(tensor)
        return (
            self._source() is storage
            and self._base() is base_of(tensor)
            and (storage.resizable() or self._view.describes(tensor))
            and self._version == version_of(tensor)
            and self.part.start <= part.start
            and part.stop <= self.part.stop
        )

    def load(self) -> Tensor:
        storage = None if self._loaded is None else self._loaded()
        if storage is not None:
            return bytes_of(storage)
        bytes_ = self.away.load()
        self._loaded = weakref.ref(bytes_.untyped_storage())
        return bytes_


@dataclass(slots=True)
class _Offloaded:
    copy: _StorageCopy
    view: View
    guard: WeaklyVersioned
    group: CopyGroup | None

    def load(self) -> Tensor:
        self.guard.check()
        tensor = self.view.over(self.copy.load())
        if self.group is not None and backward_number() != -1:
            self.group.prefetch_previous()
        return tensor


def is_offloaded(stored: Stored) -> bool:
    return type(stored) is _Offloaded


_copies: weakref.WeakValueDictionary[tuple[int, str | Path], _StorageCopy]
_copies = weakref.WeakValueDictionary()


def offload(target: str | Path, tensor: Tensor, beneath: Store) -> Stored:
    """A saver that moves everything except weights to `HOST`, `UNPINNED` or a directory."""
    at_home = tensor.is_cpu and target == HOST
    if at_home or not is_plain(tensor) or is_weight(tensor) or tensor.numel() == 0:
        return beneath(tensor)
    group = current_group(tensor.device) if target == HOST else None
    key = id(tensor.untyped_storage()), target
    copy = _copies.get(key)
    if copy is None or not copy.covers(tensor):
        copy = _copies[key] = _StorageCopy(tensor, target)
    if group is not None and isinstance(copy.away, InPinnedMemory):
        group.copies.add(copy.away)
    return _Offloaded(copy, View.of(tensor, copy.part.start), WeaklyVersioned(tensor), group)
