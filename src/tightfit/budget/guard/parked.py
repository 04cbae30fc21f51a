"""Knows which parked tensor the backward will read next, so that it can be prefetched."""

from __future__ import annotations

import heapq
import itertools
import weakref
from typing import NamedTuple

from tightfit.budget.guard.holdings import Holding


class _Parking(NamedTuple):
    age: int  # a backward reads the youngest tensor first
    tie_breaker: int  # a holding may be parked twice, and references cannot be compared
    holding: weakref.ref[Holding]


class ParkedHoldings:
    def __init__(self) -> None:
        self._heap: list[_Parking] = []
        self._count = itertools.count()

    def add(self, holding: Holding) -> None:
        parking = _Parking(-holding.number, next(self._count), weakref.ref(holding))
        heapq.heappush(self._heap, parking)

    def next_to_be_read(self) -> Holding | None:
        while self._heap:
            holding = self._heap[0].holding()
            if holding is not None and holding.parked is not None:
                return holding
            heapq.heappop(self._heap)
        return None

    def forget_the_dead(self) -> None:
        self._heap = [parking for parking in self._heap if parking.holding() is not None]
        heapq.heapify(self._heap)
