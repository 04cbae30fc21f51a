"""Predicts a plan's step peak and time, by following what `values.py` would do.

A *state* has three rows, with a column for each value: after how many rebuilds it stays in memory
(0 keeps it from the forward), whether it is rebuilt from packed codes, and whether its ReLU saves a
mask. The search calls this up to 150,000 times, so it is compiled.

`tests/budget/test_simulator.py` holds it to the runtime.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.budget.runtime.follower import Use
from tightfit.budget.runtime.values import NEVER
from tightfit.budget.search.native import compiled

State = NDArray[np.int8]
BUILDS, PACKED, MASKED = range(3)
LOAD, RELEASE = range(2)  # kinds of event in the backward
NONE = -1  # in place of a number or a kind
LOSSY, SIGN, SHAPE = int(Use.LOSSY), int(Use.SIGN), int(Use.SHAPE)


def keeping_all(values: int) -> State:
    return np.zeros((3, values), np.int8)


def _record(integers: str, floats: str = "") -> np.dtype[Any]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields, align=True)


# A "rise" is the most memory that some work takes above what was there, its result included.
# A "base" is the most that the step holds until the next operator or event, whatever the plan.
# It does so at `base_mark`. With what the last simulated plan adds to it, that is `highest`.
# Values, operators, saves and calls go by their numbers, in the order of the forward. A kept value
# is an extra from the operator `kept_from` on, since the forward would have freed it by then.
# In VALUE and OPERATOR, the fields from `references` on are the simulator's working state.
VALUE = _record(
    """nbytes maker kept_from can_repeat is_saved is_overwritten earlier_twin later_twin
    packs_lossily packed_bytes packed_rise packed_load_rise mask_bytes mask_rise mask_load_rise
    references is_needed is_lossy has_mask builds_left is_held is_passing loans uses""",
    "packed_seconds packed_load_seconds mask_seconds mask_load_seconds",
)
OPERATOR = _record(
    """first_input input_stop first_output output_stop written is_smooth base base_after rise
    extra_bytes base_mark
    references is_wanted change pack_rise highest""",
    "seconds record_seconds",
)
SAVE = _record("value use nbytes is_mask is_loaded")
EVENT = _record("kind save mark base_before base base_mark highest peaks_in_rebuild")
# A module call runs the operators from `start` up to `stop`. Its `seconds` are the tape's for those
# that are in no inner call, and for its `views`.
CALL = _record("start stop only_reads views", "seconds")


class Arrays(NamedTuple):
    values: NDArray[Any]
    operators: NDArray[Any]
    inputs: NDArray[np.int64]
    saves: NDArray[Any]
    events: NDArray[Any]
    calls: NDArray[Any]
    scratch: NDArray[np.int64]


@compiled
def _note_readers(state: Any, values: Any, operators: Any, inputs: Any, saves: Any) -> bool:
    """Finds which values are lossy, and which are saved. False if a lossy one must be exact."""
    for v in range(len(values)):
        value = values[v]
        value.references = value.has_mask = value.is_passing = value.loans = value.uses = 0
        value.builds_left = state[BUILDS, v]
        value.is_held = value.builds_left == 0
        value.is_lossy = 0
        if value.builds_left and state[PACKED, v]:
            value.is_lossy = value.packs_lossily
        elif value.builds_left:
            maker = operators[value.maker]
            for at in range(maker.first_input, maker.input_stop):
                value.is_lossy |= values[inputs[at]].is_lossy
    for save in saves:
        save.is_mask = save.is_loaded = 0
        if save.use != SHAPE:
            value = values[save.value]
            if (
                save.use == SIGN
                and value.mask_bytes
                and (state[MASKED, save.value] or value.is_lossy)
            ):
                save.is_mask = value.has_mask = 1
            elif value.is_lossy and save.use != LOSSY:
                return False
            else:
                value.references += 1
    return True


@compiled
def _record_forward(state: Any, values: Any, operators: Any, inputs: Any) -> float:
    """Finds which values are needed, and by how much each operator changes the bytes held.

    Returns the time that this adds to the forward, or infinity if the plan cannot work.
    """
    seconds = 0.0
    for o in range(len(operators)):
        operators[o].references = operators[o].change = operators[o].pack_rise = 0
    for o in range(len(operators) - 1, -1, -1):
        operator = operators[o]
        for v in range(operator.first_output, operator.output_stop):
            value = values[v]
            value.is_needed = value.references > 0
            if value.has_mask:
                operator.change += value.mask_bytes
                operator.pack_rise = max(operator.pack_rise, value.mask_rise)
                seconds += value.mask_seconds
            if not value.is_needed:
                continue
            if value.is_held:
                if value.is_overwritten:
                    return math.inf
                operators[min(value.kept_from, len(operators)) - 1].change += value.nbytes
            elif state[PACKED, v]:
                operator.change += value.packed_bytes
                operator.pack_rise = max(operator.pack_rise, value.packed_rise + value.mask_bytes)
                seconds += value.packed_seconds
            elif value.is_lossy and not operator.is_smooth:
                return math.inf
            else:
                operator.references += 1
        if operator.references:
            operator.change += operator.extra_bytes
            seconds += operator.record_seconds
            for at in range(operator.first_input, operator.input_stop):
                values[inputs[at]].references += 1
    return seconds


@compiled
def _seconds_of_watching(values: Any, operators: Any, calls: Any, scratch: Any) -> float:
    """The tape's time in the module calls in which it cannot pause."""
    # Of the operators before each: how many make a treated value, and how many run while one lives.
    making, beside = scratch[0], scratch[1]
    making[0] = beside[0] = alive_until = 0
    for o in range(len(operators)):
        makes_one = False
        for v in range(operators[o].first_output, operators[o].output_stop):
            if values[v].has_mask or (values[v].is_needed and not values[v].is_held):
                makes_one = True
                alive_until = max(alive_until, values[v].kept_from)
        making[o + 1] = making[o] + makes_one
        beside[o + 1] = beside[o] + (o < alive_until)
    seconds = 0.0
    for call in calls:
        counts = making if call.only_reads else beside
        if counts[call.stop] > counts[call.start]:
            seconds += call.seconds
    return seconds


@compiled
def _drop_source(v: int, state: Any, values: Any, operators: Any, inputs: Any, stack: Any) -> int:
    """Lets go of what a value is rebuilt from. Returns the bytes that this frees."""
    freed, depth = 0, 1
    stack[0] = v
    while depth:
        depth -= 1
        v = stack[depth]
        if state[PACKED, v]:
            freed += values[v].packed_bytes
            continue
        maker = operators[values[v].maker]
        maker.references -= 1
        if maker.references:
            continue
        freed += maker.extra_bytes
        for at in range(maker.first_input, maker.input_stop):
            input = values[inputs[at]]
            input.references -= 1
            if input.references == 0:
                if input.is_held:
                    freed += input.nbytes
                else:
                    stack[depth] = inputs[at]
                    depth += 1
    return freed


@compiled
def _built(v: int, state: Any, values: Any, operators: Any, inputs: Any, stack: Any) -> int:
    """The change in memory once a value has been built."""
    value = values[v]
    if value.builds_left < NEVER:
        value.builds_left -= 1
    if value.builds_left == 0:
        value.is_held = 1
        return int(value.nbytes - _drop_source(v, state, values, operators, inputs, stack))
    value.is_passing = value.uses > 0
    return int(value.nbytes) if value.is_passing else 0


@compiled
def _is_absent(value: Any) -> bool:
    return not (value.is_held or value.is_passing or value.loans)


@compiled
def _find_calls(
    target: int, state: Any, values: Any, operators: Any, inputs: Any, calls: Any
) -> int:
    """Lists in `calls` the operators that a rebuild runs, the last first. Returns their count."""
    count = 0
    values[target].uses += 1
    o, wanted = values[target].maker, 0
    if not state[PACKED, target]:
        operators[o].is_wanted = wanted = 1
    while wanted:
        operator = operators[o]
        if operator.is_wanted:
            operator.is_wanted = 0
            calls[count] = o
            count, wanted = count + 1, wanted - 1
            for at in range(operator.first_input, operator.input_stop):
                input = values[inputs[at]]
                input.uses += 1
                if _is_absent(input) and not state[PACKED, inputs[at]]:
                    maker = operators[input.maker]
                    if not maker.is_wanted:
                        maker.is_wanted, wanted = 1, wanted + 1
        o -= 1
    return count


@compiled
def _rebuild(
    target: int, held: int, state: Any, values: Any, operators: Any, inputs: Any, scratch: Any
) -> tuple[int, int, float]:
    """Returns the bytes held afterwards, the most held meanwhile, and the time."""
    calls, stack = scratch[0], scratch[1]
    count = _find_calls(target, state, values, operators, inputs, calls)
    highest, seconds = held, 0.0
    for index in range(count - 1, -1, -1):
        operator = operators[calls[index]]
        for at in range(operator.first_input, operator.input_stop):
            input = values[inputs[at]]
            if _is_absent(input):
                highest = max(highest, held + input.packed_load_rise)
                seconds += input.packed_load_seconds
                held += _built(inputs[at], state, values, operators, inputs, stack)
        rise, freed = operator.rise, 0
        for at in range(operator.first_input, operator.input_stop):
            input = values[inputs[at]]
            input.uses -= 1
            is_spent = input.is_passing and input.uses == 0
            if is_spent:
                input.is_passing = 0
                freed += input.nbytes
            elif inputs[at] == operator.written:  # it is copied first
                rise += input.nbytes
                seconds += operator.seconds / 2
        highest = max(highest, held + rise)
        seconds += operator.seconds
        held -= freed
        for v in range(operator.first_output, operator.output_stop):
            if values[v].references and _is_absent(values[v]) and not state[PACKED, v]:
                held += _built(v, state, values, operators, inputs, stack)

    value = values[target]
    if _is_absent(value):
        highest = max(highest, held + value.packed_load_rise)
        seconds += value.packed_load_seconds
        held += _built(target, state, values, operators, inputs, stack)
    value.uses = value.is_passing = 0
    return held, highest, seconds


@compiled
def simulate(state: Any, limit: int, patience: float, arrays: Any) -> tuple[int, float, float]:
    """The step peak, the mean excess over `limit`, and the extra time.

    The time is infinite if the plan cannot work, or takes longer than `patience`.
    """
    values, operators, inputs, saves, events, calls, scratch = arrays
    if not _note_readers(state, values, operators, inputs, saves):
        return 0, 0.0, math.inf
    seconds = _record_forward(state, values, operators, inputs)
    if seconds == math.inf:
        return 0, 0.0, seconds
    seconds += _seconds_of_watching(values, operators, calls, scratch)
    held = peak = excess = 0
    for operator in operators:
        highest = held + max(operator.base, operator.base_after + operator.pack_rise)
        if operator.references:
            highest += operator.extra_bytes
        held += operator.change
        operator.highest = highest
        peak, excess = max(peak, highest), excess + max(highest - limit, 0)

    for event in events:
        highest = 0
        if event.kind == LOAD or event.kind == RELEASE:
            save, is_load = saves[event.save], event.kind == LOAD
            value = values[max(save.value, 0)]
            if save.use == SHAPE or save.is_mask:  # a stand-in is made for each load
                if is_load and save.is_mask:
                    highest = event.base_before + held + value.mask_load_rise
                    seconds += value.mask_load_seconds
                elif save.is_mask:
                    held -= value.mask_bytes
                if is_load:
                    held += save.nbytes
                elif save.is_loaded:
                    held -= save.nbytes
            elif is_load:
                if _is_absent(value):
                    held, highest, spent = _rebuild(
                        save.value, held, state, values, operators, inputs, scratch
                    )
                    highest, seconds = highest + event.base_before, seconds + spent
                    if seconds > patience:
                        return 0, 0.0, math.inf
                value.loans += 1
            else:
                if save.is_loaded:
                    value.loans -= 1
                    if value.loans == 0 and not value.is_held:
                        held -= value.nbytes
                value.references -= 1
                if value.references == 0 and value.is_held:
                    held -= value.nbytes
                elif value.references == 0:
                    held -= _drop_source(save.value, state, values, operators, inputs, scratch[1])
            save.is_loaded = is_load
        event.peaks_in_rebuild = highest > event.base + held
        event.highest = highest = max(highest, event.base + held)
        peak, excess = max(peak, highest), excess + max(highest - limit, 0)
    return peak, excess / (len(operators) + len(events)), seconds
