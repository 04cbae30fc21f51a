"""Rewinds tensors that a forward changes in place, such as running statistics.

Their memory is overwritten through aliases. Every reader then sees the old values, and version
counters end as they were, or a pending backward would raise.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightfit.core.restoring import Undos
from tightfit.core.torch_private.tensors import (
    base_of,
    copy_each,
    set_versions,
    version_of,
    versions_of,
)
from tightfit.core.views import (
    PLAIN_TYPES,
    bytes_of,
    inner_tensors,
    is_plain,
    is_sparse,
    parts_of,
    storage_id,
)
from tightfit.replay.backups import Backup

_SMALL = 1 << 16  # bytes up to which a copy costs less than finding out whether it is needed


@dataclass(slots=True)
class _Written:
    # Weak, for most tensors that a forward changes are its own temporaries.
    storage: weakref.ref[torch.UntypedStorage]
    tensor: weakref.ref[Tensor]
    before: Tensor | None


def storage_key(tensor: Tensor) -> int:
    """A tensor's `storage_id`, in fewer calls if it is plain."""
    try:
        return id(tensor.untyped_storage()) if type(tensor) in PLAIN_TYPES else storage_id(tensor)
    except RuntimeError:  # it has no storage
        return storage_id(tensor)


def _restorer(tensor: Tensor) -> Callable[[], object]:
    """The function that makes `tensor` refer again to the memory that it refers to now."""
    if inner := inner_tensors(tensor):
        return lambda: list(map(functools.partial(setattr, tensor), inner, inner.values()))
    if is_sparse(tensor) and tensor.layout is not torch.sparse_coo:  # these ignore new `.data`
        copy = tensor.detach().clone()
        return torch.no_grad()(lambda: tensor.resize_as_sparse_(copy).copy_(copy))
    return functools.partial(setattr, tensor, "data", tensor.data)


class Writes:
    """Memory that a replay may change, most of it with its earlier contents."""

    def __init__(self) -> None:
        self.copies_only_module_tensors = False
        self._buffers: dict[int, Tensor] = {}  # by the storage of each of their parts
        self._new_storages: list[torch.UntypedStorage] = []
        self._before: list[Backup] = []
        self._versions: list[int] = []  # of the buffers, at the start
        self._written: dict[int, _Written] = {}
        self._earlier_data: dict[int, tuple[Tensor, Callable[[], object]]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        if (self._buffers or self._written) and self.has_storage(storage_key(tensor)):
            return True
        return id(tensor) in self._earlier_data and is_sparse(tensor)

    def has_storage(self, key: int) -> bool:
        if key in self._written:
            return self._written[key].storage() is not None or key in self._buffers
        return key in self._buffers

    def is_copied_buffer(self, tensor: Tensor) -> bool:
        """Whether this is a small buffer or its view, and so is sure to be rewound."""
        return bool(self._buffers) and storage_key(tensor) in self._buffers

    def add_buffer(self, buffer: Tensor) -> bool:
        """Takes a small buffer whether or not it will change, since some kernels change one unseen.

        Returns whether it took it. `copy_new_buffers` must follow.
        """
        if buffer.requires_grad or buffer.is_inference():
            return False
        if is_plain(buffer):
            return self._add_part(buffer, of=buffer)
        parts = [] if is_sparse(buffer) else parts_of(buffer)
        return bool(parts) and all(self._add_part(part, of=buffer) for part in parts)

    def _add_part(self, part: Tensor, of: Tensor) -> bool:
        storage = part.untyped_storage()
        # A part of a larger storage is left out, or its neighbours would be rewound too.
        if not (part.nbytes == storage.nbytes() <= _SMALL and part.is_contiguous()):
            return False
        if not self.has_storage(id(storage)):
            self._buffers[id(storage)] = of
            self._new_storages.append(storage)
            self._versions.append(version_of(of))
        return True

    def copy_new_buffers(self) -> None:
        if self._new_storages:
            self._before.append(Backup(self._new_storages))
            self._new_storages = []

    def add(self, tensor: Tensor, belongs_to_a_module: Callable[[Tensor], bool]) -> None:
        """Notes a tensor that is about to change.

        A large one is copied only if it `belongs_to_a_module`. Without a copy, a replay starts
        from the newer contents, but still leaves them intact.
        """
        if tensor.is_inference():
            return
        parts = parts_of(tensor)
        for part in parts:
            if not self.has_storage(id(storage := part.untyped_storage())):
                is_small = storage.nbytes() <= _SMALL and not self.copies_only_module_tensors
                is_copied = is_small or belongs_to_a_module(tensor)
                self._add(storage, tensor, bytes_of(storage).clone() if is_copied else None)
        # Changing a sparse tensor or a wrapper in place may replace its parts.
        is_composed = parts and parts[0] is not tensor
        if is_composed and (
            is_sparse(tensor) or (inner_tensors(tensor) and belongs_to_a_module(tensor))
        ):
            self.add_new_data(tensor)

    def add_changed(self, tensor: Tensor) -> None:
        """Notes a tensor that has already changed unseen, too late for a copy."""
        for part in parts_of(tensor):
            self._add(part.untyped_storage(), tensor, None)

    def _add(self, storage: torch.UntypedStorage, tensor: Tensor, before: Tensor | None) -> None:
        owner = weakref.ref(base_of(tensor))
        self._written[id(storage)] = _Written(weakref.ref(storage), owner, before)

    def add_new_data(self, tensor: Tensor) -> None:
        """Notes that `tensor.data` is about to be assigned."""
        if id(tensor) not in self._earlier_data:
            self._earlier_data[id(tensor)] = tensor, _restorer(tensor)

    def forget_freed(self) -> None:
        self._written = {k: w for k, w in self._written.items() if w.storage() is not None}

    def rewind(self, undos: Undos) -> None:
        """First appends to `undos` what will restore the present contents and version counters."""
        if not (self._buffers or self._written or self._earlier_data):
            return
        storages = [storage for backup in self._before for storage in backup.storages]
        tensors = list(self._buffers.values())
        targets, sources = [], []
        for written in self._written.values():
            if (storage := written.storage()) is not None:
                storages.append(storage)
                if written.before is not None and len(written.before) == storage.nbytes():
                    targets.append(bytes_of(storage))
                    sources.append(written.before)
                if (tensor := written.tensor()) is not None:
                    tensors.append(tensor)
        tensors += [tensor for tensor, _ in self._earlier_data.values() if is_sparse(tensor)]
        undos.append(functools.partial(set_versions, tensors, versions_of(tensors)))
        undos += [_restorer(tensor) for tensor, _ in self._earlier_data.values()]
        undos.append(Backup(storages).restore)

        for backup in self._before:
            backup.restore()
        copy_each(targets, sources)
        # A region recorded within the replay must not take the earlier contents for the present.
        set_versions(list(self._buffers.values()), self._versions)
        for _, restore in self._earlier_data.values():
            restore()
