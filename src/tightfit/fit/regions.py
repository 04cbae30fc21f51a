"""Checkpoints a block whose kernels a tape cannot repeat: compiled ones, or a library's own.

A `Region` is one checkpointed call: it drops what the block saves, and calls it again later.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from tightfit.budget.guard.guard import Guard
from tightfit.recompute.checkpoint import run_region
from tightfit.recompute.options import CheckpointOptions
from tightfit.recompute.region import Region
from tightfit.storage.saved import Kept, Stored
from tightfit.wrapping import Forward


class _GuardedRegion(Region):
    """What its replay saves may be parked, so a region never raises the least budget."""

    guard: Guard

    def _hold(self, tensor: Tensor, is_intact: bool) -> Stored:
        kept = super()._hold(tensor, is_intact)
        return self.guard.save(kept.load(), Kept) if type(kept) is Kept else kept


def run_as_a_region(
    guard: Guard, block: nn.Module, name: str, function: Forward, args: Any, kwargs: dict[str, Any]
) -> Any:
    region = _GuardedRegion(function, CheckpointOptions(), block, name)
    region.guard = guard
    return run_region(region, args, kwargs)
