"""The `fp4_error` table: NVFP4's error on Gaussian data, beside Quartet II's."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

import tightfit
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.tables import ABSENT
from tightfit.lab.reproduce.workspace import Workspace

_HEADROOM = 17 / 16  # rounding to E4M3 lowers a scale by this factor at most
_WITH_HEADROOM = "nvfp4_with_headroom"
_CASES = {
    ("nearest", "NVFP4's"): ("nvfp4", "9.0"),
    ("stochastic", "NVFP4's"): ("nvfp4", ABSENT),
    ("stochastic", "17/16 of it"): (_WITH_HEADROOM, "23.5"),
}


def _with_headroom(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(1) * (_HEADROOM / 6)


def fp4_error(workspace: Workspace) -> list[Sheet]:
    tightfit.register_format(_WITH_HEADROOM, like="nvfp4", scale=_with_headroom)
    side = workspace.by_scale(smoke=512, cpu=4096, paper=4096)

    def measure(format: str, rounding: str) -> list[float]:
        x = torch.randn(side, side, device=workspace.device)
        error = tightfit.quantize(x, format, rounding) - x
        return [error.square().mean().item(), (error * x).mean().item()]

    rows = []
    for (rounding, scale), (format, published) in _CASES.items():
        case = functools.partial(measure, format, rounding)
        error, bias = workspace.measured(f"{format}, {rounding}", case)
        rows.append([rounding, scale, f"{1000 * error:.1f}", published, f"{bias:+.2%}"])
    columns = ["Rounding", "Scale", "Squared error (1e-3)", "Published", "Bias"]
    note = (
        "Published: Panferov et al. 2026 (arXiv 2601.22813), Table 1, through a secondary source. "
        "Their code raises the scale of a stochastic rounding by 17/16, so that no element "
        f"saturates. The data is {side * side:,} draws from N(0, 1), in blocks of 16. Bias is the "
        "slope of the error against the data."
    )
    return [Sheet(columns, rows, "NVFP4's mean squared error", [note], labels=2)]
