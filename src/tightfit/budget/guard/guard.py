"""Keeps the bytes on a device under a limit, by evicting what is held for the backward.

A CPU's allocator calls the guard before any allocation that would pass the limit. An accelerator's
cannot. There the guard makes room at each *control point*, where a tensor is saved or loaded, for
as much as it expects until the next one.

When nothing is left to evict, the step goes on, and `least` notes how much it took. The owner then
refuses the step once it has ended, and can name the budget that would have worked.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from tightfit.budget.guard.evictions import Evictions
from tightfit.budget.guard.holdings import Held, Holding, as_saved
from tightfit.budget.guard.parked import ParkedHoldings
from tightfit.core.collector import collect_what_is_overdue
from tightfit.core.cpu_allocator import NO_ALARM
from tightfit.core.torch_private.modes import no_function_modes, no_subclass_dispatch
from tightfit.core.views import bytes_of, is_plain, is_weight
from tightfit.replay.operators import Operator
from tightfit.storage.gauge import is_out_of_memory
from tightfit.storage.live_timeline import LiveTimeline, Peaks
from tightfit.storage.paging.page import page_in
from tightfit.storage.places import Place
from tightfit.storage.saved import Kept, Store, Stored

_T = TypeVar("_T")
EVERYTHING = NO_ALARM  # as a number of bytes to make room for
TENSORS_IN_A_KERNEL = 4  # how many as large as any saved one a backward kernel may allocate
_MOST_SKIPPED_CHECKS = 32
_TINY = 256  # bytes; such a storage is not worth following
_SHARE_AFTER_A_FAILURE = 0.9  # of the bytes that the device has refused
_NO_MEMORY = "tightfit can't allocate memory: the system has no more, and nothing is left to park"


class Guard:
    """A subclass says what the limit is."""

    def __init__(self, timeline: LiveTimeline, place: Place):
        self.timeline, self.gauge, self.place = timeline, timeline.gauge, place
        self.module = ""  # the name of the one that is running, or whose tensor was last read
        self.was_read = self.has_evicted = False
        # The operators whose results have been made again, by module.
        self.rebuilt: defaultdict[str, set[Operator]] = defaultdict(set)
        self.largest_tensor = 0  # in bytes
        self.later_gradients = 0  # in bytes; they come after whatever is saved now has been read
        self.announced = 0  # the bytes of a result that is about to be made
        # The plain run holds these whether a tape does or not.
        self.model_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.ceiling = NO_ALARM  # it falls when the device refuses an allocation
        self.holdings: dict[int, weakref.ref[Holding]] = {}  # by the identity of the storage
        self.evictions = Evictions()
        self._numbers = 0  # of holdings so far
        self._parked_holdings = ParkedHoldings()
        self._lock = timeline.lock
        self._is_evicting = self._is_stopped = False
        self._is_exhausted = False  # nothing was left to evict, and no alarm tells of each rise
        self._most_without_garbage = 0  # the highest count with nothing left to evict
        # For an accelerator's control points.
        self._count = self._spare_bytes = 0  # as `make_room` left them
        self._checks_to_skip = self.count_at_last_check = 0
        self.has_skipped_checks = False  # since that check
        self._failure: BaseException | None = None  # that the next control point raises
        timeline.listener = weakref.ref(self)
        self.gauge.listen(self._before_allocating)

    # For a subclass.

    def limit(self, wanted: int) -> int:
        """The count to stay under, when so many more bytes are about to be allocated."""
        raise NotImplementedError

    def reserve(self) -> int:
        """On an accelerator: the bytes that may be allocated before the next control point."""
        raise NotImplementedError

    def may_skip_checks(self) -> bool:
        return True

    def room_to_rebuild(self, limit: int) -> int:
        """The bytes that the backward is sure to have for computing a dropped tensor again."""
        return 0

    def headroom(self, count: int) -> int:
        """With nothing left to evict: by how much the count may grow until the next alarm."""
        return 0

    def free_something_else(self) -> bool:
        """A last resort. Returns whether it has freed anything."""
        return False

    def on_saving(self, holding: Holding) -> None: ...

    def on_eviction(self, holding: Holding) -> None: ...

    def on_peak(self, peak: int) -> None: ...

    def on_least_peak_raised(self) -> None:
        """`peaks.least` has risen: nothing is left to evict, and more is held than before."""

    # Holding tensors.

    def save(self, tensor: Tensor, beneath: Store) -> Stored:
        """A saver. It leaves a tensor to any hooks of the user's that lie beneath."""
        with no_function_modes():
            if beneath is not Kept or not self._can_hold(tensor):
                return beneath(tensor)
            self._add(held := as_saved(tensor))
            self.control_point()
        return held

    def hold(self, held: Held) -> Held:
        """Lets the memory of a tensor that a tape holds be parked."""
        if self._can_hold(held.tensor):
            self._add(held)
        return held

    def _can_hold(self, tensor: Tensor) -> bool:
        is_usual = type(tensor) is Tensor and is_plain(tensor) and not is_weight(tensor)
        return is_usual and tensor.device == self.gauge.device

    def _add(self, held: Held) -> None:
        """To the holding of its storage, which it makes if there is none."""
        storage = held.tensor.untyped_storage()
        with self._lock:
            holding = self.holding_of(storage)
            size = storage.nbytes() if holding is None else holding.nbytes
            if size <= _TINY or (holding is None and page_in(storage)):  # only a pager moves that
                return
            if (nbytes := min(held.tensor.nbytes, size)) > self.largest_tensor:
                self.largest_tensor, self._checks_to_skip = nbytes, 0
            is_the_models = not held.is_saved and storage in self.model_storages
            if holding is None:
                if is_the_models:  # it could never go, and would be tried again and again
                    return
                self._numbers += 1
                self._enter(holding := Holding(self, storage, self._numbers))
            if held.is_saved and not holding.is_saved:
                self.on_saving(holding)
            holding.add(held, is_extra=not (held.is_saved or is_the_models))

    def note_new_storage(self, holding: Holding, storage: torch.UntypedStorage) -> None:
        with self._lock:
            self.holdings.pop(id(holding.storage), None)
            holding.storage = storage
            self._enter(holding)

    def _enter(self, holding: Holding) -> None:
        key = id(holding.storage)
        self.holdings[key] = weakref.ref(holding, functools.partial(self.holdings.pop, key))
        self.evictions.add(holding)

    def holding_of(self, storage: torch.UntypedStorage) -> Holding | None:
        reference = self.holdings.get(id(storage))
        return None if reference is None else reference()

    def live_holdings(self) -> list[Holding]:
        return [each for reference in list(self.holdings.values()) if (each := reference())]

    def lend(self, held: Held) -> Tensor:
        """The tensor, with its memory. That stays for as long as the result lives."""
        holding = held.holding
        assert holding is not None
        with self._lock:  # which keeps other threads from evicting meanwhile
            tensor = held.tensor  # from here on it is in use
            self.was_read, self.module = True, holding.module
            if holding.is_dropped:
                assert holding.source is not None
                with self.timeline.own():
                    holding.source.rebuild()
            elif holding.parked is not None or holding.arrive is not None:
                self._unpark(holding)
        self.control_point()
        return tensor.detach() if held.is_saved else tensor

    def lend_memory(self, holding: Holding) -> Tensor:
        with self._lock:
            if holding.parked is not None or holding.arrive is not None:
                self._unpark(holding)
            return holding.any_view()

    def _unpark(self, holding: Holding) -> None:
        with self._lock, self.timeline.own(), no_function_modes(), no_subclass_dispatch():
            if holding.parked is not None:
                self.control_point(holding.nbytes)
                self._start_unparking(holding)
            in_use = bytes_of(holding.storage)  # so that prefetching does not evict it
            holding.finish_unparking()
            self._prefetch()
            del in_use

    def _start_unparking(self, holding: Holding) -> None:
        self.recovering(holding.start_unparking)
        self.evictions.add(holding)

    def _prefetch(self) -> None:
        if (holding := self._parked_holdings.next_to_be_read()) is None:
            return
        assert holding.parked is not None
        if self.gauge.device.type == "cpu":  # whose own threads would have to copy
            holding.parked.expect_a_fetch()
        elif self.has_room_to_prefetch(holding.nbytes):
            self._start_unparking(holding)

    def has_room_to_prefetch(self, nbytes: int) -> bool:
        return self.gauge.live() + nbytes + self.reserve() <= min(self.limit(0), self.ceiling)

    def forget_the_dead(self) -> None:
        with self._lock:
            self.evictions.forget_the_dead()
            self._parked_holdings.forget_the_dead()

    # Counting.

    def after_a_stretch(self, peak: int) -> None:
        self.on_peak(peak)
        if self._is_exhausted:
            self._note_least(peak)

    def take_peaks(self) -> Peaks:
        peaks, self._is_exhausted = self.timeline.take_peaks(), False
        return peaks

    # Making room.

    def control_point(self, wanted: int = 0) -> None:
        """Makes room for `wanted` bytes, and on an accelerator for all until the next one."""
        self.raise_any_failure()
        wanted += self.announced
        if self.gauge.sees_each_allocation:
            if self.gauge.is_near_capacity:
                self.make_room(0)
        elif self._checks_to_skip > 0 and not wanted:
            self._checks_to_skip -= 1
            self.has_skipped_checks = True
        else:
            try:
                self.gauge.hold_still(True)
                self._check(wanted)
            finally:
                self.gauge.hold_still(False)

    def _check(self, wanted: int) -> None:
        self.timeline.mark()
        reserve = self.reserve()
        self.make_room(wanted + reserve)
        if self.gauge.resets_its_peak:  # or what was evicted would hide the next peak
            self.gauge.forget_peak()
        self.count_at_last_check, self.has_skipped_checks = self._count + wanted, False
        # Reading the counters takes as long as a small kernel, so with room to spare it waits.
        spare = self._spare_bytes // max(reserve, TENSORS_IN_A_KERNEL * self.largest_tensor, 1)
        if self.largest_tensor and self.may_skip_checks():
            self._checks_to_skip = min(spare, _MOST_SKIPPED_CHECKS)

    def _freeing(self, free: Callable[..., bool], *args: int) -> bool:
        was_still = self.gauge.hold_still(False)
        has_freed = free(*args)
        self.gauge.hold_still(was_still)
        return has_freed

    def check_now(self) -> None:
        """A control point that is never skipped, for where the step may take another course."""
        self._checks_to_skip = 0
        self.control_point()

    def fail_later(self, error: BaseException) -> None:
        self._failure = error
        if isinstance(error, OSError):  # its frames would keep tensors from being evicted
            error.__traceback__ = error.__context__ = None

    def raise_any_failure(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def stop(self) -> None:
        """It evicts no more. What it holds can still be loaded."""
        self._is_stopped = True
        self.gauge.set_alarm(NO_ALARM)

    def try_to_make_room(self, wanted: int) -> bool:
        """For an allocation that can be avoided, and so is no part of the least."""
        return self.make_room(wanted, is_needed=False)

    def make_room(self, wanted: int, is_needed: bool = True) -> bool:
        """Evicts until so many more bytes fit. Returns whether they do."""
        with self._lock:
            if self._is_evicting or self._is_stopped:  # parking may itself allocate
                return True
            try:
                self._is_evicting = True
                return self._make_room(wanted, is_needed)
            finally:
                self._is_evicting = False

    def _make_room(self, wanted: int, is_needed: bool) -> bool:
        is_exact = self.gauge.sees_each_allocation and wanted < EVERYTHING
        limit = min(self.limit(wanted if is_exact else 0), self.ceiling)
        limit = max(limit, self.timeline.peaks.least)  # there is no use in staying lower than that
        excess = self.gauge.live() + wanted - limit
        if excess > 0:
            with no_function_modes(), no_subclass_dispatch():
                with self.timeline.own():
                    excess = self._evict(limit - wanted, limit)
                for last_resort in self._collect_garbage, self.free_something_else:
                    if excess > 0 and is_needed and last_resort():
                        excess = self.gauge.live() + wanted - limit
                if excess > 0 and is_needed and is_exact:
                    self._note_least(limit + excess)
        headroom = self.headroom(limit + excess) if excess > 0 and is_needed else 0
        self._is_exhausted = excess > 0 and (headroom > 0 or not self.gauge.sees_each_allocation)
        self._count = limit + excess - wanted
        self._spare_bytes = -excess
        self._checks_to_skip = 0
        self.gauge.set_alarm(max(limit, self.timeline.peaks.least) + headroom)
        return excess <= 0

    def _collect_garbage(self) -> bool:
        """Only at a new high, since under the least budget each step runs out of evictions."""
        if self.gauge.live() <= self._most_without_garbage:
            return False
        has_freed = self._freeing(collect_what_is_overdue)
        self._most_without_garbage = max(self._most_without_garbage, self.gauge.live())
        return has_freed

    def _evict(self, target: int, limit: int) -> int:
        """Returns by how many bytes the count is still above the `target`."""
        has_evicted = False
        while (excess := self.gauge.live() - target) > 0:
            if not self._freeing(self.evict_one, limit):
                break
            has_evicted = True
        if has_evicted:
            self.gauge.after_freeing()
        return excess

    def evict_one(self, limit: int, most: float = math.inf) -> bool:
        """False if no saved tensor can go, at a price of `most` seconds for each byte."""
        if (holding := self.evictions.evict_one(self.room_to_rebuild(limit), most)) is None:
            return False
        self.has_evicted = True
        if holding.parked is not None:
            self._parked_holdings.add(holding)
        self.on_eviction(holding)
        return True

    def _note_least(self, nbytes: int) -> None:
        if nbytes > self.timeline.peaks.least:
            self.timeline.peaks.least = nbytes
            self.on_least_peak_raised()

    def _before_allocating(self, nbytes: int, has_failed: bool) -> str | None:
        """The CPU's allocator calls this, in the middle of any kernel."""
        try:
            if has_failed:
                self._after_running_out(nbytes)
                self.make_room(nbytes)
            elif not (self.make_room(nbytes) or self.gauge.can_give(nbytes)):
                return _NO_MEMORY
        except (Exception, SystemExit) as error:  # such as a full disk; a control point raises it
            self.fail_later(error)
            self.gauge.set_alarm(NO_ALARM)
        return None

    def _after_running_out(self, wanted: int) -> None:
        refused = self.gauge.live() + wanted
        self.ceiling = min(self.ceiling, int(_SHARE_AFTER_A_FAILURE * refused))
        self.make_room(EVERYTHING)

    def recovering(self, function: Callable[[], _T]) -> _T:
        """Calls it again, with all evicted, if an accelerator runs out. A CPU's allocator does."""
        try:
            return function()
        except RuntimeError as error:
            if self.gauge.sees_each_allocation or not is_out_of_memory(error):
                raise
        self._after_running_out(self.largest_tensor)
        return function()
