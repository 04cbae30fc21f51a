"""What the guard asks of a saved storage that a tape can make again: its price, and to do so."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection

from tightfit.budget.guard.holdings import Holding
from tightfit.budget.runtime.values import Call, Value, rebuild, unobserved
from tightfit.replay.fingerprint import checksum_of_storage, sample_of_storage

_MOST_DROPS = 3  # of one tensor, after which it is parked, so that no chain is rebuilt on and on
_MOST_CALLS = 256  # in one rebuild
# Shares of the room for a rebuild.
_ONE_CALL = 1 / 3  # for one operator's tensors
_ONE_CHAIN = 2 / 3  # for all that it brings back


class _Chain:
    """Dropped tensors that one rebuild brings back together, such as a residual stream.

    All the tensors that the rebuild starts from share it, since dropping any of them adds to it.
    """

    __slots__ = ("nbytes", "numbers")

    def __init__(self) -> None:
        self.numbers: set[int] = set()  # of their holdings
        self.nbytes = 0


class Rebuildable:
    __slots__ = (
        "_added",
        "_calls",
        "_drops",
        "_holding",
        "_sample",
        "_sources",
        "_value",
        "behind",
    )

    def __init__(self, value: Value, holding: Holding):
        self._value, self._holding = value, weakref.ref(holding)
        self._drops = 0
        # One that is then written through `.data` is parked, since its rebuild would be an error.
        is_sampled = value.is_checked and holding.guard.gauge.device.type == "cpu"
        self._sample = sample_of_storage(holding.storage) if is_sampled else None
        self.behind = _Chain()  # the largest that starts from it, and so would grow with its drop
        # As of the last `price`: what a rebuild would run, add to that chain, and start from.
        self._calls: Collection[Call] = ()
        self._added: dict[int, int] = {}  # bytes, by the number of the holding
        self._sources: Collection[Rebuildable] = ()

    def price(self, room: int) -> float:
        """An operator that must run again anyway, for another tensor, adds nothing."""
        holding = self._holding()
        if holding is None or self._drops >= _MOST_DROPS:
            return math.inf
        calls = set[Call]()
        sources: list[Rebuildable] = []
        added, in_the_chain = {holding.number: holding.nbytes}, self.behind.numbers
        seconds, most_touched = 0.0, _ONE_CALL * room
        dearest: Call | None = None
        values, seen = [self._value], {self._value}
        for made in values:  # which grows
            if type(call := made.source) is not Call or call in calls:
                continue
            if call.touched_bytes > most_touched or len(calls) > _MOST_CALLS:
                return math.inf
            calls.add(call)
            if not call.is_due:
                seconds += call.seconds
                if dearest is None or call.seconds > dearest.seconds:
                    dearest = call
            for value in call.inputs:
                if value in seen:
                    continue
                seen.add(value)
                if value.memory is not None and value.memory.has_changed():
                    return math.inf
                if value.holding is None or (saved := value.holding()) is None:
                    values.append(value)
                elif saved.is_dropped:
                    if saved.number not in in_the_chain:  # or so is all that it is made from
                        added[saved.number] = saved.nbytes
                        values.append(value)
                elif type(saved.source) is Rebuildable:
                    sources.append(saved.source)
        if self.behind.nbytes + sum(added.values()) > _ONE_CHAIN * room:
            return math.inf
        if dearest is not None and self._holding not in dearest.dearest_for:
            dearest.dearest_for += (self._holding,)
        self._calls, self._added, self._sources = calls, added, sources
        return seconds

    def drop(self) -> bool:
        holding = self._holding()
        assert holding is not None
        if holding.has_changed():
            return False
        if self._sample is not None and self._sample != sample_of_storage(holding.storage):
            return False
        if self._value.is_checked:  # this may be within a kernel, whose threads are at work
            self._value.checksum = checksum_of_storage(holding.storage, may_use_threads=False)
        for call in self._calls:
            call.is_due = True
            for reference in call.dearest_for:
                if (cheaper := reference()) is not None and cheaper is not holding:
                    holding.guard.evictions.add(cheaper)
            call.dearest_for = ()
        chain = self.behind
        chain.numbers.update(self._added)
        chain.nbytes += sum(self._added.values())
        for source in self._sources:
            if source.behind.nbytes < chain.nbytes:
                source.behind = chain
        self._calls = self._sources = ()
        self._drops += 1
        return True

    def rebuild(self) -> None:
        unobserved(lambda: rebuild(self._value))
