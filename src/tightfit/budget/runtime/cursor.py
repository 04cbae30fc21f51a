"""Follows a forward through a plan's instructions, though it may differ from the planned one.

Real batches do differ: padding adds a mask's operators, and a single row saves copies. So the
cursor finds its place anew as each module call starts and ends, and a difference stays where it is.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tightfit.budget.runtime.instructions import (
    OUTERMOST,
    Instruction,
    ModuleCall,
    Program,
    Treatment,
    elements_of,
    instruction_name,
)
from tightfit.budget.runtime.values import NEVER
from tightfit.core.nested import tensors_of
from tightfit.core.torch_private.backward import running_node
from tightfit.core.views import is_plain
from tightfit.replay.operators import Arguments, Operator, makes_a_node

_ANY_SIZE = 2**63
# For an operator that the plan lacks. The budget has no room for its output, so that is dropped
# if it is cheap to make again.
_EXTRA = Instruction(
    name="",
    elements=_ANY_SIZE,
    is_minor=True,
    treatments=(Treatment(position=0, builds=NEVER, is_packed=False, as_mask=False),),
)
_UNPLANNED = Instruction(name="", elements=_ANY_SIZE, is_minor=True)
_MOST_EXTRAS = 32  # in a row; rebuilding each of a chain takes quadratic time


@dataclass(slots=True)
class _Running:
    """A module that is running, and where the cursor goes on once it has ended."""

    module: nn.Module
    scope: int
    next: int
    next_call: int
    is_planned: bool = True


class Cursor:
    """Finds each operator's instruction. A wrong guess costs memory, but never exactness."""

    def __init__(self, program: Program):
        self._program, self._instructions = program, program.instructions
        self.has_extras = False  # whether any operator so far was not in the plan
        self.has_grown = False  # whether any made more elements than in the planned step
        self._running: list[_Running] = []
        self._start_a_forward()

    def _start_a_forward(self) -> None:
        self._next = self._next_call = 0  # the numbers of the expected instruction and call
        self._extras = 0  # in a row
        # The innermost planned call, and where its instructions stop.
        self._scope, self._stop = OUTERMOST, len(self._instructions)
        self._is_past_a_backward = False

    def enter(self, module: nn.Module) -> ModuleCall | None:
        """Moves to the start of the module's planned call, and returns that."""
        if self._is_past_a_backward and running_node() is None:
            self._start_a_forward()
        calls, kind, number = self._program.calls, type(module).__name__, self._next_call
        found: int | None = number
        if number >= calls[self._scope].after or calls[number].kind != kind:
            found = None if self._is_past_a_backward else self._find_call(kind)
        if found is None:  # such as a wrapper: what it runs counts as its caller's
            self._running.append(_Running(module, self._scope, 0, 0, is_planned=False))
            return None
        call = calls[found]
        if found >= number:
            self._running.append(_Running(module, self._scope, call.stop, call.after))
        else:  # an earlier call is made once more
            self._running.append(_Running(module, self._scope, self._next, number))
        self._scope, self._next_call = found, found + 1
        self._next, self._stop = call.start, call.stop
        return call

    def _find_call(self, kind: str) -> int | None:
        calls = self._program.calls
        if alike := self._program.children.get((self._scope, kind)):
            later = bisect.bisect_left(alike, self._next_call)
            return alike[min(later, len(alike) - 1)]
        for number in range(self._next_call, calls[self._scope].after):  # its parents were bypassed
            if calls[number].kind == kind:
                return number
            if calls[number].after == number + 1:
                break
        return None

    def leave(self, module: nn.Module) -> None:
        running = self._running
        is_innermost = running and running[-1].module is module
        if not is_innermost and not any(each.module is module for each in running):
            return  # it started before the plan did
        while (left := running.pop()).module is not module:  # compiled code can hide an end
            self._scope = left.scope
        if left.is_planned:
            self._scope, self._next, self._next_call = left.scope, left.next, left.next_call
        self._stop = self._program.calls[self._scope].stop

    def note_a_backward(self) -> None:
        """If the planned forward is over, another may follow within the same context."""
        rest = self._instructions[self._next :]
        if self._scope == OUTERMOST and all(instruction.is_minor for instruction in rest):
            self._next, self._is_past_a_backward = self._stop, True

    def pass_over(self, call: ModuleCall) -> None:
        """Takes it that the call that has just started runs as planned."""
        self._next = call.stop

    def advance(
        self, operator: Operator, args: Arguments, is_followed: Callable[[Tensor], object]
    ) -> Instruction:
        name = instruction_name(operator, args) if operator.is_copy else operator.name
        for at in range(self._next, self._stop):
            instruction = self._instructions[at]
            if instruction.name == name:
                self._next, self._extras = at + 1, 0
                return instruction
            if not instruction.is_minor:
                if name == "aten::addmm" and (fused := self._end_of_unfused_linear(at)):
                    self._next, self._extras = fused + 1, 0
                    return self._instructions[fused]
                break
        else:
            if self._scope == OUTERMOST:  # the planned forward is over
                if self._is_past_a_backward and running_node() is None:
                    self._start_a_forward()
                    return self.advance(operator, args, is_followed)
                return _UNPLANNED
        return self._stray(operator, name, args, is_followed)

    def _end_of_unfused_linear(self, start: int) -> int | None:
        """A Linear on a transposed batch is a product and a sum, but on a single row one kernel."""
        places = (at for at in range(start, self._stop) if not self._instructions[at].is_minor)
        pair = list(itertools.islice(places, 2))
        names = [self._instructions[at].name.partition(".")[0] for at in pair]
        return pair[1] if names == ["aten::mm", "aten::add"] else None

    def _stray(
        self,
        operator: Operator,
        name: str,
        args: Arguments,
        is_followed: Callable[[Tensor], object],
    ) -> Instruction:
        """The instruction for an operator that is not the next in the plan."""
        self.has_extras = True
        has_gradient = makes_a_node(args)
        if operator.may_apply_a_mask or operator.is_copy:
            tensors = tensors_of(args)
            if operator.written or has_gradient:
                is_free = any(map(is_followed, tensors)) or any(map(_is_expanded, tensors[:1]))
            else:  # a mask in another dtype, whose source all layers share
                is_free = True
            if not is_free:
                return _UNPLANNED
            self._extras += 1
            return _EXTRA if self._extras <= _MOST_EXTRAS else _UNPLANNED
        if not has_gradient or not (places := self._program.places.get((self._scope, name))):
            return _UNPLANNED
        later = bisect.bisect_left(places, self._next)
        self._next = 1 + places[min(later, len(places) - 1)]
        return self._instructions[self._next - 1]

    def check(self, planned: Instruction, result: Any) -> None:
        """Notes whether an operator that has just run is larger than in the plan."""
        if not planned.is_minor:
            elements = result.numel() if type(result) is Tensor else elements_of(result)
            self.has_grown |= elements > planned.elements

    def finish(self) -> None:
        self._running.clear()


def _is_expanded(tensor: Tensor) -> bool:
    """A copy of such a tensor, as of the keys that heads share, is larger than its source."""
    return is_plain(tensor) and tensor.nbytes > tensor.untyped_storage().nbytes()
