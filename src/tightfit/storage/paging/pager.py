"""Moves one run's pages. `EvictionOrder` says which leaves next, and `Forecast` which comes."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from tightfit.core.torch_private.backward import running_node
from tightfit.core.torch_private.modes import no_function_modes, no_subclass_dispatch
from tightfit.storage.paging.eviction_order import EvictionOrder
from tightfit.storage.paging.forecast import Forecast
from tightfit.storage.paging.page import Page
from tightfit.storage.paging.phases import LoopPhase
from tightfit.storage.places import Place
from tightfit.storage.timeline import Role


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
        self.phase = LoopPhase.BETWEEN
        self.is_in_step = False  # whether a call of the model, or a backward, is running
        self.pages_results = False  # whether what an operator makes of a page is paged too
        self.has_evicted = False
        self.exposed: list[torch.UntypedStorage] = []  # their addresses hold until the next phase
        self.before_updating_a_weight: Callable[[], Callable[[], object] | None] = lambda: None
        self._process = os.getpid()
        self.failure: OSError | None = None  # of the place, in an update that went on to its end
        self.pins: list[tuple[object, Tensor]] = []  # lent by address, in which autograd node
        self._order, self._forecast = EvictionOrder(), Forecast()
        self._keys = itertools.count()
        self._put_off: tuple[object, Callable[[], object]] | None = None
        self._latest: Callable[[], Page | None] = lambda: None  # that was used,
        self._repeats = 0  # and how many more times in a row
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
        self._forecast.add(page)
        self.note(page)
        if page.role is Role.GRADIENT:
            self._write_behind()
            self._newest_gradient = weakref.ref(page)

    def note(self, page: Page) -> None:
        """It has come or gone."""
        self._order.note(page, self.phase)
        if account := self.account_of(page.device):
            account.note(page, page.takes_room)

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
        """The `protected` bytes that were used last stay longer. False if no page can leave."""
        for page in self._order.candidates(protected):
            if page.device == device and page.takes_room and page.evict():
                self.has_evicted = True
                if page.role is Role.GRADIENT:
                    self._evicted_gradients.add(page.key)
                return True
        return False

    def is_down_to_the_page_at_work(self, resident: int) -> bool:
        """Whether all that is left is one that operators keep reading, as a head's tiles do."""
        page = self._latest()
        if page is None or self._repeats <= 1:
            return False
        return page.takes_room and page.nbytes >= resident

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

    def begin(self, phase: LoopPhase) -> None:
        with self.working():
            self.pins.clear()
            self.exposed.clear()
            if phase is self.phase:
                return
            self._order.end_phase()
            if phase is LoopPhase.FORWARD:
                self._tidy_up()
            self._forecast.change_phase(self.phase, phase)
            self.phase = phase
            self.pages_results = phase is LoopPhase.UPDATE

    def _tidy_up(self) -> None:
        for page in list(self.pages):
            if page.is_mapped:
                page.evict()
            if page.is_stranded:
                page.try_to_return()
            if page.role is Role.STATE:
                self._order.note_idle(page)

    def use(self, page: Page) -> None:
        """An operator has borrowed it."""
        self.catch_up_with_autograd()
        if self.pins and self.pins[-1][0] is not (node := running_node()):
            self.pins[:] = [pin for pin in self.pins if pin[0] in (None, node)]
        self._order.note(page, self.phase)
        self._repeats = self._repeats + 1 if page is self._latest() else 0
        self._latest = weakref.ref(page)
        if page.role is Role.SCRATCH or not self._forecast.note_use(page):
            return
        is_updated = self.phase is LoopPhase.UPDATE and page.role is Role.WEIGHT
        if is_updated and not self.pins and (listener := self.before_updating_a_weight()):
            listener()
        if self.has_evicted and (account := self.account_of(page.device)) is not None:
            for coming in self._forecast.to_prefetch(page, account.bytes_to_prefetch()):
                self._prefetch(coming, account)

    def _prefetch(self, page: Page, account: Account) -> None:
        """A CPU's own threads would have to copy, so there it only has the disk read ahead."""
        assert page.home is not None
        if page.device.type == "cpu":
            page.home.expect_a_fetch(0, page.nbytes)
        elif page.device == account.device and account.try_to_make_room(page.nbytes):
            page.prefetch()
            self._order.note_prefetched(page)

    # Following autograd.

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
