"""`Coupling`: the additive block of Gomez et al. 2017, with additions that can be undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.recompute.region import is_recomputing
from tightfit.replay.readings import read
from tightfit.reversible.arguments import Shared
from tightfit.reversible.assertions import can_read_values, require
from tightfit.reversible.branch import Branch
from tightfit.reversible.chain import Chain, chain_for
from tightfit.reversible.grid import (
    is_in_range,
    refuse_coarse_rounding,
    require_fine_rounding,
    rounding_losses,
    to_grid,
)
from tightfit.reversible.grid_loop import exact_range


def _beyond_range(dtype: torch.dtype) -> str:
    return (
        f"a hidden state is beyond the exact range of ±{exact_range(dtype):g}, so the inputs "
        "cannot be had back. Scale the hidden states down, use float64, or pass exact=False for an "
        "inverse that is right to within rounding."
    )


def _check_rounding(given: list[Tensor], hidden: list[Tensor], chain: Chain | None) -> None:
    if not can_read_values():
        for x, on_grid in zip(given, hidden, strict=True):
            require_fine_rounding(x, on_grid)
    elif not is_recomputing() and (losses := rounding_losses(given, hidden)):
        if chain is None:
            refuse_coarse_rounding(read(losses))
        else:
            chain.check_rounding(losses)


def _check_range(x: Tensor) -> None:
    if not can_read_values():
        require((x.detach().abs() < exact_range(x.dtype)).all(), _beyond_range(x.dtype))
    elif not (is_recomputing() or is_in_range(x)):
        raise ValueError(_beyond_range(x.dtype))


class Coupling(nn.Module):
    """The invertible block `y1 = x1 + f(x2)`, then `y2 = x2 + g(y1)`.

    Further arguments of a call go to the branches whose `forward` has a place for them. By itself
    a Coupling stores activations as any module does; `ReversibleSequential` rebuilds them.

    Args:
        f: The first branch: a module or a function.
        g: The second branch.
        exact: Round the inputs and each branch's output to multiples of 2^-14, with
            straight-through gradients, so that subtraction gives the inputs back bit for bit.
            The outputs are then float32 or wider, as they always are under autocast. Inputs so
            small that rounding changes them by 1% are an error.

    Example:
        >>> import torch, tightfit
        >>> coupling = tightfit.Coupling(torch.nn.Linear(2, 2), torch.tanh)
        >>> y1, y2 = coupling(torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0]))
        >>> [x.tolist() for x in coupling.inverse(y1, y2)]
        [[1.0, 2.0], [3.0, 4.0]]
    """

    def __init__(self, f: Callable[..., Tensor], g: Callable[..., Tensor], exact: bool = True):
        super().__init__()
        for name, branch in (("f", f), ("g", g)):
            if not callable(branch):
                raise TypeError(f"Coupling takes a module or function as {name}, not {branch!r}")
        if exact not in (True, False):
            raise TypeError(f"Coupling takes two branches, then exact=True or False, not {exact!r}")
        self.f, self.g, self.exact = f, g, bool(exact)

    def extra_repr(self) -> str:
        return f"exact={self.exact}"

    def forward(self, x1: Tensor, x2: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        chain, hidden = chain_for(self), [self._prepared(x1), self._prepared(x2)]
        if chain is not None:
            chain.convert([x1, x2], hidden)
        if self.exact:
            _check_rounding([x1, x2], hidden, chain)
        run = Branch.run if chain is None else chain.run_branch
        for branch, shared in self._branches(Shared(args, kwargs)):
            hidden = run(branch, hidden, shared)
        return hidden[0], hidden[1]

    def inverse(self, y1: Tensor, y2: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The inputs, as rounded to the grid, provided that the branches repeat their outputs."""
        hidden = [self._prepared(y1), self._prepared(y2)]
        if self.exact:
            for y in hidden:
                _check_range(y)
        for branch, shared in reversed(self._branches(Shared(args, kwargs))):
            hidden = branch.run(hidden, shared, sign=-1)
        return hidden[0], hidden[1]

    def _prepared(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"a Coupling takes two floating-point tensors, not {kind}")
        if x.layout is not torch.strided:
            raise TypeError(f"a Coupling takes two dense tensors, not {x.layout}")
        if self.exact:
            return to_grid(x)
        return x.float() if x.itemsize < 4 and torch.is_autocast_enabled(x.device.type) else x

    def _branches(self, shared: Shared) -> list[tuple[Branch, Shared]]:
        branches = Branch("f", self.f, 0, self.exact), Branch("g", self.g, 1, self.exact)
        taken = [shared.taken_by(branch.function, 1) for branch in branches]
        shared.check_used(taken, "branch of this Coupling")
        return list(zip(branches, taken, strict=True))
