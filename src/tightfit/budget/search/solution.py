"""Reads a state of the search: as instructions for the tape, and as bytes for the report."""

from __future__ import annotations

import math
from collections.abc import Iterator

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
from tightfit.budget.search.simulate import BUILDS, PACKED, State, simulate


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
    watched = _Watched(problem, treated)
    calls = [
        ModuleCall(
            kind=call.kind,
            start=call.operators.start,
            stop=call.operators.stop,
            after=call.calls.stop,
            keeps_all=not watched.has_any_in(call),
        )
        for call in problem.calls
    ]
    return Program(instructions, calls)


class _Watched:
    """The operators and saved tensors that the tape must see, to carry out a plan."""

    def __init__(self, problem: Problem, treated: dict[ValueRecord, Treatment]):
        makers = {value.maker for value in treated if value.maker is not None}
        # What a rebuild reads has to be copied before the forward overwrites it.
        read = {value.storage for maker in makers for value in maker.inputs}
        self._operators = [o in makers or not read.isdisjoint(o.writes) for o in problem.operators]
        # Only a saved tensor's operator shows that less than all of it will do.
        rows = zip(problem.values, problem.arrays.values, strict=True)
        lossy = {value for value, row in rows if row["is_lossy"]}
        self._saves = [save.use is Use.SHAPE or save.value in lossy for save in problem.saves]

    def has_any_in(self, call: CallRecord) -> bool:
        operators = self._operators[call.operators.start : call.operators.stop]
        return any(operators) or any(self._saves[call.saves.start : call.saves.stop])


def shares_of(problem: Problem, state: State | None) -> dict[str, Shares]:
    """What becomes of each module's saved bytes. With no state, all are kept."""
    fates: dict[StorageRecord, str] = {}
    if state is not None:
        for value, treatment, is_needed in _treatments(problem, state):
            if treatment.is_packed or not is_needed:  # as codes, as a mask, or as a shape alone
                fates[value.storage] = "packed"
            else:
                fates[value.storage] = "recomputed" if treatment.builds else "kept"
    return summed((s.module, Shares(**{fates.get(s, "kept"): s.nbytes})) for s in problem.saved)
