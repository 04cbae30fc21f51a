"""Foresees which pages are needed next, from the order in which the last iteration used them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator

from tightfit.storage.paging.page import Page
from tightfit.storage.paging.phases import LoopPhase
from tightfit.storage.timeline import Role

_MOST_AHEAD = 32  # pages


class Forecast:
    """It knows pages by their keys, since each iteration makes new pages for the gradients."""

    def __init__(self) -> None:
        self._pages: weakref.WeakValueDictionary[Hashable, Page] = weakref.WeakValueDictionary()
        self._orders: dict[LoopPhase, list[Hashable]] = {}  # as each phase last had it
        # The rest is of the current phase.
        self._expected: list[Hashable] = []
        self._positions: dict[Hashable, int] = {}  # in that
        self._used: dict[Hashable, None] = {}  # in the order of their first uses
        self._proposed: set[Hashable] = set()

    def add(self, page: Page) -> None:
        self._pages[page.key] = page

    def change_phase(self, ending: LoopPhase, starting: LoopPhase) -> None:
        if self._used:
            self._orders[ending] = list(self._used)
        self._expected = self._orders.get(starting) or self._guess(starting)
        self._positions = {key: position for position, key in enumerate(self._expected)}
        self._used, self._proposed = {}, set()

    def _guess(self, phase: LoopPhase) -> list[Hashable]:
        """For the first iteration."""
        if phase is LoopPhase.BACKWARD:
            return self._orders.get(LoopPhase.FORWARD, [])[::-1]
        role = {LoopPhase.FORWARD: Role.WEIGHT, LoopPhase.BETWEEN: Role.GRADIENT}.get(phase)
        return [key for key, page in self._pages.items() if page.role is role]

    def note_use(self, page: Page) -> bool:
        """Returns whether this is the page's first use in this phase."""
        is_first = page.key not in self._used
        self._used[page.key] = None
        return is_first

    def to_prefetch(self, after: Page, nbytes: int) -> Iterator[Page]:
        """The pages that are away, among the next `nbytes`. Each comes once in a phase."""
        if (position := self._positions.get(after.key)) is None:
            return
        keys = self._expected[position + 1 : position + 1 + _MOST_AHEAD]
        for page in filter(None, map(self._pages.get, keys)):
            if nbytes <= 0:
                return
            nbytes -= page.nbytes
            is_away = page.memory is None and page.home is not None
            if is_away and page.key not in self._proposed:
                self._proposed.add(page.key)
                yield page
