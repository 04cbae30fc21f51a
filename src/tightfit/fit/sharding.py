"""Runs whose weights are shared out over ranks by FSDP2. Each rank keeps a budget of its own.

Dropping and parking call no collective, so ranks may evict unlike tensors. They only have to agree
on a refusal.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tightfit.budget.amounts import BudgetError
from tightfit.formats.shards import is_dtensor

_FSDP2 = "torch.distributed.fsdp"  # slow to import, and nothing is sharded until it has been


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether its weights are gathered for its forward and its backward, and freed after each."""
    return _FSDP2 in sys.modules and isinstance(module, sys.modules[_FSDP2].FSDPModule)


def refuse_other_sharding(model: nn.Module, has_offload: bool) -> None:
    weights = list(model.parameters())
    kinds = {type(module).__name__ for module in model.modules()}
    if "FullyShardedDataParallel" in kinds or any(hasattr(w, "_fsdp_flattened") for w in weights):
        raise ValueError(
            "fit cannot keep a budget under FSDP1 (FullyShardedDataParallel), whose flat weights "
            "hide what a rank holds. Use FSDP2's fully_shard, or tightfit.checkpoint_modules"
        )
    if any(hasattr(weight, "ds_id") for weight in weights):
        raise ValueError(
            "fit cannot keep a budget under DeepSpeed's ZeRO-3, which replaces the weights' "
            "memory unseen. Use FSDP2's fully_shard, or fit's own offload= on one card"
        )
    is_sharded = any(map(is_fsdp_unit, model.modules()))
    if any(map(is_dtensor, weights)) and not is_sharded:
        raise ValueError(
            "fit cannot keep a budget under tensor parallelism, whose saved tensors are DTensors. "
            "Use FSDP2's fully_shard, or tightfit.checkpoint_modules"
        )
    if is_sharded and has_offload:
        raise ValueError(
            "offload= cannot page weights that FSDP2 has sharded. Leave it out, and give "
            "fully_shard offload_policy=CPUOffloadPolicy()"
        )


class ShardedRanks:
    """Those that share a model's weights."""

    def __init__(self, mesh: Any):
        self._groups, self._device_type = mesh.get_all_groups(), mesh.device_type

    @staticmethod
    def of(model: nn.Module) -> ShardedRanks | None:
        shard: Any = next(filter(is_dtensor, model.parameters()), None)
        return None if shard is None else ShardedRanks(shard.device_mesh)

    def agree_on(self, refusal: BudgetError | None) -> BudgetError | None:
        """Each rank calls this after each backward. All get the refusal that asks for the most."""
        found = None  # its least budget, and its message
        if refusal is not None:
            found = refusal.minimum, f"on rank {dist.get_rank()}, {refusal}"
        for group in self._groups:
            refusals = torch.tensor(int(found is not None), device=self._device_type)
            dist.all_reduce(refusals, group=group)
            if refusals.item():
                gathered: list[Any] = [None] * group.size()
                dist.all_gather_object(gathered, found, group)
                found = max(filter(None, gathered))
        if found is None:
            return None
        minimum, message = found
        return BudgetError(message, minimum)
