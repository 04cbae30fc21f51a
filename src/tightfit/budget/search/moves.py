"""The random changes that the search tries on a plan.

A value is *stored* if it is kept or packed, and *dropped* if its operator runs again. Its *twins*
are the values at the same place in a model's other blocks. Many moves are made in a whole run of
twins at once, so a repeated block is searched once, and not once for each layer.
"""

from __future__ import annotations

from typing import Any

from tightfit.budget.runtime.values import NEVER
from tightfit.budget.search.native import compiled
from tightfit.budget.search.simulate import BUILDS, MASKED, PACKED

_FARTHEST = 24  # values; most moves reach only a few
_IN_TWINS_TOO = 0.5  # the chance that a move is repeated in other blocks
_A_WHOLE_CALL = 0.5  # the chance that a stretch of values is one module call's
# Each kind of move, by the draw up to which it is made. The rest copy a block to its neighbour.
_FLIP, _SWAP_NEARBY, _SWAP_ANYWHERE, _CHECKPOINT, _KEEP_SAVED = 0.35, 0.6, 0.7, 0.78, 0.82
_MERGE, _SPLIT = 0.88, 0.92
_MOST_BUILDS = 4  # short of `NEVER`


@compiled
def drop(state: Any, values: Any, v: int, builds: int) -> None:
    """A value whose operator cannot run again is packed instead, if it can be."""
    value = values[v]
    if value.can_repeat or value.packed_bytes:
        state[BUILDS, v] = NEVER if value.is_overwritten else builds
        state[PACKED, v] = not value.can_repeat


@compiled
def _keep(state: Any, values: Any, v: int) -> None:
    if not values[v].is_overwritten:
        state[BUILDS, v] = state[PACKED, v] = 0


@compiled
def _store(state: Any, values: Any, v: int, random: Any) -> None:
    value = values[v]
    if value.packed_bytes and (value.is_overwritten or random.random() < 0.6):
        stays_packed = value.is_overwritten or random.random() < 0.25
        state[BUILDS, v] = NEVER if stays_packed else 1
        state[PACKED, v] = 1
    else:
        _keep(state, values, v)


@compiled
def _is_stored(state: Any, v: int) -> bool:
    return bool(state[BUILDS, v] == 0 or state[PACKED, v])


@compiled
def _some_builds(random: Any) -> int:
    """After how many rebuilds a dropped value stays in memory."""
    draw = random.random()
    if draw < 0.55:
        return 1
    if draw < 0.7:
        return 2
    return 3 if draw < 0.75 else NEVER


@compiled
def _flip(state: Any, values: Any, v: int, random: Any) -> None:
    """Treats one value in another way."""
    if values[v].mask_bytes and random.random() < 0.25:
        state[MASKED, v] = not state[MASKED, v]
    elif random.random() < (0.8 if _is_stored(state, v) else 0.5):
        drop(state, values, v, _some_builds(random))
    else:
        _store(state, values, v, random)


@compiled
def _swap(state: Any, values: Any, v: int, other: int, random: Any) -> None:
    """Stores one of two values in place of the other."""
    if _is_stored(state, v) == _is_stored(state, other):
        _flip(state, values, v, random)
        _flip(state, values, other, random)
    else:
        stored, dropped = (v, other) if _is_stored(state, v) else (other, v)
        drop(state, values, stored, _some_builds(random))
        _store(state, values, dropped, random)


@compiled
def _checkpoint(state: Any, arrays: Any, start: int, stop: int, random: Any) -> None:
    """Drops all values in a stretch. Usually it also stores those that enter it."""
    values, operators, inputs = arrays[:3]
    builds, stores_inputs = _some_builds(random), random.random() < 0.6
    for v in range(start, stop):
        drop(state, values, v, builds)
        maker = operators[values[v].maker]
        for at in range(maker.first_input, maker.input_stop):
            if stores_inputs and inputs[at] < start:
                _store(state, values, inputs[at], random)


@compiled
def _keep_saved(state: Any, values: Any, start: int, stop: int, random: Any) -> None:
    """Undoes a checkpoint."""
    for v in range(start, stop):
        if values[v].is_saved:
            _store(state, values, v, random)
        else:
            drop(state, values, v, 1)


@compiled
def _add_builds(state: Any, values: Any, end: int, count: int) -> None:
    """To the dropped values in the segment before `end`. It starts at a kept value as large."""
    for v in range(end - 1, -1, -1):
        builds = state[BUILDS, v]
        if builds == 0 and values[v].nbytes >= values[end].nbytes:
            return
        if 0 < builds < NEVER:
            builds = max(builds + count, 1)
            state[BUILDS, v] = NEVER if builds > _MOST_BUILDS else builds


@compiled
def _merge_segments(state: Any, values: Any, start: int) -> None:
    """Drops the next kept value. What leads up to it is then built once more before it may stay."""
    for v in range(start, len(values)):
        if state[BUILDS, v] == 0 and values[v].can_repeat:
            drop(state, values, v, 1)
            _add_builds(state, values, v, 1)
            return


@compiled
def _split_segment(state: Any, values: Any, v: int) -> None:
    _keep(state, values, v)
    _add_builds(state, values, v, -1)


@compiled
def _treat_alike(state: Any, source: int, target: int) -> None:
    for row in range(len(state)):
        state[row, target] = state[row, source]


@compiled
def _copy_to_twins(state: Any, values: Any, v: int, earlier: int, later: int) -> None:
    """To so many of its twins on each side."""
    twin = values[v].earlier_twin
    while twin >= 0 and earlier:
        _treat_alike(state, v, twin)
        twin, earlier = values[twin].earlier_twin, earlier - 1
    twin = values[v].later_twin
    while twin >= 0 and later:
        _treat_alike(state, v, twin)
        twin, later = values[twin].later_twin, later - 1


@compiled
def _copy_a_block(state: Any, values: Any, v: int, random: Any) -> None:
    """Treats the next block, or the one before, as the block that starts at this value."""
    period = max(values[v].later_twin - v, 0)
    is_forwards = random.random() < 0.5
    for source in range(v, v + period):
        twin = values[source].later_twin
        if twin >= 0 and is_forwards:
            _treat_alike(state, source, twin)
        elif twin >= 0:
            _treat_alike(state, twin, source)


@compiled
def differs(state: Any, other: Any, v: int) -> bool:
    return bool(
        state[BUILDS, v] != other[BUILDS, v]
        or state[PACKED, v] != other[PACKED, v]
        or state[MASKED, v] != other[MASKED, v]
    )


@compiled
def _repeat_in_twins(state: Any, before: Any, arrays: Any, random: Any) -> None:
    """Makes the changes since `before` in earlier blocks, in later ones, or in both."""
    values, changed, count = arrays[0], arrays[-1][0], 0
    for v in range(len(values)):
        if differs(state, before, v):
            changed[count] = v
            count += 1
    blocks = int(len(values) ** random.random())  # as often a few as all
    side = random.random()
    earlier = blocks if side < 0.7 else 0
    later = blocks if side > 0.4 else 0
    for index in range(count):
        _copy_to_twins(state, values, changed[index], earlier, later)


@compiled
def _stretch(arrays: Any, start: int, stop: int, random: Any) -> tuple[int, int]:
    """Those values, or a module call's. The tape pauses in a call only if all of it is kept."""
    operators, calls = arrays[1], arrays[5]
    if len(calls) and random.random() < _A_WHOLE_CALL:
        call = calls[int(random.random() * len(calls))]
        if call.stop > call.start:
            return operators[call.start].first_output, operators[call.stop - 1].output_stop
    return start, stop


@compiled
def move(state: Any, before: Any, arrays: Any, random: Any) -> None:
    """Changes `state`, which is a copy of `before`, in a random way."""
    values = arrays[0]
    count = len(values)
    kind, v = random.random(), int(random.random() * count)
    reach = 1 + int(random.random() ** 3 * _FARTHEST)
    stop = min(v + 1 + reach, count)
    if kind < _FLIP:
        _flip(state, values, v, random)
    elif kind < _SWAP_NEARBY:
        _swap(state, values, v, stop - 1, random)
    elif kind < _SWAP_ANYWHERE:
        _swap(state, values, v, int(random.random() * count), random)
    elif kind < _CHECKPOINT:
        v, stop = _stretch(arrays, v, stop, random)
        _checkpoint(state, arrays, v, stop, random)
    elif kind < _KEEP_SAVED:
        v, stop = _stretch(arrays, v, stop, random)
        _keep_saved(state, values, v, stop, random)
    elif kind < _MERGE:
        _merge_segments(state, values, v)
        return  # its twins lie within the segment
    elif kind < _SPLIT:
        _split_segment(state, values, v)
        return
    else:
        _copy_a_block(state, values, v, random)
    if random.random() < _IN_TWINS_TOO:
        _repeat_in_twins(state, before, arrays, random)
