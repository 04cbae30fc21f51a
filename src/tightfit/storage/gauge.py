"""Reads how many bytes a run holds on its device right now, and how many the device can give."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from tightfit.core.cpu_allocator import ANY_THREAD, KERNELS_THREADS, NO_ALARM, Listener, Tally
from tightfit.storage import system

Storages = Iterable[torch.UntypedStorage]

_ACCELERATOR_GRANULE = 512  # bytes; CUDA's allocator rounds each block up to a multiple of this
# What a run leaves free: a share for fragmentation, and an amount for libraries and the driver.
_CPU_SHARE_LEFT = 0.03
_CPU_BYTES_LEFT = 64 * 2**20
_CARD_SHARE_LEFT = 0.05
_CARD_BYTES_LEFT = 256 * 2**20
_HEAP_GROWTH = 4  # glibc's heap stays under so many times the tensors that have been alive at once
_SECONDS_BETWEEN_READINGS = 1.0


def allocated(nbytes: int, device: torch.device) -> int:
    """The bytes that a tensor of this size takes from its device's allocator."""
    return nbytes if device.type == "cpu" else nbytes + -nbytes % _ACCELERATOR_GRANULE


class Gauge:
    """Counts what is allocated after it was made, and the older memory that it is told of."""

    device: torch.device
    sees_each_allocation = False
    """If not, its owner must make room ahead."""
    resets_its_peak = False
    """Whether each peak is to be exact, though that resets `max_memory_allocated`."""
    is_near_capacity = False
    """Whether `capacity` has to be read again and again."""

    def live(self) -> int:
        raise NotImplementedError

    def take_peak(self) -> int:
        """The most since the last call. An accelerator knows that only for a new record."""
        raise NotImplementedError

    def forget_peak(self) -> None:
        """On an accelerator this resets `max_memory_allocated`, so it is done seldom."""
        raise NotImplementedError

    def hold_still(self, is_still: bool) -> bool:
        """While it is, nothing is allocated or freed, so one reading serves. Returns if it was."""
        return False

    def include(self, storages: Storages) -> None:
        """Counts these too, though they may be older. Pass all such memory in one call."""
        raise NotImplementedError

    def add(self, nbytes: int) -> None:
        """Counts so many bytes more, for memory that it `has_missed`."""
        raise NotImplementedError

    def before_emptying(self, storage: torch.UntypedStorage) -> None:
        """Its memory is about to be freed, though it lives on."""

    def has_missed(self, storage: torch.UntypedStorage) -> bool:
        """Whether it is known to be no part of the count."""
        return False

    def capacity(self, budget: int) -> int:
        """The highest count that the device has room for, less a margin."""
        raise NotImplementedError

    def can_give(self, nbytes: int) -> bool:
        """False if the system would grant an allocation, and kill the process for using it."""
        return True

    def listen(self, listener: Listener) -> None:
        """The method hears of an allocation that would pass the alarm, or that has failed."""

    def set_alarm(self, limit: int) -> None: ...

    def unheard_bytes(self) -> int:
        """The most that a CPU's kernels have held at once on threads that call no listener."""
        return 0

    def after_freeing(self) -> None: ...


class _CpuGauge(Gauge):
    sees_each_allocation = True

    def __init__(self, is_for_this_thread: bool):
        self.device = torch.device("cpu")
        self._tally = Tally(threading.get_ident() if is_for_this_thread else ANY_THREAD)
        self._unheard = None if is_for_this_thread else Tally(KERNELS_THREADS)
        self._counts = self._tally.counts
        self._older: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._older_bytes = 0
        self._can_read_the_system = system.is_readable()
        self._largest = system.Size(0, 0, 0)  # that the process may have, as last read
        self._read_at = -math.inf
        self._whole = NO_ALARM  # the count at which the process would be that large
        self._near_from = NO_ALARM  # the count from which glibc must return what is freed

    def live(self) -> int:
        return int(self._counts.live + self._older_bytes)

    def take_peak(self) -> int:
        peak, self._counts.peak = self._counts.peak, self._counts.live
        return int(peak + self._older_bytes)

    def forget_peak(self) -> None:
        self.take_peak()

    def has_missed(self, storage: torch.UntypedStorage) -> bool:
        return id(storage) not in self._older and not self._tally.has_counted(storage)

    def include(self, storages: Storages) -> None:
        for storage in filter(self.has_missed, storages):
            self._include(storage)

    def add(self, nbytes: int) -> None:
        self._older_bytes += nbytes

    def before_emptying(self, storage: torch.UntypedStorage) -> None:
        if self._older.pop(id(storage), None) is not None:
            self._older_bytes -= storage.nbytes()

    def _include(self, storage: torch.UntypedStorage) -> None:
        key, nbytes, reference = id(storage), storage.nbytes(), weakref.ref(self)

        def forget(_: object) -> None:
            if (gauge := reference()) is not None:
                del gauge._older[key]
                gauge._older_bytes -= nbytes

        self._older[key] = weakref.ref(storage, forget)
        self._older_bytes += nbytes

    def capacity(self, budget: int) -> int:
        if not self._can_read_the_system:
            return NO_ALARM
        is_due = time.monotonic() > self._read_at + _SECONDS_BETWEEN_READINGS
        if is_due:
            self._read_at, self._largest = time.monotonic(), system.largest_size()
        if is_due or self.is_near_capacity:
            self._whole = self.live() + self._room()
        whole = self._whole
        if _HEAP_GROWTH * budget > whole and not self.is_near_capacity:
            self._near_from = self._older_bytes + (whole - self._older_bytes) // _HEAP_GROWTH
        return int(whole * (1 - _CPU_SHARE_LEFT)) - min(_CPU_BYTES_LEFT, whole // 4)

    def _room(self) -> int:
        return min(
            most - now for most, now in zip(self._largest, system.process_size(), strict=True)
        )

    def can_give(self, nbytes: int) -> bool:
        if not self.is_near_capacity:
            return True
        if system.process_size().resident + nbytes <= self._largest.resident:
            return True
        system.return_freed_blocks()
        return nbytes <= system.free_bytes()

    def listen(self, listener: Listener) -> None:
        self._listener = weakref.WeakMethod(listener)
        self._tally.listener = weakref.WeakMethod(self._on_alarm)

    def _on_alarm(self, nbytes: int, has_failed: bool) -> str | None:
        if self.live() + nbytes > self._near_from:
            self.is_near_capacity, self._near_from = True, NO_ALARM
            system.stop_keeping_freed_blocks()
        listener = self._listener()
        return None if listener is None else listener(nbytes, has_failed)

    def set_alarm(self, limit: int) -> None:
        self._counts.alarm = min(limit, self._near_from) - self._older_bytes

    def unheard_bytes(self) -> int:
        return 0 if self._unheard is None else int(self._unheard.counts.peak)

    def after_freeing(self) -> None:
        if self.is_near_capacity:
            system.return_freed_blocks()


class _Counters(NamedTuple):
    live: int
    record: int  # the most that has been live since the peak was last reset


_accelerator_gauges: weakref.WeakSet[_AcceleratorGauge] = weakref.WeakSet()


class _AcceleratorGauge(Gauge):
    """It reads the allocator's counters, which the host keeps, so it never waits for the device."""

    def __init__(self, device: torch.device):
        self.device, self._module = device, torch.get_device_module(device)
        if not hasattr(self._module, "memory_stats_as_nested_dict"):
            raise RuntimeError(
                f"tightfit cannot keep a budget on {device}, whose allocator counts no peak. "
                "tightfit.checkpoint_modules saves memory without one"
            )
        self._index = self._module.current_device() if device.index is None else device.index
        self._is_still = False
        self._still_reading: _Counters | None = None
        self._last = self._read()
        self._others = self._last.live  # the bytes that are not the run's
        self._untaken_peak = 0
        self._read_at, self._whole = -math.inf, 0
        _accelerator_gauges.add(self)

    def hold_still(self, is_still: bool) -> bool:
        was_still, self._is_still, self._still_reading = self._is_still, is_still, None
        return was_still

    def _read(self) -> _Counters:
        reading = self._still_reading or self._ask_the_allocator()
        if self._is_still:
            self._still_reading = reading
        return reading

    def _ask_the_allocator(self) -> _Counters:
        """It builds a table of some 150 numbers each time, and has no call for just these two."""
        statistics = self._module.memory_stats_as_nested_dict(self.device)
        if not statistics:  # nothing has been allocated yet
            return _Counters(0, 0)
        counts = statistics["allocated_bytes"]["all"]
        return _Counters(counts["current"], counts["peak"])

    def live(self) -> int:
        return self._read().live - self._others

    def take_peak(self) -> int:
        self._note(self._read())
        peak, self._untaken_peak = self._untaken_peak, 0
        if self.resets_its_peak:
            self._reset(self._last)
        return peak - self._others

    def forget_peak(self) -> None:
        self._reset(self._read())
        self._untaken_peak = 0

    def _note(self, now: _Counters) -> None:
        peak = now.record if now.record > self._last.record else now.live
        self._untaken_peak, self._last = max(self._untaken_peak, peak), now

    def _reset(self, now: _Counters) -> None:
        """The device has one record for all gauges, so the others note it first."""
        for gauge in list(_accelerator_gauges):
            if gauge._index == self._index:
                if gauge is not self:
                    gauge._note(now)
                gauge._last, gauge._still_reading = _Counters(now.live, now.live), None
        self._module.reset_peak_memory_stats(self.device)

    def include(self, storages: Storages) -> None:
        own = sum(allocated(storage.nbytes(), self.device) for storage in set(storages))
        live = self._read().live
        if own and not live:
            raise RuntimeError(
                f"the allocator of {self.device} counts no bytes, so tightfit cannot keep a budget "
                "there. Use torch's own allocator, and leave its caching on"
            )
        self._others = max(min(self._others, live - own), 0)

    def capacity(self, budget: int) -> int:
        if time.monotonic() > self._read_at + _SECONDS_BETWEEN_READINGS:
            free, total = self._module.mem_get_info(self.device)
            share_of = getattr(self._module, "get_per_process_memory_fraction", lambda _: 1)
            available = free + self._module.memory_reserved(self.device)
            self._whole = min(available, int(share_of(self.device) * total))
            self._read_at = time.monotonic()
        left = int(_CARD_SHARE_LEFT * self._whole)
        return self._whole - left - min(_CARD_BYTES_LEFT, left) - self._others


def gauge_for(device: torch.device, is_for_this_thread: bool = False) -> Gauge:
    """A CPU's can leave out what other threads allocate, as `measure` does."""
    return _CpuGauge(is_for_this_thread) if device.type == "cpu" else _AcceleratorGauge(device)


def is_out_of_memory(error: BaseException) -> bool:
    is_a_cpus = type(error) is RuntimeError and "can't allocate memory" in str(error)
    return is_a_cpus or isinstance(error, torch.OutOfMemoryError)
