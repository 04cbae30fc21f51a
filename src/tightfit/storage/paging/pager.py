"""Keeps track of one run's pages: which are on the device, which leaves next, and which comes."""

from __future__ import annotations

import enum
import itertools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from tightfit.core.torch_private.backward import running_node
from tightfit.core.torch_private.modes import no_function_modes, no_subclass_dispatch
from tightfit.storage.paging.page import Page, Role
from tightfit.storage.places import Place

_Queue = OrderedDict[int, weakref.ref[Page]]
_MOST_AHEAD = 32  # pages that are prefetched


class Phase(enum.Enum):
    """Of an iteration. Each uses the pages in much the same order as it did the last time."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    BETWEEN = enum.auto()  # as when gradients are clipped, or the model is saved
    UPDATE = enum.auto()


class Account(Protocol):
    """Counts the pages of one device against a budget."""

    device: torch.device

    def note(self, page: Page, takes_room: bool) -> None: ...
    def allocate(self, nbytes: int) -> Tensor: ...
    def make_room(self, nbytes: int) -> None: ...
    def note_failure(self, error: OSError) -> None: ...
    def has_spare(self, nbytes: int) -> bool: ...
    def bytes_to_prefetch(self) -> int: ...
    def try_to_make_room(self, nbytes: int) -> bool: ...


class Pager:
    """Pages of a device that has no account leave it as soon as another is needed."""

    def __init__(self, place: Place):
        self.place, self.lock = place, threading.RLock()
        self.account: Callable[[], Account | None] = lambda: None
        self.pages: weakref.WeakSet[Page] = weakref.WeakSet()
        self.phase = Phase.BETWEEN
        self.is_in_step = False  # whether a call of the model, or a backward, is running
        self.pages_results = False  # whether what an operator makes of a page is paged too
        self.has_evicted = False
        self.exposed: list[torch.UntypedStorage] = []  # their addresses hold until the next phase
        self.before_updating_a_weight: Callable[[], Callable[[], object] | None] = lambda: None
        self._process = os.getpid()
        self.failure: OSError | None = None  # of the place, in an update that went on to its end
        self.pins: list[tuple[object, Tensor]] = []  # lent by address, in which autograd node
        # Each page that takes room is in one of these, by its identity. The first leaves first.
        self._idle: _Queue = OrderedDict()  # not needed before the update
        self._used: _Queue = OrderedDict()
        self._gradients: _Queue = OrderedDict()  # that are never written, if they can stay
        self._coming: _Queue = OrderedDict()  # prefetched, and not used yet
        self._by_key: weakref.WeakValueDictionary[Hashable, Page] = weakref.WeakValueDictionary()
        self._keys = itertools.count()
        self._orders: dict[Phase, list[Hashable]] = {}  # of first uses, as each phase last had it
        self._expected: list[Hashable] = []
        self._positions: dict[Hashable, int] = {}  # in that
        self._seen: dict[Hashable, None] = {}  # in this phase
        self._put_off: tuple[object, Callable[[], object]] | None = None
        self._latest: Callable[[], Page | None] = lambda: None  # that was used,
        self._repeats = 0  # and how many more times in a row
        self._announced: set[Hashable] = set()
        self._newest_gradient: Callable[[], Page | None] = lambda: None
        self._evicted_gradients: set[Hashable] = set()

    @contextmanager
    def working(self) -> Iterator[None]:
        """No other thread moves pages meanwhile, and no mode sees the operators."""
        with self.lock, no_function_modes(), no_subclass_dispatch():
            yield

    @property
    def is_in_a_fork(self) -> bool:
        return os.getpid() != self._process

    def check_the_process(self) -> None:
        """A fork shares the homes, which its parent goes on changing."""
        if self.is_in_a_fork:
            raise RuntimeError(
                "a forked process, such as a loader's worker, cannot use weights, gradients or "
                "state that offload has paged. Give it copies, made before the fork"
            )

    def account_of(self, device: torch.device) -> Account | None:
        account = self.account()
        return account if account is not None and account.device == device else None

    def note_failure(self, error: OSError) -> None:
        """For one that does not end the run, though the budget may not have held."""
        if (account := self.account()) is not None:
            account.note_failure(error)

    # For pages.

    def add(self, page: Page, key: Hashable = None) -> None:
        page.key = next(self._keys) if key is None else key
        self.pages.add(page)
        self._by_key[page.key] = page
        self.note(page)
        if page.role is Role.GRADIENT:
            self._write_behind()
            self._newest_gradient = weakref.ref(page)

    def note(self, page: Page) -> None:
        """It has come or gone."""
        self._enqueue(page)
        if account := self.account_of(page.device):
            account.note(page, page.takes_room)

    def _dequeue(self, page: Page) -> None:
        for queue in (self._idle, self._used, self._gradients, self._coming):
            queue.pop(id(page), None)

    def _enqueue(self, page: Page) -> None:
        self._dequeue(page)
        if not page.takes_room:
            return
        if page.role is Role.GRADIENT and page.is_dirty:
            self._gradients[id(page)] = weakref.ref(page)
        elif self.phase is Phase.BETWEEN and not page.is_dirty:
            # A pass over all pages, as for a norm, must not push out those that need a write.
            self._idle[id(page)] = weakref.ref(page)
            self._idle.move_to_end(id(page), last=False)
        else:
            self._used[id(page)] = weakref.ref(page)

    def allocate(self, page: Page, nbytes: int) -> Tensor:
        if account := self.account_of(page.device):
            account.note(page, takes_room=True)
            try:
                return account.allocate(nbytes)
            except BaseException:
                account.note(page, takes_room=False)
                raise
        self.evict_all(page.device)
        return torch.empty(nbytes, dtype=torch.uint8, device=page.device)

    # Leaving.

    def evict_one(self, device: torch.device, protected: int = 0) -> bool:
        """The least recently used. A backward retraces its forward, so that is needed last.

        The latest `protected` bytes of those go after the gradients.
        """
        used = sum(page.nbytes for each in list(self._used.values()) if (page := each()))
        rest = (self._used, self._gradients) if used > protected else (self._gradients, self._used)
        for queue in (self._idle, *rest, self._coming):
            for number, reference in list(queue.items()):
                if (page := reference()) is None:
                    queue.pop(number, None)
                elif page.device == device and page.takes_room and page.evict():
                    self.has_evicted = True
                    if page.role is Role.GRADIENT:
                        self._evicted_gradients.add(page.key)
                    return True
        return False

    def is_down_to_the_page_at_work(self, resident: int) -> bool:
        """Whether all that is left is one that operators keep reading, as a head's tiles do."""
        page = self._latest()
        return (
            self._repeats > 1 and page is not None and page.takes_room and page.nbytes >= resident
        )

    def evict_all(self, device: torch.device) -> None:
        while self.place.takes_from(device) and self.evict_one(device):
            pass

    def _write_behind(self) -> None:
        """A gradient that had to leave before starts to now, so that nothing waits for its copy."""
        page = self._newest_gradient()
        if page is None or page.device.type == "cpu" or page.key not in self._evicted_gradients:
            return
        if page.takes_room and not page.is_in_use():
            page.start_writing_back()

    # Coming.

    def begin(self, phase: Phase) -> None:
        with self.working():
            self.pins.clear()
            self.exposed.clear()
            if phase is self.phase:
                return
            if self._seen:
                self._orders[self.phase] = list(self._seen)
            self._idle.update(self._coming)
            self._coming.clear()
            if phase is Phase.FORWARD:
                self._tidy_up()
            self._expected = self._orders.get(phase) or self._guess(phase)
            self._positions = {key: position for position, key in enumerate(self._expected)}
            self.phase, self._seen, self._announced = phase, {}, set()
            self.pages_results = phase is Phase.UPDATE

    def _guess(self, phase: Phase) -> list[Hashable]:
        if phase is Phase.BACKWARD:
            return self._orders.get(Phase.FORWARD, [])[::-1]
        role = {Phase.FORWARD: Role.WEIGHT, Phase.BETWEEN: Role.GRADIENT}.get(phase)
        return [key for key, page in self._by_key.items() if page.role is role]

    def _tidy_up(self) -> None:
        for page in list(self.pages):
            if page.is_mapped:
                page.evict()
            if page.is_stranded:
                page.try_to_return()
            if page.role is Role.STATE and id(page) in self._used:
                self._idle[id(page)] = self._used.pop(id(page))

    def use(self, page: Page) -> None:
        """An operator has borrowed it."""
        self.catch_up_with_autograd()
        if self.pins and self.pins[-1][0] is not (node := running_node()):
            self.pins[:] = [pin for pin in self.pins if pin[0] in (None, node)]
        self._enqueue(page)
        self._repeats = self._repeats + 1 if page is self._latest() else 0
        self._latest = weakref.ref(page)
        if page.key not in self._seen and page.role is not Role.COPY:
            self._seen[page.key] = None
            is_updated = self.phase is Phase.UPDATE and page.role is Role.WEIGHT
            if is_updated and not self.pins and (listener := self.before_updating_a_weight()):
                listener()
            position, account = self._positions.get(page.key), self.account_of(page.device)
            if position is not None and account is not None and self.has_evicted:
                self._prefetch(self._expected[position + 1 : position + 1 + _MOST_AHEAD], account)

    def _prefetch(self, keys: list[Hashable], account: Account) -> None:
        """A CPU's own threads would have to copy, so there it only has the disk read ahead."""
        left = account.bytes_to_prefetch()
        for page in filter(None, map(self._by_key.get, keys)):
            if left <= 0:
                return
            left -= page.nbytes
            if page.memory is not None or page.home is None or page.key in self._announced:
                continue
            self._announced.add(page.key)
            if page.device.type == "cpu":
                page.home.expect_a_fetch(0, page.nbytes)
            elif page.device == account.device and account.try_to_make_room(page.nbytes):
                page.prefetch()
                self._dequeue(page)
                self._coming[id(page)] = weakref.ref(page)
                self._coming.move_to_end(id(page), last=False)

    def after_this_node(self, action: Callable[[], object]) -> None:
        """Runs it when autograd is seen to have gone on, or at `catch_up`."""
        self.catch_up()
        self._put_off = running_node(), action

    def catch_up(self) -> None:
        if self._put_off is not None:
            (_, action), self._put_off = self._put_off, None
            action()

    def catch_up_with_autograd(self) -> None:
        if self._put_off is not None and running_node() not in (None, self._put_off[0]):
            self.catch_up()

    def pin(self, lent: Tensor) -> None:
        """Until the running module or autograd node returns, or else the phase ends."""
        self.pins.append((running_node(), lent))
