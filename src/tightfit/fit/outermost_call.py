"""An outermost call of a fitted model, or of a part of it: what is open around it, and within."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

import torch
from torch import nn

from tightfit.budget.runtime.open_tape import OpenTape
from tightfit.budget.runtime.packing import storage_format
from tightfit.budget.runtime.plain_formulas import PlainFormulas
from tightfit.core.collector import postpone_older_collections
from tightfit.core.frames import with_room_for_frames
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.graph import (
    inside_torchs_checkpoint,
    saved_tensor_hooks_are_allowed,
)
from tightfit.fit.advice import OpenStep
from tightfit.fit.heads import LiveTiling
from tightfit.fit.interceptors import Interceptor
from tightfit.fit.options import Options
from tightfit.fit.regions import run_as_a_region
from tightfit.fit.steps import StepTracker
from tightfit.recompute.region import is_first_forward
from tightfit.replay.kernel_settings import share_cudnns_choices_with_the_backward
from tightfit.replay.watch import Observer, watching
from tightfit.storage.saved import Kept, current_store, storing
from tightfit.wrapping import Forward


class OutermostCall(Restoring):
    """Opens the guard's hooks, the tape and the tiles, as far as the step needs them."""

    def __init__(
        self, tracker: StepTracker, step: OpenStep, interceptor: Interceptor, options: Options
    ):
        self._tracker, self._step = tracker, step
        self._interceptor, self._options = interceptor, options
        self._guard = tracker.guard
        self._pager = None if tracker.guard.pages is None else tracker.guard.pages.pager
        self._tiling: LiveTiling | None = None
        self._formulas: PlainFormulas | None = None  # keeps torch to its usual derivatives
        self._regions: frozenset[str] = frozenset()
        self._tables_added_by_rows: Set[str] = frozenset()
        self._tape: OpenTape | None = None
        self._has_nothing_to_evict = self._pager is None and not torch.is_grad_enabled()

    def start(self) -> None:
        step = self._step
        self.defer(setattr, step, "calls_open", step.calls_open)
        step.calls_open += 1
        if (pager := self._pager) is not None:
            self.defer(setattr, pager, "is_in_step", pager.is_in_step)
            pager.is_in_step = True
        self._guard.check_now()
        if not saved_tensor_hooks_are_allowed():  # as within torch.func
            return
        if torch.is_grad_enabled():
            self._guard_what_is_saved()
        if self._tracker.heads.shapes:
            self.defer(setattr, self, "_tiling", None)  # or the two would be a cycle
            self._tiling = LiveTiling(self._tracker.heads, self._guard, self._is_short_of)
            self.enter(self._tiling)

    def _guard_what_is_saved(self) -> None:
        tracker, guard, lossy = self._tracker, self._guard, self._options.lossy
        tracker.lingering_hooks.close()
        if current_store() is not Kept:  # the user's own hooks or checkpoint decide
            return
        share_cudnns_choices_with_the_backward(guard)
        expects_to_evict = self._step.advice.needs_tape or guard.has_evicted
        if guard.has_room_for_the_plain_run:
            expects_to_evict = False
        if expects_to_evict and not self._interceptor.is_root and not tracker.is_in_backward:
            self.defer(tracker.lingering_hooks.open)
        # The hooks are on even if no eviction is expected, so that a step can still park its
        # tensors. Only dropping them takes the tape, which costs more time.
        self.enter(storing(guard.save))
        postpone_older_collections(tracker, until=self)
        self._regions = self._step.advice.regions
        is_known_to_fit = self._step.advice.needs_tiles is False or guard.has_room_for_the_plain_run
        if not is_known_to_fit:
            self._tables_added_by_rows = tracker.lookups.of_heads
        if expects_to_evict or lossy is not None:
            format = lossy and storage_format(lossy)
            only = self._step.advice.to_record
            self._tape = OpenTape(guard, tracker.findings, format, self._is_new(), only)
            self.enter(self._tape)
            if self._tape.formulas.is_on:
                self._formulas = self._tape.formulas

    def _is_new(self) -> bool:
        """Whether this is the module's first taped call in its mode, which the tape audits."""
        module = self._interceptor.module()
        kind = self._interceptor.name, module is not None and module.training
        is_new = kind not in self._tracker.audited
        self._tracker.audited.add(kind)
        return is_new

    def _is_short_of(self, nbytes: int) -> bool:
        """Whether logits whose plain loss takes so many bytes should be tiled."""
        needs_tiles = self._step.advice.needs_tiles
        if needs_tiles is None or not torch.is_grad_enabled():
            return self._guard.is_short_of(nbytes)
        return needs_tiles or self._guard.has_evicted

    @with_room_for_frames
    def run(self, function: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        output = self.run_module(self._interceptor, function, args, kwargs)
        if self._tape is not None:
            self._tape.copy_what_escapes()
        return output

    @left_uncompiled
    def run_module(
        self, interceptor: Interceptor, function: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Runs the outermost module or any within it, and tells the open contexts which it is."""
        guard, tiling = self._guard, self._tiling
        if tiling is not None and not (tiling.is_on or interceptor.may_call_a_head):
            tiling = None  # it stays off
        outer, guard.module = guard.module, interceptor.name
        try:
            if self._has_nothing_to_evict and tiling is None and not interceptor.is_compiled:
                return function(*args, **kwargs)
            return self._run_in_contexts(interceptor, tiling, function, args, kwargs)
        finally:
            guard.module = outer or interceptor.name

    @left_uncompiled
    def _run_in_contexts(
        self,
        interceptor: Interceptor,
        tiling: LiveTiling | None,
        function: Forward,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        guard, tape, module = self._guard, self._tape, interceptor.module()
        assert module is not None
        pins = [] if self._pager is None else self._pager.pins
        outer_pins = len(pins)
        if tiling is not None:
            if tiling.is_waiting:
                tiling.stop_waiting_if_large(module, args)
            tiling.enter_module(module)
        if self._formulas is not None:
            self._formulas.enter_module(module, interceptor.is_compiled)
        if interceptor.is_fsdp_unit and tape is not None:
            tape.cut()
        guard.later_gradients += self._tracker.lookups.note_call(interceptor.name)
        if inside_torchs_checkpoint():
            self._tracker.figures.has_own_checkpoints = True
        is_paused = False
        try:
            if tape is None:
                return self._call(interceptor, module, function, args, kwargs)
            is_paused, first_read = tape.pause_in(module), len(tape.read_from_the_model)
            output = self._call(interceptor, module, function, args, kwargs)
            if len(tape.read_from_the_model) > first_read:
                tape.copy_what_the_model_has_freed(first_read)
            return output
        finally:
            if tape is not None and is_paused:
                tape.resume()
            del pins[outer_pins:]  # pages whose addresses this module took may leave again
            if interceptor.is_fsdp_unit and tape is not None:
                tape.cut()
            if tiling is not None:
                tiling.leave_module(module)
            if self._formulas is not None:
                self._formulas.leave_module(module)

    @left_uncompiled
    def _call(
        self,
        interceptor: Interceptor,
        module: nn.Module,
        function: Forward,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        if interceptor.name in self._regions and not is_first_forward():
            return run_as_a_region(self._guard, module, interceptor.name, function, args, kwargs)
        if interceptor.is_block and interceptor.is_compiled and not is_first_forward():
            # A later step may checkpoint this block, which then runs under `watching`. The
            # compiler would compile it again for that torch mode, so the mode is always on.
            with watching(Observer()):
                return function(*args, **kwargs)
        output = function(*args, **kwargs)
        if interceptor.name in self._tables_added_by_rows:
            self._tracker.lookups.add_by_rows(module, output)
        return output
