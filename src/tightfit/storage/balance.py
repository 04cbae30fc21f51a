"""A sum of amounts, each of which counts for as long as some object lives."""

from __future__ import annotations

import weakref


class Amount(weakref.ref[object]):
    __slots__ = ("nbytes",)
    nbytes: int


class Balance:
    """No Python runs when an owner dies, since a Ctrl-C that arrived there would be lost."""

    def __init__(self) -> None:
        self.total = 0
        self._amounts: dict[int, Amount] = {}
        self._dead: list[Amount] = []

    def add(self, owner: object, nbytes: int) -> Amount:
        amount = Amount(owner, self._dead.append)
        amount.nbytes, self._amounts[id(amount)] = nbytes, amount
        self.total += nbytes
        return amount

    def change(self, amount: Amount, nbytes: int) -> None:
        self.total += nbytes - amount.nbytes
        amount.nbytes = nbytes

    def settle(self) -> int:
        """Takes out the dead. Returns the least that the total has been since the last call."""
        least = self.total
        while self._dead:
            nbytes = self._amounts.pop(id(self._dead.pop())).nbytes
            self.total -= nbytes
            least -= max(nbytes, 0)
        return least
