"""Finds the plain step's memory from a tiled step, without ever holding that much.

A tiled step runs torch's own graph, so each deferred tensor lives as long as the tensor that the
plain step allocates in its place. The ledger writes those lifetimes into the profiler's trace,
and marks the tiles' own allocations, which the plain step does not make.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torch.profiler import record_function

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.profiler import Allocation, Range

_PREFIX = "tightfit.logits "


class TileLedger:
    """The ledger of an ordinary step, which writes nothing."""

    is_open = False

    def own(self) -> AbstractContextManager[None]:
        """The plain step does not make what is allocated within."""
        return nullcontext()

    def note_plain_allocation(self, owner: object, nbytes: int, device: torch.device) -> None:
        """The plain step allocates so many bytes now, and holds them for as long as `owner`."""

    def note_extra_allocation(self, owner: object, nbytes: int, device: torch.device) -> None:
        """Of what was allocated within `own`, so many bytes stay for as long as `owner`."""

    def note_plain_scratch(self, nbytes: int, device: torch.device) -> None:
        """The plain step holds so many more bytes for a moment."""

    def note_plain_owner(self, owner: object, logits: Tensor) -> None:
        """The plain step frees these real logits along with `owner`."""

    def park_if_short(self, logits: Tensor) -> Callable[[], Tensor] | None:
        """If there is no room for a second tensor of their size: what reads a copy of them back."""
        return None


class OpenLedger(TileLedger):
    is_open = True

    def __init__(self) -> None:
        self._numbers = itertools.count(1)

    def _write(self, *words: object) -> None:
        if self.is_open:
            name = _PREFIX + " ".join(map(str, words))
            with no_function_modes(), no_dispatch_modes(), record_function(name):
                pass

    @contextmanager
    def own(self) -> Iterator[None]:
        self._write("own", 1)
        try:
            yield
        finally:
            self._write("own", -1)

    def note_plain_allocation(self, owner: object, nbytes: int, device: torch.device) -> None:
        address = -next(self._numbers)
        self._write("block", address, nbytes, device)
        weakref.finalize(owner, self._write, "block", address, -nbytes, device)

    def note_plain_scratch(self, nbytes: int, device: torch.device) -> None:
        address = -next(self._numbers)
        for size in (nbytes, -nbytes):
            self._write("block", address, size, device)

    def note_plain_owner(self, owner: object, logits: Tensor) -> None:
        storage = logits.untyped_storage()
        block = storage.data_ptr(), -storage.nbytes(), logits.device
        weakref.finalize(owner, self._write, "block", *block)

    def plain_events(self, events: Iterable[Allocation | Range]) -> list[Allocation | Range]:
        """Closes the ledger, and rewrites the trace of its step into that of the plain step."""
        self.is_open = False
        plain: list[Allocation | Range] = []
        depth = 0
        for event in events:
            if isinstance(event, Allocation):
                if not (depth and event.size > 0):
                    plain.append(event)
            elif not event.name.startswith(_PREFIX):
                plain.append(event)
            elif (words := event.name.split()[1:])[0] == "own":
                depth += int(words[1])
            else:
                device = torch.device(words[3])
                plain.append(Allocation(event.time, device, int(words[1]), int(words[2])))
        return plain
