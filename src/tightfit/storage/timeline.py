"""What a device holds over time: each storage with its role, its lifetime and its readers.

Time is cut into stretches, and a *moment* is the number of one. The spans say what the bytes are
for. Kernels also take scratch that nobody sees them take, so how many bytes there were is asked of
the allocator. A `TracedTimeline` does that once a step has ended, and a `LiveTimeline` as it runs.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tightfit.core.torch_private.subclasses import storage_of
from tightfit.core.views import is_paged, parts_of
from tightfit.storage.gauge import allocated


class Role(enum.Enum):
    WEIGHT = enum.auto()  # or a buffer
    GRADIENT = enum.auto()
    STATE = enum.auto()  # of an optimiser
    INPUT = enum.auto()  # such as the batch
    ACTIVATION = enum.auto()
    SCRATCH = enum.auto()  # such as autocast's copy of a weight, or an optimiser's temporary


class Fate(enum.Enum):
    """How a storage spends the time until it is read."""

    KEPT = enum.auto()
    RECOMPUTED = enum.auto()
    PARKED = enum.auto()


@dataclass(eq=False, kw_only=True)
class Reader:
    """A tensor that autograd has saved, with the moments at which it loads and releases that."""

    loaded: int | None = None
    released: int | None = None


@dataclass(eq=False, kw_only=True, slots=True)
class Span:
    """One storage, from the moment at which it is `made` until that at which it is `freed`."""

    role: Role
    nbytes: int
    made: int
    freed: int | None = None  # None for as long as it lasts
    module: str = ""
    fate: Fate = Fate.KEPT
    readers: Sequence[Reader] = ()


class Timeline:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.now = 0
        self._by_storage: dict[Role, dict[weakref.ref[torch.UntypedStorage], Span]] = {}

    def mark(self) -> int:
        """Begins the next stretch, and returns its moment."""
        self.now += 1
        return self.now

    def add(self, role: Role, nbytes: int, module: str = "", fate: Fate = Fate.KEPT) -> Span:
        span = Span(role=role, nbytes=nbytes, made=self.now, module=module, fate=fate)
        self.spans.append(span)
        return span

    def hold(self, role: Role, tensors: Iterable[Tensor], device: torch.device | None) -> None:
        """From now on, the storages with this role are those of these tensors on `device`."""
        earlier, spans = self._by_storage.get(role, {}), {}
        for storage, fate in _storages(tensors, device).items():
            key = weakref.ref(storage)
            if key in earlier:
                spans[key] = earlier.pop(key)
            else:
                spans[key] = self.add(role, _size_of(storage), fate=fate)
        for span in earlier.values():
            span.freed = self.now
        self._by_storage[role] = spans

    def has_lost_any(self, role: Role) -> bool:
        """Whether a storage that `hold` was last given has been freed since."""
        return any(storage() is None for storage in self._by_storage.get(role, ()))

    def held(self, role: Role) -> list[Span]:
        return [span for span in self.spans if span.role is role and span.freed is None]

    def bytes_of(self, role: Role, fate: Fate | None = None) -> int:
        """That are held now."""
        return sum(span.nbytes for span in self.held(role) if fate in (None, span.fate))

    def bytes_over_time(self, spans: Iterable[Span]) -> NDArray[np.int64]:
        """What these spans hold in each stretch."""
        changes = np.zeros(self.now + 2, dtype=np.int64)
        for span in spans:
            changes[span.made] += span.nbytes
            changes[-1 if span.freed is None else span.freed] -= span.nbytes
        return changes.cumsum()[:-1]

    @property
    def peak(self) -> int:
        """The most bytes in any stretch. With no allocator to ask, they are the spans'."""
        return int(self.bytes_over_time(self.spans).max())


def bytes_on(device: torch.device | None, tensors: Iterable[Tensor]) -> int:
    """Each storage counts once and whole, even while it is paged out. None is for all devices."""
    return sum(map(_size_of, _storages(tensors, device)))


def storages_on(device: torch.device, tensors: Iterable[Tensor]) -> set[torch.UntypedStorage]:
    """Those that have memory, which a paged tensor's has not."""
    return {storage for storage, fate in _storages(tensors, device).items() if fate is Fate.KEPT}


def _size_of(storage: torch.UntypedStorage) -> int:
    return allocated(storage.nbytes(), storage.device)


def _storages(
    tensors: Iterable[Tensor], device: torch.device | None
) -> dict[torch.UntypedStorage, Fate]:
    found = {}
    for tensor in tensors:
        fate = Fate.PARKED if is_paged(tensor) else Fate.KEPT
        for part in [tensor] if fate is Fate.PARKED else parts_of(tensor):
            if device is None or part.device == device:
                found[storage_of(part)] = fate
    return found
