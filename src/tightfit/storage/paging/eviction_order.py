"""Chooses the page that leaves the device next."""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterator

from tightfit.storage.paging.page import Page
from tightfit.storage.paging.phases import LoopPhase
from tightfit.storage.timeline import Role

_Queue = OrderedDict[int, weakref.ref[Page]]  # by the page's identity; the first leaves first


class EvictionOrder:
    """Each page that takes room is in one of four queues."""

    def __init__(self) -> None:
        self._idle: _Queue = OrderedDict()  # not needed before the update
        self._used: _Queue = OrderedDict()
        self._gradients: _Queue = OrderedDict()  # that are never written, if they can stay
        self._prefetched: _Queue = OrderedDict()  # and not used yet

    def candidates(self, protected: int) -> Iterator[Page]:
        """The least recently used come first. A backward retraces its forward, so those are
        needed last. The latest `protected` bytes of them go after the gradients.
        """
        yield from _pages_in(self._idle)
        if _holds_more_than(self._used, protected):
            queues = self._used, self._gradients, self._prefetched
        else:
            queues = self._gradients, self._used, self._prefetched
        for queue in queues:
            yield from _pages_in(queue)

    def note(self, page: Page, phase: LoopPhase) -> None:
        """The page has come, has gone, or has been used."""
        self._remove(page)
        if not page.takes_room:
            return
        if page.role is Role.GRADIENT and page.is_dirty:
            self._gradients[id(page)] = weakref.ref(page)
        elif phase is LoopPhase.BETWEEN and not page.is_dirty:
            # A pass over all pages, as for a norm, must not push out those that need a write.
            _put_first(self._idle, page)
        else:
            self._used[id(page)] = weakref.ref(page)

    def note_prefetched(self, page: Page) -> None:
        self._remove(page)
        _put_first(self._prefetched, page)

    def note_idle(self, page: Page) -> None:
        if id(page) in self._used:
            self._idle[id(page)] = self._used.pop(id(page))

    def end_phase(self) -> None:
        """What was prefetched for it has not been needed after all."""
        self._idle.update(self._prefetched)
        self._prefetched.clear()

    def _remove(self, page: Page) -> None:
        for queue in (self._idle, self._used, self._gradients, self._prefetched):
            queue.pop(id(page), None)


def _put_first(queue: _Queue, page: Page) -> None:
    queue[id(page)] = weakref.ref(page)
    queue.move_to_end(id(page), last=False)


def _pages_in(queue: _Queue) -> Iterator[Page]:
    """It also clears out those that have died."""
    for identity, reference in list(queue.items()):
        if (page := reference()) is None:
            queue.pop(identity, None)
        else:
            yield page


def _holds_more_than(queue: _Queue, nbytes: int) -> bool:
    running_totals = itertools.accumulate(page.nbytes for page in _pages_in(queue))
    return any(total > nbytes for total in running_totals)
