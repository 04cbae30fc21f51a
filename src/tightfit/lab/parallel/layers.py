"""Lays a model out as one list of layers, which can be cut into stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import set_stance

from tightfit.core.module_calls import observe
from tightfit.lab.errors import UsageError
from tightfit.lab.models.streams import TwoStreams
from tightfit.lab.parts.model import logits_in
from tightfit.replay.trial import leaving_no_trace


class _End(nn.Module):
    """What a model does before or after its blocks. It holds the modules that this calls."""

    def __init__(self, model: nn.Module, method: Callable[[Any], Any], x: Any):
        super().__init__()
        self._method = method
        called: list[nn.Module] = []
        with set_stance("force_eager"), observe(before=lambda module, _: called.append(module)):
            method(x)
        parts = {name: set(child.modules()) for name, child in model.named_children()}
        # In the order of the calls, which is that of the weights in a stored optimiser's state.
        for module in called:
            for name, child in model.named_children():
                if module in parts[name]:
                    self.add_module(name, child)

    def forward(self, x: Any) -> Any:
        return self._method(x)


class _OnPair(nn.Module):
    def __init__(self, block: nn.Module):
        super().__init__()
        self.block = block

    def forward(self, pair: Iterable[Tensor]) -> Any:
        return self.block(*pair)


def as_layers(model: Any, inputs: Tensor) -> nn.Sequential:
    """A Sequential of the model's own modules: its start, each of its blocks, and its end."""
    if type(model).forward is nn.Sequential.forward:
        assert isinstance(model, nn.Sequential)
        return model
    if not all(hasattr(model, name) for name in ("before_blocks", "blocks", "after_blocks")):
        raise UsageError(
            f"{type(model).__name__} cannot be cut into stages; make it an nn.Sequential, or give "
            "it before_blocks, blocks and after_blocks, or use parallel=ddp or fsdp"
        )
    layers = nn.Sequential()
    with leaving_no_trace(model), torch.no_grad():
        layers.start = _End(model, model.before_blocks, inputs.clone())
        for index, block in enumerate(model.blocks):
            takes_pair = isinstance(model.blocks, TwoStreams)
            layers.add_module(f"block{index}", _OnPair(block) if takes_pair else block)
        layers.end = _End(model, model.after_blocks, layers(inputs.clone()))
    _check_same(model, layers, inputs)
    return layers


def _check_same(model: nn.Module, layers: nn.Sequential, inputs: Tensor) -> None:
    held = set(map(id, (*layers.parameters(), *layers.buffers())))
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if id(tensor) not in held:
            raise UsageError(f"no stage would hold {name}; put it in a module that the model calls")
    logits = []
    for forward in model, layers:
        with leaving_no_trace(model), torch.no_grad():
            logits.append(logits_in(forward(inputs.clone())))
    if logits[0].shape != logits[1].shape or not torch.allclose(
        logits[0], logits[1], equal_nan=True
    ):
        raise UsageError(
            f"the forward of {type(model).__name__} differs from before_blocks, each of blocks "
            "and after_blocks, so it cannot be cut into stages"
        )
