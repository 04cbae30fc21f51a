"""Says, from earlier steps, how a step should run. Wrong advice costs time, and nothing else."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tightfit.budget.runtime.open_tape import OperatorsByModule
from tightfit.fit.figures import Fates
from tightfit.replay.operators import Operator
from tightfit.storage.live_timeline import Peaks

_CLASSES_PER_DOUBLING = 4  # of sizes; each class keeps its latest step
_GROWTH = 1.25  # the power of its size with which a larger step is taken to grow
_ABOUT_EQUAL = 0.02  # of a step's saved bytes: a difference in room or in parking that is none


class PastStep(NamedTuple):
    """One step. Its peaks are in bytes, above what the run held as the step began."""

    size: int  # the elements in the arguments of its first call
    plain: int
    all_kept: int  # had nothing been evicted, but with the logits in tiles if they were
    gradients: int  # the part of those that does not depend on the size
    opaque_blocks: Mapping[str, int]  # the bytes saved by each block that a tape cannot repeat

    def scaled(self, nbytes: int, size: int) -> int:
        """An estimate of one of its peaks for a step of another size."""
        ratio = size / self.size
        if ratio > 1:
            return int(nbytes * ratio**_GROWTH)
        fixed = min(self.gradients, nbytes)
        return int(fixed + (nbytes - fixed) * ratio)


class Advice(NamedTuple):
    needs_tape: bool  # recording costs time, so a step that will fit as it is runs without
    needs_tiles: bool | None  # None if only the logits' size can tell
    regions: frozenset[str] = frozenset()  # the blocks to checkpoint
    to_record: OperatorsByModule | None = None  # None for all of them


@dataclass
class OpenStep:
    """From the first call of the model to the end of the backward."""

    kind: Hashable  # steps of one kind differ only in their size
    size: int  # the elements in the arguments of its first call
    room: int  # the bytes that it may add
    may_save: bool  # tensors for a backward
    advice: Advice
    new_gradients: int  # the bytes of those that did not exist as the step began
    new_calls: set[Hashable] = field(default_factory=set)  # of kinds that no earlier step had
    calls_open: int = 0  # outermost calls that have not returned
    has_begun_backward: bool = False


@dataclass
class _Rebuilds:
    """The operators that steps of about one size have run again, when all were recorded."""

    operators: OperatorsByModule
    # Of the latest such step. They are enough for one that is no larger, and has as much room.
    size: int
    room: int
    fates: Fates
    were_enough: bool = True

    def serve(self, size: int, room: int) -> bool:
        has_the_room = room >= self.room - _ABOUT_EQUAL * sum(self.fates)
        return self.were_enough and size <= self.size and has_the_room


def _class_of(size: int) -> int:
    return round(_CLASSES_PER_DOUBLING * math.log2(size))


class Adviser:
    def __init__(self) -> None:
        self._past: dict[Hashable, dict[int, PastStep]] = {}  # by kind, then by class of size
        self._rebuilds: dict[tuple[Hashable, int], _Rebuilds] = {}  # by kind and class of size

    def learn_the_peaks(
        self, step: OpenStep, peaks: Peaks, at_start: int, opaque_blocks: Mapping[str, int]
    ) -> None:
        if step.advice.regions:  # they hide what their blocks save, so its peaks say nothing
            return
        self._past.setdefault(step.kind, {})[_class_of(step.size)] = PastStep(
            size=step.size,
            plain=peaks.plain - at_start,
            all_kept=peaks.all_kept - at_start,
            gradients=step.new_gradients,
            opaque_blocks=opaque_blocks,
        )

    def learn_what_to_record(
        self, step: OpenStep, rebuilt: OperatorsByModule, fates: Fates
    ) -> None:
        """A first step evicts more than later ones will, so it teaches nothing."""
        if not (step.advice.needs_tape and step.has_begun_backward) or step.new_calls:
            return
        key = step.kind, _class_of(step.size)
        if step.advice.to_record is not None:  # if it had to park more, the next step records all
            most_parked = self._rebuilds[key].fates.parked + _ABOUT_EQUAL * sum(fates)
            self._rebuilds[key].were_enough = fates.parked <= most_parked
            return
        all_so_far = defaultdict[str, set[Operator]](set)
        earlier = self._rebuilds[key].operators if key in self._rebuilds else {}
        for module, operators in (*earlier.items(), *rebuilt.items()):
            all_so_far[module] |= operators
        self._rebuilds[key] = _Rebuilds(dict(all_so_far), step.size, step.room, fates)

    def advice(self, kind: Hashable, size: int, room: int) -> Advice:
        """For a step that may add `room` bytes. It goes by the past step of the nearest size."""
        if kind not in self._past:
            return Advice(needs_tape=True, needs_tiles=None)
        past = self._past[kind].values()
        nearest = min(past, key=lambda step: abs(math.log(size / step.size)))
        if nearest.scaled(nearest.plain, size) <= room:
            return Advice(needs_tape=False, needs_tiles=False)

        excess = nearest.scaled(nearest.all_kept, size) - room
        if size > max(step.size for step in past):
            # A region hides what its block saves, so the plain peak could not be worked out.
            return Advice(needs_tape=excess > 0, needs_tiles=True)
        regions: list[str] = []
        for block, saved in nearest.opaque_blocks.items():
            if excess <= 0:
                break
            # A replay holds one block's activations again, so N checkpoints save N - 1 blocks'.
            if regions:
                excess -= saved * size // nearest.size
            regions.append(block)
        rebuilds = self._rebuilds.get((kind, _class_of(size)))
        return Advice(
            needs_tape=excess > 0,
            needs_tiles=True,
            regions=frozenset(regions),
            to_record=rebuilds.operators if rebuilds and rebuilds.serve(size, room) else None,
        )
