"""Chooses which holding leaves memory next: what is cheapest to rebuild, and else the oldest."""

from __future__ import annotations

import heapq
import math
import weakref

from tightfit.budget.guard.allowance import ParkingAllowance
from tightfit.budget.guard.holdings import Holding

# Prices are in seconds for each byte. These two only put parking last, and small tensors after it.
_PARKING, _PARKING_A_SMALL_ONE = 1.0, 2.0
BEFORE_PARKING = 0.75  # and this comes after anything that can be dropped
_SMALL = 1 << 14  # bytes

_Entry = tuple[float, int, int, weakref.ref[Holding]]


class Evictions:
    """A heap of the holdings in memory. Prices change, so each is checked when it comes first."""

    def __init__(self) -> None:
        self.allowance: ParkingAllowance | None = None
        self._heap: list[_Entry] = []
        self._in_use: list[_Entry] = []
        self._since_in_use_were_tried = 0
        self._entries = 0

    def add(self, holding: Holding) -> None:
        self._entries += 1
        heapq.heappush(self._heap, (0.0, holding.number, self._entries, weakref.ref(holding)))

    def forget_the_dead(self) -> None:
        self._heap = [entry for entry in self._heap + self._in_use if entry[-1]() is not None]
        self._in_use = []
        heapq.heapify(self._heap)

    def evict_one(self, room: int, most: float = math.inf) -> Holding | None:
        """`room` is how many bytes a rebuild can count on, and `most` the highest price to pay."""
        has_tried_all = not self._in_use
        while True:
            is_down_to_parking = not self._heap or self._heap[0][0] >= _PARKING
            is_down_to_parking &= most > _PARKING / 2
            is_due = self._since_in_use_were_tried > len(self._in_use)
            if not has_tried_all and (is_down_to_parking or is_due):
                self._try_those_in_use_again()
                has_tried_all = True
            if not self._heap or self._heap[0][0] > most:
                return None
            entry = heapq.heappop(self._heap)
            if (holding := entry[-1]()) is None or holding.is_away:
                continue
            price = _price_of(holding, room)
            is_no_longer_first = bool(self._heap) and price > max(entry[0], self._heap[0][0])
            if is_no_longer_first or price > most or (price >= _PARKING and not has_tried_all):
                heapq.heappush(self._heap, (price, *entry[1:]))
            elif not holding.storage.resizable():  # as when NumPy has its memory
                continue
            elif holding.is_in_use():
                self._in_use.append(entry)
            else:
                self._since_in_use_were_tried += 1
                self._evict(holding, entry, price)
                return holding

    def _evict(self, holding: Holding, entry: _Entry, price: float) -> None:
        may_drop = price < _PARKING
        if may_drop and self.allowance is not None:
            may_drop = not self.allowance.takes(price, holding.nbytes)
        if may_drop and holding.source is not None and holding.source.drop():
            holding.drop()
            return
        try:
            holding.park()
        except OSError:
            heapq.heappush(self._heap, entry)
            raise

    def _try_those_in_use_again(self) -> None:
        for entry in self._in_use:
            heapq.heappush(self._heap, entry)
        self._in_use, self._since_in_use_were_tried = [], 0


def _price_of(holding: Holding, room: int) -> float:
    if holding.source is not None and holding.may_be_dropped():
        seconds = holding.source.price(room)
        if seconds < math.inf:
            return min(seconds / holding.nbytes, _PARKING / 2)
    return _PARKING if holding.nbytes >= _SMALL else _PARKING_A_SMALL_ONE
