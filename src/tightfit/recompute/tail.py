"""Spares a replay its last operators, if the next region has stored their result anyway.

A residual block ends in a batch norm, an addition and a ReLU. A replay would run all three only to
get back the norm's few statistics and the ReLU's result, which is the next block's input. Those
saved tensors are the region's *tail*. It keeps the statistics. In the backward the next region
comes first, and hands its input over. The replay then stops before the norm.
"""

from __future__ import annotations

import functools
import threading
import weakref

from torch import Tensor

from tightfit.core.torch_private.backward import after_this_backward, backward_number
from tightfit.core.versions import WeaklyVersioned
from tightfit.core.views import View, is_plain
from tightfit.storage.saved import Kept, Stored

MOST_STATISTICS = 3  # cuDNN's batch norm saves so many
_LARGEST_SHARE = 1 / 64  # of the result's bytes, for the statistics together


class Tail:
    def __init__(self, position: int, result: Tensor, statistics: dict[int, Tensor]):
        """The `result` has this `position` in the ledger, and the `statistics` their keys."""
        self._statistics = kept = list(map(Kept, _just_before(position, statistics, result)))
        self.start = position - len(kept)
        self._version, self._view = WeaklyVersioned(result), View.of(result)
        self._storage = weakref.ref(result.untyped_storage(), lambda _: kept.clear())
        self._handed_over: dict[int, Kept] = {}  # by backward

    def is_result(self, tensor: Tensor) -> bool:
        """Whether it has the result's memory and layout, with no change in place since."""
        is_alias = is_plain(tensor) and tensor.untyped_storage() is self._storage()
        return is_alias and self._view.describes(tensor) and self._version.is_intact()

    def hand_over(self, result: Kept) -> None:
        if (backward := backward_number()) != -1:
            self._handed_over[backward] = result
            after_this_backward(functools.partial(self._handed_over.pop, backward, None))

    def take(self) -> list[Kept]:
        """Its tensors in order, or none unless the result was handed over in this backward."""
        result = self._handed_over.pop(backward_number(), None)
        if result is None or result.has_changed():
            return []
        return [*self._statistics, result]


def _just_before(position: int, statistics: dict[int, Tensor], result: Tensor) -> list[Tensor]:
    """As many as were saved in a row before the result, and take next to no room beside it."""
    found: list[Tensor] = []
    room = result.nbytes * _LARGEST_SHARE
    while (tensor := statistics.get(position - len(found) - 1)) is not None and is_plain(tensor):
        room -= tensor.untyped_storage().nbytes()
        if room < 0:
            break
        found.insert(0, tensor)
    return found


class _LatestTail(threading.local):
    """The tail of the region that this thread ran last.

    An earlier region's is of no use: its result would be held until the backward got there.
    """

    tail: weakref.ref[Tail] | None = None


_latest = _LatestTail()


def offer_to_next_region(tail: Tail | None) -> None:
    _latest.tail = None if tail is None else weakref.ref(tail)


class Handover:
    """A region's duty to give one of its stored inputs to the tail that ends in it."""

    def __init__(self, tail: weakref.ref[Tail], stored: Kept):
        self._tail, self._stored = tail, stored

    @classmethod
    def of(cls, inputs: list[Stored]) -> Handover | None:
        if _latest.tail is None or (tail := _latest.tail()) is None:
            return None
        for stored in inputs:
            if type(stored) is Kept and tail.is_result(stored.tensor):
                return cls(_latest.tail, stored)
        return None

    def carry_out(self) -> None:
        if (tail := self._tail()) is not None:
            tail.hand_over(self._stored)
