"""`parallel=fsdp`: ranks share out the weights too, and gather one block's at a time."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tightfit.lab.blocks import find_blocks
from tightfit.lab.data.batches import Batch
from tightfit.lab.parallel.replicas import DataParallel
from tightfit.lab.settings import UsageError


def _uses_of_weights(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


class Shards(DataParallel):
    spreads_weights = True

    def _spread(self, sample: Batch) -> None:
        if self.precision.optimizer_formats:
            raise UsageError(
                "parallel=fsdp cannot round or pack its shards; leave precision.master_weights "
                "and precision.state_format as they are, or use parallel=ddp"
            )
        for name, weight in self.model.named_parameters():
            if not weight.dim():
                raise UsageError(f"parallel=fsdp cannot shard {name}; give it the shape (1,)")
        with torch.no_grad():
            blocks, _ = find_blocks(self.model, lambda: self.objective(*sample))
        # A block whose weights are also used elsewhere is gathered with the rest of the model.
        uses = _uses_of_weights(self.model)
        units = [
            block[0]
            for block in blocks
            if len(block) == 1 and _uses_of_weights(block[0]).items() <= uses.items()
        ]
        mesh = init_device_mesh(self.ranks.device.type, (self.ranks.count,))
        for unit in (*units, self.model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        self.description = f"{self.ranks.count} shards of each of {len(units)} blocks and the rest"

    def state_dict(self) -> dict[str, Tensor]:
        weights = {}
        for name, tensor in self.model.state_dict().items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.ranks.is_first:
                weights[name] = whole.cpu()
        return weights

    def bytes_of(self, tensor: Tensor) -> int:
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).nbytes
