"""Rewinds tensors that a forward changes in place, such as running statistics.

The work is done on storages. Every alias then sees the old values, and no version counter moves,
which would make a pending backward raise.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from tightfit.memory.views import is_plain
from tightfit.torch_private import base_of, no_dispatch_modes, set_versions, version_of

SMALL = 1 << 16  # bytes up to which a copy costs less than finding out whether it is needed


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclass(slots=True)
class _Record:
    # Weak, for most tensors that a forward changes are its own temporaries.
    storage: weakref.ref[torch.UntypedStorage]
    tensor: weakref.ref[Tensor]
    before: Tensor | None


class Writes:
    """Storages that a replay may change, most of them with their earlier contents."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._earlier_data: dict[int, tuple[Tensor, Tensor]] = {}

    def _record_of(self, tensor: Tensor) -> _Record | None:
        if not self._records or not is_plain(tensor):
            return None
        record = self._records.get(id(tensor.untyped_storage()))
        return record if record is not None and record.storage() is not None else None

    def __contains__(self, tensor: Tensor) -> bool:
        return self._record_of(tensor) is not None

    def add(self, tensor: Tensor, copy_if_large: bool) -> None:
        """Without a copy, a replay starts from the newer contents, but still leaves them intact."""
        if tensor in self or not is_plain(tensor) or tensor.is_inference():
            return
        storage, before = tensor.untyped_storage(), None
        if copy_if_large or storage.nbytes() <= SMALL:
            with no_dispatch_modes():
                before = _bytes_of(storage).clone()
        record = _Record(weakref.ref(storage), weakref.ref(base_of(tensor)), before)
        self._records[id(storage)] = record

    def add_new_data(self, tensor: Tensor) -> None:
        """Notes that `tensor.data` is about to be assigned."""
        self._earlier_data.setdefault(id(tensor), (tensor, tensor.data))

    def forget_freed(self) -> None:
        self._records = {k: r for k, r in self._records.items() if r.storage() is not None}

    def _alive(self) -> Iterator[tuple[_Record, Tensor]]:
        for record in self._records.values():
            storage = record.storage()
            if storage is not None:
                yield record, _bytes_of(storage)

    def rewind(self) -> None:
        for tensor, data in self._earlier_data.values():
            tensor.data = data
        for record, bytes_ in self._alive():
            if record.before is not None:
                bytes_[: len(record.before)].copy_(record.before[: len(bytes_)])

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Puts contents and version counters back to what they are now."""
        with no_dispatch_modes():
            contents = [(bytes_, bytes_.clone()) for _, bytes_ in self._alive()]
        data = [(tensor, tensor.data) for tensor, _ in self._earlier_data.values()]
        tensors = [t for record in self._records.values() if (t := record.tensor()) is not None]
        versions = [version_of(tensor) for tensor in tensors]
        try:
            yield
        finally:
            with no_dispatch_modes():
                for bytes_, current in contents:
                    bytes_.copy_(current)
            for tensor, current in data:
                tensor.data = current
            set_versions(tensors, versions)
