"""Says, from earlier steps, how a step should run. Wrong advice costs time, and nothing else."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

_CLASSES_PER_DOUBLING = 4  # of sizes; each class keeps its latest step
_GROWTH = 1.25  # the power of its size with which a larger step is taken to grow


class PastStep(NamedTuple):
    """One step. Its peaks are in bytes, above what the run held as the step began."""

    size: int  # the elements in the arguments of its first call
    plain: int
    all_kept: int  # with the logits in tiles, if they were
    gradients: int  # the part of those that does not depend on the size
    opaque_blocks: Mapping[str, int]  # the bytes saved by each block that a tape cannot repeat

    def scaled(self, nbytes: int, size: int) -> int:
        ratio, fixed = size / self.size, min(self.gradients, nbytes)
        if ratio > 1:
            return int(nbytes * ratio**_GROWTH)
        return int(fixed + (nbytes - fixed) * ratio)


class Advice(NamedTuple):
    needs_tape: bool
    needs_tiles: bool | None  # None if only the logits' size can tell
    regions: frozenset[str] = frozenset()  # the blocks to checkpoint


class Adviser:
    def __init__(self) -> None:
        self._records: dict[Hashable, dict[int, PastStep]] = {}

    def add(self, kind: Hashable, record: PastStep) -> None:
        size_class = round(_CLASSES_PER_DOUBLING * math.log2(record.size))
        self._records.setdefault(kind, {})[size_class] = record

    def advice(self, kind: Hashable, size: int, room: int) -> Advice:
        """For a step that may add `room` bytes."""
        if not (records := self._records.get(kind)):
            return Advice(needs_tape=True, needs_tiles=None)
        nearest = min(records.values(), key=lambda record: abs(math.log(size / record.size)))
        if nearest.scaled(nearest.plain, size) <= room:
            return Advice(needs_tape=False, needs_tiles=False)
        excess = nearest.scaled(nearest.all_kept, size) - room
        # A region hides what its block saves. So a share of the plain peak could not grow with it.
        is_largest = size > max(record.size for record in records.values())
        regions: list[str] = []
        for block, saved in () if is_largest else nearest.opaque_blocks.items():
            if excess <= 0:
                break
            if regions:  # the first one's bytes make room for each replay
                excess -= saved * size // nearest.size
            regions.append(block)
        return Advice(needs_tape=excess > 0, needs_tiles=True, regions=frozenset(regions))
