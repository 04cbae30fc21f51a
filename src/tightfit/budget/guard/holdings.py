"""Tensors that are held for the backward, in a way that lets their memory go and come back.

A `Holding` stands for one storage, and a `Held` for each tensor that is a view of it. Its memory
goes only while no other tensor uses it, so nothing can write to it meanwhile, and that frees it at
once. The storage is emptied in place, which leaves each tensor its layout and its version.
"""

from __future__ import annotations

import operator
import weakref
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from tightfit.core.torch_private.tensors import detach_below_autograd, users_of
from tightfit.core.versions import Versioned
from tightfit.core.views import View, bytes_of
from tightfit.storage.balance import Amount
from tightfit.storage.files import Finish
from tightfit.storage.places import Parked
from tightfit.storage.saved import is_saved_as_output
from tightfit.storage.timeline import Span

if TYPE_CHECKING:
    from tightfit.budget.guard.guard import Guard

_is_saved = operator.attrgetter("is_saved")


class Rebuilder(Protocol):
    """What can make a holding's bytes again."""

    def price(self, room: int) -> float:
        """The seconds that dropping adds. Infinite if the rebuild may not fit in `room` bytes."""

    def drop(self) -> bool:
        """False if it finds that it cannot give the bytes after all."""

    def rebuild(self) -> None:
        """Calls the holding's `refill`."""


class Held(Versioned):
    """One tensor. Loading it does autograd's check for changes in place."""

    __slots__ = ("__weakref__", "_expects_a_version", "guard", "holding", "is_saved")

    def __init__(self, tensor: Tensor, is_saved: bool = False):
        """What autograd saves is held as autograd would, so a backward sees its new `.data`."""
        Versioned.__init__(self, tensor)
        self.is_saved, self._expects_a_version = is_saved, False
        self.holding: Holding | None = None
        self.guard: Guard | None = None  # that will give it a holding, should it need the room

    def expect_a_new_version(self) -> None:
        """Until `take_the_version`, a new version is no change."""
        self._expects_a_version = True

    def take_the_version(self) -> None:
        Versioned.__init__(self, self.tensor)
        self._expects_a_version = False

    def has_changed(self) -> bool:
        return not self._expects_a_version and Versioned.has_changed(self)

    def load(self) -> Tensor:
        if not self._expects_a_version:
            self.check()
        tensor = self.tensor  # from here on it is in use
        if self.holding is not None:
            return self.holding.guard.lend(self)
        if self.guard is not None:
            self.guard.was_read = True
        return tensor.detach() if self.is_saved else tensor


def as_saved(tensor: Tensor) -> Held:
    """An operator's own output is detached, or it would keep itself alive."""
    return Held(tensor.detach() if is_saved_as_output(tensor) else tensor, is_saved=True)


class Holding:
    __slots__ = (
        "__weakref__",
        "_absent",
        "_tensors",
        "arrive",
        "guard",
        "is_dropped",
        "is_extra",
        "is_saved",
        "later_gradients",
        "module",
        "nbytes",
        "number",
        "parked",
        "pins",
        "source",
        "span",
        "storage",
    )

    def __init__(self, guard: Guard, storage: torch.UntypedStorage, number: int):
        self._absent: Amount | None = None
        self.guard, self.storage, self.number = guard, storage, number
        self.nbytes, self.module = storage.nbytes(), guard.module
        self.later_gradients = guard.later_gradients  # so its rebuild has their room too
        self._tensors: list[weakref.ref[Held]] = []
        self.is_saved = False  # so the plain step holds it too
        self.is_extra = False  # only a tape holds it
        self.span: Span | None = None  # on a run's timeline, once it is saved
        self.source: Rebuilder | None = None
        self.parked: Parked | None = None
        self.arrive: Finish | None = None  # while its bytes are on their way back
        self.is_dropped = False
        self.pins: tuple[weakref.ref[Pin], ...] = ()  # rebuilds that count on it

    def add(self, held: Held, is_extra: bool) -> None:
        held.holding = self
        self._tensors.append(weakref.ref(held))
        if held.is_saved:
            self.is_saved, self.is_extra = True, False
        elif not self.is_saved:
            self.is_extra |= is_extra
        if self.is_extra or self._absent is not None:
            self._recount()

    @property
    def is_away(self) -> bool:
        return self.is_dropped or self.parked is not None

    def tensors(self) -> list[Held]:
        return [held for each in self._tensors if (held := each()) and held.holding is self]

    def any_view(self) -> Tensor:
        """A tensor on the storage. Making a new one takes longer than a small kernel does."""
        for reference in self._tensors:
            if (held := reference()) and held.tensor.untyped_storage() is self.storage:
                return held.tensor
        return bytes_of(self.storage)

    def has_changed(self) -> bool:
        return any(map(Held.has_changed, self.tensors()))

    def is_in_use(self) -> bool:
        """Whether anything else holds the storage, or one of our tensors."""
        tensors = self.tensors()
        originals = [weakref.ref(held.tensor) for held in tensors]
        for held in tensors:
            held.tensor = detach_below_autograd(held.tensor)
        is_shared = False
        for held, reference in zip(tensors, originals, strict=True):
            if (original := reference()) is not None:
                held.tensor, is_shared = original, True
            if held.tensor.untyped_storage() is not self.storage:  # it has been given new `.data`
                held.holding = None
        return is_shared or users_of(self.storage) != len(self.tensors())

    def may_be_dropped(self) -> bool:
        return not any(map(operator.call, self.pins)) and all(map(_is_saved, self.tensors()))

    def drop(self) -> None:
        self.is_dropped = True
        self._empty()

    def park(self) -> None:
        self.parked = self.guard.place.park(bytes_of(self.storage))
        self.guard.place.traffic.written += self.nbytes
        self._empty()

    def _empty(self) -> None:
        self.guard.gauge.before_emptying(self.storage)
        self.storage.resize_(0)
        self._recount()

    def start_unparking(self) -> None:
        assert self.parked is not None
        self.storage.resize_(self.nbytes)
        self.arrive = self.parked.fetch(bytes_of(self.storage))
        self.guard.place.traffic.read += self.nbytes
        self.parked = None
        self._recount()

    def finish_unparking(self) -> None:
        if self.arrive is not None:
            self.arrive()
            self.arrive = None

    def refill(self, memory: Tensor) -> None:
        """Takes the storage of a tensor that has been rebuilt."""
        for held in self.tensors():
            held.tensor.data = View.of(held.tensor).over(memory)
        self.guard.note_new_storage(self, memory.untyped_storage())
        self.is_dropped = False
        self._recount()

    def _recount(self) -> None:
        """Tells the guard how many more bytes the plain step would now hold."""
        if self.is_away:
            absent = self.nbytes if self.is_saved else 0
        else:
            absent = -self.nbytes if self.is_extra else 0
        if self._absent is not None or absent:
            timeline = self.guard.timeline
            if not timeline.own_depth:  # or else this stretch is no part of the plain step anyway
                timeline.mark()
            if self._absent is None:
                self._absent = timeline.absent.add(self, absent)
            else:
                timeline.absent.change(self._absent, absent)


class Pin:
    """While it lives, the holding is not dropped."""

    __slots__ = ("__weakref__", "_holding")

    def __init__(self, holding: Holding):
        holding.pins += (weakref.ref(self),)
        self._holding = holding

    def load(self) -> Tensor:
        return self._holding.guard.lend_memory(self._holding)
