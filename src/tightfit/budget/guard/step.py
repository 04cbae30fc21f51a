"""The guard of one step under a plan, from its `with` until its backward has ended."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tightfit.budget.amounts import BudgetError
from tightfit.budget.guard.guard import TENSORS_IN_A_KERNEL, Guard
from tightfit.budget.guard.holdings import Held, as_saved
from tightfit.budget.runtime.cursor import Cursor
from tightfit.core.collector import still_postponing
from tightfit.core.cpu_allocator import NO_ALARM
from tightfit.core.denormals import THREADS_DIFFER, parts_keep_the_bits
from tightfit.core.devices import accelerator_in_use, accelerator_type
from tightfit.core.torch_private.backward import Backward, listen_to_backwards
from tightfit.core.torch_private.graph import saved_tensor_hooks_are_allowed
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.views import is_plain
from tightfit.recompute.escapes import let_go_of_unused_memory
from tightfit.replay.graph import ancestry
from tightfit.replay.trial import is_trial
from tightfit.storage.gauge import Gauge, allocated, gauge_for
from tightfit.storage.live_timeline import LiveTimeline
from tightfit.storage.meter import format_bytes
from tightfit.storage.places import HostMemory, UnpinnedMemory
from tightfit.storage.saved import Kept, Store, Stored, storing

_SCALARS = 1 << 14  # bytes that a loop may hold beside the step, such as losses and random states

# By plan: the guard of its latest step, and the leaves that its steps give gradients to.
_latest: weakref.WeakKeyDictionary[object, weakref.ref[StepGuard]] = weakref.WeakKeyDictionary()
_leaves: weakref.WeakKeyDictionary[object, list[weakref.ref[Tensor]]] = weakref.WeakKeyDictionary()


class Planned(NamedTuple):
    """In bytes."""

    budget: int
    peak: int
    largest_saved: int  # 0 if it is not known


def guard_for(plan: object, planned: Planned) -> StepGuard:
    """Forwards under one plan that come before one backward are one step."""
    guard = None
    for other, reference in list(_latest.items()):
        if (waiting := reference()) is not None and not waiting.has_ended:
            if other is plan and waiting.holds_anything():
                guard, waiting.has_strayed = waiting, True
            else:
                waiting.is_alone = False
    if guard is None:
        guard = StepGuard(_leaves.setdefault(plan, []), planned)
        _latest[plan] = weakref.ref(guard)
    return guard


def _likely_gauge() -> Gauge:
    if (module := accelerator_in_use()) is not None and module.memory_allocated():
        return gauge_for(torch.device(str(accelerator_type()), module.current_device()))
    return gauge_for(torch.device("cpu"), is_for_this_thread=True)


class StepGuard(Guard):
    """The step's graph keeps it alive."""

    def __init__(self, leaves: list[weakref.ref[Tensor]], planned: Planned):
        place = UnpinnedMemory() if is_trial() else HostMemory()
        super().__init__(LiveTimeline(_likely_gauge()), place)
        self._leaves, self._planned, self._budget = leaves, planned, planned.budget
        self.cursor: Cursor | None = None
        self.is_in_forward = self.has_ended = self.has_strayed = False
        self.is_alone = True  # or else its count includes another step's memory
        # An accelerator's guard must look at each tensor, since no allocation calls it.
        self._enrols_late = self.gauge.sees_each_allocation
        self._unenrolled: deque[weakref.ref[Held]] = deque()
        self._roots: list[Tensor] = []
        self._awaiting_gradients: list[Tensor] = []
        self._new_gradients = self._needed = 0  # in bytes
        self.gauge.set_alarm(planned.budget)
        listen_to_backwards(self)

    def save(self, tensor: Tensor, beneath: Store) -> Stored:
        with no_function_modes():
            if self._enrols_late and tensor.is_cpu:
                if beneath is not Kept or type(tensor) is not Tensor:
                    return beneath(tensor)
                return self.hold(as_saved(tensor))
            device = tensor.device
            if device != self.gauge.device and is_plain(tensor) and tensor.dim():
                self._move_to(device)
        return super().save(tensor, beneath)

    def hold(self, held: Held) -> Held:
        """A step that follows its plan evicts nothing, so its tensors only go on a list."""
        if not self._enrols_late:
            return super().hold(held)
        held.guard = self
        self._unenrolled.append(weakref.ref(held))
        return held

    def evict_one(self, limit: int, most: float = math.inf) -> bool:
        self._enrols_late = False
        while self._unenrolled:
            if (held := self._unenrolled.popleft()()) is not None:
                super().hold(held)
        return super().evict_one(limit, most)

    def holds_anything(self) -> bool:
        return bool(self.holdings) or any(held() for held in self._unenrolled)

    def _move_to(self, device: torch.device) -> None:
        """A stored plan does not know its device, so the first guess may be wrong."""
        if not self.holds_anything() or (self.gauge.device.type == "cpu" != device.type):
            self.gauge = self.timeline.gauge = gauge_for(device, is_for_this_thread=True)
            self._enrols_late = False
            self.gauge.listen(self._before_allocating)
            self.gauge.set_alarm(self._budget)

    def limit(self, wanted: int) -> int:
        if self.has_ended:
            return NO_ALARM
        if self.gauge.live() + wanted > self._planned.peak + self._new_gradients:
            self._count_new_gradients()
        return self._budget + self._new_gradients

    def _count_new_gradients(self) -> None:
        """They are no part of a step peak."""
        awaiting = []
        with no_function_modes():
            for leaf in self._awaiting_gradients:
                if leaf.grad is None:
                    awaiting.append(leaf)
                elif is_plain(leaf.grad) and leaf.device == self.gauge.device:
                    self._new_gradients += allocated(leaf.grad.nbytes, leaf.device)
        self._awaiting_gradients = awaiting

    def reserve(self) -> int:
        """A step that follows its plan has been measured, and needs none."""
        if self.cursor is None:
            self.has_strayed |= self.largest_tensor > self._planned.largest_saved
        else:
            self.has_strayed |= self.cursor.has_grown or self.cursor.has_extras
        if not self.has_strayed and self.gauge.live() > self._planned.peak + self._new_gradients:
            self._count_new_gradients()
            self.has_strayed = self.gauge.live() > self._planned.peak + self._new_gradients
        return 2 * TENSORS_IN_A_KERNEL * self.largest_tensor if self.has_strayed else 0

    def free_something_else(self) -> bool:
        """Weights may have been unfrozen since the leaves were found."""
        known = {id(leaf()) for leaf in self._leaves}
        roots, self._roots = self._roots, []
        new = [leaf for leaf in ancestry(roots).leaves if id(leaf) not in known]
        self._leaves += map(weakref.ref, new)
        self._awaiting_gradients += new
        self._count_new_gradients()
        return False

    def on_least_peak_raised(self) -> None:
        self._note_needed(self.timeline.peaks.least)

    def on_peak(self, peak: int) -> None:
        if peak > self._budget + self._new_gradients and not self.gauge.sees_each_allocation:
            self._note_needed(peak)

    def _note_needed(self, nbytes: int) -> None:
        self._count_new_gradients()
        self._needed = max(self._needed, nbytes - self._new_gradients)

    @contextmanager
    def around_backward(self, backward: Backward) -> Iterator[None]:
        is_last = not (backward.creates_a_graph or self.is_in_forward)
        self.was_read = False
        self.is_alone &= not self.has_ended
        self.has_ended = False
        self._expect_gradients(backward)
        let_go_of_unused_memory()
        self.make_room(0)
        saves = backward.creates_a_graph and not self.is_in_forward
        saves = saves and saved_tensor_hooks_are_allowed()
        try:
            with storing(self.save) if saves else nullcontext(), still_postponing():
                yield
            self.raise_any_failure()
            self.timeline.mark()
        finally:
            self._count_new_gradients()
            self._roots, self._awaiting_gradients = [], []
            self.has_ended = not backward.creates_a_graph and (
                self.was_read or not self.holds_anything()
            )
            self.is_alone &= self.was_read or not is_last
            if self.has_ended:
                self.gauge.set_alarm(NO_ALARM)
        is_judged = self.has_ended and self.is_alone and not is_trial()
        if is_judged and self._needed > self._budget + _SCALARS:
            raise BudgetError(self._refusal(), self._needed)

    def _expect_gradients(self, backward: Backward) -> None:
        self._roots = [root for root in backward.roots if isinstance(root, Tensor)]
        if not self._leaves:
            self._leaves += map(weakref.ref, ancestry(self._roots).leaves)
        if returned := backward.returns_gradients_of:
            self._new_gradients += sum(x.nbytes for x in returned if isinstance(x, nn.Parameter))
            return
        for reference in self._leaves:
            if (leaf := reference()) is not None and leaf.grad is None:
                self._awaiting_gradients.append(leaf)

    def _refusal(self) -> str:
        refusal = (
            f"this step took {self._needed:,} bytes ({format_bytes(self._needed)}), and no saved "
            f"tensor could make room for that within the plan's {format_bytes(self._budget)}. It "
            "has a larger batch than the planned step, or the loop holds more. Plan on a step like "
            "this one. Its gradients are complete and right."
        )
        return refusal if parts_keep_the_bits(self.gauge.device) else f"{refusal} {THREADS_DIFFER}"
