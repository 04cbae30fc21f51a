"""A bounded pool of pinned host memory, which is used again from step to step.

Torch's own allocator would round each tensor up to a power of two, and pin without limit.
"""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

LIMIT_VARIABLE = "TIGHTFIT_PINNED_GIB"
_DEFAULT_GIB = 8
_SLAB_BYTES = 1 << 24  # a power of two, so torch's allocator wastes nothing
_ALIGNMENT = 512


def limit_bytes() -> int:
    """For each device."""
    text = os.environ.get(LIMIT_VARIABLE, _DEFAULT_GIB)
    try:
        if (limit := int(float(text) * 2**30)) >= 0:
            return limit
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{LIMIT_VARIABLE} must be a number of GiB, 0 or more, not {text!r}")


@dataclass(eq=False)
class _Lease:
    """A slab in use. It goes back to the pool when no extent refers to this any more."""

    slab: Tensor
    used: int = 0


@dataclass(slots=True)
class Extent:
    memory: Tensor
    lease: _Lease


class PinnedPool:
    """Fills one slab after another. A tensor may span several.

    Memory is handed out again while copies from it may still be queued, so all copies to and from
    one pool must be on one stream.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slabs = 0
        self._vectors: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._vectors = weakref.WeakKeyDictionary()
        self._free: list[Tensor] = []
        self._filling: weakref.ref[_Lease] | None = None

    def take(self, size: int) -> list[Extent] | None:
        """Extents of `size` bytes in all, or None if that would pass the limit."""
        with self._lock:
            lease = None if self._filling is None else self._filling()
            spare_slabs = len(self._free) + max(self._room() // _SLAB_BYTES, 0)
            if size > spare_slabs * _SLAB_BYTES + (_SLAB_BYTES - lease.used if lease else 0):
                return None
            extents = []
            while size:
                if lease is None or lease.used == _SLAB_BYTES:
                    lease = self._new_lease()
                length = min(size, _SLAB_BYTES - lease.used)
                extents.append(Extent(lease.slab[lease.used : lease.used + length], lease))
                lease.used += length + -length % _ALIGNMENT
                size -= length
            return extents

    def take_vector(self, nbytes: int) -> Tensor | None:
        """A tensor of its own, for data that stays. None if that would pass the limit."""
        size = 1 << (nbytes - 1).bit_length()  # as torch's allocator rounds it
        with self._lock:
            if size > self._room():
                return None
            vector = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._vectors[vector.untyped_storage()] = size
            return vector

    def _room(self) -> int:
        return limit_bytes() - self._slabs * _SLAB_BYTES - sum(self._vectors.values())

    def _new_lease(self) -> _Lease:
        if not self._free:
            slab = torch.empty(_SLAB_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._free.append(slab)
            self._slabs += 1
        lease = _Lease(self._free.pop())
        weakref.finalize(lease, self._free.append, lease.slab)
        self._filling = weakref.ref(lease)
        return lease
