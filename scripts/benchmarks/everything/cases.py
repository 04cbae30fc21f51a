"""One row of the benchmark, and how a pair of calls is timed."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tightfit.lab.timing import seconds, time_ratio

Call = Callable[[], object]
_SECONDS_FOR_A_ROW = 0.3
_LEAST_PAIRS, _MOST_PAIRS = 3, 101


class Case(NamedTuple):
    name: str
    baseline: str  # in words
    measure: Callable[[], float]  # builds what it needs, and gives the ratio of the times


def ratio(run: Call, baseline: Call, device: torch.device) -> float:
    """In the steady state. Quick calls are timed more often."""
    run()
    baseline()
    pairs = int(_SECONDS_FOR_A_ROW / (seconds(run, device) + seconds(baseline, device)))
    return time_ratio(run, baseline, min(max(pairs, _LEAST_PAIRS), _MOST_PAIRS), device)


def ratio_of_one_call(run: Call, baseline: Call, device: torch.device) -> float:
    """For what is done once in a run, such as planning."""
    return seconds(run, device) / min(seconds(baseline, device) for _ in range(_LEAST_PAIRS))
