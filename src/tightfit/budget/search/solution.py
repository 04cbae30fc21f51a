"""Reads a state of the search: as instructions for the tape, and as bytes for the report."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tightfit.budget.probe.records import CallRecord, StorageRecord, ValueRecord
from tightfit.budget.report import Shares, summed
from tightfit.budget.runtime.follower import Use
from tightfit.budget.runtime.instructions import (
    Instruction,
    ModuleCall,
    Program,
    Treatment,
    is_minor,
)
from tightfit.budget.runtime.values import WRITTEN_ONCE_SAVED
from tightfit.budget.search.problem import Problem
from tightfit.budget.search.search import State
from tightfit.budget.search.simulate import BUILDS, PACKED, simulate

_WORTH_A_PAUSE = 3  # operators and saved tensors; pausing the tape costs about as much


def _treatments(problem: Problem, state: State) -> Iterator[tuple[ValueRecord, Treatment, bool]]:
    """Each value, with its treatment and whether the backward needs it."""
    simulate(state, 0, math.inf, tuple(problem.arrays))  # notes in the rows what is needed
    for value, row, choice in zip(problem.values, problem.arrays.values, state.T, strict=True):
        builds = int(choice[BUILDS]) if row["is_needed"] else 0
        builds = WRITTEN_ONCE_SAVED if builds and value.was_saved else builds
        is_packed, as_mask = bool(builds and choice[PACKED]), bool(row["has_mask"])
        yield value, Treatment(value.position, builds, is_packed, as_mask), bool(row["is_needed"])


def program_of(problem: Problem, state: State) -> Program:
    treated = {v: how for v, how, _ in _treatments(problem, state) if how.builds or how.as_mask}
    instructions = [
        Instruction(
            record.name,
            record.elements,
            is_minor(record.operator, record.has_gradient, record.elements),
            tuple(treated[value] for value in record.outputs if value in treated),
        )
        for record in problem.operators
    ]
    idle = _IdleCalls(problem, treated)
    calls = [
        ModuleCall(
            c.kind, c.operators.start, c.operators.stop, c.calls.stop, c.saved_bytes, c in idle
        )
        for c in problem.calls
    ]
    return Program(instructions, calls)


class _IdleCalls:
    """The module calls in which the tape can pause. It then forgets the values that it follows."""

    def __init__(self, problem: Problem, treated: dict[ValueRecord, Treatment]):
        self._problem = problem
        numbers = {record: number for number, record in enumerate(problem.operators)}
        makers = {value: numbers[value.maker] for value in treated if value.maker is not None}
        # From each operator on, and each saved tensor: the first maker of a treated value in use.
        self._read = np.full(len(problem.operators) + 1, len(numbers))
        self._saved = np.full(len(problem.saves) + 1, len(numbers))
        for number in makers.values():
            inputs = problem.operators[number].inputs
            self._read[number] = min([number, *(makers[v] for v in inputs if v in makers)])
        self._saved[:-1] = [makers.get(save.value, len(numbers)) for save in problem.saves]
        for firsts in (self._read, self._saved):
            firsts[::-1] = np.minimum.accumulate(firsts[::-1])

    def __contains__(self, call: CallRecord) -> bool:
        start, stop, problem = call.operators.start, call.operators.stop, self._problem
        written = (s for number in call.operators for s in problem.operators[number].writes)
        return bool(
            len(call.operators) + len(call.saves) >= _WORTH_A_PAUSE
            and min(self._read[start], self._saved[call.saves.start]) >= stop
            and not any(problem.saves[number].use is Use.SHAPE for number in call.saves)
            # The tape would have to copy an older tensor first, if it holds that for a rebuild.
            and all(storage.first_operator >= start for storage in written)
        )


def shares_of(problem: Problem, state: State | None) -> dict[str, Shares]:
    """What becomes of each module's saved bytes. With no state, all are kept."""
    fates: dict[StorageRecord, str] = {}
    for value, treatment, is_needed in () if state is None else _treatments(problem, state):
        if treatment.is_packed or not is_needed:  # as codes, as a mask, or as a shape alone
            fates[value.storage] = "packed"
        else:
            fates[value.storage] = "recomputed" if treatment.builds else "kept"
    return summed((s.module, Shares(**{fates.get(s, "kept"): s.nbytes})) for s in problem.saved)
