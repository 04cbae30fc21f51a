"""The guard of a whole run: what its budget comes to in bytes, at each moment."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from tightfit.budget.guard.guard import Guard
from tightfit.budget.guard.holdings import Holding
from tightfit.core.cpu_allocator import NO_ALARM
from tightfit.fit.options import Options
from tightfit.fit.timeline import Fates, Timeline
from tightfit.storage.gauge import Gauge
from tightfit.storage.places import Place

# Left free for what the count cannot foresee, such as the scratch of a kernel's other threads.
_SLACK_SHARE, _SLACK_BYTES, _MOST_SLACK_SHARE = 1 / 200, 2**19, 1 / 20
# On an accelerator: the reserve as a multiple of the largest known rise, or of all that is new.
_RESERVE, _RESERVE_IN_A_NEW_STEP = 1.25, 32


class Owner(Protocol):
    def free_something_else(self) -> bool: ...
    def on_new_least(self) -> None: ...


class RunGuard(Guard):
    def __init__(self, gauge: Gauge, place: Place, options: Options, timeline: Timeline):
        super().__init__(gauge, place)
        self._budget, self._timeline = options.budget, timeline
        self.owner: Callable[[], Owner | None] = lambda: None
        self.unmade_state = 0  # bytes that the first update is yet to make,
        self.unallocated = 0  # and how many of them will be on the device
        self.at_start = 0  # the count as the step began
        self.gradients_to_come = 0
        self.saved: Counter[str] = Counter()  # these three by module, in this step
        self._dropped: Counter[str] = Counter()
        self._parked: Counter[str] = Counter()
        self._evicted: set[int] = set()
        # For an accelerator: the largest rise between control points, and the sizes at the time.
        self.is_new_kind, self.size = True, 1
        self._rise, self._size_at_rise, self._tensor_at_rise = 0, 1, 1
        self.is_in_step = False

    def begin_step(self, gradients_to_come: int) -> None:
        self.forget_the_dead()
        self.at_start, self.gradients_to_come = self.gauge.live(), gradients_to_come
        self.has_evicted, self.largest_tensor, self.is_in_step = False, 0, True
        for counts in (self.saved, self._dropped, self._parked, self._evicted):
            counts.clear()

    def fates(self) -> dict[str, Fates]:
        dropped, parked = self._dropped, self._parked
        return {
            name: Fates(max(saved - dropped[name] - parked[name], 0), dropped[name], parked[name])
            for name, saved in self.saved.items()
        }

    def on_saving(self, holding: Holding) -> None:
        self.saved[holding.module] += holding.nbytes

    def on_eviction(self, holding: Holding) -> None:
        if holding.is_saved and holding.number not in self._evicted:
            self._evicted.add(holding.number)
            (self._dropped if holding.is_dropped else self._parked)[holding.module] += (
                holding.nbytes
            )

    def on_new_least(self) -> None:
        if (owner := self.owner()) is not None:
            owner.on_new_least()

    def free_something_else(self) -> bool:
        return (owner := self.owner()) is not None and owner.free_something_else()

    def budget_bytes(self, plain_peak: int = 0) -> int:
        """What the user asked for. A share grows with the plain peak, and "min" with the least."""
        budget = self._budget
        if budget is None:
            return self.gauge.capacity(NO_ALARM)
        if budget.takes_the_least:
            return self._timeline.least_peak
        return budget.in_bytes(max(plain_peak, self._timeline.plain_peak))

    @property
    def has_room_for_the_plain_run(self) -> bool:
        return self._budget is not None and self._budget.is_share and self._budget.amount >= 1

    def limit(self, wanted: int) -> int:
        plain = 0
        if self._budget is not None and self._budget.is_share:
            self.observe()
            now = self.gauge.live() + wanted + self.absent + self.stood_in
            plain = max(self.peaks.plain, 0 if self._own_work else now) + self.unmade_state
        budget = NO_ALARM if self.has_room_for_the_plain_run else self.budget_bytes(plain)
        budget = min(budget, self.gauge.capacity(budget))
        slack = min(_SLACK_SHARE * budget + _SLACK_BYTES, _MOST_SLACK_SHARE * budget)
        return budget - math.ceil(slack) - self.unallocated

    def room(self) -> int:
        """For all that a step adds."""
        return min(self.limit(0), self.ceiling) - self.at_start

    def room_to_rebuild(self, limit: int) -> int:
        return limit - self.at_start - self.gradients_to_come

    def is_short_of(self, nbytes: int) -> bool:
        """Whether so many more bytes would have to be made room for."""
        return self.gauge.live() + self.absent + nbytes > min(self.limit(0), self.ceiling)

    def observe(self) -> None:
        super().observe()
        if self.is_in_step and self.gauge.rise > self._rise:
            self._rise = self.gauge.rise
            self._size_at_rise = max(self.size, self._size_at_rise)
            self._tensor_at_rise = max(self.largest_tensor, self._tensor_at_rise)

    def reserve(self) -> int:
        if self.is_new_kind:
            added = max(self.gauge.live() - self.at_start, self.largest_tensor)
            return _RESERVE_IN_A_NEW_STEP * added + self._rise
        # Attention and contrastive losses grow with the square of their input.
        growth = max(
            1, (self.size / self._size_at_rise) ** 2, self.largest_tensor / self._tensor_at_rise
        )
        return int(_RESERVE * growth * self._rise)
