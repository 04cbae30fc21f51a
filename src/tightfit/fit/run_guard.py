"""The guard of a whole run: what its budget comes to in bytes, at each moment.

A CPU's allocator calls the guard before it passes the limit. An accelerator's cannot, so there the
guard keeps a *reserve* free: room for the largest *rise* of the count between two *control points*.
Those are where a tensor is saved or loaded. At each the guard *checks* the count, unless there is
so much room that it skips some.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from tightfit.budget.guard.guard import TENSORS_IN_A_KERNEL, Guard
from tightfit.budget.guard.holdings import Holding
from tightfit.budget.guard.pages import PageAccount
from tightfit.core.cpu_allocator import NO_ALARM
from tightfit.fit.figures import Fates, RunFigures
from tightfit.fit.options import Options
from tightfit.storage.homes import Traffic
from tightfit.storage.live_timeline import LiveTimeline
from tightfit.storage.places import Place
from tightfit.storage.timeline import Fate, Role

# Left free for what the count cannot foresee, such as the scratch of a kernel's other threads.
_SLACK_SHARE = 1 / 200
_SLACK_BYTES = 2**19
_MOST_SLACK_SHARE = 1 / 20
_UNHEARD_MARGIN = 2  # threads that have taken turns so far may overlap
_MOST_FAMILIAR_CALLS = 4096
HEADROOM = 1 / 20  # of the count
_SPANS_IN_A_SMALL_STEP = 1000
_FATES = Fate.KEPT, Fate.RECOMPUTED, Fate.PARKED  # in the order of `Fates`
RESERVE = 1.25  # times the largest known rise
# Times all that the step has allocated, while no rise is known. It is a generous guess, since one
# operator, such as a head, can make many times its input. Too much only slows that one step.
_RESERVE_IN_A_NEW_STEP = 32
_MEASURED_AGAIN_FROM = 1.1  # times the size of the step whose rise is known


class _Rise(NamedTuple):
    """The most that an accelerator has allocated between two checks, and in what step."""

    nbytes: int
    size: int

    def scaled(self, size: int, power: int) -> float:
        """For a step of another size, if it grows with that `power` of the size."""
        return float(self.nbytes * max(size / self.size, 1) ** power)


class GuardOwner(Protocol):
    def on_least_peak_raised(self) -> None: ...


class RunGuard(Guard):
    """Works out the count at which to evict. All of these are in bytes:

    budget     What the user asked for. A step that passes it is refused.
    capacity   What the device has for this run. It is the budget if the user gave none.
    limit      The lower of those two, less some slack and the optimiser's state that is to come.
    ceiling    Unbounded until the device refuses an allocation, and then a little below that count.
               Eviction starts at the lower of the limit and the ceiling.
    room       What a step may add before eviction starts.
    """

    pages: PageAccount | None = None  # see `paging_guard.py`

    def __init__(self, timeline: LiveTimeline, place: Place, options: Options, figures: RunFigures):
        super().__init__(timeline, place)
        self._budget, self._figures = options.budget, figures
        self.owner: Callable[[], GuardOwner | None] = lambda: None
        self.is_in_step = False
        self._place_has_failed = False
        self._spans_left = 0  # when the dead were last forgotten
        self._rises: dict[Hashable, _Rise] = {}  # by the kind of step
        self._familiar_calls: set[Hashable] = set()  # of the steps that had a backward

        # The optimiser's state that the first update is yet to make, in bytes.
        self.future_state = 0
        self.future_state_on_device = 0  # the part of it that will stay on the device

        # As the step began.
        self._kind: Hashable = None
        self._size = 1
        self._began = 0  # a moment of the timeline
        self.at_start = 0  # the count, without pages
        self.plain_at_start = 0  # what the plain run held
        self._away_state = 0  # the optimiser's state that was paged out
        self._gradients_to_come = 0  # that will stay on the device

        # In this step.
        self._calls: set[Hashable] = set()
        self._is_familiar = False  # whether they all are
        self._has_checked = False
        self._is_new = False  # it does something that no step has done
        self._measured_rise: int | None = None  # the largest so far, if each one is seen

    # The parts of an iteration.

    def before_step(self) -> None: ...

    def begin_step(self, kind: Hashable, size: int, gradients_to_come: int) -> None:
        self._kind, self._size = kind, size
        if self.largest_tensor:  # or the last step held nothing, as when it generated a token
            self.forget_the_dead()
        self.at_start = self.unpaged_bytes()
        self.plain_at_start = self.gauge.live()
        self._gradients_to_come = gradients_to_come
        self.is_in_step = True
        self.has_evicted = self._has_checked = False
        self.largest_tensor = self.later_gradients = 0
        self.rebuilt.clear()
        self._calls.clear()
        self._began = self.timeline.now
        self._measured_rise = None
        # Or after a short first batch, the reserve would grow with the square of each later one.
        if kind in self._rises and size > _MEASURED_AGAIN_FROM * self._rises[kind].size:
            self._measure_rises()

    def forget_the_dead(self) -> None:
        super().forget_the_dead()
        self.timeline.forget_the_freed()
        self._spans_left = len(self.timeline.spans)

    def note_call(self, call: Hashable) -> None:
        """`call` is equal for those that run the same kernels on the same shapes."""
        self._calls.add(call)
        was_familiar, self._is_familiar = self._is_familiar, self._calls <= self._familiar_calls
        if was_familiar and not self._is_familiar:
            self.make_room(0)
        # A step has no end if the loop makes graph after graph, and runs no backward.
        if len(self.timeline.spans) > 2 * self._spans_left + _SPANS_IN_A_SMALL_STEP:
            self.timeline.mark()  # which ends the spans of the dead
            self.forget_the_dead()

    def note_something_new(self) -> None:
        """Earlier steps do not tell how much this one allocates at once."""
        self._is_new = True
        self._measure_rises()

    def _measure_rises(self) -> None:
        """An accelerator's, until the step ends."""
        self.timeline.mark()
        self.gauge.forget_peak()
        self.gauge.resets_its_peak = True
        self._measured_rise = self._measured_rise or 0

    def learn_the_rise(self) -> None:
        """The latest step has done all that one of its kind does."""
        known = self._rises.get(self._kind)
        if known is not None and self._measured_rise is not None and self._size > known.size:
            self._rises[self._kind] = _Rise(max(known.nbytes, self._measured_rise), self._size)

    def note_backward(self, is_running: bool) -> None: ...

    def note_a_whole_step(self) -> None:
        """The latest step has run to the end of its backward."""
        if len(self._familiar_calls) > _MOST_FAMILIAR_CALLS:
            self._familiar_calls.clear()
        self._familiar_calls |= self._calls

    def end_step(self) -> None:
        self.is_in_step = self._is_new = self.gauge.resets_its_peak = False
        self._is_familiar = False

    def begin_update(self, scratch: int, is_in_pieces: bool) -> None:
        self.make_room(scratch)
        self.future_state_on_device = self.future_state = 0  # the update is about to allocate it

    def end_update(self) -> None:
        self._figures.traffic, self.place.traffic = self.place.traffic, Traffic()

    # What became of the saved tensors.

    def fates(self) -> dict[str, Fates]:
        """In this step, by module."""
        found: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
        for span in self.timeline.spans_since(self._began):
            if span.role is Role.ACTIVATION:
                found[span.module][_FATES.index(span.fate)] += span.nbytes
        return {name: Fates(*nbytes) for name, nbytes in found.items()}

    def on_saving(self, holding: Holding) -> None:
        holding.span = self.timeline.follow(
            holding, Role.ACTIVATION, holding.nbytes, holding.module
        )

    def on_eviction(self, holding: Holding) -> None:
        if holding.span is not None and holding.span.fate is Fate.KEPT:
            holding.span.fate = Fate.RECOMPUTED if holding.is_dropped else Fate.PARKED

    def on_least_peak_raised(self) -> None:
        if (owner := self.owner()) is not None:
            owner.on_least_peak_raised()

    # A full disk.

    def fail_later(self, error: BaseException) -> None:
        """Between steps a full disk raises nothing, so that the run can be saved."""
        self._place_has_failed |= isinstance(error, OSError)
        if self.is_in_step or not isinstance(error, OSError):
            super().fail_later(error)

    def recover_from_a_full_disk(self) -> bool:
        """Returns whether it had failed, and so passed the limit. It raises if it fails again."""
        if not self._place_has_failed:
            return False
        self._failure = None
        self.make_room(0)
        self._place_has_failed = False
        return True

    # The count.

    def make_room_for_the_loop(self) -> None:
        """Before control goes back to the loop, where no guard looks at an accelerator."""
        self.make_room(0)

    def unpaged_bytes(self) -> int:
        """The count, but for the pages that are on the device just now."""
        return self.gauge.live()

    # The limit.

    def budget_bytes(self, plain_peak: int = 0) -> int:
        """What the user asked for. A share grows with the plain peak, and "min" with the least."""
        budget = self._budget
        if budget is None:
            return self.gauge.capacity(NO_ALARM)
        if budget.takes_the_least:
            return self._figures.least_peak
        return budget.in_bytes(max(plain_peak, self._figures.plain_peak))

    @property
    def has_room_for_the_plain_run(self) -> bool:
        return self._budget is not None and self._budget.is_share and self._budget.amount >= 1

    def limit(self, wanted: int) -> int:
        if self.has_room_for_the_plain_run:
            budget = NO_ALARM
        elif self._budget is not None and self._budget.is_share:
            budget = self.budget_bytes(self._plain_peak_so_far(wanted))
        else:
            budget = self.budget_bytes()
        budget = min(budget, self.gauge.capacity(budget))
        return budget - self._slack(budget) - self.future_state_on_device

    def _slack(self, budget: int) -> int:
        unforeseen: float = _UNHEARD_MARGIN * self.gauge.unheard_bytes()
        # A CPU's earlier steps have shown all that goes unheard, but paging allocates as it evicts.
        if not (self._is_familiar and self.gauge.sees_each_allocation and self.pages is None):
            unforeseen = max(unforeseen, _SLACK_SHARE * budget)
        return math.ceil(min(unforeseen + _SLACK_BYTES, _MOST_SLACK_SHARE * budget))

    def _plain_peak_so_far(self, wanted: int) -> int:
        """A share is of a peak that has not come yet. But that is no lower than this."""
        now = self.timeline.plain_now() + wanted
        if self.timeline.own_depth:  # which the plain run does not do
            now = 0
        return max(self.timeline.peaks.plain, now) + self.future_state

    def room(self) -> int:
        """For all that a step adds, if no weight has to leave."""
        return min(self.limit(0), self.ceiling) - self.plain_at_start + self._away_state

    def room_to_rebuild(self, limit: int) -> int:
        return limit - self.at_start - self._gradients_to_come

    def headroom(self, count: int) -> int:
        """Between steps it may be another model's memory, whose every allocation would wait."""
        may_get_more_to_evict = self.is_in_step or self.holdings or self.pages is not None
        return 0 if may_get_more_to_evict or self.gauge.is_near_capacity else int(HEADROOM * count)

    def is_short_of(self, nbytes: int) -> bool:
        """Whether so many more bytes would have to be made room for."""
        all_kept = self.gauge.live() + self.timeline.absent.total - self._away_state
        return all_kept + nbytes > min(self.limit(0), self.ceiling)

    # The reserve, on an accelerator.

    def on_peak(self, peak: int) -> None:
        if self._has_checked and self.is_in_step and not self.has_skipped_checks:
            rise, known = peak - self.count_at_last_check, self._rises.get(self._kind)
            if self._measured_rise is not None:
                self._measured_rise = max(self._measured_rise, rise)
            # A rise that has only grown in proportion to the step's size is nothing new.
            if known is None or rise > known.scaled(self._size, power=1):
                self._rises[self._kind] = _Rise(max(rise, 0), self._size)

    def may_skip_checks(self) -> bool:
        return not self.gauge.resets_its_peak

    def reserve(self) -> int:
        self._has_checked = True
        known = self._rises.get(self._kind)
        # Room is kept for the worst case: attention and contrastive losses grow with the square.
        expected = 0 if known is None else int(RESERVE * known.scaled(self._size, power=2))
        if self._is_new or known is None:
            added = max(self.unpaged_bytes() - self.at_start, self.largest_tensor)
            return max(expected, _RESERVE_IN_A_NEW_STEP * added)
        return max(expected, TENSORS_IN_A_KERNEL * self.largest_tensor)
