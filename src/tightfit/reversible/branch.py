"""A branch of a coupling: it reads one hidden state, and its output is added to the other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tightfit.core.torch_private.tensors import version_of
from tightfit.reversible.arguments import Shared
from tightfit.reversible.grid import add_on_grid


class Branch(NamedTuple):
    name: str
    function: Callable[..., Tensor]
    target: int  # the place of the hidden state that its output is added to
    exact: bool

    def with_cast(self) -> Callable[..., Tensor]:
        """The function, behind a cast if it has 16-bit weights, which cannot read float32."""
        function = self.function
        weight = next(function.parameters(), None) if isinstance(function, nn.Module) else None
        if weight is not None and weight.dtype in (torch.bfloat16, torch.float16):
            return functools.partial(_call_as, weight.dtype, function)
        return function

    def update(self, hidden: Sequence[Tensor], call: Callable[[Tensor], Tensor]) -> Tensor:
        """The branch's output, checked. `call` runs the branch on its input."""
        source, shape = hidden[1 - self.target], hidden[self.target].shape
        version = 0 if torch.compiler.is_compiling() else version_of(source)
        # Through a view, so that the branch's gradients are summed before they join the others.
        update = call(source.view_as(source))
        if not torch.compiler.is_compiling() and version_of(source) != version:
            raise RuntimeError(
                f"branch {self.name} of a Coupling changed its input in place, so the Coupling "
                "has no inverse. Give the branch's first layer inplace=False."
            )
        if not isinstance(update, Tensor):
            kind = type(update).__name__
            raise TypeError(f"branch {self.name} of a Coupling must return a tensor, not {kind}")
        sizes = zip(reversed(update.shape), reversed(shape), strict=False)
        if update.dim() > len(shape) or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"branch {self.name} of a Coupling returned shape {tuple(update.shape)}, "
                f"for a hidden state of shape {tuple(shape)}"
            )
        return update

    def add(self, hidden: Sequence[Tensor], update: Tensor, sign: int = 1) -> list[Tensor]:
        hidden, x = list(hidden), hidden[self.target]
        total = add_on_grid(x, update, sign) if self.exact else torch.add(x, update, alpha=sign)
        hidden[self.target] = total
        return hidden

    def run(self, hidden: Sequence[Tensor], shared: Shared, sign: int = 1) -> list[Tensor]:
        update = self.update(hidden, lambda x: shared.call(self.with_cast(), x))
        return self.add(hidden, update, sign)


def _call_as(dtype: torch.dtype, function: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return function(x.to(dtype), *args, **kwargs)
