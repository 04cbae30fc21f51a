"""A model with one batch, whose training step the benchmarks and the paper tables measure.

It needs nothing but torch, so the scripts that use it run without Hydra.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tightfit

Context = Callable[[], AbstractContextManager[object]]
Step = Callable[[], None]


@dataclass
class Workload:
    model: nn.Module
    loss: Callable[[], Tensor]
    blocks: Sequence[nn.Module] = ()  # those that one would checkpoint by hand
    fused_loss: Callable[[], Tensor] | None = None  # the same through `F.linear_cross_entropy`
    inputs: Tensor | None = None
    context: Context = nullcontext  # what each forward runs within, such as a plan

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters())

    def step(self, context: Context | None = None) -> None:
        """Forward, loss and backward. A `context` takes the place of the workload's own."""
        with (context or self.context)():
            loss = self.loss()
        loss.backward()

    def peak_bytes(self, step: Step | None = None) -> int:
        """The step peak, of which the weights' gradients are no part."""
        for weight in self.model.parameters():
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return tightfit.measure(step or self.step, self.device).peak_bytes

    def gradients(self, step: Step) -> Tensor:
        """Those that `step` gives the weights, as one vector on the host."""
        self.model.zero_grad()
        torch.manual_seed(1)
        step()
        found = (weight.grad for weight in self.model.parameters())
        return torch.cat([gradient.flatten().cpu() for gradient in found if gradient is not None])

    @contextmanager
    def checkpointed(
        self, checkpoint: Callable[..., object], count: int | None = None, **options: object
    ) -> Iterator[None]:
        """Within it, the first `count` blocks or all run through torch's or tightfit's function."""
        for block in self.blocks[:count]:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)
        try:
            yield
        finally:
            for block in self.blocks[:count]:
                del block.forward

    def least_budget(self) -> int:
        """As measured. The start of a plan's frontier is only a prediction on a device."""
        return tightfit.plan(self.loss, "min").budget_bytes


def with_random_labels(
    model: nn.Module, inputs: Tensor, classes: int, blocks: Sequence[nn.Module] = ()
) -> Workload:
    """Cross-entropy, with a label for each token of `inputs`, or for each of its images."""
    shape = inputs.shape[:1] if inputs.is_floating_point() else inputs.shape
    labels = torch.randint(classes, shape).flatten().to(inputs.device)

    def loss() -> Tensor:
        return F.cross_entropy(model(inputs).flatten(0, -2), labels)

    return Workload(model.to(inputs.device), loss, blocks, inputs=inputs)
