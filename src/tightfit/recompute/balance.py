"""Cuts a model's blocks into the segments that give the lowest peak."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import set_stance

from tightfit.core.module_calls import observe
from tightfit.core.nested import tensors_in
from tightfit.storage.saved import SavedBytes

# A block's backward holds gradients and kernel scratch of about this many times its input.
_TEMPORARIES = 5


class BlockBytes(NamedTuple):
    input: int
    saved: int


def block_bytes(
    blocks: Sequence[Sequence[nn.Module]], forward: Callable[[], object]
) -> list[BlockBytes]:
    """What each block takes in and saves, in the precision that the model has now."""
    uses = Counter(module for block in blocks for module in block)
    inputs, saved = Counter[nn.Module](), Counter[nn.Module]()

    def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
        if module in uses:
            inputs[module] = sum(tensor.nbytes for tensor in tensors_in(args))
            saved[module] -= count.total

    def leave(module: nn.Module, _: object) -> None:
        if module in uses:
            saved[module] += count.total

    with set_stance("force_eager"), (count := SavedBytes()), observe(before=enter, after=leave):
        forward()
    return [
        BlockBytes(inputs[block[0]], sum(saved[module] // uses[module] for module in block))
        for block in blocks
    ]


def balanced_lengths(blocks: Sequence[BlockBytes], segments: int) -> list[int]:
    """The cut with the lowest peak: one segment's saved tensors, plus the inputs so far."""
    # best[start] is the peak and the lengths for the blocks from `start` on, in so many segments.
    best: dict[int, tuple[float, list[int]]] = {len(blocks): (0, [])}
    for _ in range(segments):
        longer = {}
        for start in range(max(best)):
            peak, lengths = math.inf, []
            saved = own_peak = 0
            for stop in range(start + 1, len(blocks) + 1):
                saved += blocks[stop - 1].saved
                own_peak = max(own_peak, saved + _TEMPORARIES * blocks[stop - 1].input)
                if own_peak >= peak:
                    break
                if stop in best and max(own_peak, best[stop][0]) < peak:
                    peak, lengths = max(own_peak, best[stop][0]), [stop - start, *best[stop][1]]
            longer[start] = blocks[start].input + peak, lengths
        best = longer
    return best[0][1]
