"""Counts each step of a run, from its first call to the end of its backward, and judges it."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor, nn

from tightfit.budget.amounts import BudgetError
from tightfit.budget.guard.guard import Peaks
from tightfit.budget.runtime.open_tape import Findings
from tightfit.core.cpu_allocator import NO_ALARM
from tightfit.core.views import is_plain, is_weight
from tightfit.fit import wording
from tightfit.fit.advice import Advice, History, Record
from tightfit.fit.entries import Entries
from tightfit.fit.heads import Heads
from tightfit.fit.limits import RunGuard
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.options import Options
from tightfit.fit.timeline import (
    Fates,
    Moment,
    Timeline,
    gradient_bytes,
    storages_on,
    tensors_held_by,
)
from tightfit.optim.needs import bytes_on
from tightfit.storage.gauge import Gauge, allocated
from tightfit.storage.places import place_for

# Added to a least budget, for what a later step holds of the one before: its loss, and the like.
_MARGIN_SHARE, _MARGIN_BYTES = 1 / 1000, 4096


@dataclass
class Step:
    kind: Hashable  # steps of one kind differ only in their size
    size: int
    advice: Advice
    weights: list[nn.Parameter]  # that are trained
    without_gradient: list[nn.Parameter]  # as the step began
    batch: dict[int, int] = field(default_factory=dict)  # bytes that the gauge lacks, by storage
    calls_open: int = 0


class Steps:
    """The count of one run on one device."""

    def __init__(self, model: nn.Module, options: Options, gauge: Gauge, optimizers: Optimizers):
        self._model, self._options, self._optimizers = weakref.ref(model), options, optimizers
        self.device, self.timeline = gauge.device, Timeline()
        self.guard = RunGuard(gauge, place_for(options.offload), options.budget, self.timeline)
        this = weakref.ref(self)  # the graph holds the guard, and must not hold the whole run
        self.guard.last_resort = lambda: (steps := this()) is not None and steps._send_state_away()
        self.guard.note_moment = lambda: Steps._note_moment(this())
        self.heads, self.findings, self._history = Heads(options.reorder), Findings(), History()
        self.step: Step | None = None
        self.first_buckets = 0  # copies of the gradients that DDP made before the count began
        self.is_disturbed = True  # what has run since the last step was not the run's own
        self.is_in_backward = self.is_updating = False
        self._between = Peaks()  # since the last step that trained
        self._moment: Moment | None = None
        self._away_state = self._uncounted = 0

    def include_older_memory(self, model: nn.Module) -> None:
        weights = [*tensors_held_by(model), *self._optimizers.weights()]
        gradients = [w.grad for w in weights if w.is_leaf and w.grad is not None]
        held = [*weights, *gradients, *self._optimizers.resident_state(self.device)]
        self.guard.observe()
        self.guard.gauge.include(storages_on(self.device, held))
        self.timeline.weights = bytes_on(self.device, weights)

    def begin(self, model: nn.Module, kind: Hashable, size: int) -> Step:
        guard = self.guard
        self._collect_between()
        if self.timeline.steps == 0:
            guard.gauge.forget_peak()
        weights = [w for w in model.parameters() if w.requires_grad and not nn.parameter.is_lazy(w)]
        if self._optimizers.count_again(self.device, len(weights)):
            self.include_older_memory(model)
            self._note_state()
        self._count_uncounted(
            self.first_buckets and self.first_buckets * gradient_bytes(weights, self.device)
        )
        without_gradient = [weight for weight in weights if weight.grad is None]
        guard.begin_step(gradient_bytes(without_gradient, self.device))
        advice = self._history.advice(kind, size, guard.room())
        guard.is_new_kind, guard.size = advice.is_new, size
        self.step = Step(kind, size, advice, weights, without_gradient)
        guard.make_room(0)
        return self.step

    def count_batch(self, tensors: list[Tensor]) -> None:
        """One that is older than the count. Of a slice of a data set, only the slice counts."""
        assert self.step is not None
        gauge, batch = self.guard.gauge, self.step.batch
        for tensor in tensors:
            if is_plain(tensor) and tensor.device == self.device and not is_weight(tensor):
                storage = tensor.untyped_storage()
                if id(storage) not in batch and gauge.has_missed(storage):
                    batch[id(storage)] = allocated(
                        min(tensor.nbytes, storage.nbytes()), self.device
                    )
                    self._count_uncounted(self._uncounted + batch[id(storage)])

    def _count_uncounted(self, nbytes: int) -> None:
        if nbytes != self._uncounted:
            self.guard.observe()
            self.guard.gauge.add(nbytes - self._uncounted)
            self._uncounted = nbytes
            self.guard.make_room(0)

    def _collect_between(self) -> None:
        peaks = self.guard.take_peaks()
        if not self.is_disturbed:
            self._between = _highest(self._between, peaks)
        self.is_disturbed = False

    def _note_state(self) -> None:
        state, guard = self._optimizers.state, self.guard
        guard.unmade_state, guard.unallocated = state.unmade, state.unallocated
        guard.note_stood_in(state.away - self._away_state)
        self._away_state = state.away
        self.timeline.state = state.resident + state.away + state.unmade
        self.timeline.resident_state = state.resident + state.unallocated

    def _keep_state_away(self, is_away: bool) -> None:
        if is_away != self._optimizers.is_away:
            with self.guard.own_work():
                self._optimizers.keep_state_away(is_away)
                self._optimizers.count_state(self.device)
                self._note_state()

    def _send_state_away(self) -> bool:
        optimizers = self._optimizers
        if self.is_updating or optimizers.is_away or not optimizers.can_send_state_away:
            return False
        self._keep_state_away(True)
        return True

    @staticmethod
    def _note_moment(self: Steps | None) -> None:
        if self is None or (self._moment and self._moment.total >= self.guard.peaks.least):
            return
        guard, step = self.guard, self.step
        if step is None:
            place = "in the update" if self.is_updating else "between two steps"
        elif step.calls_open or self.is_in_backward:
            place = f"in the {'backward' if self.is_in_backward else 'forward'} of {guard.module}"
        else:
            place = "outside the model, as in its loss"
        self._moment = self._moment_now(guard.peaks.least, place)

    def _moment_now(self, total: int, place: str) -> Moment:
        model = self._model()
        weights = [w for w in (model.parameters() if model else ()) if w.grad is not None]
        in_use = Counter[str]()
        for holding in list(self.guard.holdings.values()):
            if (
                holding.is_saved
                and not holding.is_away
                and not self.guard.gauge.has_missed(holding.storage)
            ):
                in_use[holding.module] += holding.nbytes
        return Moment(
            total,
            place,
            gradients=gradient_bytes(weights, self.device),
            state=self._optimizers.state.resident,
            logits=sum(storage.nbytes() for storage in self.heads.logits),
            in_use=in_use,
        )

    def end(self, entries: Entries, has_trained: bool) -> None:
        """Raises if the budget was not kept, or the update that follows would not keep it."""
        step, guard, timeline = self.step, self.guard, self.timeline
        assert step is not None
        peaks, self.step, guard.is_in_step = guard.take_peaks(), None, False
        if not step.advice.regions:
            self._record(step, peaks, entries)
        self.heads.end_step()
        fates = guard.fates()
        if (
            _saved_in(fates) >= _saved_in(timeline.fates)
            or len(step.advice.regions) > timeline.regions
        ):
            timeline.fates, timeline.regions = fates, len(step.advice.regions)
        if not has_trained and not (self._options.limits_bytes or timeline.steps):
            self._between = _highest(self._between, peaks)  # a share is not yet known
            return
        try:
            if has_trained:
                peaks, self._between = _highest(peaks, self._between), Peaks()
                timeline.gradients = (
                    gradient_bytes([w for w in step.weights if w.grad is not None], self.device)
                    if not timeline.steps
                    else timeline.gradients
                )
                self._judge_training(peaks)
                timeline.steps += 1
            else:
                self._judge(peaks, unallocated=0, update=0, plain=peaks.plain)
        except BudgetError:
            _discard_new_gradients(step)
            raise
        finally:
            guard.make_room(0)

    def _record(self, step: Step, peaks: Peaks, entries: Entries) -> None:
        guard, opaque = self.guard, self.findings.opaque_modules
        blocks = {}
        for entry in entries if opaque else ():
            prefix = f"{entry.name}."
            if entry.is_block and any(f"{name}.".startswith(prefix) for name in opaque):
                within = (n for name, n in guard.saved.items() if f"{name}.".startswith(prefix))
                blocks[entry.name] = sum(within)
        record = Record(
            size=step.size,
            plain=peaks.plain - guard.at_start - self._away_state,
            all_kept=peaks.all_kept - guard.at_start,
            gradients=guard.gradients_to_come,
            opaque_blocks={name: n for name, n in blocks.items() if n and not self._options.lossy},
        )
        self._history.add(step.kind, record)

    def _judge_training(self, peaks: Peaks) -> None:
        guard, optimizers = self.guard, self._optimizers
        if optimizers.state.unmade:  # only weights that have got a gradient will get state
            optimizers.count_state(self.device, after_a_backward=True)
            self._note_state()
        plain_update = (
            guard.gauge.live() + guard.absent + guard.stood_in + optimizers.needs.plain_scratch
        )
        plain = max(peaks.plain, plain_update) + guard.unmade_state
        if optimizers.can_send_state_away:
            self._choose_the_states_place(peaks, plain)
        self._judge(peaks, guard.unallocated, self._update_bytes(), plain)

    def _update_bytes(self) -> int:
        return self.guard.gauge.live() + self.guard.unallocated + self._optimizers.scratch

    def _choose_the_states_place(self, peaks: Peaks, plain: int) -> None:
        """Moving a byte of state costs about what recomputing one does, but all of it has to go."""
        guard, optimizers = self.guard, self._optimizers
        needs, budget = optimizers.needs, guard.budget_bytes(plain)
        at_home = self.timeline.state - optimizers.state.resident
        update = guard.gauge.live() + at_home + needs.scratch
        shortfall = peaks.all_kept + at_home - budget
        can_make_up_for_it = 2 * shortfall <= min(needs.state, _saved_in(guard.fates()))
        must_go = update > budget or not can_make_up_for_it
        if must_go or self.timeline.steps == 0:
            self._keep_state_away(must_go)

    def before_update(self, model: nn.Module) -> None:
        """For an optimiser that has changed since the backward, or has been made since."""
        self._collect_between()
        trained = sum(weight.requires_grad for weight in model.parameters())
        if self._optimizers.count_again(self.device, trained):
            self.include_older_memory(model)
            self._optimizers.count_state(self.device, after_a_backward=True)
            self._note_state()
            if self.timeline.steps and self.step is None:
                self._judge_training(Peaks())
        if self.step is None and (peaks := self._between).real > self.guard.budget_bytes():
            self._between = Peaks()
            self._judge(peaks, unallocated=0, update=0, plain=peaks.plain)
        self.guard.make_room(self._optimizers.scratch)
        self.guard.unallocated = 0  # the update is about to allocate it

    def after_update(self) -> None:
        self._collect_between()
        self.timeline.real_peak = max(
            self.timeline.real_peak, min(self._between.real, self.guard.budget_bytes())
        )
        if self._optimizers.count_again(self.device):
            self._note_state()

    def _judge(self, peaks: Peaks, unallocated: int, update: int, plain: int) -> None:
        guard, timeline, options = self.guard, self.timeline, self._options
        others = self._optimizers.other_models_bytes(guard.gauge)
        plain_peak = max(timeline.plain_peak, plain - others)
        in_the_step = peaks.least and peaks.least + unallocated
        least, real = max(in_the_step, update) - others, peaks.real - others
        moment, self._moment = self._moment, None
        if options.budget is not None and options.budget.takes_the_least:
            if max(least, real) > timeline.least_peak:
                timeline.least_peak = _with_margin(max(least, real))
        elif options.budget is not None and not guard.has_room_for_the_plain_run:
            budget = guard.budget_bytes(plain_peak)
            if least > budget:
                if moment is None or update > in_the_step:
                    moment = self._moment_now(update - unallocated, "in the update")
                raise self._refusal(moment, _with_margin(least), budget, plain_peak)
            if real > budget:
                raise BudgetError(wording.overrun(real, budget), _with_margin(real))
        timeline.plain_peak, timeline.real_peak = plain_peak, max(timeline.real_peak, real)

    def _refusal(
        self, moment: Moment, least: int, budget: int, plain: int, ran_out: bool = False
    ) -> BudgetError:
        model = self._model()
        self.guard.gauge.forget_peak()
        facts = wording.Refusal(
            moment=moment,
            least=least,
            budget=budget,
            plain=plain,
            ran_out=ran_out,
            weights=wording.weights_by_part(model, self.device) if model else Counter(),
            timeline=self.timeline,
            update=self._update_bytes(),
            needs=self._optimizers.needs,
            options=self._options,
            device=self.device,
            logits_can_go=self.heads.need_not_be_whole(),
        )
        return BudgetError(wording.refusal(facts), least)

    def out_of_memory(self) -> BudgetError:
        """The refusal for a step that the device had no room for. It ends that step."""
        guard, step = self.guard, self.step
        peaks = guard.take_peaks()
        least = max(peaks.least, guard.gauge.live() + guard.largest_tensor)
        moment, self._moment = self._moment, None
        moment = moment or self._moment_now(least, f"in {guard.module}")
        error = self._refusal(
            moment,
            max(least, moment.total),
            min(guard.ceiling, guard.gauge.capacity(NO_ALARM)),
            0,
            ran_out=True,
        )
        self.abandon()
        if step is not None:
            _discard_new_gradients(step)
        return error

    def abandon(self) -> None:
        """After an error, whose step says nothing about the next."""
        self.step, self.guard.is_in_step, self.is_disturbed = None, False, True
        self.heads.this_step.clear()

    def say_if_the_device_is_smaller(self) -> None:
        budget = self._options.budget
        if budget is not None and self._options.limits_bytes:
            capacity = self.guard.gauge.capacity(0)
            if budget.amount > capacity:
                warnings.warn(
                    wording.larger_than_the_device(int(budget.amount), capacity, self.device),
                    stacklevel=2,
                )


def _highest(first: Peaks, second: Peaks) -> Peaks:
    return Peaks(*map(max, vars(first).values(), vars(second).values()))


def _saved_in(fates: dict[str, Fates]) -> int:
    return sum(map(sum, fates.values()))


def _with_margin(nbytes: int) -> int:
    return nbytes + int(_MARGIN_SHARE * nbytes) + _MARGIN_BYTES


def _discard_new_gradients(step: Step) -> None:
    """So that a loop which skips the batch does not train on it."""
    for weight in step.without_gradient:
        weight.grad = None
