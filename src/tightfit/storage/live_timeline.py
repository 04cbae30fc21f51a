"""The timeline of a run that is going on, with what the plain run would hold beside it."""

from __future__ import annotations

import bisect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tightfit.storage.balance import Amount, Balance
from tightfit.storage.gauge import Gauge, gauge_for
from tightfit.storage.timeline import Role, Span, Timeline, storages_on


@dataclass
class Peaks:
    """The most bytes at any moment of some stretches of time."""

    real: int = 0  # that the device did hold
    least: int = 0  # at a moment when nothing was left to evict; 0 if there was none
    all_kept: int = 0  # had nothing been evicted
    plain: int = 0  # had tightfit done nothing at all

    @property
    def has_run_out_of_evictions(self) -> bool:
        return self.least > 0

    def __or__(self, other: Peaks) -> Peaks:
        """The peaks of both together: the higher of each pair."""
        return Peaks(**{name: max(own, vars(other)[name]) for name, own in vars(self).items()})

    def without(self, nbytes: int) -> Peaks:
        """Each peak, lower by so many bytes that are not to count."""
        return Peaks(**{name: max(peak - nbytes, 0) for name, peak in vars(self).items()})


class PeakListener(Protocol):
    def after_a_stretch(self, peak: int) -> None: ...


class _Lifetime(weakref.ref[object]):
    __slots__ = ("span",)
    span: Span


class LiveTimeline(Timeline):
    """It reads the gauge as each stretch ends, and keeps only the peaks of those readings."""

    def __init__(self, gauge: Gauge, lock: AbstractContextManager[object] | None = None):
        super().__init__()
        self.gauge, self.lock = gauge, lock or threading.RLock()
        self.listener: Callable[[], PeakListener | None] = lambda: None
        self.peaks = Peaks()
        self.absent = Balance()  # what a step which keeps everything would now hold on top
        self.stood_in = Balance()  # and what the plain step would hold on top of that
        self.own_depth = 0  # how deep within `own`
        self._lifetimes: dict[Span, _Lifetime] = {}
        self._ended: list[_Lifetime] = []  # as in `Balance`, no Python runs when an owner dies

    def mark(self) -> int:
        with self.lock:
            peak, peaks = self.gauge.take_peak(), self.peaks
            peaks.real = max(peaks.real, peak)
            if (listener := self.listener()) is not None:
                listener.after_a_stretch(peak)
            absent, stood_in = self.absent.settle(), self.stood_in.settle()
            if not self.own_depth:
                peaks.all_kept = max(peaks.all_kept, peak + absent)
                peaks.plain = max(peaks.plain, peak + absent + stood_in)
            self.now += 1
            while self._ended:
                span = self._ended.pop().span
                span.freed = self.now
                del self._lifetimes[span]
            return self.now

    @contextmanager
    def own(self) -> Iterator[None]:
        """What is allocated and freed within is no part of the plain step."""
        self.mark()
        self.own_depth += 1
        try:
            yield
        finally:
            self.mark()
            self.own_depth -= 1

    def follow(self, owner: object, role: Role, nbytes: int, module: str) -> Span:
        """Adds a span that lasts for as long as `owner` lives."""
        lifetime = _Lifetime(owner, self._ended.append)
        lifetime.span = span = self.add(role, nbytes, module)
        self._lifetimes[span] = lifetime
        return span

    def forget_the_freed(self) -> None:
        with self.lock:
            self.spans = [span for span in self.spans if span.freed is None]

    def spans_since(self, moment: int) -> list[Span]:
        return self.spans[bisect.bisect_left(self.spans, moment, key=lambda span: span.made) :]

    def stand_in(self, owner: object, nbytes: int) -> Amount:
        """The plain step holds so many bytes more, or fewer, for as long as `owner` lives."""
        self.mark()
        amount = self.stood_in.add(owner, nbytes)
        if nbytes > 0:  # it may be gone before the next mark
            self.peaks.plain = max(self.peaks.plain, self._plain_now())
        return amount

    def plain_now(self) -> int:
        self.mark()
        return self._plain_now()

    def _plain_now(self) -> int:
        return self.gauge.live() + self.absent.total + self.stood_in.total

    @property
    def peak(self) -> int:
        """Since the peaks were last taken."""
        self.mark()
        return self.peaks.real

    def take_peaks(self) -> Peaks:
        self.mark()
        peaks, self.peaks = self.peaks, Peaks()
        return peaks


def watching(device: torch.device, older: Iterable[Tensor] = ()) -> LiveTimeline:
    """A timeline of all that is allocated from now on, and of these `older` tensors.

    Its peaks are exact, so on an accelerator it resets `max_memory_allocated`.
    """
    gauge = gauge_for(device)
    gauge.resets_its_peak = True
    gauge.include(storages_on(device, older))
    gauge.forget_peak()
    return LiveTimeline(gauge)


def peak_of(function: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `function` adds. Unlike `measure`, this works under a profiler."""
    timeline = watching(device)
    function()
    return timeline.peak
