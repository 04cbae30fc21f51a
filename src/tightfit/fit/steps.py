"""Counts each step, from its first call to the end of its backward, and what lies between steps."""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor, nn

from tightfit.budget.amounts import BudgetError
from tightfit.budget.guard.guard import Peaks
from tightfit.budget.runtime.open_tape import TapeFindings
from tightfit.core.torch_private.backward import running_node
from tightfit.core.torch_private.graph import function_of, inside_a_custom_function
from tightfit.core.views import is_paged
from tightfit.fit.advice import Advice, Adviser, PastStep
from tightfit.fit.between_calls import HooksBetweenCalls
from tightfit.fit.figures import Fates, RunFigures
from tightfit.fit.heads import Heads
from tightfit.fit.judge import Judge
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.options import Options
from tightfit.fit.paging import PagedWeights
from tightfit.fit.paging_guard import PagingGuard
from tightfit.fit.refusal import IN_THE_UPDATE
from tightfit.fit.residents import Residents
from tightfit.fit.run_guard import RunGuard
from tightfit.fit.sharding import ShardedRanks
from tightfit.fit.tensors import gradient_bytes
from tightfit.storage.gauge import Gauge
from tightfit.storage.places import place_for


@dataclass
class OpenStep:
    """From the first call of the model to the end of the backward."""

    kind: Hashable  # steps of one kind differ only in their size
    size: int  # the elements in the arguments of its first call
    advice: Advice
    weights: list[nn.Parameter]  # that are trained
    without_gradient: list[nn.Parameter]  # as the step began
    new_calls: set[Hashable] = field(default_factory=set)  # of kinds that no earlier step had
    calls_open: int = 0  # outermost calls that have not returned


class _Update(enum.Enum):
    NONE = enum.auto()
    RUNNING = enum.auto()
    WITH_A_CLOSURE = enum.auto()  # so a step runs within it


class StepTracker:
    """Begins and ends the steps of one run on one device, and has each stretch of time judged.

    What happens between two steps is judged with the next, or before the update if that is sooner.
    The guard counts the whole process, so the steps and updates of other models are left out here.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        gauge: Gauge,
        optimizers: Optimizers,
        paged: PagedWeights | None,
    ):
        self._options, self._optimizers, self._paged = options, optimizers, paged
        self.device = gauge.device
        self.figures = RunFigures()
        self.guard: RunGuard
        if paged is not None and paged.pager.place.takes_from(gauge.device):
            self.guard = PagingGuard(gauge, paged.pager, options, self.figures)
        else:
            self.guard = RunGuard(gauge, place_for(None), options, self.figures)
        self.guard.owner = weakref.ref(self)  # the graph holds the guard, and must not hold the run
        self.heads = Heads(options.reorder)
        self.findings = TapeFindings()
        self.residents = Residents(self.guard, optimizers, self.figures)
        self.between_calls = HooksBetweenCalls(self.guard)
        self._adviser = Adviser()
        self._judge = Judge(
            model, options, self.guard, optimizers, self.residents, self.heads, self.figures
        )

        # `FittedRun` sets these, as it looks at the model and at what is around it.
        self.blocks: list[str] = []  # the names of those that may be checkpointed
        self.ranks: ShardedRanks | None = None
        self.older_buckets = 0  # copies of the gradients that DDP made before the count began

        # Where the loop is.
        self.step: OpenStep | None = None
        self.is_in_backward = False
        self._update = _Update.NONE
        self._thread = threading.get_ident()  # of the latest step

        # What earlier steps have shown.
        self.audited: set[tuple[str, bool]] = set()  # modules, each with whether it was training
        self._known_calls: set[Hashable] = set()
        self._trained_weights = 0  # how many

        # What is not judged yet.
        self._between = Peaks()  # since the last step
        self._set_aside = Peaks()  # of a backward that seemed to be another model's
        self._other_models = 0  # the most bytes that they have held since the last step
        self.is_disturbed = True  # what has run since the last step was not the run's own
        self._refusal: BudgetError | None = None  # that waits until the ranks can agree on it

    # For the guard.

    def on_new_least(self) -> None:
        # A loader's thread must not look at gradients or state, which the loop may be replacing.
        if threading.get_ident() == self._thread or running_node() is not None:
            self._judge.note_a_new_least(self._when(), self._is_in_own_loss())

    def _when(self) -> str:
        if self.step is None:
            return "between two steps" if self._update is _Update.NONE else IN_THE_UPDATE
        if self.step.calls_open:
            return f"in the forward of {self.guard.module}"
        if self.is_in_backward:
            return f"in the backward of {self.guard.module if self.guard.was_read else 'the loss'}"
        return "outside the model, as in its loss"

    def _is_in_own_loss(self) -> bool:
        """Whether a custom Function runs in place of the head, as a trainer's chunked loss does."""
        module = [self.guard.module]
        if not self.heads.are_bypassed or any(_within(block, module) for block in self.blocks):
            return False
        if (node := running_node()) is not None:
            return function_of(node) is not None
        return inside_a_custom_function()

    # Steps.

    def begin(self, model: nn.Module, kind: Hashable, size: int) -> OpenStep:
        guard = self.guard
        self._thread = threading.get_ident()
        self._set_aside = Peaks()
        guard.before_step()
        if guard.recover_from_a_full_disk():  # the peaks meanwhile say nothing about the budget
            self._between, self.is_disturbed = Peaks(), True
        self._collect_between()
        self._leave_out_what_other_models_have_freed()

        if self._paged is not None:
            self._paged.follow(model.parameters())
        weights = [w for w in model.parameters() if w.requires_grad and not nn.parameter.is_lazy(w)]
        self._trained_weights = len(weights)
        self.residents.follow_the_optimizers(model, self._trained_weights)
        bucket_bytes = gradient_bytes(weights, self.device) if self.older_buckets else 0
        self.residents.begin_step(self.older_buckets * bucket_bytes)

        without_gradient = [weight for weight in weights if weight.grad is None]
        unpaged = [weight for weight in without_gradient if not is_paged(weight)]
        guard.begin_step(kind, size, gradients_to_come=gradient_bytes(unpaged, self.device))
        self.step = OpenStep(
            kind=kind,
            size=size,
            advice=self._adviser.advice(kind, size, guard.room()),
            weights=weights,
            without_gradient=without_gradient,
        )
        guard.make_room(0)
        return self.step

    def note_backward(self, is_running: bool) -> None:
        self.is_in_backward = is_running
        self.guard.note_backward(is_running)

    def note_call(self, kind: Hashable, batch: list[Tensor]) -> None:
        """For each outermost call. A step may have several before its backward."""
        assert self.step is not None
        self.residents.count_batch(batch)
        if (self.step.kind, kind) not in self._known_calls:
            self.step.new_calls.add((self.step.kind, kind))
            self.guard.measure_rises()

    def _collect_between(self) -> None:
        """Moves the guard's peaks since the last step to `_between`."""
        peaks = self.guard.take_peaks()
        if not self.is_disturbed:
            self._between |= peaks
        self.is_disturbed = False

    def _leave_out_what_other_models_have_freed(self) -> None:
        """The judge leaves out what they hold by then, but their gradients may be gone."""
        if self._other_models:
            freed = self._other_models - self._optimizers.other_models_bytes(self.guard.gauge)
            self._between = self._between.less(max(freed, 0))
            self._other_models = 0

    def end(self, has_trained: bool) -> None:
        """Raises if the budget was not kept, or the update that follows would not keep it."""
        step, guard = self.step, self.guard
        assert step is not None
        peaks, self.step = guard.take_peaks(), None
        self.guard.end_step()
        self._learn_from(step, peaks)
        try:
            with self._refusing_together():
                self._judge_step(peaks, has_trained)
            if has_trained and self.ranks is not None:
                refusal, self._refusal = self.ranks.agree_on(self._refusal), None
                if refusal is not None:
                    raise refusal
        except BudgetError:
            _discard_new_gradients(step)
            raise
        finally:
            guard.make_room_for_the_loop()

    def _judge_step(self, peaks: Peaks, has_trained: bool) -> None:
        if has_trained:
            peaks, self._between = peaks | self._between, Peaks()
            self._judge.check_training(peaks)
            self.figures.steps += 1
            if self._update is _Update.WITH_A_CLOSURE and self.guard.pages is not None:
                self._begin_update()
        elif self._options.limits_bytes or self.figures.steps:
            self._judge.check(peaks)
        else:  # a share is not known until a step has trained
            self._between |= peaks

    @contextmanager
    def _refusing_together(self) -> Iterator[None]:
        """Holds a refusal back under FSDP2, or the other ranks would wait in a collective."""
        try:
            yield
        except BudgetError as refusal:
            if self.ranks is None:
                raise
            self._refusal = self._refusal or refusal.with_traceback(None)

    def after_a_call_without_gradients(self) -> None:
        if not self.guard.holdings:
            self.end(has_trained=False)
            return
        # A graph is alive. It may be waiting for its backward, or be kept for good.
        self.guard.observe()
        if self.figures.steps and self.guard.peaks.real > self.guard.budget_bytes():
            with self._refusing_together():
                self._judge.check(self.guard.take_peaks())

    def set_aside_another_models_step(self) -> None:
        """Its memory does not count, unless this model's optimiser is the next to update."""
        self._set_aside |= self.guard.take_peaks()
        self.step = None
        self.guard.end_step()

    def _learn_from(self, step: OpenStep, peaks: Peaks) -> None:
        """Keeps what the report and the adviser need of a step that has ended."""
        guard, figures, regions = self.guard, self.figures, step.advice.regions
        self.heads.end_step()
        self.residents.note_what_is_paged()
        self._known_calls |= step.new_calls
        if not figures.steps:
            with_gradient = [weight for weight in step.weights if weight.grad is not None]
            figures.gradients = gradient_bytes(with_gradient, self.device)
        if regions:  # they hide what their blocks save, so the adviser can learn nothing
            figures.regions = max(figures.regions, len(regions))
            return
        if guard.saved.total() >= sum(Fates.total(figures.fates.values())):
            figures.fates = guard.fates()
        record = PastStep(
            size=step.size,
            plain=peaks.plain - guard.plain_at_start,
            all_kept=peaks.all_kept - guard.plain_at_start,
            gradients=gradient_bytes(step.without_gradient, self.device),
            opaque_blocks=self._opaque_blocks(),
        )
        self._adviser.add(step.kind, record)

    def _opaque_blocks(self) -> dict[str, int]:
        """The blocks that a tape cannot repeat, with the bytes that each has saved.

        Under `lossy=` there are none, since a checkpoint would replace the lossy storage.
        """
        opaque, saved = self.findings.opaque_modules, self.guard.saved
        if not opaque or self._options.lossy is not None:
            return {}
        found = {}
        for block in self.blocks:
            if _within(block, self.findings.communicating):
                continue  # ranks that replay unlike blocks would wait for each other for good
            if _within(block, opaque) and (names := _within(block, saved)):
                found[block] = sum(saved[name] for name in names)
        return found

    def out_of_memory(self) -> BudgetError:
        """Ends a step that the device had no room for."""
        error = self._judge.out_of_memory(self._when())
        if self.step is not None:
            _discard_new_gradients(self.step)
        self.abandon()
        return error

    def abandon(self) -> None:
        """After an error, whose step says nothing about the next."""
        self.step, self.is_disturbed = None, True
        self.between_calls.close()
        self.guard.end_step()
        self.heads.this_step.clear()

    # Updates.

    def before_update(self, model: nn.Module, has_closure: bool) -> None:
        self.between_calls.close()
        if has_closure:
            self._update = _Update.WITH_A_CLOSURE
            return
        if self.step is None:
            with self._refusing_together():
                self._judge_since_the_backward(model)
        self._begin_update()
        self._update = _Update.RUNNING

    def _judge_since_the_backward(self, model: nn.Module) -> None:
        self._collect_between()
        self._between |= self._set_aside
        self._set_aside = Peaks()
        if (
            self.residents.follow_the_optimizers(model, self._trained_weights)
            and self.figures.steps
        ):
            self._judge.check_training(Peaks())  # an optimiser was made after the backward
        if self.figures.steps and self._between.real > self.guard.budget_bytes():
            peaks, self._between = self._between, Peaks()
            self._judge.check(peaks)

    def _begin_update(self) -> None:
        self.guard.begin_update(self._optimizers.scratch, self._optimizers.needs.is_in_pieces)

    def before_another_models_update(self) -> None:
        self._set_aside = Peaks()
        if self.step is None:
            self._collect_between()

    def after_another_models_update(self) -> None:
        if self.step is None:
            self.guard.take_peaks()
            held = self._optimizers.other_models_bytes(self.guard.gauge)
            self._other_models = max(self._other_models, held)

    def after_update(self, model: nn.Module) -> None:
        self._update = _Update.NONE
        self._optimizers.page_new_state()
        self.guard.end_update()
        self.residents.note_what_is_paged()
        if self.step is None:
            self._collect_between()
            self.figures.real_peak = max(self.figures.real_peak, self._between.real)
        self.residents.follow_the_optimizers(model, self._trained_weights)


def _within(block: str, names: Iterable[str]) -> list[str]:
    """Those of the modules' names that are the block's own, or a part's of it."""
    return [name for name in names if f"{name}.".startswith(f"{block}.")]


def _discard_new_gradients(step: OpenStep) -> None:
    """So that a loop which skips the batch does not train on it."""
    for weight in step.without_gradient:
        weight.grad = None
