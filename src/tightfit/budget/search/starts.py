"""Plans as people write them, from which the search starts.

They cut the forward where few bytes cross, and recompute all that lies between the cuts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tightfit.budget.runtime.values import NEVER
from tightfit.budget.search.simulate import BUILDS, PACKED, Arrays, State, keeping_all

_GROWTH = 1.3  # of the number of segments, from one plan to the next
_SHARES_RECOMPUTED = 0.25, 0.5, 0.75, 1.0  # of the segments; the later ones are kept
_WEIGHT_IF_OVERWRITTEN = 100.0  # such a value cannot be kept, so no cut should cross it


def checkpointed_plans(arrays: Arrays) -> Iterator[State]:
    """The first keeps all that is saved."""
    values = arrays.values
    makers, is_unsaved = values["maker"], values["is_saved"] == 0
    packs_exactly = (values["packed_bytes"] > 0) & (values["packs_lossily"] == 0)
    nothing = np.zeros(len(values), bool)
    yield _plan(arrays, dropped=is_unsaved, packed=nothing)

    last_readers = _last_readers(arrays)
    for cuts in _cuts(arrays, last_readers):
        crosses_a_cut = np.searchsorted(cuts, makers) != np.searchsorted(cuts, last_readers)
        for share in _SHARES_RECOMPUTED:
            last_cut = cuts[round(share * (len(cuts) - 1))]
            dropped = ~crosses_a_cut & ((makers <= last_cut) | is_unsaved)
            if packs_exactly.any():
                yield _plan(arrays, dropped, packed=packs_exactly)
            yield _plan(arrays, dropped, packed=nothing)


def plans_for_like_calls(arrays: Arrays) -> Iterator[State]:
    """Each checkpoints the calls of one kind, such as all MLPs. The tape pauses in the others."""
    values, calls = arrays.values, arrays.calls
    makers, last_readers = values["maker"], _last_readers(arrays)
    sizes = calls["stop"] - calls["start"]
    for size, count in zip(*np.unique(sizes[sizes > 1], return_counts=True), strict=True):
        dropped = np.zeros(len(values), bool)
        for number, call in enumerate(calls[sizes == size], start=1):
            dropped |= (call["start"] <= makers) & (last_readers < call["stop"])
            if number in (count // 2, count):
                yield _plan(arrays, dropped | (values["is_saved"] == 0), np.zeros_like(dropped))


def _last_readers(arrays: Arrays) -> NDArray[np.int64]:
    """For each value, the number of the last operator that reads it, or else of its maker."""
    operators = arrays.operators
    readers = np.arange(len(operators)).repeat(operators["input_stop"] - operators["first_input"])
    last: NDArray[np.int64] = arrays.values["maker"].copy()
    np.maximum.at(last, arrays.inputs, readers)
    return last


def _cuts(arrays: Arrays, last_readers: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    """The operators after which to cut, for more and more segments that save about equally much."""
    values, count = arrays.values, len(arrays.operators) + 1
    weights = values["nbytes"] * np.where(values["is_overwritten"], _WEIGHT_IF_OVERWRITTEN, 1.0)
    made = np.bincount(values["maker"], weights, count)
    crossing = (made - np.bincount(last_readers, weights, count)).cumsum()
    saved = np.bincount(values["maker"], values["nbytes"] * values["is_saved"], count).cumsum()

    powers = range(2, int(math.log(len(values) + 2, _GROWTH)))
    for segments in sorted({round(_GROWTH**power) for power in powers}):
        middles = np.searchsorted(saved, (np.arange(segments) + 0.5) * saved[-1] / segments)
        if cuts := [a + crossing[a:b].argmin() for a, b in itertools.pairwise(middles) if b > a]:
            yield np.array(cuts, dtype=np.int64)


def _plan(arrays: Arrays, dropped: NDArray[np.bool_], packed: NDArray[np.bool_]) -> State:
    """Drops and packs these values, as far as each allows it."""
    values = arrays.values
    can_repeat, is_overwritten = values["can_repeat"] > 0, values["is_overwritten"] > 0
    dropped = dropped | is_overwritten
    is_packed_instead = dropped & ~can_repeat & (values["packs_lossily"] == 0)
    packed = (packed | is_packed_instead) & (values["packed_bytes"] > 0)
    state = keeping_all(len(values))
    state[BUILDS] = np.where(is_overwritten, NEVER, 1) * (packed | (dropped & can_repeat))
    state[PACKED] = packed
    return state
