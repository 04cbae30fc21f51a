"""Finds the frontier: for each step peak, the fastest plan.

The search is not told the budget, so a larger budget gets no slower plan. The planner only asks for
more attempts at the least plan when the budget is near that.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tightfit.budget.progress import Advance, unseen
from tightfit.budget.search.anneal import BINS, anneal
from tightfit.budget.search.simulate import Arrays, State, keeping_all
from tightfit.budget.search.starts import checkpointed_plans, plans_for_like_calls
from tightfit.budget.search.twins import NO_TWIN

# A search takes about as long as so many forwards, within the limits below.
_FORWARDS_FOR_THE_LEAST, _FORWARDS_FOR_THE_FRONTIER = 4, 6
_SECONDS_PER_ROW = 12e-9  # to simulate a value, an operator or an event
_FEWEST_MOVES_PER_VALUE, _MOST_MOVES_PER_VALUE = 100, 2500  # twins count as one value
_MOST_MOVES = 100_000
# One search for the least peak may get stuck, so a forward of so many seconds gets several.
_LONG_FORWARD, _ATTEMPTS = 0.1, 3

_HEAT = 0.05  # of the time of a usual operator
_LIMITS = 30  # at which the search for the frontier stops, on its way down and again on its way up

# The search for the least peak aims at these shares of the lowest peak so far, one after another.
_AIMS = 0.7, 0.85, 0.95, 0.99
# It does so for each of these worths of one more forward, as a share of that peak. While time is
# nearly free it gets past slow plans to lower peaks, which it then makes faster.
_WORTHS_OF_A_FORWARD = 0.005, 0.01, 0.02, 0.04
_HEAT_FOR_THE_LEAST = 10 * _HEAT
_LAST_AIM = 0.99
# Each of several attempts is then made faster at its own peak.
_WORTH_WHILE_SPEEDING_UP = 0.01
_HEATS_FOR_SPEED = _HEAT_FOR_THE_LEAST, _HEAT_FOR_THE_LEAST, _HEAT, _HEAT


class Candidate(NamedTuple):
    peak: int
    seconds: float  # above the plain step's
    state: State


class _Annealer:
    """Runs of the annealing, which all add to one frontier."""

    def __init__(self, arrays: Arrays, plain_peak: int, forwards: int, seed: int = 0):
        self._arrays, self._random = arrays, np.random.default_rng(seed)
        self._peaks, self._times = np.zeros(BINS, np.int64), np.full(BINS, math.inf)
        self._states = np.zeros((BINS, *keeping_all(len(arrays.values)).shape), np.int8)
        self._bins = plain_peak, self._peaks, self._times, self._states
        seconds = arrays.operators["seconds"]
        self.forward = float(seconds.sum())
        self._usual_operator = float(np.median(seconds[arrays.values["maker"]]))

        values = arrays.values
        one_move = _SECONDS_PER_ROW * (len(values) + len(arrays.operators) + len(arrays.events))
        affordable = int(forwards * self.forward / one_move)
        distinct = int((values["later_twin"] == NO_TWIN).sum())
        most = min(_MOST_MOVES_PER_VALUE * distinct, _MOST_MOVES)
        self.moves = min(max(affordable, _FEWEST_MOVES_PER_VALUE * distinct), most)

    def run(self, start: State, limit: float, price: float, moves: int, heat: float) -> float:
        """Returns the price of a byte at which it has ended."""
        settings = int(limit), price, heat * self._usual_operator, moves
        states = start.copy(), np.empty_like(start)
        return float(anneal(*states, *settings, self._random, self._bins, tuple(self._arrays)))

    def add(self, state: State) -> None:
        self.run(state, limit=0, price=0.0, moves=0, heat=0.0)

    def begin_with(self, state: State) -> Candidate:
        """Adds the first plan, and returns it with its peak and time."""
        self.add(state)
        return self.frontier()[0]._replace(state=state)

    def frontier(self) -> list[Candidate]:
        """From the lowest peak up, each faster than the one before. A run reuses their states."""
        times = self._times[::-1]
        fastest_so_far = np.minimum.accumulate(np.append(math.inf, times[:-1]))
        numbers = BINS - 1 - np.flatnonzero(times < fastest_so_far)
        peaks, seconds = self._peaks[numbers].tolist(), self._times[numbers].tolist()
        return list(map(Candidate, peaks, seconds, (self._states[n] for n in numbers)))


class LeastSearch:
    """Finds the plan with the lowest peak. Give it costs that never vary, so that this repeats.

    `arrays` leaves out the time of products, which would hold the search back; `priced` has it.
    It also searches without lossy storage, so that allowing that never raises the least budget.
    """

    def __init__(self, arrays: Arrays, priced: Arrays, plain_peak: int):
        self._arrays, self._priced, self._plain_peak = arrays, priced, plain_peak
        exact = arrays.values.copy()
        exact["packed_bytes"][exact["packs_lossily"] > 0] = 0
        self._choices = [exact, arrays.values] if exact["packs_lossily"].any() else [exact]
        self._first_attempts: list[Candidate] = []  # one for each choice
        self.runners_up: list[State] = []
        """What `improved` has met on its way. One may be a little higher, and much faster."""

    def first(self, advance: Advance = unseen) -> State:
        for choice, own in enumerate(_parts(advance, len(self._choices))):
            self._first_attempts.append(self._attempt(choice, seed=0, advance=own))
        return min(self._first_attempts, key=lambda c: c.peak).state

    @property
    def is_worth_repeating(self) -> bool:
        return bool(self._arrays.operators["seconds"].sum() > _LONG_FORWARD)

    def improved(self, advance: Advance = unseen) -> State:
        """After `first`. It takes about five times as long, for a plan that is lower or faster."""
        parts = enumerate(_parts(advance, len(self._choices)))
        return min((self._best_attempt(*part) for part in parts), key=lambda c: c.peak).state

    def _attempt(self, choice: int, seed: int, advance: Advance) -> Candidate:
        arrays = self._arrays._replace(values=self._choices[choice])
        annealer = _Annealer(arrays, self._plain_peak, _FORWARDS_FOR_THE_LEAST, seed)
        return _descend(annealer, arrays, advance)

    def _best_attempt(self, choice: int, advance: Advance) -> Candidate:
        first, found = self._first_attempts[choice], []
        priced = self._priced._replace(values=self._choices[choice])
        for seed, own in enumerate(_parts(advance, _ATTEMPTS)):
            lowest = self._attempt(choice, seed, own) if seed else first
            annealer = _Annealer(priced, self._plain_peak, _FORWARDS_FOR_THE_LEAST, seed)
            found.append(_speed_up(annealer, lowest.state))
            self.runners_up += (each.state.copy() for each in annealer.frontier())
        return _best(found, per_second=_WORTHS_OF_A_FORWARD[-1] / annealer.forward)


def _parts(advance: Advance, count: int) -> Iterator[Advance]:
    """Divides a stage into equal parts."""
    for number in range(count):
        yield functools.partial(lambda before, done: advance((before + done) / count), number)


def _best(candidates: list[Candidate], per_second: float) -> Candidate:
    """A second is worth the share `per_second` of the peak."""
    return min(candidates, key=lambda c: math.log(c.peak) + per_second * c.seconds)


def _speed_up(annealer: _Annealer, state: State) -> Candidate:
    """The fastest plan that it finds with no higher peak."""
    fastest = annealer.begin_with(state)
    limit = fastest.peak
    price = annealer.forward / (_WORTH_WHILE_SPEEDING_UP * limit)
    for heat in _HEATS_FOR_SPEED:
        annealer.run(fastest.state, limit, price, annealer.moves // len(_HEATS_FOR_SPEED), heat)
        within = [fastest, *(c for c in annealer.frontier() if c.peak <= limit)]
        fastest = min(within, key=lambda c: c.seconds)
        fastest = fastest._replace(state=fastest.state.copy())  # the next run reuses its memory
    return fastest


def _descend(annealer: _Annealer, arrays: Arrays, advance: Advance) -> Candidate:
    """The plan with the lowest peak that is not absurdly slow."""
    for state in checkpointed_plans(arrays):
        annealer.add(state)

    def best(worth: float) -> Candidate:
        return _best(annealer.frontier(), per_second=worth / annealer.forward)

    rounds = list(itertools.product(_WORTHS_OF_A_FORWARD, _AIMS))
    moves = annealer.moves // len(rounds) // 2  # slow plans take longer to simulate
    for number, (worth, aim) in enumerate(rounds):
        advance(number / len(rounds))
        start = best(worth)
        price = annealer.forward / (worth * start.peak)
        annealer.run(start.state, aim * start.peak, price, moves, _HEAT_FOR_THE_LEAST)
    # The aims above are too far for a move to gain from one small tensor, and their heat hides it.
    for worth in _WORTHS_OF_A_FORWARD:
        start = best(worth)
        price = annealer.forward / (worth * start.peak)
        annealer.run(start.state, _LAST_AIM * start.peak, price, moves, _HEAT)
    return best(_WORTHS_OF_A_FORWARD[-1])


def frontier(
    arrays: Arrays, plain_peak: int, least_state: State, advance: Advance = unseen
) -> list[Candidate]:
    annealer = _Annealer(arrays, plain_peak, _FORWARDS_FOR_THE_FRONTIER)
    floor = annealer.begin_with(least_state)
    for state in (*checkpointed_plans(arrays), *plans_for_like_calls(arrays)):
        annealer.add(state)

    downwards = np.geomspace(plain_peak + floor.peak, 2 * floor.peak, _LIMITS) - floor.peak
    limits = [*downwards, *downwards[::-1]]
    # In seconds for a byte. A plan that saves all bytes by one more forward pays `usual_price`.
    usual_price = annealer.forward / plain_peak
    lowest_price, highest_price = usual_price / 100, 10 * annealer.forward / floor.peak
    price = usual_price / 10
    for number, limit in enumerate(limits):
        advance(number / len(limits))
        # Start from the best plan at the present price, even if it is a little over the limit.
        start = min(
            annealer.frontier(), key=lambda c: c.seconds + price * 2 * max(c.peak - limit, 0)
        )
        price = annealer.run(start.state, limit, price, annealer.moves // len(limits), _HEAT)
        price = min(max(price, lowest_price), highest_price)
    return _from_the_floor(floor, annealer.frontier())


def with_least(
    states: list[State], arrays: Arrays, plain_peak: int, least_state: State
) -> list[Candidate]:
    """The frontier of these plans, which begins with another."""
    annealer = _Annealer(arrays, plain_peak, forwards=0)
    floor = annealer.begin_with(least_state)
    for state in states:
        annealer.add(state)
    return _from_the_floor(floor, annealer.frontier())


def _from_the_floor(floor: Candidate, found: list[Candidate]) -> list[Candidate]:
    return [floor, *(c for c in found if c.peak > floor.peak and c.seconds < floor.seconds)]
