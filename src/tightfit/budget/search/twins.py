"""Finds a model's repeated blocks in the sequence of its values, with or without modules."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

_LONGEST_BLOCK = 512  # values
NO_TWIN = -1


def later_twins(kinds: Sequence[Hashable]) -> NDArray[np.int64]:
    """For each item, the number of the one at the same place in the next block, or `NO_TWIN`.

    Two blocks are a stretch that is followed at once by an equal one. An item may lie in several
    such, as a layer within a block does, and the longest run of repeats counts.
    """
    numbers: dict[Hashable, int] = {}
    sequence = np.array([numbers.setdefault(kind, len(numbers)) for kind in kinds])
    twins, longest = np.full(len(kinds), NO_TWIN), np.zeros(len(kinds), np.int64)
    for period in range(1, min(len(kinds) // 2, _LONGEST_BLOCK) + 1):
        repeats = sequence[:-period] == sequence[period:]
        run_numbers = np.cumsum(~repeats)
        run_lengths = np.bincount(run_numbers, repeats)[run_numbers] * repeats
        firsts = np.flatnonzero(run_lengths >= period)
        seconds, lengths = firsts + period, run_lengths[firsts]
        is_best_for_first, is_best_for_second = (
            lengths > longest[firsts],
            lengths > longest[seconds],
        )
        # An item in the last block has no later twin, whatever repeats within that block.
        twins[seconds[is_best_for_second]] = NO_TWIN
        twins[firsts[is_best_for_first]] = seconds[is_best_for_first]
        for items in (firsts, seconds):
            longest[items] = np.maximum(longest[items], lengths)
    return twins
