"""What a plan tells the tape: an instruction for each operator, within calls of modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from tightfit.core.views import is_weight
from tightfit.replay.operators import Arguments, Operator, outputs_of

OUTERMOST = -1  # as the number of a module call: the whole forward
# Torch's own layers that write to no input, unless they are made with `inplace=True`.
_READERS = frozenset(
    {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Identity, nn.Flatten}
    | {nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm}
    | {nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Dropout, nn.MultiheadAttention}
)


class Treatment(NamedTuple):
    """What to do with one output of an operator, other than keep it."""

    position: int
    builds: int  # after so many rebuilds it stays in memory; 0 if only its mask is needed
    is_packed: bool  # or else its operator runs again
    as_mask: bool  # its ReLU saves a bit per element


class Instruction(NamedTuple):
    """One operator of the planned step. Views have none."""

    name: str
    elements: int  # of its first output
    is_minor: bool  # a step without it is still the same step
    treatments: tuple[Treatment, ...] = ()


class ModuleCall(NamedTuple):
    """One call of a module in the planned step. Calls are numbered in the order that they start."""

    kind: str  # the name of the module's class
    start: int  # its instructions are those from `start` up to `stop`
    stop: int
    after: int  # the number of the first call that is not within it
    saved_bytes: int = 0  # stored plans have this field, but nothing reads it
    keeps_all: bool = False  # the tape has nothing to do in it


class Program:
    """Instructions and module calls, with the tables in which a cursor looks them up."""

    def __init__(self, instructions: Sequence[Instruction], calls: Sequence[ModuleCall] = ()):
        self.instructions = instructions
        # The last one is `OUTERMOST`.
        self.calls = [*calls, ModuleCall("", 0, len(instructions), len(calls))]
        # By the number of a call and a name: the calls and the instructions directly within it.
        self.children: dict[tuple[int, str], list[int]] = defaultdict(list)
        self.places: dict[tuple[int, str], list[int]] = defaultdict(list)
        owners, enclosing = [OUTERMOST] * len(instructions), [OUTERMOST]
        for number, call in enumerate(calls):
            while self.calls[enclosing[-1]].after <= number:
                enclosing.pop()
            parent = self.calls[enclosing[-1]]
            is_inside = parent.start <= call.start <= call.stop <= parent.stop
            if not (is_inside and number < call.after <= parent.after):
                raise ValueError(f"module call {number} does not lie within its parent")
            self.children[enclosing[-1], call.kind].append(number)
            owners[call.start : call.stop] = [number] * (call.stop - call.start)
            enclosing.append(number)
        for at, (owner, instruction) in enumerate(zip(owners, instructions, strict=True)):
            self.places[owner, instruction.name].append(at)


def only_reads(module: nn.Module) -> bool:
    """Whether its forward is known to leave its inputs as they are."""
    own = vars(module)
    return type(module) in _READERS and "forward" not in own and not own.get("inplace")


def instruction_name(operator: Operator, args: Arguments) -> str:
    """A copy of a weight has its own name, because autocast skips it when its cache has one."""
    return f"{operator} of a weight" if operator.is_copy and is_weight(args[0]) else operator.name


def elements_of(result: Any) -> int:
    outputs = outputs_of(result)
    return outputs[0].numel() if outputs else 0


def is_minor(operator: Operator, has_gradient: bool, elements: int) -> bool:
    return operator.comes_and_goes or elements <= 1 or not has_gradient
