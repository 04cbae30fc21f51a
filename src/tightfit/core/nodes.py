"""Adds a node to the autograd graph, for tensors that have been computed already."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tightfit.core.identity import Identity
from tightfit.core.torch_private.modes import no_function_modes

Backward = Callable[..., Sequence[Tensor | None] | None]


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], backward: Backward, *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.pass_back = backward
        # Detached and not viewed, since a Function's views may not be changed in place.
        with no_function_modes():
            return tuple(Identity(output).give_to(output.detach()) for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = None, None, *(ctx.pass_back(*gradients) or ())
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def attach(inputs: Sequence[Tensor], outputs: list[Tensor], backward: Backward) -> list[Tensor]:
    """Returns `outputs` as the results of one new node, which has an edge to each of `inputs`.

    The results keep the classes and the Python attributes of `outputs`.

    `backward` takes a gradient or None for each output. It returns the gradients of the first
    inputs, and the others get none. The node keeps it alive, so it must not hold an output.
    """
    return list(_Attached.apply(outputs, backward, *inputs))
