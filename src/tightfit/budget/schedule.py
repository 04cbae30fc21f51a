"""What a plan says for each operator, and how a step that differs finds its place in that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tightfit.budget.operators import Arguments, Operator, makes_a_node, outputs_of
from tightfit.budget.values import NEVER
from tightfit.memory.views import is_weight
from tightfit.torch_private import running_node

_SEARCHED = 64  # operators on either side, for the one that a step has jumped to
_MINOR_SHARE = 16  # an output with no gradient is minor at under 1/16 of the largest


class Treatment(NamedTuple):
    """Of one output that is not simply kept."""

    position: int
    builds: int  # after so many rebuilds it stays in memory; 0 if only its mask is needed
    is_packed: bool  # or else its operator runs again
    as_mask: bool  # its ReLU saves a bit per element


class Entry(NamedTuple):
    """One operator of the planned step. Views have none."""

    name: str
    elements: int  # of its first output
    is_minor: bool  # a step without it is still the same step
    treatments: tuple[Treatment, ...] = ()


_EXTRA_COPY = Entry("", 2**63, True, (Treatment(0, NEVER, False, False),))
_UNPLANNED = Entry("", 2**63, True)


def entry_name(operator: Operator, args: Arguments) -> str:
    """Autocast casts a weight only if its cache lacks it, so those copies are told from others."""
    return f"{operator} of a weight" if operator.is_copy and is_weight(args[0]) else operator.name


def elements_of(result: Any) -> int:
    outputs = outputs_of(result)
    return outputs[0].numel() if outputs else 0


def is_minor(operator: Operator, has_gradient: bool, elements: int, most_elements: int) -> bool:
    is_small = not has_gradient and elements * _MINOR_SHARE < most_elements
    return operator.is_copy or elements <= 1 or is_small


class Cursor:
    """Follows a forward through the entries. A wrong guess costs memory, and never exactness."""

    def __init__(self, entries: Sequence[Entry]):
        self._entries = entries
        self.difference: str | None = None  # the first that may break the budget
        self._most_elements = max((entry.elements for entry in entries), default=0)
        self._next = 0

    def advance(
        self, operator: Operator, args: Arguments, is_followed: Callable[[Tensor], object]
    ) -> Entry:
        entries, name = self._entries, entry_name(operator, args)
        for at in range(self._next, len(entries)):
            if entries[at].name == name:
                self._next = at + 1
                return entries[at]
            if not entries[at].is_minor:
                break
        else:
            if running_node() is not None:  # a backward within the context; a forward may follow
                self._next = len(entries) + 1
            elif self._next > len(entries):
                self._next = 0
                return self.advance(operator, args, is_followed)
            return _UNPLANNED
        return _EXTRA_COPY if operator.is_copy and is_followed(args[0]) else _UNPLANNED

    def check(self, entry: Entry, operator: Operator, args: Arguments, result: Any) -> None:
        """Looks at an operator that has run."""
        elements = result.numel() if type(result) is Tensor else elements_of(result)
        if elements > entry.elements and not entry.is_minor:
            planned = f"{elements:,} elements, where {entry.elements:,} were planned"
            self.difference = self.difference or f"{operator} made {planned}"
        elif (
            entry is _UNPLANNED
            and self._next <= len(self._entries)
            and not is_minor(operator, makes_a_node(args), elements, self._most_elements)
        ):
            self.difference = self.difference or f"it ran {operator} where none was planned"
            self._jump_to(operator, elements)

    def _jump_to(self, operator: Operator, elements: int) -> None:
        places = range(max(self._next - _SEARCHED, 0), self._next + _SEARCHED)
        entries = zip(places, self._entries[places.start : places.stop], strict=False)
        alike = [at for at, entry in entries if entry[:2] == (operator.name, elements)]
        if alike:
            self._next = 1 + min(reversed(alike), key=lambda at: abs(at - self._next))
