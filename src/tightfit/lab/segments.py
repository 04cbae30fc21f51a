"""Cuts a model's blocks into segments that balance bytes. Needs none of the lab's packages."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tightfit.memory.saved import Store, Stored, storing
from tightfit.memory.views import is_weight, storage_id
from tightfit.wrapping import undo, wrap_forward

# A block's backward holds gradients and kernel scratch of about this many times its input.
_TEMPORARIES = 5


def run_blocks_with(blocks: nn.Sequential, schedule: Callable[..., Any]) -> None:
    """Makes `blocks(x)` call `schedule(blocks, input=x)`."""
    wrap_forward(blocks, "checkpoint", functools.partial(_run_schedule, schedule))


def _run_schedule(
    schedule: Callable[..., Any], blocks: nn.Module, _: object, args: tuple[Any, ...], __: object
) -> Any:
    return schedule(blocks, input=args[0])


class BlockBytes(NamedTuple):
    input: int
    saved: int


def block_bytes(blocks: nn.Sequential, forward: Callable[[], object]) -> list[BlockBytes]:
    """What each block takes in and saves, in the precision that the model has now."""
    sizes: list[BlockBytes] = []
    saved: dict[int, int] = {}

    def count(tensor: Tensor, beneath: Store) -> Stored:
        if not is_weight(tensor):
            saved[storage_id(tensor)] = tensor.untyped_storage().nbytes()
        return beneath(tensor)

    def run_counted(blocks: nn.Sequential, input: Tensor) -> Tensor:
        x = input
        for block in blocks:
            before, input_bytes = sum(saved.values()), x.nbytes
            x = block(x)
            sizes.append(BlockBytes(input_bytes, sum(saved.values()) - before))
        return x

    run_blocks_with(blocks, run_counted)
    try:
        with storing(count):
            forward()
    finally:
        undo(blocks, "checkpoint")
    return sizes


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
