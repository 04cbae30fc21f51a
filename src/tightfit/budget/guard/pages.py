"""Connects a pager to a guard, which then weighs pages against saved tensors."""

from __future__ import annotations

import math
import weakref

import torch
from torch import Tensor

from tightfit.budget.guard.allowance import ParkingAllowance
from tightfit.budget.guard.evictions import BEFORE_PARKING
from tightfit.budget.guard.guard import Guard
from tightfit.storage.balance import Amount, Balance
from tightfit.storage.paging.page import Page
from tightfit.storage.paging.pager import Pager
from tightfit.storage.places import Folder
from tightfit.storage.system import HeapGrowth
from tightfit.storage.timeline import Role

# Round figures, for an NVMe disk and for PCIe 4. Only their ratio to the kernels' speed matters.
_FOLDER_BYTES_PER_SECOND = 4e9
_HOST_BYTES_PER_SECOND = 2e10
_COPIES_FOR_AN_EVICTION = 2  # as a rule the page is written, and read again
# Of the limit. It is for the latest pages, which a rebuild and then the backward both read.
_PROTECTED_SHARE = 1 / 8
_LEAST_HEAP_GROWTH = 1 << 29  # bytes; what glibc has returned is slow to get again
_READ_AHEAD = 1 << 26  # bytes, into the system's cache


class PageAccount:
    """The guard keeps it alive."""

    def __init__(self, guard: Guard, pager: Pager):
        self._guard, self.pager, self.device = weakref.proxy(guard), pager, guard.gauge.device
        self._resident = Balance()
        self._amounts: weakref.WeakKeyDictionary[Page, tuple[Amount, Amount]]
        self._amounts = weakref.WeakKeyDictionary()
        self.heap = HeapGrowth()
        self.kept_free = 0  # bytes, for an update's scratch
        is_a_folder = isinstance(pager.place, Folder)
        speed = _FOLDER_BYTES_PER_SECOND if is_a_folder else _HOST_BYTES_PER_SECOND
        self._price = _COPIES_FOR_AN_EVICTION / speed
        self.allowance = ParkingAllowance(self._price)
        pager.account = weakref.ref(self)
        for page in self.pages():
            self.note(page, page.takes_room)

    def pages(self) -> list[Page]:
        return [page for page in list(self.pager.pages) if page.device == self.device]

    def memories(self) -> set[torch.UntypedStorage]:
        """Of the pages that have never left, and so may be older than the count."""
        return {page.memory for page in self.pages() if page.memory is not None and not page.home}

    @property
    def resident_bytes(self) -> int:
        self._resident.settle()
        return self._resident.total

    def away_bytes(self, role: Role | None = None) -> int:
        pages = (page for page in self.pages() if role in (None, page.role))
        return sum(page.nbytes for page in pages if not page.takes_room)

    def protected_bytes(self, limit: int) -> int:
        return int(_PROTECTED_SHARE * limit)

    def price(self, limit: int) -> float:
        """Of evicting the next page, in seconds for each byte."""
        if not (resident := self.resident_bytes):
            return math.inf
        if self.pager.is_down_to_the_page_at_work(resident):
            return math.inf
        return self._price if resident > self.protected_bytes(limit) else BEFORE_PARKING

    def evict_one(self, limit: int) -> bool:
        self.trim_the_heap(limit)
        return self.pager.evict_one(self.device, self.protected_bytes(limit))

    def trim_the_heap(self, limit: int | None = None) -> None:
        """On a CPU, pages that come and go leave holes there."""
        if self.device.type == "cpu":
            most = max((limit or self._limit()) // 2, _LEAST_HEAP_GROWTH)
            self.heap.check(self._guard.gauge.live(), most)

    def is_half_full(self) -> bool:
        """With all that no page could make room for."""
        return bool(2 * (self._guard.gauge.live() - self.resident_bytes) > self._limit())

    # For the pager.

    def note(self, page: Page, takes_room: bool) -> None:
        guard = self._guard
        guard.timeline.mark()
        if page not in self._amounts:
            self._amounts[page] = self._resident.add(page, 0), guard.timeline.absent.add(page, 0)
        resident, absent = self._amounts[page]
        self._resident.change(resident, page.nbytes if takes_room else 0)
        guard.timeline.absent.change(absent, 0 if takes_room else page.nbytes)

    def allocate(self, nbytes: int) -> Tensor:
        self.make_room(nbytes)
        bytes_: Tensor = self._guard.recovering(
            lambda: torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        )
        return bytes_

    def make_room(self, nbytes: int) -> None:
        """A full disk is raised later. Here it might leave a step of the optimiser half done."""
        try:
            self._guard.control_point(nbytes)
        except OSError as error:
            self.note_failure(error)

    def note_failure(self, error: OSError) -> None:
        self._guard.fail_later(error)

    def try_to_make_room(self, nbytes: int) -> bool:
        return bool(self._guard.try_to_make_room(nbytes + self._guard.reserve()))

    def has_spare(self, nbytes: int) -> bool:
        return bool(self._guard.gauge.live() + nbytes + self.kept_free <= self._limit())

    def bytes_to_prefetch(self) -> int:
        is_a_cpu = self.device.type == "cpu"
        return _READ_AHEAD if is_a_cpu else self.protected_bytes(self._limit()) // 2

    def _limit(self) -> int:
        return int(min(self._guard.limit(0), self._guard.ceiling))
