"""Turns a probe's records into the arrays that the simulator runs on."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tightfit.budget.probe.probe import Probe
from tightfit.budget.probe.records import (
    CallRecord,
    OperatorRecord,
    PackingRecord,
    SaveRecord,
    StorageRecord,
    ValueRecord,
)
from tightfit.budget.runtime.follower import Use
from tightfit.budget.runtime.recorder import SMALL
from tightfit.budget.search.simulate import (
    CALL,
    EVENT,
    LOAD,
    NONE,
    OPERATOR,
    RELEASE,
    SAVE,
    VALUE,
    Arrays,
)
from tightfit.budget.search.twins import NO_TWIN, later_twins
from tightfit.storage.gauge import allocated
from tightfit.storage.timeline import Span
from tightfit.storage.traced_timeline import Trace, TracedTimeline, blocks_of

# The smallest storages are simply kept, up to this share of all that is saved.
_IGNORED_SHARE = 0.004


@dataclass
class Problem:
    """`values` are those that a plan may treat. All else is part of the operators' base memory."""

    arrays: Arrays
    values: list[ValueRecord]
    operators: list[OperatorRecord]
    saves: list[SaveRecord]
    calls: list[CallRecord]
    saved: list[StorageRecord]  # all that the step makes and saves
    plain_peak: int
    device: torch.device
    timeline: TracedTimeline


def _main_device(probe: Probe) -> torch.device:
    """The accelerator on which the step has the most bytes, or else the CPU."""
    made: Counter[torch.device] = Counter()
    for storage in probe.storages:
        made[storage.device] += storage.nbytes
    return max(made, key=lambda d: (d.type != "cpu", made[d]), default=torch.device("cpu"))


def plain_peak_of(probe: Probe, trace: Trace) -> int:
    """Reads the trace into the probe's timeline, and adds what the plain step would have saved."""
    device = _main_device(probe)
    probe.timeline.read(trace, blocks_of(trace)[device])
    return int((probe.timeline.highest + _held_for_readers(probe, _freed_on(device, probe))).max())


def _freed_on(device: torch.device, probe: Probe) -> list[StorageRecord]:
    """The storages that the forward both makes and lets go of."""
    made = (storage for storage in probe.storages if not storage.is_outside)
    return [s for s in made if s.freed is not None and s.device == device]


def build_problem(probe: Probe, trace: Trace) -> Problem:
    assert probe.forward_end is not None
    plain_peak = plain_peak_of(probe, trace)
    device, timeline = _main_device(probe), probe.timeline
    freed = _freed_on(device, probe)
    small = _smallest(freed)
    treatable = {s for s in freed if s.nbytes > small and not s.must_stay}

    # The probe held no saved tensor. Add back those that every plan holds.
    always_held = _held_for_readers(probe, [s for s in freed if s not in treatable])
    at_start, highest = timeline.at_start + always_held, timeline.highest + always_held

    _rule_out_lost_inputs(probe.operators, treatable, small)
    values = [v for o in probe.operators for v in o.outputs if v.storage in treatable]
    numbers = {value: number for number, value in enumerate(values)}
    saves = [save for save in probe.saves if save.value in numbers or _stands_in(save, device)]
    operators, inputs = _operator_rows(probe, numbers, timeline, highest)
    arrays = Arrays(
        values=_value_rows(probe, values, timeline),
        operators=operators,
        inputs=inputs,
        saves=_save_rows(saves, numbers),
        events=_event_rows(saves, probe.forward_end, at_start, highest),
        calls=_call_rows(probe),
        scratch=np.zeros((2, len(operators) + len(values) + 1), dtype=np.int64),
    )
    return Problem(
        arrays=arrays,
        values=values,
        operators=probe.operators,
        saves=probe.saves,
        calls=probe.calls,
        saved=[s for s in probe.storages if s.readers and not s.is_outside],
        plain_peak=plain_peak,
        device=device,
        timeline=timeline,
    )


def _held_for_readers(probe: Probe, storages: list[StorageRecord]) -> NDArray[np.int64]:
    """For each stretch: the bytes of those that the forward has let go of, and autograd has not."""
    assert probe.forward_end is not None
    timeline, waiting = probe.timeline, []
    for storage in storages:
        assert storage.freed is not None
        releases = (timeline.now if r.released is None else r.released for r in storage.readers)
        if (last := max(releases, default=0)) > storage.freed:
            # A release in the backward starts a stretch, and one in the forward lies within one.
            stop = last + 1 if last < probe.forward_end else last
            nbytes = _allocated(storage)
            waiting.append(
                Span(role=storage.role, nbytes=nbytes, made=storage.freed + 1, freed=stop)
            )
    return timeline.bytes_over_time(waiting)


def _allocated(storage: StorageRecord) -> int:
    return allocated(storage.nbytes, storage.device)


def _smallest(storages: list[StorageRecord]) -> int:
    """The size up to which storages are not worth planning for."""
    sizes, counts = np.unique([0, *(s.nbytes for s in storages if s.readers)], return_counts=True)
    totals = (sizes * counts).cumsum()
    return int(sizes[totals <= totals[-1] * _IGNORED_SHARE][-1])


def _stands_in(save: SaveRecord, device: torch.device) -> bool:
    return save.use is Use.SHAPE and save.value.storage.device == device


def _packing_of(value: ValueRecord) -> PackingRecord | None:
    """Its packing, if that saves memory. Masks, noise and data need no gradient, and stay exact."""
    packing = value.packing
    if packing is None or packing.nbytes >= value.storage.nbytes:
        return None
    return packing if value.needs_gradient or not packing.is_lossy else None


def can_repeat(value: ValueRecord) -> bool:
    return value.is_repeatable and value.maker is not None and value.maker.is_repeatable


def _rule_out_lost_inputs(
    operators: list[OperatorRecord], treatable: set[StorageRecord], small: int
) -> None:
    """An operator cannot run again if its input is overwritten later and cannot be rebuilt."""
    for operator in operators:
        for input in operator.inputs:
            if input.is_overwritten and input.storage.nbytes > small:
                is_exactly_packed = (packing := _packing_of(input)) and not packing.is_lossy
                is_copied = input.storage.is_outside and input.storage.nbytes <= SMALL
                has_way_back = input.storage in treatable and (
                    can_repeat(input) or is_exactly_packed
                )
                operator.is_repeatable &= bool(has_way_back or is_copied)


def _value_rows(probe: Probe, values: list[ValueRecord], timeline: TracedTimeline) -> NDArray[Any]:
    rows = np.zeros(len(values), VALUE)
    numbers = {operator: number for number, operator in enumerate(probe.operators)}
    starts = [operator.start for operator in probe.operators]

    for row, value in zip(rows, values, strict=True):
        maker, storage = value.maker, value.storage
        assert maker is not None
        assert storage.freed is not None
        row["nbytes"], row["maker"] = _allocated(storage), numbers[maker]
        row["kept_from"] = max(bisect.bisect_right(starts, storage.freed), numbers[maker] + 1)
        row["can_repeat"], row["is_overwritten"] = can_repeat(value), value.is_overwritten
        row["is_saved"] = value.is_saved
        for name, packing in (("packed", _packing_of(value)), ("mask", value.mask)):
            if packing is not None:
                row[f"{name}_bytes"] = packing.nbytes
                row[f"{name}_rise"] = timeline.own_rise[packing.pack.mark]
                row[f"{name}_load_rise"] = timeline.own_rise[packing.unpack.mark]
                row["packs_lossily"] |= packing.is_lossy

    # Twins must allow the same treatments, since the search copies those from one to another.
    abilities = rows[["can_repeat", "is_overwritten", "packed_bytes", "mask_bytes"]].tolist()
    works = [(value.maker and value.maker.work.kind, value.position) for value in values]
    rows["later_twin"] = later = later_twins(list(zip(works, abilities, strict=True)))
    rows["earlier_twin"] = NO_TWIN
    rows["earlier_twin"][later[later != NO_TWIN]] = np.flatnonzero(later != NO_TWIN)
    return rows


def _operator_rows(
    probe: Probe,
    numbers: dict[ValueRecord, int],
    timeline: TracedTimeline,
    highest: NDArray[np.int64],
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    rows = np.zeros(len(probe.operators), OPERATOR)
    inputs: list[int] = []
    assert probe.forward_end is not None
    starts = [0, *(operator.start for operator in probe.operators[1:]), probe.forward_end]
    outputs = 0
    for number, (row, operator) in enumerate(zip(rows, probe.operators, strict=True)):
        read = list(dict.fromkeys(operator.inputs))
        row["first_input"] = len(inputs)
        inputs += [numbers[value] for value in read if value in numbers]
        row["input_stop"] = len(inputs)
        row["first_output"] = outputs
        outputs += len([value for value in operator.outputs if value in numbers])
        row["output_stop"] = outputs
        row["written"] = numbers.get(operator.written, NONE) if operator.written else NONE
        row["is_smooth"] = operator.is_smooth
        row["base_mark"] = starts[number] + highest[starts[number] : starts[number + 1]].argmax()
        row["base"] = highest[row["base_mark"]]
        row["base_after"] = highest[operator.end]
        row["extra_bytes"] = operator.extra_bytes + sum(
            _allocated(value.storage)
            for value in read
            if value not in numbers and value.storage.freed is not None and not value.is_saved
        )
        mark = operator.work.mark
        rise = max(timeline.own_rise[mark], timeline.highest[mark] - timeline.at_start[mark])
        if operator.operator.written and row["written"] == NONE and operator.outputs:
            rise += operator.outputs[0].storage.nbytes  # a blank to overwrite, or a copy
        row["rise"] = rise
    return rows, np.array(inputs, dtype=np.int64)


def _call_rows(probe: Probe) -> NDArray[Any]:
    """The whole forward, and then each module call that runs an operator."""
    calls = [call for call in probe.calls if call.operators]
    rows = np.zeros(1 + len(calls), CALL)
    rows["start"] = [0, *(call.operators.start for call in calls)]
    rows["stop"] = [len(probe.operators), *(call.operators.stop for call in calls)]
    rows["views"] = [0, *(call.views for call in calls)]
    rows["only_reads"] = [False, *(call.only_reads for call in calls)]
    return rows


def _save_rows(saves: list[SaveRecord], numbers: dict[ValueRecord, int]) -> NDArray[Any]:
    rows = np.zeros(len(saves), SAVE)
    rows["value"] = [numbers.get(save.value, NONE) for save in saves]
    rows["use"] = [save.use for save in saves]
    rows["nbytes"] = [save.nbytes for save in saves]
    return rows


def _event_rows(
    saves: list[SaveRecord],
    forward_end: int,
    at_start: NDArray[np.int64],
    highest: NDArray[np.int64],
) -> NDArray[Any]:
    events = [(forward_end, NONE, NONE)]
    for number, save in enumerate(saves):
        for mark, kind in ((save.loaded, LOAD), (save.released, RELEASE)):
            if mark is not None and mark > forward_end:
                events.append((mark, kind, number))
    marks, kinds, numbers = zip(*sorted(events), strict=True)
    rows = np.zeros(len(events), EVENT)
    rows["kind"], rows["save"], rows["mark"] = kinds, numbers, marks
    rows["base_before"] = at_start[list(marks)]
    stretches = itertools.pairwise([*marks, len(highest)])
    rows["base_mark"] = [a + highest[a : max(b, a + 1)].argmax() for a, b in stretches]
    rows["base"] = highest[rows["base_mark"]]
    return rows
