"""The figures of a run, from which its report and its refusals are written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tightfit.storage.homes import Traffic
from tightfit.storage.timeline import Role


class Fates(NamedTuple):
    """What became of the bytes that a module saved."""

    kept: int = 0
    recomputed: int = 0
    parked: int = 0

    @staticmethod
    def total(each: Iterable[Fates]) -> Fates:
        return Fates(*map(sum, zip(*each, strict=True)))


@dataclass
class Breakdown:
    """The bytes that a run held at a moment when nothing was left to evict."""

    total: int
    when: str  # such as "in the update"
    gradients: int
    logits: int
    pages: int  # that are in use
    in_use: Counter[str]  # saved tensors, by module
    is_in_own_loss: bool  # one that computes the logits by itself, so that they cannot be tiled


@dataclass
class RunFigures:
    """Of the run so far. Sizes are in bytes."""

    training_steps: int = 0  # those that had a backward

    real_peak: int = 0
    plain_peak: int = 0  # worked out, from what was evicted
    least_peak: int = 0  # the budget that "min" has come to
    own_loss_sets_the_least: bool = False

    weights: int = 0  # with buffers
    gradients: int = 0
    state: int = 0  # of the optimisers
    largest_weight: int = 0

    # Under `offload=`.
    unpaged_weights: int = 0
    unpaged_state: int = 0
    paged: Counter[Role] = field(default_factory=Counter)  # the bytes that have had to leave
    traffic: Traffic = field(default_factory=Traffic)  # in the latest iteration

    # Of the largest step.
    fates: dict[str, Fates] = field(default_factory=dict)  # by module
    regions: int = 0  # how many blocks `fit` checkpointed
    has_own_checkpoints: bool = False  # torch's, which a trainer may have turned on

    def note_a_step(self, fates: dict[str, Fates], regions: int) -> None:
        if regions:  # they hide what their blocks save
            self.regions = max(self.regions, regions)
        elif fates and sum(map(sum, fates.values())) >= sum(map(sum, self.fates.values())):
            self.fates = fates
