"""What stands in the graph for the saved tensors that a region has dropped."""

from __future__ import annotations

import threading
import weakref
from operator import call
from typing import Protocol

from torch import Tensor

from tightfit.core.torch_private.backward import backward_keeps_graph, backward_number
from tightfit.storage.saved import Stored


class _Region(Protocol):
    slots: list[weakref.ref[Slot]]

    def recompute(self) -> None: ...


def current_reader() -> int:
    """The running backward's number, or a negative one for this thread if none is running."""
    number = backward_number()
    return -threading.get_ident() if number == -1 else number


class Slot(dict[int, Stored]):
    """One saved tensor for each reader, since several threads may run backwards.

    Slots alone keep their region alive.
    """

    __slots__ = ("__weakref__", "region")
    region: _Region

    def load(self) -> Tensor:
        if (stored := self.get(reader := backward_number())) is None:
            reader = current_reader()
            if reader not in self:
                self.region.recompute()
            stored = self[reader]
        tensor = stored.load()
        if reader < 0:  # no backward will end and empty the other slots
            empty(self.region.slots, reader)
        elif backward_keeps_graph():  # otherwise autograd frees the slot in a moment
            del self[reader]
        return tensor


def empty(slots: list[weakref.ref[Slot]], reader: int) -> None:
    for slot in filter(None, map(call, slots)):  # those that are alive and hold anything
        slot.pop(reader, None)
