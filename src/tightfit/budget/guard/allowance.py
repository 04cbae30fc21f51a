"""Chooses the saved tensors that are parked though they could be rebuilt, since that is faster.

Each write wears a disk, so there is a limit on them. It goes to the tensors that were the dearest
to rebuild in the last iteration.
"""

from __future__ import annotations

import bisect
import itertools
from collections import deque

from tightfit.storage.homes import Traffic

# In an iteration, as multiples of the weights' bytes: what paging them all takes under AdamW.
_MOST_READ = 7
_MOST_WRITTEN = 4
_SHARE_USED = 0.98  # of those, since the pages' own traffic varies a little
_REMEMBERED = 8  # iterations
_DEARER = 1.1  # prices within this factor count as the same


class ParkingAllowance:
    def __init__(self, price: float):
        """`price` is that of parking, in seconds for each byte, as all prices here are."""
        self._price = price
        self._allowed = self._parked = 0  # bytes, in this iteration
        self._offers: list[tuple[float, int]] = []  # each with its bytes
        # Of the last iteration: the prices in rising order, and the bytes from each one on.
        self._prices: list[float] = []
        self._bytes_from = [0]
        self._iterations = 0
        self._spare: deque[int] = deque(maxlen=_REMEMBERED)  # what each could have parked

    def takes(self, price: float, nbytes: int) -> bool:
        """Whether to park a tensor whose rebuild has this price."""
        if price <= self._price:
            return False
        if self._iterations:  # or a loop with no update would fill the list
            self._offers.append((price, nbytes))
        for_dearer_ones = self._bytes_from[bisect.bisect(self._prices, _DEARER * price)]
        if self._parked + nbytes + for_dearer_ones > self._allowed:
            return False
        self._parked += nbytes
        return True

    def end_iteration(self, traffic: Traffic, weights: int) -> None:
        """The first makes the optimiser's state, and so says little about the next."""
        if self._iterations:
            unread = _SHARE_USED * _MOST_READ * weights - traffic.read
            unwritten = _SHARE_USED * _MOST_WRITTEN * weights - traffic.written
            self._spare.append(int(min(unread, unwritten)) + self._parked)
            self._allowed = min(self._spare)
        offers = sorted(self._offers)
        self._prices = [price for price, _ in offers]
        dearest_first = (nbytes for _, nbytes in reversed(offers))
        self._bytes_from = list(itertools.accumulate(dearest_first, initial=0))[::-1]
        self._offers, self._parked = [], 0
        self._iterations += 1
