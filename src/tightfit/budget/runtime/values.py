"""Values, the calls that make them, and how a dropped one is rebuilt.

A *value* is what a storage holds between two writes. Saved tensors and calls refer to values. A
value refers to its call only until it has been rebuilt for the last time, so reference counts free
each tensor as early as possible. `search/simulate.py` mirrors this file: change the two together.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from tightfit.budget.guard.guard import Guard
from tightfit.budget.guard.holdings import Held, Holding, Pin
from tightfit.budget.runtime.checks import check_input, check_rebuilt, written_once_saved
from tightfit.core.restoring import Restoring, interruptible
from tightfit.core.torch_private.backward import backward_keeps_graph, running_node
from tightfit.core.torch_private.modes import (
    calls_are_intercepted,
    no_autocast,
    no_dispatch_modes,
    no_function_modes,
)
from tightfit.core.torch_private.tensors import version_counter_of
from tightfit.core.versions import WeaklyVersioned, changed_in_place, describe
from tightfit.core.views import View, bytes_of, is_paged
from tightfit.recompute.escapes import Escape, checksum_unless_freed, let_go_of_unused_memory
from tightfit.recompute.options import CheckpointError
from tightfit.replay.generators import get_state, set_state
from tightfit.replay.kernel_settings import KernelSettings, current_settings, switch_to
from tightfit.replay.operators import Keywords, Operator, outputs_of
from tightfit.replay.turns import turn
from tightfit.storage.paging.tensor import lend
from tightfit.storage.saved import Stored, is_saved_as_output

NEVER = 100  # as a number of builds: the value is rebuilt each time that it is needed
WRITTEN_ONCE_SAVED = NEVER + 1  # the same, and the forward will write to it after saving it
_NO_VERSION = -1  # which no tensor has
_NUMBER = operator.attrgetter("number")
_T = TypeVar("_T")


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Value:
    """It is had from its `memory` if it has that, or else from its `source`."""

    source: Call | Stored | None
    builds_left: int = NEVER  # until it stays in memory
    is_lossy: bool = False
    memory: Held | None = None
    guard: Guard | None = None  # it may park that memory
    holding: weakref.ref[Holding] | None = None  # of its saved tensors, if the guard has those
    maker: Operator | None = None
    module: str = ""  # in which that ran, if there is no plan
    is_checked: bool = False  # whether a rebuild is compared with the forward
    checksum: int | Tensor | None = None  # of its bytes, as they were dropped
    has_been_compared: bool = False
    escape: Escape | None = None  # under a plan, on the forward's memory
    saved: tuple[weakref.ref[Dropped], ...] = ()  # the saved tensors that are views of it
    lent: weakref.ref[torch.UntypedStorage] | None = None  # while a backward node reads it
    watch: weakref.ref[torch.UntypedStorage] | None = None  # on the forward's storage

    def hold(self, memory: Tensor) -> Value:
        held = Held(memory)
        self.memory, self.source = held if self.guard is None else self.guard.hold(held), None
        return self

    def hold_a_copy(self, tensor: Tensor) -> Value:
        return self.hold(_copy_of_storage(tensor))

    def hold_a_copy_of_its_memory(self) -> None:
        unobserved(lambda: self.hold_a_copy(_held_memory(self)))

    def add_saved(self, dropped: Dropped) -> None:
        self.saved += (weakref.ref(dropped),)
        # A lossy value may also be held whole, and then its memory would never be let go.
        if self.can_give(may_be_lossy=False):
            self._watch_for_writes(dropped)

    def watch_if_it_escapes(self) -> None:
        """As the tape closes, for the saved tensors that are not watched yet."""
        for reference in self.saved:
            if (dropped := reference()) is not None and dropped.escape is None:
                self._watch_for_writes(dropped)

    def _watch_for_writes(self, dropped: Dropped) -> None:
        """The plain backward would see any write until the memory is freed, so it is read then."""
        if self.escape is None:
            if self.watch is None or (storage := self.watch()) is None:
                return
            is_compared_when_rebuilt = self.is_checked and dropped.source is self
            expected = None if is_compared_when_rebuilt else checksum_unless_freed(storage)
            self.escape = Escape(storage, dropped.base(), expected, is_an_operand=False)
        self.escape.is_an_operand |= dropped.is_an_operand
        dropped.escape = self.escape

    def saved_in_memory(self) -> Holding | None:
        """The guard's holding of it, unless that has been dropped or written to."""
        holding = None if self.holding is None else self.holding()
        return None if holding is None or holding.is_dropped or holding.has_changed() else holding

    def can_give(self, may_be_lossy: bool) -> bool:
        """Whether it can be had again, and exactly unless the reader accepts a lossy copy."""
        is_available = self.source is not None or self.memory is not None
        return is_available and (may_be_lossy or not self.is_lossy)


@dataclass(slots=True)
class Read:
    """A tensor among a call's arguments."""

    value: Value
    view: View
    checksum: int | Tensor | None = None  # under a lossy plan, of one from outside the tape


@dataclass(slots=True)
class Blank:
    """The source of memory that a call overwrites."""

    nbytes: int
    device: torch.device

    def load(self) -> Tensor:
        return torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """A recorded operator, with a `Read` in place of each tensor among its arguments."""

    number: int
    function: Callable[..., Any]
    read_settings: Callable[[], KernelSettings]
    settings: KernelSettings
    args: Sequence[Any] = ()
    kwargs: Keywords = field(default_factory=dict)
    inputs: list[Value] = field(default_factory=list)  # one for each `Read`
    written: Value | None = None
    outputs: list[tuple[int, weakref.ref[Value]]] = field(default_factory=list)  # by position
    random: tuple[Any, Any] | None = None  # a generator and its state
    # For a guard, which chooses among values without a plan.
    seconds: float = 0
    touched_bytes: int = 0
    is_due: bool = False  # something that has been dropped needs it
    # Those whose prices it makes up most of. Once the queries are dropped, the keys cost little.
    dearest_for: tuple[weakref.ref[Holding], ...] = ()


def _copy_of_storage(tensor: Tensor) -> Tensor:
    plain = lend(tensor) if is_paged(tensor) else tensor
    return bytes_of(plain.untyped_storage()).clone()


def _held_memory(value: Value) -> Tensor:
    assert value.memory is not None
    memory = value.memory.load()
    if not memory.untyped_storage().nbytes() and memory.numel():
        raise CheckpointError(
            f"{describe(memory)} is needed to recompute under the plan, but its memory has been "
            "freed. A plan does not work with sharded weights; use tightfit.checkpoint."
        )
    return memory


class _Rebuild:
    """Runs the calls that one value needs, in the forward's order."""

    def __init__(self, target: Value):
        self._target, self._guard = target, target.guard
        self._uses = {target: 1}  # how often each value is still to be read
        self._passing: dict[Value, Tensor | Pin] = {}  # held for their uses here, and no longer
        self._borrowed: set[Value] = set()  # from a backward node, which still reads them
        # Under `retain_graph` nothing is ever released, so holding values would break the budget.
        self._may_hold = running_node() is not None and not backward_keeps_graph()

    def run(self) -> Tensor:
        calls = self._calls_to_run()
        while calls:
            self._run(calls.pop())  # a call that has run must not keep its inputs alive
        return self._memory_of(self._target)

    def _calls_to_run(self) -> list[Call]:
        """The last comes first."""
        calls, pending, uses = set[Call](), [self._target], self._uses
        while pending:
            value = pending.pop()
            if value.memory is not None or value in self._passing or self._borrow(value):
                continue
            call = value.source
            if type(call) is Call and call not in calls:
                calls.add(call)
                for input in call.inputs:
                    uses[input] = uses.get(input, 0) + 1
                pending += call.inputs
        return sorted(calls, key=_NUMBER, reverse=True)

    def _borrow(self, value: Value) -> bool:
        """Takes memory that the guard or a backward node has anyway. False if there is none."""
        if value.holding is not None and (holding := value.saved_in_memory()) is not None:
            self._passing[value] = Pin(holding)
        elif value.lent is not None and (storage := value.lent()) and storage.nbytes():
            self._passing[value] = bytes_of(storage)
        else:
            return False
        self._borrowed.add(value)
        return True

    def _memory_of(self, value: Value) -> Tensor:
        if value.memory is not None:
            return _held_memory(value)
        memory = self._passing.get(value)
        if memory is None:
            assert value.source is not None
            assert not isinstance(value.source, Call)
            memory = value.source.load()
            self._note_built(value, memory)
        return memory.load() if isinstance(memory, Pin) else memory

    def _note_built(self, value: Value, memory: Tensor) -> None:
        if value.module and self._guard is not None and value.maker is not None:
            self._guard.rebuilt[value.module].add(value.maker)
        if value.holding is not None and (holding := value.holding()) and holding.is_dropped:
            _compare(value, memory)
            holding.refill(memory)
            if value in self._uses:
                self._passing[value] = Pin(holding)
                self._borrowed.add(value)
            return
        if self._may_hold and value.builds_left < NEVER:
            value.builds_left -= 1
        if value.builds_left == 0:
            value.hold(memory)
        elif value in self._uses:
            self._passing[value] = memory

    def _take_inputs(self, call: Call) -> dict[Value, Tensor]:
        memories: dict[Value, Tensor] = {}
        for value in call.inputs:
            if value not in memories:
                memories[value] = self._memory_of(value)
            self._uses[value] -= 1
            if not self._uses[value]:
                del self._uses[value]
                self._passing.pop(value, None)
        if (written := call.written) is not None:
            is_read_again = written in self._uses or written in self._borrowed
            if is_read_again or written.memory is not None:
                memories[written] = _copy_of_storage(memories[written])
        return memories

    def _run(self, call: Call) -> None:
        memories = self._take_inputs(call)
        args = _filled(call.args, memories)
        kwargs = call.kwargs
        if kwargs:
            kwargs = dict(zip(kwargs, _filled(kwargs.values(), memories), strict=True))
        guard, call.is_due = self._guard, False
        if guard is None or guard.gauge.sees_each_allocation:
            result = _run_again(call, args, kwargs)
        else:
            guard.control_point()
            result = guard.recovering(functools.partial(_run_again, call, args, kwargs))

        outputs = outputs_of(result) if call.written is None else [memories[call.written]]
        for position, reference in call.outputs:
            output = reference()
            if output is not None and output.memory is None and output not in self._passing:
                self._note_built(output, outputs[position])


def _viewed(memory: Tensor, view: View) -> Tensor:
    return memory if view.describes(memory) else view.over(memory)


def _filled(arguments: Iterable[Any], memories: dict[Value, Tensor]) -> list[Any]:
    """The arguments with a tensor in place of each `Read`."""
    filled: list[Any] = []
    for argument in arguments:
        if type(argument) is Read:
            filled.append(_viewed(memories[argument.value], argument.view))
            if argument.checksum is not None:
                check_input(argument.checksum, filled[-1])
        elif type(argument) is list:
            filled.append(_filled(argument, memories))
        else:
            filled.append(argument)
    return filled


def _run_again(call: Call, args: list[Any], kwargs: Keywords) -> Any:
    if call.random is None and call.settings == call.read_settings():
        return call.function(*args, **kwargs)
    return _as_in_the_forward(call, args, kwargs)


@interruptible
def _as_in_the_forward(call: Call, args: list[Any], kwargs: Keywords) -> Any:
    """Runs a call under the forward's kernel settings and random state, which threads share."""
    with Restoring() as restoring:
        turn.take(restoring)
        restoring.defer(switch_to, current_settings())
        switch_to(call.settings)
        if call.random is not None:
            generator, state = call.random
            restoring.defer(set_state, generator, get_state(generator))
            set_state(generator, state)
        return call.function(*args, **kwargs)


class Dropped(WeaklyVersioned):
    """A saved tensor whose memory is not kept. It is rebuilt, or something stands in for it.

    It does autograd's check for changes in place. Some writes pass that check, and the plain
    backward sees them: those through `.data`, and a recurrent cell's to its other gates. So after
    a write, the tape points `source` at the storage's new value.
    """

    __slots__ = ("__weakref__", "_counter", "escape", "saved_before", "source", "view")

    def __init__(self, tensor: Tensor, view: View, source: Value | Stored):
        WeaklyVersioned.__init__(self, tensor)
        self.view, self.source = view, source
        self._counter: Tensor | None = None
        self.escape: Escape | None = None
        self.saved_before: int | None = None  # the number of the next node, unless it is a view

    @property
    def is_an_operand(self) -> bool:
        """Autograd holds such a tensor itself, so the plain backward would see new `.data`."""
        if self.saved_before is None or (tensor := self._base()) is None:
            return False
        return not is_saved_as_output(tensor, self.saved_before)

    def expect_writes(self) -> None:
        """Goes on following the tensor's version once the tensor is gone."""
        if self._counter is not None:
            return
        if (base := self._base()) is None:  # too late, so assume that it has changed
            self._counter, self._version = torch.empty(0, device="cpu"), _NO_VERSION
        else:
            self._counter = version_counter_of(base)
        self._base = weakref.ref(self._counter)

    def load(self) -> Tensor:
        return unobserved(self._load)

    def _load(self) -> Tensor:
        view, source = self.view, self.source
        if self.changed() is not None:
            raise changed_in_place(f"A {view.dtype} tensor of shape {tuple(view.shape)}")
        if self.escape is not None:
            checksum = self.escape.check(written_once_saved)
            if isinstance(source, Value) and source.is_checked and not source.has_been_compared:
                source.checksum = checksum
        let_go_of_unused_memory()
        return _viewed(_rebuilt(source) if isinstance(source, Value) else source.load(), view)


def unobserved(function: Callable[[], _T]) -> _T:
    """Runs it where no mode, autocast or autograd sees its operators."""
    if not calls_are_intercepted():
        return function()
    with no_function_modes(), no_dispatch_modes(), no_autocast(), torch.no_grad():
        return function()


def rebuild(value: Value) -> Tensor:
    return _Rebuild(value).run()


def _rebuilt(value: Value) -> Tensor:
    if value.guard is not None:
        value.guard.was_read = True
    memory = _held_memory(value) if value.memory is not None else rebuild(value)
    value.lent = weakref.ref(memory.untyped_storage())
    _compare(value, memory)
    return memory


def _compare(value: Value, memory: Tensor) -> None:
    if (expected := value.checksum) is None:
        return
    check_rebuilt(expected, memory, value.maker)
    if value.memory is not None:  # it is now held, so one comparison is enough
        value.checksum, value.has_been_compared = None, True
