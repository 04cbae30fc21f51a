"""Follows the loop around a fitted model: its calls, its backwards and its updates."""

from __future__ import annotations

import functools
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tightfit.budget.amounts import BudgetError
from tightfit.budget.plans import is_under_a_plan
from tightfit.core.collector import still_postponing
from tightfit.core.devices import accelerator_in_use, accelerator_type, refuse_graph_capture
from tightfit.core.nested import tensors_in
from tightfit.core.restoring import Restoring, interruptible
from tightfit.core.torch_private.backward import (
    Backward,
    listen_to_backwards,
    running_node,
    stop_listening_to_backwards,
)
from tightfit.core.torch_private.compiler import (
    autograd_is_compiled,
    is_exporting,
    left_uncompiled,
    listen_to_compiled_code,
)
from tightfit.core.torch_private.graph import (
    inside_torchs_checkpoint,
    saved_tensor_hooks_are_allowed,
)
from tightfit.core.torch_private.modes import is_tracing, no_function_modes
from tightfit.fit.advice import OpenStep
from tightfit.fit.compiling import BlockCompiler
from tightfit.fit.figures import RunFigures
from tightfit.fit.interceptors import Interceptor, Interceptors, data_parallel_error
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.options import Options
from tightfit.fit.outermost_call import OutermostCall
from tightfit.fit.paging import PagedWeights, release
from tightfit.fit.resuming import keep_resumes_within_the_budget, leave_resumes_alone
from tightfit.fit.sharding import refuse_other_sharding
from tightfit.fit.steps import StepTracker
from tightfit.fit.surroundings import Surroundings
from tightfit.fit.tensors import main_device, tensors_held_by
from tightfit.recompute.region import is_recomputing
from tightfit.storage.gauge import Gauge, gauge_for, is_out_of_memory
from tightfit.storage.meter import format_bytes
from tightfit.storage.paging.compiled import call_with_plain_weights
from tightfit.storage.paging.pager import Pager
from tightfit.storage.saved import savings_are_on, storing
from tightfit.storage.timeline import storages_on
from tightfit.wrapping import Forward, wrap_forward


class _InThisThread(threading.local):
    outermost: OutermostCall | None = None
    run: FittedRun | None = None  # whose call that is; other fitted models within it stand aside


_current = _InThisThread()


class FittedRun:
    """Hears the loop's events, decides which are this model's, and passes those to `StepTracker`.

    Calls come from the interceptors, backwards from a wrapper around autograd's engine, and updates
    from torch's global hooks on optimisers. It hears nothing until `attach`.
    """

    def __init__(
        self, model: nn.Module, options: Options, optimizer: Optimizer | None, pager: Pager | None
    ):
        self._model, self.options = weakref.ref(model), options
        self._paged = None if pager is None else PagedWeights(pager)
        self.keeps_pages = False  # when it is removed, since another run takes them over
        self._gauges = _open_gauges(model)  # until the first call shows which one is needed
        self.optimizers = Optimizers(pager, optimizer, self)
        self.tracker: StepTracker | None = None  # made once the device is known
        self._surroundings: Surroundings | None = None
        self.compiler = BlockCompiler()
        self._interceptors = Interceptors()
        self._has_seen_a_backward = self._has_seen_a_call = False
        self._has_warned = False  # of running eagerly
        self._thread = threading.current_thread()  # that trains

    @property
    def pager(self) -> Pager | None:
        return None if self._paged is None else self._paged.pager

    @property
    def model(self) -> nn.Module | None:
        return self._model()

    def attach(self, model: nn.Module, compiled_wrappers: list[nn.Module]) -> None:
        """Starts to follow the model's loop. After `remove_from`, it goes on with its figures."""
        self._model, self.keeps_pages = weakref.ref(model), False
        self._interceptors.install(model, self)  # first, since `undo` finds the run by them
        self._interceptors.is_stale = True  # a trainer may yet move or wrap the model
        wrap_forward(model, "fit", self)
        listen_to_backwards(self)
        self.optimizers.attach()
        self.compile_by_block(model, compiled_wrappers)
        if self._paged is not None:
            self._paged.take(model, may_yet_move=True)
            keep_resumes_within_the_budget(self._paged.pager)
        if self.tracker is not None:
            self._gauges[self.tracker.device] = (
                self.tracker.guard.gauge
            )  # so that its count goes on
            self._start_counting(model, self.tracker.figures)

    def start_paging(self, model: nn.Module) -> None:
        """Sends away what the budget has no room for, though the model has not been called."""
        if self._paged is not None:
            tracker = self._start_counting(model, RunFigures())
            tracker.residents.check_room_to_page(model)
            tracker.guard.make_room_for_the_loop()

    def remove_from(self, _: nn.Module) -> None:
        """For `undo`."""
        self._interceptors.remove()
        self.compiler.undo()
        stop_listening_to_backwards(self)
        model = self._model()
        self._model = lambda: None  # type: ignore[assignment]
        if self.tracker is not None:
            self.tracker.lingering_hooks.close()
            self.tracker.guard.stop()
        self.optimizers.release(self.keeps_pages)
        if self.pager is not None and model is not None and not self.keeps_pages:
            leave_resumes_alone(self.pager)
            release(model.parameters())

    # Calls.

    @left_uncompiled
    def __call__(
        self, model: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """The wrapper of the model's `forward`. Most calls have come through `intercept` already.

        Two kinds have not. One is from a loop that calls `model.forward(...)`. The other is from
        the compiler, whose graph has to be left, since nothing could be evicted within it.
        """
        if not torch.compiler.is_compiling():
            if _current.outermost is not None:
                return forward(*args, **kwargs)
            interceptor = Interceptor(model, type(model).__name__, self)
            return self.intercept(interceptor, forward, args, kwargs)
        needs_a_look = self._interceptors.is_stale or self._paged is not None
        if is_exporting() or not (torch.is_grad_enabled() or needs_a_look):
            return forward(*args, **kwargs)
        return torch.compiler.disable(self._run_outside_the_graph)(model, forward, args, kwargs)

    def _run_outside_the_graph(self, *call: Any) -> Any:
        if self._has_warned or self.compiler.has_taken_over:
            return self(*call)
        self._interceptors.is_stale = True  # so the call looks for what has compiled the model
        output = self(*call)
        if not self.compiler.has_taken_over:
            self._has_warned = True
            warnings.warn(
                "a model under fit runs eagerly within a function that is compiled. Compile the "
                "model itself, or each of its blocks.",
                stacklevel=2,
            )
        return output

    def before_compiled_code(self) -> None:
        if self.tracker is not None and self._is_the_training_thread():
            self.tracker.heads.before_compiled_code()

    def compile_by_block(self, model: nn.Module, wrappers: list[nn.Module]) -> None:
        if self.compiler.take_over(model, self._interceptors, wrappers):
            self._interceptors.install(model, self)
            self._interceptors.is_stale = True

    @left_uncompiled
    def intercept(
        self, interceptor: Interceptor, function: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Each call of the model, or of any module within it, comes here."""
        if self._paged is not None and interceptor.is_compiled and not interceptor.is_root:
            block = interceptor.module()
            assert block is not None
            function = functools.partial(call_with_plain_weights, block, function)
        if (outermost := _current.outermost) is not None:
            if _current.run is not self:
                return function(*args, **kwargs)
            return outermost.run_module(interceptor, function, args, kwargs)
        if self._may_take_over_training():
            self._thread = threading.current_thread()
        if (model := self._model()) is None or self._stands_aside():
            return function(*args, **kwargs)
        return self._call_from_outside(model, interceptor, function, args, kwargs)

    def _is_the_training_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _may_take_over_training(self) -> bool:
        """Whether the loop has moved to this thread: its own has ended, or a step begins here."""
        if self._is_the_training_thread() or running_node() is not None:
            return False
        is_idle = self.tracker is None or self.tracker.step is None
        return not self._thread.is_alive() or (is_idle and torch.is_grad_enabled())

    def _stands_aside(self) -> bool:
        """Whether this call is no part of the training, and so is to run untouched."""
        if not self._is_the_training_thread() and running_node() is None:
            return True  # another thread evaluates; its memory counts, but its calls are no steps
        if is_recomputing() or (running_node() is not None and inside_torchs_checkpoint()):
            return True  # a checkpoint's replay must run as its first forward did
        if is_exporting() or is_tracing() or is_under_a_plan() or not savings_are_on():
            if self.tracker is not None:
                self.tracker.ignores_next_peaks = True
            return True
        return False

    @interruptible
    def _call_from_outside(
        self,
        model: nn.Module,
        interceptor: Interceptor,
        function: Forward,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        refuse_graph_capture("A fitted model", "the host chooses what to keep")
        with no_function_modes():
            tracker, step = self._step_for(model, interceptor, tensors_in((args, kwargs)))
        guard = tracker.guard
        try:
            with Restoring() as restoring:
                restoring.defer(vars(_current).clear)
                outermost = OutermostCall(tracker, step, interceptor, self.options)
                _current.outermost, _current.run = outermost, self
                with outermost:
                    output = outermost.run(function, args, kwargs)
            guard.check_now()
        except BaseException as error:
            if not _returns_to_the_loop(tracker, step):
                raise  # the enclosing call or backward deals with it
            if not is_out_of_memory(error):
                tracker.abandon()
                raise
            refusal = tracker.out_of_memory()
        else:
            if _returns_to_the_loop(tracker, step) and not torch.is_grad_enabled():
                try:
                    tracker.after_a_call_without_gradients()
                except BudgetError:
                    del output  # the error holds this frame while the loop tries a smaller batch
                    tracker.ignores_next_peaks = True
                    raise
            return output
        raise refusal  # from here, so that it holds no frame of the step, and none of its tensors

    def _step_for(
        self, model: nn.Module, interceptor: Interceptor, batch: list[torch.Tensor]
    ) -> tuple[StepTracker, OpenStep]:
        """The step that is open, if its graph is still alive. Otherwise a new one."""
        tracker, kind = self.tracker, (interceptor.name, torch.is_grad_enabled())
        if tracker is not None and tracker.step is not None:
            if tracker.step.calls_open or tracker.is_in_backward or tracker.guard.holdings:
                tracker.note_call(kind, batch)
                return tracker, tracker.step
            tracker.end(has_trained=False)  # its graph was dropped
        tracker = self._ready_tracker(model)
        self._has_seen_a_call = True
        listen_to_compiled_code(self)
        size = max(sum(tensor.numel() for tensor in batch), 1)
        step = tracker.begin(model, kind, size)
        tracker.note_call(kind, batch)
        return tracker, step

    def _ready_tracker(self, model: nn.Module) -> StepTracker:
        """Before each step. Since the last, the model may have been moved, changed or wrapped."""
        tracker = self.tracker
        if tracker is None or _has_moved(model, tracker.device):
            tracker = self._start_counting(model, RunFigures())
        self._gauges.clear()
        if not self._interceptors.are_in_place():
            self._interceptors.install(model, self)
            self._look_around(model, tracker)
        assert self._surroundings is not None
        if tracker.device.type == "cpu":  # a card's gauge is told of older memory in another way
            tracker.older_gradient_copies = self._surroundings.first_buckets()
        return tracker

    def _start_counting(self, model: nn.Module, figures: RunFigures) -> StepTracker:
        if self.tracker is not None:
            self.tracker.guard.stop()
        device = main_device(model)
        gauge = self._gauges.get(device) or gauge_for(device)
        self.tracker = StepTracker(
            model, self.options, gauge, self.optimizers, self._paged, figures
        )
        self._interceptors.is_stale = True
        self.tracker.residents.include_older_memory(model)
        budget, capacity = self.options.budget, gauge.capacity(0)
        if budget is not None and self.options.limits_bytes and budget.amount > capacity:
            warnings.warn(
                f"a budget of {format_bytes(budget.amount)} is more than {device} has for this "
                f"run, so fit keeps it within {format_bytes(capacity)}.",
                stacklevel=2,
            )
        return self.tracker

    def _look_around(self, model: nn.Module, tracker: StepTracker) -> None:
        """Finds the model's parts, and what a trainer has done with it. This is slow, and rare."""
        self._interceptors.is_stale = True  # in case this raises
        refuse_what_cannot_be_fitted(model, self.options)
        self._surroundings = around = Surroundings(model)
        self.compile_by_block(model, around.compiled_wrappers)
        around.compiled_wrappers.clear()
        if self._paged is not None:
            self._paged.take(model)
        self.optimizers.adopt_found(around.optimizers)
        around.optimizers.clear()
        tracker.learn_the_parts(model, self._interceptors)
        self._interceptors.is_stale = False

    # Backwards.

    @contextmanager
    def around_backward(self, backward: Backward) -> Iterator[None]:
        """Around each backward in the process. One that reads the guard's tensors is ours."""
        tracker, model = self.tracker, self._model()
        self._has_seen_a_backward = True
        may_be_ours = (
            self._has_seen_a_call and _current.outermost is None and self._is_the_training_thread()
        )
        if tracker is None or model is None or not may_be_ours:
            yield
            return
        tracker.lingering_hooks.close()
        if tracker.step is not None and tracker.guard.has_evicted and autograd_is_compiled():
            tracker.abandon()
            raise RuntimeError(
                "fit cannot bring evicted tensors back under compiled autograd. Turn that off; "
                "torch.compile by itself works"
            )
        guard, was_in_a_step = tracker.guard, tracker.step is not None
        guard.was_read = False
        if not was_in_a_step and guard.holdings:
            tracker.begin(model, kind="a further backward", size=1)  # after `retain_graph`
        saves = backward.creates_a_graph and tracker.step and saved_tensor_hooks_are_allowed()
        try:
            tracker.note_backward(is_running=True)
            guard.check_now()
            outside = _outside_inference_mode() if guard.holdings else nullcontext()
            with storing(guard.save) if saves else nullcontext(), outside, still_postponing():
                yield
            guard.raise_any_failure()
        except BaseException as error:
            if tracker.step is not None and is_out_of_memory(error):
                refusal = tracker.out_of_memory()
                # The error stays on as the refusal's context, and its frames hold tensors.
                traceback.clear_frames(error.__traceback__)
                raise refusal from None
            tracker.abandon()
            raise
        finally:
            tracker.note_backward(is_running=False)
        is_another_models = tracker.step is None or not (was_in_a_step or guard.was_read)
        # A gradient penalty's backward leads to another, and so does one that left our graph alone.
        our_graph_is_waiting = bool(guard.holdings) and not guard.was_read
        another_backward_follows = backward.creates_a_graph or our_graph_is_waiting
        if is_another_models:
            tracker.set_aside_another_models_step()
        elif not another_backward_follows:
            tracker.end(has_trained=True)

    # Updates.

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if (model := self._model()) is None or not self._is_the_training_thread():
            return
        if not self.optimizers.adopt_if_it_trains(optimizer, model):
            if self.tracker is not None and self._has_seen_a_call:
                self.tracker.before_another_models_update()
            return
        if self.tracker is not None and self._has_seen_a_call:
            self.tracker.before_update(model, optimizer, has_closure)
        elif self._has_seen_a_backward and not has_closure and self._needs_to_see_calls(model):
            raise RuntimeError(
                f"the optimiser is about to update {type(model).__name__}, but neither it nor any "
                "of its parts has been called, so fit cannot keep its budget. Give fit the module "
                "that the loop calls"
            )

    def _needs_to_see_calls(self, model: nn.Module) -> bool:
        """For a model that has never been called. False if it has kept its budget all the same."""
        budget, gauge = self.options.budget, self._gauges.get(main_device(model))
        if budget is None or gauge is None:
            return False
        if not self.options.limits_bytes:
            gradients = (weight.grad for weight in model.parameters())
            return any(gradient is not None and gradient.any() for gradient in gradients)
        return gauge.take_peak() > budget.amount

    def after_update(self, optimizer: Optimizer) -> None:
        model = self._model()
        may_be_ours = self._has_seen_a_call and self._is_the_training_thread()
        if self.tracker is not None and model is not None and may_be_ours:
            if optimizer in self.optimizers:
                self.tracker.after_update(model)
            else:
                self.tracker.after_another_models_update()


def _outside_inference_mode() -> AbstractContextManager[object]:
    """Within it, torch cannot unpack what a saved-tensor hook gives back."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def _returns_to_the_loop(tracker: StepTracker, step: OpenStep) -> bool:
    """Whether the step is still open, and control is about to go back to the loop."""
    return tracker.step is step and not (step.calls_open or tracker.is_in_backward)


def _has_moved(model: nn.Module, device: torch.device) -> bool:
    first = next(model.parameters(), None)  # a quick test before the slow one
    return first is not None and first.device != device and main_device(model) != device


def _open_gauges(model: nn.Module) -> dict[torch.device, Gauge]:
    """Starts to count on each device that the model may train on: a trainer may yet move it."""
    devices = {main_device(model)}
    if (module := accelerator_in_use()) is not None:
        devices.add(torch.device(str(accelerator_type()), module.current_device()))
    if sys.platform == "win32":  # where only a card can be counted
        devices.discard(torch.device("cpu"))
    gauges = {device: gauge_for(device) for device in devices}
    for device, gauge in gauges.items():
        gauge.include(storages_on(device, tensors_held_by(model)))
    return gauges


def refuse_what_cannot_be_fitted(model: nn.Module, options: Options) -> None:
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise data_parallel_error()
    refuse_other_sharding(model, has_offload=options.offload is not None)
