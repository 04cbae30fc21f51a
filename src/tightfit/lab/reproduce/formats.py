"""The `formats` table: what the kernels do at the edges of each small format."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

import tightfit
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.reproduce.workspace import Workspace

_LEAST_IN_DECIMALS = 2**-4  # a smaller value is shown as a power of two


class _Edges(NamedTuple):
    bias: int
    largest: float
    least_normal: float
    least_subnormal: float
    special_values: str


_PUBLISHED = {
    "e5m2": _Edges(15, 57_344, 2**-14, 2**-16, "infinity, NaN"),
    "e4m3": _Edges(7, 448, 2**-6, 2**-9, "NaN"),
    "e3m2": _Edges(3, 28, 0.25, 0.0625, "none"),
    "e2m3": _Edges(1, 7.5, 1, 0.125, "none"),
    "e2m1": _Edges(1, 6, 1, 0.5, "none"),
}


def _probe(format: str, device: torch.device) -> _Edges:
    """Reads a format's range off what `quantize` makes of every bfloat16, which is finer."""
    inputs = torch.arange(2**15, dtype=torch.int16).view(torch.bfloat16).float().to(device)
    values = tightfit.quantize(inputs[inputs.isfinite()], format).unique().cpu()
    # The spacing first doubles where the second binade of normal values begins.
    gaps = values.diff()
    second_binade = values[:-1][gaps > gaps[0]][0]
    least_normal = second_binade.item() / 2
    beyond = tightfit.quantize(values[-1:].to(device) * 4, format, overflow="nonfinite")
    specials = "infinity, NaN" if beyond.isinf() else "NaN"
    if len(values).bit_count() == 1:  # the finite values take up every code
        specials = "none"
    return _Edges(
        bias=1 - round(math.log2(least_normal)),
        largest=values[-1].item(),
        least_normal=least_normal,
        least_subnormal=values[1].item(),
        special_values=specials,
    )


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if 0 < value < _LEAST_IN_DECIMALS:
        return f"2^{math.log2(value):g}"
    return f"{value:,g}"


def formats(workspace: Workspace) -> list[Sheet]:
    rows = []
    for name, published in _PUBLISHED.items():
        rows.append([name, "probed", *map(_text, _probe(name, workspace.device))])
        rows.append(["", "published", *map(_text, published)])
    columns = ["Format", "", "Bias", "Largest", "Least normal", "Least subnormal", "Special values"]
    note = (
        "Published: Micikevicius et al. 2022 (arXiv 2209.05433) for FP8, and gfloat's tables of "
        "the OCP formats for FP6 and FP4. Probed: `quantize` of every positive bfloat16; and, "
        "where the finite values leave codes over, of a value beyond the largest."
    )
    return [Sheet(columns, rows, "Range and special values", [note], labels=2)]
