"""A region: one call of a function, whose saved tensors are dropped and later computed again.

The first forward runs with gradients on and builds the usual graph, but each tensor that autograd
saves becomes an empty slot. The first slot that a backward asks for runs the function again, which
fills them all. Every kind of checkpoint is built on this.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.core.devices import refuse_graph_capture
from tightfit.core.identity import Identity
from tightfit.core.nested import are_leaves, leaves, substitute
from tightfit.core.nodes import attach
from tightfit.core.restoring import Restoring, interruptible
from tightfit.core.torch_private import (
    after_this_backward,
    anything_was_compiled,
    backward_keeps_graph,
    backward_number,
    base_of,
    early_stop_override,
    left_uncompiled,
    no_dispatch_modes,
    no_function_modes,
    node_number,
    parametrizations_are_cached,
    remove_dispatch_mode,
    version_of,
)
from tightfit.core.views import exact_copy, is_plain
from tightfit.recompute.explanation import Explainer
from tightfit.recompute.ledger import Audit, Ledger, Mismatch
from tightfit.recompute.options import CheckpointError, CheckpointOptions
from tightfit.recompute.selective import Keeping, Reusing
from tightfit.replay import watch
from tightfit.replay.kernel_settings import share_cudnns_choices_with_the_backward
from tightfit.replay.state import ReplayState
from tightfit.storage.offload import offload
from tightfit.storage.saved import (
    ChangeGuard,
    Kept,
    Store,
    Stored,
    current_store,
    is_saved_as_output,
    storing,
)


class _Phase(threading.local):
    recording = False
    replaying = False


_phase = _Phase()
_NOTHING = nullcontext()


def is_recomputing() -> bool:
    """Whether the caller runs in a checkpoint's recomputation, where side effects would repeat.

    Example:
        >>> import torch, tightfit
        >>> log = []
        >>> def block(x):
        ...     if not tightfit.is_recomputing():
        ...         log.append("ran")
        ...     return x.sin().cos()
        >>> tightfit.checkpoint(block, torch.ones(3, requires_grad=True)).sum().backward()
        >>> log
        ['ran']
    """
    return _phase.replaying


def is_first_forward() -> bool:
    """Whether the caller runs in the first forward of a checkpoint, and so may run again.

    Example:
        >>> import torch, tightfit
        >>> tightfit.is_first_forward(), tightfit.checkpoint(tightfit.is_first_forward)
        (False, True)
    """
    return _phase.recording and not _phase.replaying


class _StopRecomputing(Exception):
    pass


class _Slot:
    """Stands for one saved tensor in the graph. Slots alone keep their region alive."""

    __slots__ = ("__weakref__", "region", "values")

    def __init__(self, region: Region):
        self.region = region
        self.values: dict[int, Stored] = {}  # by reader, since several threads may run backwards

    def load(self) -> Tensor:
        reader, region = _reader(), self.region
        if reader not in self.values:
            region.recompute()
        tensor = self.values[reader].load()
        if reader < 0:  # no backward will end and empty the other slots
            _empty(region._slots, reader)
        elif backward_keeps_graph():  # otherwise autograd frees the slot in a moment
            del self.values[reader]
        return tensor


def _reader() -> int:
    """The running backward's number, or a negative one for this thread if none is running."""
    number = backward_number()
    return -threading.get_ident() if number == -1 else number


class _Unchecked:
    """A tensor whose version counter a replay moves, and afterwards puts back."""

    def __init__(self, tensor: Tensor):
        self.load = tensor.detach


def _empty(slots: list[weakref.ref[_Slot]], reader: int) -> None:
    for reference in slots:
        if (slot := reference()) is not None:
            slot.values.pop(reader, None)


class _Input:
    """Stands for an input tensor in the stored arguments."""

    def __init__(self, tensor: Tensor):
        self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.identity, self.is_changed = Identity(tensor), False

    def rebuilt(self, values: Tensor) -> Tensor:
        """The argument that a replay gets."""
        tensor = exact_copy(values) if self.is_changed else values.detach()
        tensor = tensor.requires_grad_() if self.requires_grad else tensor
        if not self.is_leaf:  # autocast would cache a leaf's cast, and so sum in another order
            if is_plain(tensor) and not self.is_changed:
                tensor = tensor.view_as(tensor)
            else:  # a leaf's view may not be changed in place, and a sparse tensor has none
                (tensor,) = attach([tensor], [tensor], lambda gradient: [gradient])
        return self.identity.give_to(tensor)


class Region:
    def __init__(
        self, function: Callable[..., Any], options: CheckpointOptions, owner: Any, name: str
    ):
        """`owner` is the module whose forward `function` is, if any; `name` is for messages."""
        self.function, self.options, self.owner, self.name = function, options, owner, name
        # A kept output hides a difference before it from the last tensor, which samples rely on.
        keeps_outputs = options.keep or options.context_fn is not None
        self._ledger = Ledger(
            "all" if keeps_outputs and options.check == "sample" else options.check,
            output_is_used=options.reentrant or not options.early_stop,
        )
        self._slots: list[weakref.ref[_Slot]] = []
        self._guards: list[ChangeGuard] = []
        self._older: dict[int, ChangeGuard] = {}  # by slot, saved tensors that have no history
        self._stored: list[Stored] = []
        self._running_inputs: list[Tensor] | None = None
        self._has_finished = False
        self._caches_parametrizations = parametrizations_are_cached()
        self._keeping = Keeping(options.keep) if options.keep else None
        self._replay_context: AbstractContextManager[Any] | None = None
        override = early_stop_override()
        self._early_stop = options.early_stop if override is None else override

    @property
    def saved_anything(self) -> bool:
        return bool(self._slots)

    @property
    def needs_its_first_graph(self) -> bool:
        """Whether a recomputed graph could not stand in for it."""
        return self._state.added_hooks or any(input.is_changed for input in self._inputs)

    @property
    def _writes_after_saving(self) -> bool:
        """Whether saved memory may change after the last save, which an early stop would miss."""
        state = self._state
        return state.has_deferred_write or not self._ledger.is_current(state.quiet_writes)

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
            self._is_flat = not kwargs and are_leaves(args)
            reachable = [self.function, *(args if self._is_flat else leaves((args, kwargs)))]
            tensors = list({id(x): x for x in reachable if isinstance(x, Tensor)}.values())
            versions = [version_of(tensor) for tensor in tensors]
            self._inputs = [_Input(tensor) for tensor in tensors]
            self._arguments = self._substitute((args, kwargs), tensors, self._inputs)
        self._state = state = ReplayState()
        # Only a comparison of values could show that a draw has gone unheard.
        state.random.may_draw_unheard = not self._ledger.checks_values
        module = self.owner if isinstance(self.owner, nn.Module) else None

        with Restoring() as restoring:
            restoring.defer(setattr, self, "_running_inputs", None)
            restoring.defer(setattr, _phase, "recording", _phase.recording)
            if self._keeping is not None:
                restoring.defer(remove_dispatch_mode, self._keeping)
            restoring.defer(self._ledger.tips.take)  # they hold the graph, which holds this region
            self._running_inputs, _phase.recording = tensors, True
            with state.recording(tensors, reachable, module):
                keeping = _NOTHING if self._keeping is None else self._keeping
                with storing(self._drop), self._first_context(), keeping:
                    output = self.function(*args, **kwargs)
                    self._running_inputs = None
                if self._running_inputs is not None:
                    raise CheckpointError(f"the context_fn of {self.name} swallowed an exception")
                self._check_repeatable()
            with no_function_modes():
                self._ledger.close(output, self._writes_after_saving, state.start)

        with no_function_modes():
            if self._keeping is not None:
                self._keeping.drop_changed(state.may_have_written)
            self._store_inputs(self._inputs_at_start(tensors, versions), tensors, output)
            state.inputs_before_write.clear()
        self._has_finished = True
        return output

    def _first_context(self) -> AbstractContextManager[Any]:
        if self.options.context_fn is None:
            return _NOTHING
        first, self._replay_context = self.options.context_fn()
        if hasattr(first, "respect_saved_tensors_hooks"):
            # Torch's selective checkpointing would take our hooks for the user's.
            first.respect_saved_tensors_hooks = False
        return first

    @left_uncompiled
    def _drop(self, tensor: Tensor, beneath: Store) -> Stored:
        if self._state.has_lazy_module:  # its first call initialises it, which cannot be repeated
            return beneath(tensor)
        with no_function_modes():
            base = base_of(tensor)
            # What the region made itself is made again, so a later change to it does no harm.
            history = base.grad_fn
            is_older = history is None
            is_rewound = (
                is_older and not tensor.requires_grad and self._state.writes.rewinds(tensor)
            )
            if is_older:
                guard = self._older[len(self._slots)] = ChangeGuard(tensor)
                if not is_rewound and tensor not in self._state.writes:
                    self._guards.append(guard)
            is_weight = type(base) is not Tensor and isinstance(base, nn.Parameter)
            self._ledger.add(tensor, not is_weight, is_rewound, self._state.quiet_writes)
            if history is None and not is_rewound:
                self._ledger.add_constant(base)
            elif history is not None and node_number(history) >= self._state.start:
                self._ledger.add_result(base, base is tensor and not is_saved_as_output(tensor))
        if watch.running_call() is None and anything_was_compiled():  # compiled code may be saving
            self._state.random.may_draw_unheard = True
        slot = _Slot(self)
        self._slots.append(weakref.ref(slot))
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
        target = self.options.offload
        if target is None:
            return current_store()(tensor)
        assert isinstance(target, (str, Path))
        with no_dispatch_modes():
            return offload(target, tensor, current_store())

    def load_inputs(self) -> list[Tensor]:
        if self._running_inputs is not None:  # a backward within the first forward
            copies = self._state.inputs_before_write
            for position in copies:
                self._inputs[position].is_changed = True
            return [copies.get(position, t) for position, t in enumerate(self._running_inputs)]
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
        for guard in self._guards:
            guard.check()
        for escape in self._ledger.escapes:
            escape.check(self.name)
        audit, output, reader = Audit(self._ledger), None, _reader()
        intact = {position for position, guard in self._older.items() if guard.is_intact()}
        stops_at_once = not self._writes_after_saving
        may_stop = (stops_at_once and not whole) or self._running_inputs is not None
        failures: list[Mismatch] = []  # in case the function swallows the exception

        @left_uncompiled
        def keep(tensor: Tensor, _: Store) -> Stored:
            if audit.is_settled and may_stop:
                raise _StopRecomputing
            with no_function_modes():
                try:
                    audit.add(tensor)
                except Mismatch as mismatch:
                    failures.append(mismatch.with_traceback(None))
                    raise _StopRecomputing from None
                kept = self._hold(tensor, is_intact=audit.count - 1 in intact)
            if fill_slots and (slot := self._slots[audit.count - 1]()) is not None:
                slot.values[reader] = kept
            if may_stop and stops_at_once and audit.is_settled:
                raise _StopRecomputing
            return kept

        try:
            with torch.inference_mode(False), torch.enable_grad():
                with no_function_modes():
                    stand_ins = [i.rebuilt(t) for i, t in zip(self._inputs, inputs, strict=True)]
                args, kwargs = self._substitute(self._arguments, self._inputs, stand_ins)
                with self._replaying(keep):
                    try:
                        output = self.function(*args, **kwargs)
                    except Exception:
                        # By the state and not by the type, which TorchScript would change.
                        if not failures and not (may_stop and audit.is_settled):
                            raise
                    if not failures and not (may_stop and audit.is_settled):
                        with no_function_modes():
                            audit.close(output)
                    if not failures and audit.has_device_values:
                        refuse = self._explainer().late_error
                        with no_function_modes():
                            audit.compare_later(not may_stop, refuse)
            if failures:
                raise failures.pop(0)
        except BaseException as error:
            if isinstance(error, Mismatch):
                if self._state.random.rewind_more_next_time():
                    return self.replay(inputs, fill_slots, whole)
                raise self._refuse(error) from None
            _empty(self._slots, reader)
            error.add_note(f"This happened while tightfit recomputed {self.name} for the backward.")
            raise
        if fill_slots and reader >= 0:  # a backward need not reach every slot
            after_this_backward(functools.partial(_empty, self._slots, reader))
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

    def _substitute(self, arguments: Any, old: Sequence[object], new: Sequence[object]) -> Any:
        if not self._is_flat:
            return substitute(arguments, old, new)
        partners = dict(zip(map(id, old), new, strict=True))
        return tuple(map(partners.get, map(id, arguments[0]), arguments[0])), {}

    @contextmanager
    def _replaying(self, keep: Callable[[Tensor, Store], Stored]) -> Iterator[None]:
        with Restoring() as restoring:
            restoring.defer(setattr, _phase, "replaying", _phase.replaying)
            _phase.replaying = True
            with (
                self._state.rewound(),
                storing(keep),
                _NOTHING if self._replay_context is None else self._replay_context,
                _NOTHING if self._keeping is None else Reusing(self._keeping),
            ):
                yield

    def _refuse(self, mismatch: Mismatch) -> CheckpointError:
        """Drops what the replay gave, so that no later backward uses it, and says why."""
        _empty(self._slots, _reader())
        return self._explainer().error(mismatch)

    def _explainer(self) -> Explainer:
        state = self._state
        drew = state.random.drew_from_torch or bool(state.random.moved_globals())
        return Explainer(self.name, state.modules(), drew, self._caches_parametrizations)
