"""Counts each step, from its first call to the end of its backward, and what lies between steps."""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tightfit.budget.amounts import BudgetError
from tightfit.budget.runtime.findings import TapeFindings
from tightfit.core.torch_private.backward import running_node
from tightfit.core.torch_private.graph import function_of, inside_a_custom_function
from tightfit.core.torch_private.modules import parameters_of
from tightfit.core.views import is_paged, is_plain
from tightfit.fit.advice import Adviser, OpenStep
from tightfit.fit.figures import Fates, RunFigures
from tightfit.fit.heads import Heads, LiveLedger
from tightfit.fit.interceptors import Interceptors
from tightfit.fit.judge import Judge
from tightfit.fit.lingering_hooks import LingeringHooks
from tightfit.fit.lookups import Lookups
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.options import Options
from tightfit.fit.paging import PagedWeights
from tightfit.fit.paging_guard import PagingGuard
from tightfit.fit.refusal import BETWEEN_STEPS, IN_THE_UPDATE, aftermath
from tightfit.fit.residents import Residents
from tightfit.fit.run_guard import RunGuard
from tightfit.fit.sharding import ShardedRanks
from tightfit.fit.tensors import gradient_bytes
from tightfit.storage.gauge import Gauge
from tightfit.storage.live_timeline import LiveTimeline, Peaks
from tightfit.storage.places import place_for


class _Update(enum.Enum):
    NONE = enum.auto()
    RUNNING = enum.auto()
    WITH_A_CLOSURE = enum.auto()  # so a step runs within it


class StepTracker:
    """Begins and ends the steps of one run on one device, and has each stretch of time judged.

    What happens between two steps is judged with the next, or before the update if that is sooner.
    Until then its peaks wait in `_unjudged`.

    The guard counts the whole process, so the steps and updates of other models are left out here.
    A backward that read none of this model's tensors waits in `_unclaimed`: it joins `_unjudged` if
    this model's optimiser is the next to update, and is dropped otherwise.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        gauge: Gauge,
        optimizers: Optimizers,
        paged: PagedWeights | None,
        figures: RunFigures,
    ):
        self._options, self._optimizers, self._paged = options, optimizers, paged
        self._model, self.device = weakref.ref(model), gauge.device
        self.figures = figures
        self.guard: RunGuard
        if paged is not None and paged.pager.place.takes_from(gauge.device):
            self.guard = PagingGuard(gauge, paged.pager, options, self.figures)
        else:
            self.guard = RunGuard(LiveTimeline(gauge), place_for(None), options, self.figures)
        self.guard.owner = weakref.ref(self)  # the graph holds the guard, and must not hold the run
        self.heads = Heads(options.reorder)
        self.findings = TapeFindings()
        self.lookups = Lookups(self.device, LiveLedger(self.guard, self.heads))
        self.residents = Residents(self.guard, optimizers, self.figures)
        self.lingering_hooks = LingeringHooks(self.guard)
        self._adviser = Adviser()
        self._judge = Judge(
            model, options, self.guard, optimizers, self.residents, self.heads, self.figures
        )

        self.ranks: ShardedRanks | None = None
        self.older_gradient_copies = 0  # how many DDP made, as buckets, before the count began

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
        self._unjudged = Peaks()
        self._unclaimed = Peaks()
        self._other_models_peak = 0  # their most bytes after an update, since the last step
        self.ignores_next_peaks = (
            True  # they are of a failed step, or of work that is not the run's
        )
        self._last_update_overran = False
        self._refusal: BudgetError | None = None  # that waits until the ranks can agree on it

    def learn_the_parts(self, model: nn.Module, parts: Interceptors) -> None:
        self.ranks = ShardedRanks.of(model)
        self.heads.look_for_them_in(model)
        self.lookups.look_for_tables_in(model, self.heads.shapes)
        for part in parts:
            part.may_call_a_head = part.module() in self.heads.owners
        self.findings.block_of = parts.block_of()
        self.findings.opaque_modules |= {part.name for part in parts if part.is_compiled}
        self.residents.include_older_memory(model)

    # For the guard.

    def on_least_peak_raised(self) -> None:
        # A loader's thread must not look at gradients or state, which the loop may be replacing.
        if threading.get_ident() == self._thread or running_node() is not None:
            self._judge.record_breakdown(self._when(), self._is_in_own_loss())

    def _when(self) -> str:
        if self.step is None:
            return BETWEEN_STEPS if self._update is _Update.NONE else IN_THE_UPDATE
        if self.step.calls_open:
            return f"in the forward of {self.guard.module}"
        if self.is_in_backward:
            return f"in the backward of {self.guard.module if self.guard.was_read else 'the loss'}"
        return "outside the model, as in its loss"

    def _is_in_own_loss(self) -> bool:
        """Whether a custom Function runs in place of the head, as a trainer's chunked loss does."""
        if not self.heads.are_bypassed or self.guard.module in self.findings.block_of:
            return False
        if (node := running_node()) is not None:
            return function_of(node) is not None
        return inside_a_custom_function()

    # Steps.

    def begin(self, model: nn.Module, kind: Hashable, size: int) -> OpenStep:
        guard = self.guard
        self._thread = threading.get_ident()
        self._unclaimed = Peaks()
        guard.before_step()
        if guard.recover_from_a_full_disk():  # the peaks meanwhile say nothing about the budget
            self._unjudged, self.ignores_next_peaks = Peaks(), True
        self._collect_unjudged()
        self._unjudged, self._other_models_peak = self._unjudged_without_freed(), 0

        if self._paged is not None:
            self._paged.follow(model.parameters())
        weights = []
        # Any other step ends with its call. Generating makes one for each token.
        may_save = torch.is_grad_enabled() or bool(guard.holdings)
        if may_save or self.older_gradient_copies:
            weights = self._weights()
            self._trained_weights = len(weights)
        self.residents.follow_the_optimizers(model, self._trained_weights)
        bucket_bytes = gradient_bytes(weights, self.device) if self.older_gradient_copies else 0
        self.residents.begin_step(self.older_gradient_copies * bucket_bytes)

        without_gradient = [weight for weight in weights if weight.grad is None]
        unpaged = [weight for weight in without_gradient if not is_paged(weight)]
        guard.begin_step(kind, size, gradients_to_come=gradient_bytes(unpaged, self.device))
        self.lookups.begin_step()
        room = guard.room()
        self.step = OpenStep(
            kind=kind,
            size=size,
            room=room,
            may_save=may_save,
            advice=self._adviser.advice(kind, size, room),
            new_gradients=gradient_bytes(without_gradient, self.device),
        )
        guard.make_room(0)
        return self.step

    def _weights(self) -> list[nn.Parameter]:
        """Those that are trained. A step that stays open must not keep them alive."""
        weights = () if (model := self._model()) is None else parameters_of(model)
        return [weight for weight in weights if weight.requires_grad and not is_lazy(weight)]

    def note_backward(self, is_running: bool) -> None:
        self.is_in_backward = is_running
        if is_running and self.step is not None:
            self.step.has_begun_backward = True
        self.guard.note_backward(is_running)

    def note_call(self, kind: Hashable, batch: list[Tensor]) -> None:
        """For each outermost call. A step may have several before its backward."""
        assert self.step is not None
        forms = ((tensor.shape, tensor.dtype) for tensor in filter(is_plain, batch))
        self.guard.note_call(
            (kind, torch.get_num_threads(), torch.is_autocast_enabled("cpu"), *forms)
        )
        self.residents.count_batch(batch)
        if (self.step.kind, kind) not in self._known_calls:
            self.step.new_calls.add((self.step.kind, kind))
            self.guard.note_something_new()

    def _collect_unjudged(self) -> None:
        """Moves the guard's peaks since the last step to `_unjudged`."""
        peaks = self.guard.take_peaks()
        if not self.ignores_next_peaks:
            self._unjudged |= peaks
        self.ignores_next_peaks = False

    def _unjudged_without_freed(self) -> Peaks:
        """Leaves out the bytes that other models held between the steps, and have freed since.

        The judge subtracts only what they hold now, which misses gradients that were cleared.
        """
        if not self._other_models_peak:
            return self._unjudged
        freed = self._other_models_peak - self._optimizers.other_models_bytes(self.guard.gauge)
        return self._unjudged.without(max(freed, 0))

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
            if has_trained:
                self._raise_any_ranks_refusal()
                self._last_update_overran = False
        except BudgetError as refusal:
            self._conclude(refusal, step)
            raise
        finally:
            guard.make_room_for_the_loop()

    def _judge_step(self, peaks: Peaks, has_trained: bool) -> None:
        if has_trained:
            peaks, self._unjudged = peaks | self._unjudged, Peaks()
            self._judge.check_training(peaks)
            self.figures.training_steps += 1
            if self._update is _Update.WITH_A_CLOSURE and self.guard.pages is not None:
                self._begin_update()
        elif self._options.limits_bytes or self.figures.training_steps:
            self._judge.check(peaks)
        else:  # a share is not known until a step has trained
            self._unjudged |= peaks

    @contextmanager
    def _refusing_together(self) -> Iterator[None]:
        """Holds a refusal back under FSDP2, or the other ranks would wait in a collective."""
        try:
            yield
        except BudgetError as refusal:
            if self.ranks is None:
                raise
            self._refusal = self._refusal or refusal.with_traceback(None)

    def _raise_any_ranks_refusal(self) -> None:
        """A collective. All ranks call it after each backward, and before each update."""
        if self.ranks is not None:
            refusal, self._refusal = self.ranks.agree_on(self._refusal), None
            if refusal is not None:
                raise refusal

    def _conclude(self, refusal: BudgetError, step: OpenStep | None) -> None:
        """Clears the gradients of a refused backward, and has the refusal say what is left.

        A loop that skips the batch must not train on it. Its share of an accumulated gradient
        cannot be taken out again, so the whole gradient goes.
        """
        has_cleared = False
        if step is not None and step.has_begun_backward:
            for weight in self._weights():
                weight.grad = None
            has_cleared = True
        last_lines = aftermath(has_cleared, self._last_update_overran)
        refusal.args = f"{refusal}\n{last_lines}", refusal.minimum
        self._last_update_overran = False

    def after_a_call_without_gradients(self) -> None:
        if not self.guard.holdings:
            self.end(has_trained=False)
            return
        # A graph is alive. It may be waiting for its backward, or be kept for good.
        peak = self.guard.timeline.peak
        if self.figures.training_steps and peak > self.guard.budget_bytes():
            try:
                with self._refusing_together():
                    self._judge.check(self.guard.take_peaks())
            except BudgetError as refusal:
                self._conclude(refusal, step=None)
                raise

    def set_aside_another_models_step(self) -> None:
        """Its memory does not count, unless this model's optimiser is the next to update."""
        self._unclaimed |= self.guard.take_peaks()
        self.step = None
        self.guard.end_step()

    def _learn_from(self, step: OpenStep, peaks: Peaks) -> None:
        """Keeps what the report and the adviser need of a step that has ended."""
        guard, figures = self.guard, self.figures
        self.heads.end_step()
        self.residents.note_what_is_paged()
        self._known_calls |= step.new_calls
        if step.has_begun_backward or not step.may_save:
            guard.learn_the_rise()
        if step.has_begun_backward:
            guard.note_a_whole_step()
            gradients = self.residents.hold_gradients(self._weights())
            figures.gradients = max(figures.gradients, gradients)
        if not step.may_save:
            return
        fates = guard.fates()
        figures.note_a_step(fates, regions=len(step.advice.regions))
        self._adviser.learn_what_to_record(step, guard.rebuilt, Fates.total(fates.values()))
        opaque_blocks = {}
        if fates and self._options.lossy is None:  # a checkpoint would replace the lossy storage
            saved = {module: sum(its_fates) for module, its_fates in fates.items()}
            opaque_blocks = self.findings.opaque_blocks(saved)
        self._adviser.learn_the_peaks(step, peaks, guard.plain_at_start, opaque_blocks)

    def out_of_memory(self) -> BudgetError:
        """Ends a step that the device had no room for."""
        error = self._judge.out_of_memory(self._when())
        self._conclude(error, self.step)
        self.abandon()
        return error

    def abandon(self) -> None:
        """After an error, whose step says nothing about the next."""
        self.step, self.ignores_next_peaks = None, True
        self.lingering_hooks.close()
        self.guard.end_step()
        self.heads.this_step.clear()

    # Updates.

    def before_update(self, model: nn.Module, optimizer: Optimizer, has_closure: bool) -> None:
        self.lingering_hooks.close()
        if has_closure:
            self._update = _Update.WITH_A_CLOSURE
            return
        try:
            if self.step is None:
                with self._refusing_together():
                    self._judge_since_the_backward(model)
            if not self.is_in_backward:
                self._raise_any_ranks_refusal()
        except BudgetError as refusal:
            self._conclude(refusal, step=None)
            raise
        room = min(self.guard.limit(0), self.guard.ceiling) - self.guard.gauge.live()
        self._optimizers.choose_whole_or_pieces(optimizer, room, self.device)
        self._begin_update()
        self._update = _Update.RUNNING

    def _judge_since_the_backward(self, model: nn.Module) -> None:
        self._collect_unjudged()
        self._unjudged |= self._unclaimed
        self._unclaimed = Peaks()
        if (
            self.residents.follow_the_optimizers(model, self._trained_weights)
            and self.figures.training_steps
        ):
            self._judge.check_training(Peaks())  # an optimiser was made after the backward
        if self.figures.training_steps and self._unjudged.real > self.guard.budget_bytes():
            peaks, self._unjudged = self._unjudged, Peaks()
            self._judge.check(peaks)

    def _begin_update(self) -> None:
        self.guard.begin_update(self._optimizers.scratch, self._optimizers.needs.is_in_pieces)

    def before_another_models_update(self) -> None:
        self._unclaimed = Peaks()
        if self.step is None:
            self._collect_unjudged()

    def after_another_models_update(self) -> None:
        if self.step is None:
            self.guard.take_peaks()
            held = self._optimizers.other_models_bytes(self.guard.gauge)
            self._other_models_peak = max(self._other_models_peak, held)

    def after_update(self, model: nn.Module) -> None:
        self._update = _Update.NONE
        self._optimizers.page_new_state()
        self.guard.end_update()
        self.residents.note_what_is_paged()
        if self.step is None:
            self._collect_unjudged()
            peaks = self._unjudged_without_freed()
            self._judge.record_real_peak(peaks)
            self._last_update_overran = self._judge.is_over_budget(peaks)
        self.residents.follow_the_optimizers(model, self._trained_weights)
