"""The figures of a run, from which its report and its refusals are written."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tightfit.storage.homes import Traffic
from tightfit.storage.paging.page import Role


class Fates(NamedTuple):
    """What became of the bytes that a module saved."""

    kept: int = 0
    recomputed: int = 0
    parked: int = 0


@dataclass
class Breakdown:
    """What a run held when nothing was left to evict."""

    total: int
    place: str  # in words
    gradients: int = 0
    logits: int = 0
    pages: int = 0  # that are in use
    in_use: Counter[str] = field(default_factory=Counter)  # saved tensors, by module


@dataclass
class RunFigures:
    """The figures of the run so far. `fates` and `regions` are those of its largest step."""

    real_peak: int = 0
    plain_peak: int = 0
    least_peak: int = 0  # the least budget, as far as the steps have shown it
    weights: int = 0
    gradients: int = 0
    state: int = 0
    largest_weight: int = 0
    unpaged_weights: int = 0
    unpaged_state: int = 0
    paged: Counter[Role] = field(default_factory=Counter)  # the bytes that have had to leave
    traffic: Traffic = field(default_factory=Traffic)  # in the latest iteration
    fates: dict[str, Fates] = field(default_factory=dict)
    regions: int = 0
    has_own_checkpoints: bool = False  # torch's, which a trainer may have turned on
    steps: int = 0  # that had a backward
    audited: set[tuple[str, bool]] = field(default_factory=set)  # modules, and their modes
