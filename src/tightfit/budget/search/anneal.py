"""Simulated annealing over plans, which remembers the fastest plan that it saw for each peak."""

from __future__ import annotations

import math
from typing import Any

from tightfit.budget.search.moves import differs, drop, move
from tightfit.budget.search.native import compiled
from tightfit.budget.search.simulate import BUILDS, simulate

BIN_WIDTH = 0.004  # peaks within this ratio share a bin, which holds the fastest plan
BINS = 1500
_PRICE_STEP = 0.003  # by this ratio the price of memory moves with each move
# A plan is over its limit by a mix of how far its peak is, and how far it is on average. The second
# rewards a move that lowers only one of many equal peaks.
_WEIGHT_OF_PEAK, _WEIGHT_OF_MEAN = 0.5, 2.0
# A simulation stops early at this ratio of the present cost, plus so many times the heat.
_HOPELESS_RATIO, _HOPELESS_HEATS = 1.2, 20


@compiled
def _copy(target: Any, source: Any) -> None:
    """Numba's own slice assignment is slow to compile."""
    for row in range(len(source)):
        for v in range(source.shape[1]):
            target[row, v] = source[row, v]


@compiled
def _is_new(proposal: Any, state: Any) -> bool:
    for v in range(state.shape[1]):  # noqa: SIM110, since Numba has no `any` for a generator
        if differs(proposal, state, v):
            return True
    return False


@compiled
def _remember(state: Any, peak: int, seconds: float, bins: Any) -> None:
    plain_peak, peaks, times, states = bins
    number = int(math.log(plain_peak / max(peak, 1)) / BIN_WIDTH)
    number = min(max(number, 0), BINS - 1)
    if (seconds, peak) < (times[number], peaks[number]):
        peaks[number], times[number] = peak, seconds
        _copy(states[number], state)


@compiled
def _tried(state: Any, limit: int, patience: float, bins: Any, arrays: Any) -> tuple[float, float]:
    """A plan's time, which is infinite if it is of no use, and by how many bytes it is over."""
    peak, mean_excess, seconds = simulate(state, limit, patience, arrays)
    if seconds < math.inf:
        _remember(state, peak, seconds, bins)
    return seconds, _WEIGHT_OF_PEAK * max(peak - limit, 0) + _WEIGHT_OF_MEAN * mean_excess


@compiled
def _drop_the_unneeded(state: Any, values: Any) -> None:
    """After simulating it. A later move that needs such a value then recomputes it."""
    for v in range(len(values)):
        if not values[v].is_needed:
            drop(state, values, v, max(state[BUILDS, v], 1))


@compiled
def anneal(
    state: Any,
    proposal: Any,
    limit: int,
    price: float,
    heat: float,
    moves: int,
    random: Any,
    bins: Any,
    arrays: Any,
) -> float:
    """Makes so many moves from `state`, in search of the fastest plan within `limit`.

    A byte over the limit costs `price` seconds. That rises while the plan is over and falls while
    it is not, so the search stays near the limit. A move may cost about `heat` seconds at first,
    and nothing at the end. `proposal` is room for another state. Returns the last price.
    """
    values = arrays[0]
    seconds, over = _tried(state, limit, math.inf, bins, arrays)
    if seconds == math.inf:
        return price
    _drop_the_unneeded(state, values)
    for number in range(moves):
        price *= 1 + _PRICE_STEP if over else 1 - _PRICE_STEP
        _copy(proposal, state)
        move(proposal, state, arrays, random)
        if not _is_new(proposal, state):
            continue
        cost = seconds + price * over
        patience = _HOPELESS_RATIO * cost + _HOPELESS_HEATS * heat
        its_seconds, its_over = _tried(proposal, limit, patience, bins, arrays)
        allowance = -heat * (1 - number / moves) * math.log(1 - random.random())
        if its_seconds + price * its_over <= cost + allowance:
            seconds, over = its_seconds, its_over
            _drop_the_unneeded(proposal, values)
            _copy(state, proposal)
    return price
