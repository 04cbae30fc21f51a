"""`parallel=fsdp`: ranks share out the weights too, and gather one block's at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import empty as empty_dtensor

from tightfit.lab.data.batches import Batch
from tightfit.lab.errors import UsageError
from tightfit.lab.parallel.engine import Gathered
from tightfit.lab.parallel.replicas import DataParallel
from tightfit.recompute.blocks import ModelBlocks
from tightfit.replay.trial import leaving_no_trace


def _uses_of_weights(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def _as_uncompiled(name: str) -> str:
    """Torch's distributed calls leave this out of a compiled module's names, and a snapshot not."""
    return name.replace("_orig_mod.", "")


class _StandIn(torch.optim.Optimizer):
    """Takes an optimiser's sharded tensors through torch's distributed calls, in its place.

    Given the optimiser itself, those calls step it if it has no state yet, drop the state of frozen
    weights, keep only the first rank's packed state, and refuse what is not a weight's plain data.
    """

    def __init__(self, tensors: Mapping[str, Tensor]):
        self.model = nn.ParameterDict({"only": nn.Parameter(torch.empty(0))})
        super().__init__(self.model.parameters(), defaults={})
        self.tensors = self.state[self.model["only"]] = dict(tensors)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.tensors.update(state_dict["state"]["only"])  # torch's own would cast them


class Shards(DataParallel):
    shares_out_optimizer = True

    def spread(self, sample: Batch) -> None:
        if self.precision.optimizer_formats:
            raise UsageError(
                "parallel=fsdp cannot round or pack its shards; leave precision.master_weights "
                "and precision.state_format as they are, or use parallel=ddp"
            )
        for name, weight in self.model.named_parameters():
            if not weight.dim():
                raise UsageError(f"parallel=fsdp cannot shard {name}; give it the shape (1,)")
        with leaving_no_trace(self.model), torch.no_grad():
            blocks = ModelBlocks(self.model, lambda: self.objective(*sample))
        # A block whose weights are also used elsewhere is gathered with the rest of the model.
        uses = _uses_of_weights(self.model)
        units = [
            block[0]
            for block in blocks
            if len(block) == 1 and _uses_of_weights(block[0]).items() <= uses.items()
        ]
        self._mesh = init_device_mesh(self.ranks.device.type, (self.ranks.count,))
        for unit in (*units, self.model):
            fully_shard(unit, mesh=self._mesh, reshard_after_forward=True)
        self.description = f"{self.ranks.count} shards of each of {len(units)} blocks and the rest"

    def state_dict(self) -> dict[str, Any]:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole = get_model_state_dict(self.model, options=options)
        if not self.ranks.is_first:
            return {}
        return {name: whole[_as_uncompiled(name)] for name in self.model.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        whole = {_as_uncompiled(name): value for name, value in state.items()}
        set_model_state_dict(self.model, whole, options=StateDictOptions(full_state_dict=True))

    def gather_state(self, tensors: Mapping[str, Any]) -> Gathered:
        # With `cpu_offload`, the device holds one whole tensor at a time, as for the weights.
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        stand_in = _StandIn(tensors)
        gathered: Any = get_optimizer_state_dict(stand_in.model, stand_in, options=options)
        if not self.ranks.is_first:
            return {}
        return {
            name: {"whole": whole, "split_along": getattr(tensors[name].placements[0], "dim", None)}
            for name, whole in gathered["state"]["only"].items()
        }

    def shard_state(self, gathered: Gathered) -> dict[str, Tensor]:
        if not gathered:
            return {}
        # Torch lays each tensor out as the one that it replaces, which needs no elements for that.
        layouts = {}
        for name, entry in gathered.items():
            placement = Replicate() if entry["split_along"] is None else Shard(entry["split_along"])
            shape = [0] * entry["whole"].dim()
            layouts[name] = empty_dtensor(shape, device_mesh=self._mesh, placements=[placement])
        stand_in = _StandIn(layouts)
        whole: Any = {
            "state": {"only": {name: entry["whole"] for name, entry in gathered.items()}},
            "param_groups": [{"params": ["only"]}],
        }
        options = StateDictOptions(full_state_dict=True)
        set_optimizer_state_dict(stand_in.model, stand_in, whole, options=options)
        return stand_in.tensors

    def _gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        norm = super()._gradient_norm(gradients)
        return norm.redistribute(placements=[Replicate()]) if isinstance(norm, DTensor) else norm

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor
