"""`diagnose`: what rounding does at each point of an emulated model."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.optimizers import is_contiguous_cpu_memory
from tightfit.core.views import is_paged
from tightfit.formats.format import ComputedFormat
from tightfit.formats.kernels.cpu.error_sums import error_sums
from tightfit.formats.kernels.reference import scale_of_each
from tightfit.formats.layout import Blocks, Scaling, flat, working_dtype
from tightfit.formats.rounder import Rounder
from tightfit.formats.tables import Table
from tightfit.recompute.region import is_recomputing
from tightfit.wrapping import wrapper_of

OPERANDS = ("input", "weight", "bias", "output")
_POINTS = [
    *OPERANDS,
    *(f"{operand} gradient" for operand in OPERANDS),
    *("weight, for the input's gradient", "output gradient, for the weight's"),
    *("input, for the weight's gradient", "attention operand", "attention gradient"),
    *("sum", "sum gradient"),
]
_OVERFLOWED = 2  # its place among a point's sums
_SLACK = 1 + 2.0**-20  # a block's maximum over a float scale may land just above the limit

Listener = Callable[[nn.Module, str, Tensor, Tensor, Rounder], None]


class Row(NamedTuple):
    layer: str
    point: str
    format: str
    overflow: float
    underflow: float
    error: float


class Diagnostics:
    """What `diagnose` has collected. Printing it gives `rows` as a table, and then `unrounded`.

    Each row has these fields:

    - `layer`, `point`, `format`: where the rounding was, such as "weight gradient", and to what.
    - `overflow`: the share of elements that were NaN, or beyond the format's range at their scale.
      It is NaN, and printed blank, for a function or module of your own that has no `values`.
    - `underflow`: the share of nonzero elements that became zero.
    - `error`: the 2-norm of the rounding error, over that of the tensor.

    Example:
        >>> import torch, tightfit
        >>> layer = tightfit.emulate(torch.nn.Linear(2, 1), "e4m3")
        >>> with tightfit.diagnose(layer) as found:
        ...     _ = layer(torch.tensor([1.0, 1e-9]))
        >>> found.rows[0].point, found.rows[0].underflow
        ('input', 0.5)
    """

    def __init__(self, names: dict[nn.Module, str]):
        self._names = names
        self._sums: dict[tuple[nn.Module, str], tuple[str, Any]] = {}
        self._skipped: dict[tuple[nn.Module, str], None] = {}
        self._multiplying: dict[nn.Module, bool] = {}
        self._listeners: list[Listener] = []

    @property
    def rows(self) -> list[Row]:
        """One row for each layer and rounding point that ran, in the order of the modules."""
        rows = []
        for module, point in itertools.product(self._names, _POINTS):
            if (module, point) in self._sums:
                format, sums = self._sums[module, point]
                count, nonzero, overflowed, vanished, error, size = sums.tolist()
                row = Row(
                    layer=self._names[module],
                    point=point,
                    format=format,
                    overflow=overflowed / count,
                    underflow=vanished / max(nonzero, 1),
                    error=(error / (size or 1)) ** 0.5,
                )
                rows.append(row)
        return rows

    @property
    def unrounded(self) -> list[str]:
        """Each product that ran without rounding, and each layer with weights that has no row."""
        seen = {module for module, _ in (*self._sums, *self._skipped)}
        return [f"{self._names[module]}: {how}" for module, how in self._skipped] + [
            name
            for module, name in self._names.items()
            if module not in seen
            and list(module.parameters(recurse=False))
            and "parametrizations." not in name  # these are rounded as their layer's weight
        ]

    def __str__(self) -> str:
        lines: list[tuple[str, ...]] = [Row._fields]
        lines += [(*row[:3], *map(_as_percent, row[3:])) for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        layout = "  ".join(f"{{:{side}{w}}}" for side, w in zip("<<<>>>", widths, strict=True))
        table = "\n".join(layout.format(*line) for line in lines)
        unrounded = "".join(f"\n  {each}" for each in self.unrounded)
        return f"{table}\nNot rounded:{unrounded}" if unrounded else table

    def _add(
        self, module: nn.Module, point: str, x: Tensor, rounded: Tensor, rounder: Rounder
    ) -> None:
        if x.numel() == 0:
            return
        with no_function_modes(), no_dispatch_modes(), torch.no_grad():
            for listener in self._listeners:
                listener(module, point, x, rounded, rounder)
            x, rounded = (flat(tensor).to(working_dtype(x.dtype)) for tensor in (x, rounded))
            # The kernel reads only plain memory, and the other way sums in another order.
            x, rounded = (each.clone() if is_paged(each) else each for each in (x, rounded))
            scales, blocks = rounder.scales, rounder.blocks
            scaled = x if scales is None else x / scale_of_each(Scaling(scales, Blocks(*blocks)))
            element = rounder.format.element
            least, most = -element.largest_in(x.dtype, negative=True), element.largest_in(x.dtype)
            add_up = error_sums if _fit_the_kernel(x, rounded, scaled) else _error_sums
            sums = np.array([x.numel(), *add_up(x, rounded, scaled, least * _SLACK, most * _SLACK)])
        if isinstance(rounder.format, ComputedFormat) and not isinstance(element, Table):
            sums[_OVERFLOWED] = math.nan  # only the user's code knows its range
        _, earlier = self._sums.get((module, point), ("", 0))
        self._sums[module, point] = rounder.format.name, sums + earlier


def _error_sums(
    x: Tensor, rounded: Tensor, scaled: Tensor, least: float, most: float
) -> list[float]:
    """How many are nonzero, beyond the range and lost; the squared error, and the squared size."""
    beyond = (scaled > most) | (scaled < least) | x.isnan()
    counts = [mask.sum() for mask in (x != 0, beyond, (rounded == 0) & (x != 0))]
    # On the host and in float64, where the square of a tiny gradient does not vanish.
    finite = x.isfinite() & rounded.isfinite()
    squares = [t[finite].cpu().double().square().sum() for t in (rounded - x, x)]
    return [*map(float, (*counts, *squares))]


def _fit_the_kernel(x: Tensor, *others: Tensor) -> bool:
    return all(
        is_contiguous_cpu_memory(each, x.dtype) and each.shape == x.shape and each.data_ptr()
        for each in (x, *others)
    )


def _as_percent(share: float) -> str:
    return "" if math.isnan(share) else f"{share:.2%}"


_active: dict[nn.Module, Diagnostics] = {}


@contextmanager
def diagnose(model: nn.Module) -> Iterator[Diagnostics]:
    """Collects overflow, underflow and rounding error for the steps that run within.

    Results do not change, but those steps are slower. Nothing is collected outside the context.

    Args:
        model: A model, or a part of one, that `emulate` has been applied to.

    Example:
        >>> import torch, tightfit
        >>> layer = tightfit.emulate(torch.nn.Linear(2, 1), "e4m3")
        >>> with tightfit.diagnose(layer) as found:
        ...     layer(torch.tensor([1.0, 1000.0])).backward()
        >>> found.rows[0].point, found.rows[0].overflow
        ('input', 0.5)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"diagnose takes an nn.Module, not {type(model).__name__}")
    names = {
        module: name or type(module).__name__
        for name, module in model.named_modules()
        if wrapper_of(module, "emulate") is not None
    }
    if not names:
        raise ValueError("diagnose needs an emulated model; call tightfit.emulate first")
    before, found = dict(_active), Diagnostics(names)
    try:
        _active.update(dict.fromkeys(names, found))
        yield found
    finally:
        _active.clear()
        _active.update(before)


def is_diagnosed(module: nn.Module) -> bool:
    return module in _active


def observer_for(
    module: nn.Module, point: str, is_in_backward: bool
) -> Callable[[Tensor, Tensor, Rounder], None] | None:
    if not _active or module not in _active or (is_recomputing() and not is_in_backward):
        return None
    return functools.partial(_active[module]._add, module, point)


def listen(found: Diagnostics, listener: Listener) -> None:
    """`listener` hears each rounding as it runs: module, point, tensor, result and `Rounder`."""
    found._listeners.append(listener)


def forget_rows_of(module: nn.Module) -> None:
    """For a forward that is thrown away."""
    if (found := _active.get(module)) is not None:
        found._sums = {key: sums for key, sums in found._sums.items() if key[0] is not module}


def note_product(module: nn.Module, is_rounded: bool) -> None:
    if module in _active:
        layers = _active[module]._multiplying
        layers[module] = is_rounded and layers.get(module, True)


def layers_with_products(found: Diagnostics) -> dict[nn.Module, bool]:
    """Each layer that multiplied by its weight, and whether `emulate` could round all of that."""
    return found._multiplying


def note_unrounded(module: nn.Module, how: str) -> None:
    if module in _active:
        _active[module]._skipped[module, how] = None
