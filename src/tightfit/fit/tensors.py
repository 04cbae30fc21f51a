"""Finds the tensors that a model holds, their device and their bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from tightfit.optim.needs import local_part
from tightfit.storage.gauge import allocated

_DEEPEST = 3  # objects; the scales of a weight's scales are that far from it


def main_device(model: nn.Module) -> torch.device:
    """The accelerator that holds most of the weights, or else the CPU."""
    counts = Counter[torch.device]()
    for weight in model.parameters():
        size = 0 if nn.parameter.is_lazy(weight) else weight.numel()  # a lazy one has a device too
        counts[weight.device] += size
    counts.pop(torch.device("meta"), None)
    return max(counts, key=lambda d: (d.type != "cpu", counts[d]), default=torch.device("cpu"))


def tensors_held_by(model: nn.Module) -> list[Tensor]:
    """Its weights, buffers and other tensors, and the scales of quantised weights."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    held = [
        *model.parameters(),
        *model.buffers(),
        *(x for x in attributes if isinstance(x, Tensor)),
        *(x for weight in model.parameters() for x in _attributes_of(weight, _DEEPEST)),
    ]
    return [tensor for tensor in held if not nn.parameter.is_lazy(tensor)]


def _attributes_of(owner: object, depth: int) -> Iterator[Tensor]:
    if not depth:
        return
    for value in getattr(owner, "__dict__", {}).values():
        if isinstance(value, Tensor):
            yield value
        elif not isinstance(value, nn.Module):
            yield from _attributes_of(value, depth - 1)


def gradient_bytes(weights: Sequence[Tensor], device: torch.device) -> int:
    """Of a gradient for each of these."""
    shards = (local_part(weight) for weight in weights if weight.device == device)
    return sum(allocated(shard.numel() * shard.itemsize, device) for shard in shards)
