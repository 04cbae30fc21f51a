"""Chooses which holding leaves memory next: what is cheapest to rebuild, and else the oldest."""

from __future__ import annotations

import heapq
import math
import weakref
from typing import NamedTuple

from tightfit.budget.guard.allowance import ParkingAllowance
from tightfit.budget.guard.holdings import Holding

# Prices are in seconds for each byte. These are far above any real one, and only set an order.
_DEAREST_DROP = 0.5
BEFORE_PARKING = 0.75
_PARKING = 1.0
_PARKING_A_SMALL_ONE = 2.0
_SMALL = 1 << 14  # bytes


class _Offer(NamedTuple):
    price: float  # as last seen
    number: int  # the holding's, so that the oldest goes first
    tie_breaker: int  # a holding may be offered twice, and references cannot be compared
    holding: weakref.ref[Holding]


class Evictions:
    """A heap of the holdings in memory. Prices change, so each is checked when it comes first."""

    def __init__(self) -> None:
        self.allowance: ParkingAllowance | None = None
        self._heap: list[_Offer] = []
        self._unpriced: dict[int, weakref.ref[Holding]] = {}  # by number, until one has to go
        self._in_use: list[_Offer] = []  # that could not go when they came first
        self._since_in_use_were_tried = 0
        self._offers = 0

    def add(self, holding: Holding) -> None:
        """Also for one whose price has fallen, which would not bring it to the top."""
        self._unpriced[holding.number] = weakref.ref(holding)

    def _price_the_new(self, room: int) -> None:
        for reference in self._unpriced.values():
            if (holding := reference()) is not None and not holding.is_away:
                self._offers += 1
                offer = _Offer(_price_of(holding, room), holding.number, self._offers, reference)
                heapq.heappush(self._heap, offer)
        self._unpriced.clear()

    def forget_the_dead(self) -> None:
        self._heap = [offer for offer in self._heap + self._in_use if offer.holding() is not None]
        self._in_use = []
        self._unpriced = {number: each for number, each in self._unpriced.items() if each()}
        heapq.heapify(self._heap)

    def evict_one(self, room: int, most: float = math.inf) -> Holding | None:
        """`room` is how many bytes a rebuild can count on, and `most` the highest price to pay."""
        self._price_the_new(room)
        has_tried_all = not self._in_use
        while True:
            is_down_to_parking = not self._heap or self._heap[0].price >= _PARKING
            is_down_to_parking &= most > _DEAREST_DROP
            # Those in use are tried again before anything is parked, and else now and then.
            is_due = self._since_in_use_were_tried > len(self._in_use)
            if not has_tried_all and (is_down_to_parking or is_due):
                self._try_those_in_use_again()
                has_tried_all = True
            if not self._heap or self._heap[0].price > most:
                return None
            offer = heapq.heappop(self._heap)
            if (holding := offer.holding()) is None or holding.is_away:
                continue
            price = _price_of(holding, room)
            is_no_longer_first = bool(self._heap) and price > max(offer.price, self._heap[0].price)
            if is_no_longer_first or price > most or (price >= _PARKING and not has_tried_all):
                heapq.heappush(self._heap, offer._replace(price=price))
            elif not holding.storage.resizable():  # as when NumPy has its memory
                continue
            elif holding.is_in_use():
                self._in_use.append(offer)
            else:
                self._since_in_use_were_tried += 1
                self._evict(holding, offer, price)
                return holding

    def _evict(self, holding: Holding, offer: _Offer, price: float) -> None:
        may_drop = price < _PARKING
        if may_drop and self.allowance is not None:
            may_drop = not self.allowance.takes(price, holding.nbytes)
        if may_drop and holding.source is not None and holding.source.drop():
            holding.drop()
            return
        try:
            holding.park()
        except OSError:
            heapq.heappush(self._heap, offer)
            raise

    def _try_those_in_use_again(self) -> None:
        for offer in self._in_use:
            heapq.heappush(self._heap, offer)
        self._in_use, self._since_in_use_were_tried = [], 0


def _price_of(holding: Holding, room: int) -> float:
    if holding.source is not None and holding.may_be_dropped():
        seconds = holding.source.price(room + holding.later_gradients)
        if seconds < math.inf:
            return min(seconds / holding.nbytes, _DEAREST_DROP)
    return _PARKING if holding.nbytes >= _SMALL else _PARKING_A_SMALL_ONE
