"""A region: one call of a function, whose saved tensors are dropped and later computed again.

The first forward runs with gradients on and builds the usual graph, but each tensor that autograd
saves becomes an empty slot. The first slot that a backward asks for runs the function again, which
fills them all. Every kind of checkpoint is built on this.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tightfit.core.devices import refuse_graph_capture
from tightfit.core.restoring import Restoring, interruptible
from tightfit.core.torch_private.backward import after_this_backward
from tightfit.core.torch_private.compiler import anything_was_compiled, left_uncompiled
from tightfit.core.torch_private.graph import early_stop_override, recording_gradients
from tightfit.core.torch_private.modes import (
    no_dispatch_modes,
    no_function_modes,
    remove_dispatch_mode,
)
from tightfit.core.torch_private.modules import parametrizations_are_cached
from tightfit.core.torch_private.tensors import base_of, version_of, versions_of
from tightfit.core.views import exact_copy, is_plain
from tightfit.recompute import escapes
from tightfit.recompute.arguments import Arguments, Input
from tightfit.recompute.audit import Audit
from tightfit.recompute.entries import Mismatch
from tightfit.recompute.explanation import Explainer
from tightfit.recompute.ledger import Ledger
from tightfit.recompute.older import OlderTensors
from tightfit.recompute.options import CheckpointError, CheckpointOptions
from tightfit.recompute.phase import is_first_forward, is_recomputing, phase
from tightfit.recompute.refill import Refill
from tightfit.recompute.saved_inputs import SavedInputs
from tightfit.recompute.selective import Keeping, Reusing
from tightfit.recompute.slots import Slot, current_reader, empty
from tightfit.recompute.tail import Handover, offer_to_next_region
from tightfit.replay import watch
from tightfit.replay.kernel_settings import share_cudnns_choices_with_the_backward
from tightfit.replay.python_state import Snapshot
from tightfit.replay.state import ReplayState
from tightfit.storage.saved import (
    Kept,
    Saver,
    Store,
    Stored,
    current_store,
    is_saved_as_output,
    storing,
)

__all__ = ["Region", "is_first_forward", "is_recomputing"]

_NOTHING = nullcontext()


class _Unchecked:
    """A tensor whose version counter a replay moves, and afterwards puts back."""

    def __init__(self, tensor: Tensor):
        self.load = tensor.detach


class Region:
    keeps_a_tail = True
    """False in a subclass that stores its inputs, or what its replay saves, in a way of its own."""

    def __init__(
        self, function: Callable[..., Any], options: CheckpointOptions, owner: Any, name: str
    ):
        """`owner` is the module whose forward `function` is, if any; `name` is for messages."""
        self.function, self.options, self.owner, self.name = function, options, owner, name
        # A kept output hides a difference before it from the last tensor, which samples rely on.
        self._keeps_outputs = bool(options.keep) or options.context_fn is not None
        self._ledger = Ledger(
            "all" if self._keeps_outputs and options.check == "sample" else options.check,
            output_is_used=options.reentrant or not options.early_stop,
        )
        self.slots: list[weakref.ref[Slot]] = []
        self._older = OlderTensors()
        assert options.offload is None or isinstance(options.offload, (str, Path))
        self._saved_inputs = SavedInputs(options.offload)
        self._stored: list[Stored] = []
        self._running_inputs: list[Tensor] | None = None
        self._has_finished = False
        self._handover: Handover | None = None
        self._caches_parametrizations = parametrizations_are_cached()
        self._keeping = Keeping(options.keep) if options.keep else None
        self._replay_context: AbstractContextManager[Any] = _NOTHING
        override = early_stop_override()
        self._early_stop = options.early_stop if override is None else override

    @property
    def saved_anything(self) -> bool:
        return bool(self.slots)

    @property
    def needs_its_first_graph(self) -> bool:
        """Whether a recomputed graph could not stand in for it."""
        return self._state.added_hooks or any(input.is_changed for input in self._inputs)

    @property
    def _writes_after_saving(self) -> bool:
        """Whether saved memory may change after the last save, which an early stop would miss."""
        state = self._state
        return state.has_deferred_write or not self._ledger.is_current(state.unchecked_writes)

    def input_is_leaf(self, position: int) -> bool:
        return self._inputs[position].is_leaf

    def replace_outputs(self, outputs: list[Tensor]) -> None:
        """The caller gets these aliases in place of the tensors that the function returned."""
        with no_function_modes():
            for escape, output in itertools.product(self._ledger.escapes, outputs):
                if is_plain(output):
                    escape.follow(output)

    @interruptible
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The first forward."""
        refuse_graph_capture("A checkpoint", "the host rewinds and checks each recomputation")
        share_cudnns_choices_with_the_backward(self)
        with no_function_modes():
            escapes.let_go_of_unused_memory()
            arguments = Arguments.of(args, kwargs)
            reachable = [self.function, *arguments.leaves()]
            tensors = list({id(x): x for x in reachable if isinstance(x, Tensor)}.values())
            versions = versions_of(tensors)
            self._inputs = list(map(Input, tensors))
            self._arguments = arguments.replaced(tensors, self._inputs)
        self._state = state = ReplayState()
        # Only a comparison of values could show that a draw has gone unseen.
        state.random.rewinds_all = not self._ledger.checks_values
        module = self.owner if isinstance(self.owner, nn.Module) else None

        with Restoring() as restoring:
            restoring.defer(setattr, self, "_running_inputs", None)
            restoring.defer(setattr, phase, "recording", phase.recording)
            if self._keeping is not None:
                restoring.defer(remove_dispatch_mode, self._keeping)
            restoring.defer(self._ledger.let_go)
            self._running_inputs, phase.recording = tensors, True
            with state.recording(tensors, reachable, module):
                keeping = _NOTHING if self._keeping is None else self._keeping
                with storing(self._save), self._first_context(), keeping:
                    output = self._call(args, kwargs)
                    self._running_inputs = None
                if self._running_inputs is not None:
                    raise CheckpointError(f"the context_fn of {self.name} swallowed an exception")
                self._check_repeatable()
            with no_function_modes():
                self._ledger.close(
                    output, self._writes_after_saving, state.start, self._may_keep_a_tail()
                )

        with no_function_modes():
            if self._keeping is not None:
                self._keeping.drop_changed(state.may_have_written)
            self._store_inputs(self._inputs_at_start(tensors, versions), tensors, output)
            self._saved_inputs.forget()
            state.inputs_before_write.clear()
            self._handover = Handover.of(self._stored)
        offer_to_next_region(self._ledger.tail)
        self._has_finished = True
        return output

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Both passes run the function through this."""
        return self.function(*args, **kwargs)

    def _first_context(self) -> AbstractContextManager[Any]:
        if self.options.context_fn is None:
            return _NOTHING
        first, self._replay_context = self.options.context_fn()
        if hasattr(first, "respect_saved_tensors_hooks"):
            # Torch's selective checkpointing would take our hooks for the user's.
            first.respect_saved_tensors_hooks = False
        return first

    @left_uncompiled
    def _save(self, tensor: Tensor, beneath: Store) -> Stored:
        """The saver of the first forward."""
        state = self._state
        if state.has_lazy_module:  # its first call initialises it, which cannot be repeated
            return beneath(tensor)
        if watch.running.call is None and anything_was_compiled():  # compiled code may be saving
            state.random.may_have_hidden_draws = True
        with no_function_modes():
            return self._drop(tensor)

    def _drop(self, tensor: Tensor) -> Stored:
        base = base_of(tensor)
        history, state = base.grad_fn, self._state
        self._saved_inputs.note(tensor)
        if history is not None:  # it is made again, so a later change to it does no harm
            self._ledger.add_result(tensor, base, history, state)
        else:
            is_written = tensor in state.writes
            self._older.add(len(self.slots), base, may_change=is_written)
            self._ledger.add_leaf(tensor, base, is_written, state)
        slot = Slot()
        slot.region = self
        self.slots.append(weakref.ref(slot))
        return slot

    def _check_repeatable(self) -> None:
        if not self.saved_anything:
            return
        if self._state.has_lazy_module:
            raise CheckpointError(
                f"{self.name} initialised a lazy module; run one forward without gradients first"
            )
        if self._state.changed_older_result:
            raise CheckpointError(
                f"{self.name} changed in place a tensor from outside it that needs a gradient, and "
                "would do so twice. Pass that tensor as an argument, or return the new value."
            )
        if self._state.drew_within_cudnn:
            raise CheckpointError(
                f"{self.name} ran a recurrent layer with dropout in cuDNN, whose random state "
                "cannot be rewound. Put nn.Dropout between single layers."
            )
        if not self.options.preserve_rng_state and (
            drawn := self._state.random.advanced(by_this_thread=True)
        ):
            raise CheckpointError(
                f"{self.name} drew random numbers from {drawn[0]} with preserve_rng_state=False, "
                "so it cannot be recomputed. Leave preserve_rng_state at True."
            )

    def _inputs_at_start(self, tensors: list[Tensor], versions: list[int]) -> list[Tensor]:
        copies = self._state.inputs_before_write
        for position, (tensor, version) in enumerate(zip(tensors, versions, strict=True)):
            self._inputs[position].is_changed = position in copies
            if position not in copies and version_of(tensor) != version and self.saved_anything:
                raise CheckpointError(
                    f"{self.name} changed an input in place, in compiled code or a custom kernel, "
                    "before a copy could be made. Pass it a clone from within the region."
                )
        return [copies.get(position, tensor) for position, tensor in enumerate(tensors)]

    def _store_inputs(self, at_start: list[Tensor], given: list[Tensor], output: Any) -> None:
        if self.saved_anything:
            self._stored = [self._store(tensor) for tensor in at_start]

    def _store(self, tensor: Tensor) -> Stored:
        return self._saved_inputs.store(tensor, self._ledger)

    def _may_keep_a_tail(self) -> bool:
        """Not if every replay runs to its end, outputs are kept, or inputs are stored cheaply."""
        stops_early = self._early_stop and not self.options.reentrant and self.keeps_a_tail
        if self._keeps_outputs:
            return False
        if not self._state.wrote_only_small_buffers:  # a saved tensor may have changed since
            return False
        return stops_early and self.options.offload is None and current_store() is Kept

    def load_inputs(self) -> list[Tensor]:
        if self._running_inputs is not None:  # a backward within the first forward
            copies = self._state.inputs_before_write
            for position in copies:
                self._inputs[position].is_changed = True
            return [copies.get(position, t) for position, t in enumerate(self._running_inputs)]
        if self._handover is not None:
            self._handover.carry_out()
        return [stored.load() for stored in self._stored]

    def recompute(self) -> None:
        if not self._has_finished and self._running_inputs is None:
            raise CheckpointError(f"{self.name} cannot be recomputed, because its forward failed")
        self.replay(self.load_inputs(), fill_slots=True, whole=not self._early_stop)

    @interruptible
    def replay(
        self, inputs: list[Tensor], fill_slots: bool, whole: bool
    ) -> tuple[list[Tensor], Any]:
        """Runs the function again, and returns the tensors that stood for `inputs`.

        If it ran `whole`, it also returns the output, which has a graph of its own.
        """
        self._state.check_unchanged()
        intact = self._older.check()
        for escape in self._ledger.escapes:
            escape.check(functools.partial(escapes.written_after_the_region, self.name))
        escapes.let_go_of_unused_memory()
        stops_at_once = not self._writes_after_saving
        refill = Refill(
            Audit(self._ledger, enough=self._fill_tails_slots()),
            self._hold,
            intact,
            slots=self.slots if fill_slots else None,
            may_stop=(stops_at_once and not whole) or self._running_inputs is not None,
            stops_at_once=stops_at_once,
        )
        try:
            stand_ins, output = self._run_again(inputs, refill)
        except BaseException as error:
            if isinstance(error, Mismatch):
                if self._state.random.rewind_more_next_time():
                    return self.replay(inputs, fill_slots, whole)
                raise self._refuse(error) from None
            empty(self.slots, refill.reader)
            error.add_note(f"This happened while tightfit recomputed {self.name} for the backward.")
            raise
        if fill_slots and refill.reader >= 0:  # a backward need not reach every slot
            after_this_backward(functools.partial(empty, self.slots, refill.reader))
        return stand_ins, output

    def _fill_tails_slots(self) -> int:
        """Returns how many saved tensors are left for the replay to give."""
        tail = self._ledger.tail
        if tail is None or not (kept := tail.take()):
            return len(self.slots)
        for reference, stored in zip(self.slots[tail.start :], kept, strict=True):
            if (slot := reference()) is not None:
                slot[current_reader()] = stored
        return tail.start

    def _run_again(self, inputs: list[Tensor], refill: Refill) -> tuple[list[Tensor], Any]:
        audit, output = refill.audit, None
        with recording_gradients():
            with no_function_modes():
                stand_ins = [i.rebuilt(t) for i, t in zip(self._inputs, inputs, strict=True)]
            args, kwargs = self._arguments.replaced(self._inputs, stand_ins).for_a_call()
            with Restoring() as restoring:
                python_state = self._enter_replay(refill.save, until=restoring)
                with self._replay_context, self._reusing():
                    try:
                        output = self._call(args, kwargs)
                    except Exception:
                        if not refill.has_stopped:
                            raise
                with no_function_modes():
                    if not refill.has_stopped:
                        audit.close(output)
                    if not refill.failures and audit.has_device_values:
                        audit.compare_later(not refill.may_stop, self._explainer().late_error)
        if refill.failures:
            raise refill.failures.pop(0)
        if python_state.repeated is not None:
            raise self._explainer().repeat_error(python_state.repeated)
        return stand_ins, output

    def _hold(self, tensor: Tensor, is_intact: bool) -> Stored:
        """Holds what a replay saves, so that the backward reads what the plain step's would."""
        if tensor not in self._state.writes:
            return Kept(tensor, itself=self._state.assigned_data and not is_saved_as_output(tensor))
        # The replay has rewound this memory, which gets its present contents back afterwards. If
        # its version has not moved since the forward, the plain backward would read those contents.
        # If it has, the plain backward would raise, and a copy of what was saved serves instead.
        if is_intact:
            return _Unchecked(tensor)
        with no_dispatch_modes():
            return Kept(exact_copy(tensor))

    def _enter_replay(self, saver: Saver, until: Restoring) -> Snapshot:
        until.defer(setattr, phase, "replaying", phase.replaying)
        phase.replaying = True
        python_state = self._state.enter_replay(until)
        until.enter(storing(saver))
        return python_state

    def _reusing(self) -> AbstractContextManager[Any]:
        return _NOTHING if self._keeping is None else Reusing(self._keeping)

    def _refuse(self, mismatch: Mismatch) -> CheckpointError:
        """Drops what the replay gave, so that no later backward uses it, and says why."""
        empty(self.slots, current_reader())
        return self._explainer().error(mismatch)

    def _explainer(self) -> Explainer:
        state = self._state
        drew = state.random.drew_from_torch or bool(state.random.moved_globals())
        return Explainer(self.name, state.modules(), drew, self._caches_parametrizations)
