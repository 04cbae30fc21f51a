"""A few numbers from a first forward, which tell whether a replay on rebuilt inputs is near enough.

Two things must hold for its gradients to be the plain ones. The inputs must be close to the true
ones, which a `Sketch` shows. And no value may have crossed a kink, however small the step: a ReLU
that flips changes its gradient from 1 to 0. `Sides` shows that.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.views import is_plain, is_weight
from tightfit.replay import watch
from tightfit.replay.fingerprint import Fingerprint, fingerprint

_COLUMNS = 61
_GOLDEN_ANGLE = 2.399963  # its multiples have no period that a tensor's rows could share

# Where each function's derivative jumps, besides at 0 and at the numbers that it is given.
_KINKS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("relu", "leaky_relu", "prelu", "rrelu", "elu", "selu", "threshold"), ()),
    **dict.fromkeys(("abs", "absolute", "clamp", "clamp_min", "clamp_max", "clip"), ()),
    **dict.fromkeys(("max", "min", "maximum", "minimum"), ()),
    **dict.fromkeys(("hardswish", "hardsigmoid"), (-3, 3)),
    **dict.fromkeys(("hardshrink", "softshrink"), (-0.5, 0.5)),
    "hardtanh": (-1, 1),
    "relu6": (6,),
}


def _projected(tensor: Tensor) -> Tensor:
    with no_function_modes(), no_dispatch_modes():
        x = tensor.detach()
        x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        x = x.to(torch.promote_types(x.dtype, torch.float32)).flatten().nan_to_num(0, 0, 0)
        rows = len(x) // _COLUMNS
        weights = torch.arange(rows, device=x.device).mul(_GOLDEN_ANGLE).cos()
        table, rest = x[: rows * _COLUMNS].view(rows, _COLUMNS), x[rows * _COLUMNS :]
        return torch.cat([table.mul_(weights[:, None]).sum(0), rest])


class Sketch:
    """Weighted sums over all of a tensor's elements. They move about as far as the tensor does."""

    def __init__(self, tensor: Tensor):
        self._sums = _projected(tensor)

    def distance_to(self, tensor: Tensor) -> float:
        """Relative to the first tensor's size. It waits for an accelerator."""
        found = _projected(tensor)
        if found.shape != self._sums.shape:
            return torch.inf
        with no_function_modes(), no_dispatch_modes():
            then, now = torch.stack([self._sums, found]).cpu().double()
            miss = torch.where(now == then, 0, now - then).norm()
            return float((miss / then.norm()).nan_to_num(torch.inf)) if miss.any() else 0.0


class Sides(NamedTuple):
    """What must be the same in a saved tensor: its side of each kink, or for None every bit."""

    kinks: tuple[float, ...] | None

    @classmethod
    def for_saved(cls, tensor: Tensor) -> Sides:
        """Call this while the first forward saves `tensor`."""
        if is_weight(tensor) or not is_plain(tensor) or tensor.is_complex():
            return cls(())
        if not tensor.is_floating_point():  # a mask or an index records a choice
            return cls(None)
        if (call := watch.running.call) is None:  # a custom Function, or compiled code
            return cls((0,))
        function, args, kwargs = call
        kinks = _KINKS.get(getattr(function, "__name__", "").strip("_"))
        if kinks is None:
            return cls(())
        given = [x for x in (*args, *(kwargs or {}).values()) if type(x) in (int, float)]
        return cls(tuple({0, *kinks, *given}))

    def of(self, tensor: Tensor) -> list[Fingerprint]:
        if self.kinks is None:
            return [fingerprint(tensor, whole=True)]
        with no_dispatch_modes():
            return [fingerprint((tensor > kink).contiguous(), whole=True) for kink in self.kinks]
