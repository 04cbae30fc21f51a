"""Steps a twin of an optimiser on made-up weights, to learn what state and scratch it takes."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tightfit.core.torch_private.optimizers import optimizer_like, step_without_hooks

# Each element's update depends on no other's, and their state is scalars and one value per element.
_ELEMENTWISE = {
    getattr(torch.optim, name)
    for name in "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
}
_SCALERS_ATTRIBUTES = "grad_scale", "found_inf"  # which GradScaler sets on a fused optimiser


def is_elementwise(optimizer: Optimizer) -> bool:
    """A subclass is not, since it may do anything in its `step`."""
    return type(optimizer) in _ELEMENTWISE and not optimizer.defaults.get("differentiable")


def is_per_element(value: object) -> bool:
    """Of an elementwise optimiser's state."""
    return isinstance(value, Tensor) and value.dim() > 0


class SampleWeights:
    """Weights of these shapes, with gradients, that are otherwise like `weight` of `group`."""

    def __init__(
        self,
        optimizer: Optimizer,
        group: dict[str, Any],
        weight: Tensor,
        shapes: Sequence[Sequence[int]],
        is_transposed: bool = False,
        gradient: float = 1.0,
    ):
        ones = [torch.ones(tuple(s), dtype=weight.dtype, device=weight.device) for s in shapes]
        self.weights = [(each.mT if is_transposed else each).requires_grad_() for each in ones]
        for each in self.weights:
            each.grad = torch.full_like(each, gradient)
        # Adagrad makes its state as it is built, and not in its first step.
        known = optimizer.state.get(weight, {}) if type(optimizer) is torch.optim.Adagrad else {}
        state = {
            each: {k: torch.ones_like(each) if v.dim() else v.clone() for k, v in known.items()}
            for each in self.weights
        }
        options = {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        self._twin = optimizer_like(optimizer, [{**options, "params": self.weights}], state)
        for name, value in list(vars(self._twin).items()):
            if name in _SCALERS_ATTRIBUTES:
                delattr(self._twin, name)
            elif name not in ("param_groups", "state") and type(value) in (list, dict, set):
                vars(self._twin)[name] = copy.copy(value)

    def step(self) -> None:
        with torch.no_grad():
            step_without_hooks(self._twin)

    @property
    def state(self) -> dict[str, Any]:
        """Of the first weight."""
        return self._twin.state[self.weights[0]]  # type: ignore[no-any-return]
