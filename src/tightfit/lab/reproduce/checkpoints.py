"""The `sublinear` and `revolve` tables: what checkpointing costs as depth grows."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from torch import Tensor

import tightfit
from tightfit.lab.comparison import Comparison
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.style import MARKERS, save_figure
from tightfit.lab.report.tables import NOT_RUN
from tightfit.lab.reproduce.workload import MIB, workload_of
from tightfit.lab.reproduce.workspace import Workspace

_STRATEGIES = ("none", "sequential", "binomial", "auto")
_REVOLVE_CASES = ((10, 3), (50, 5), (100, 10), (1000, 10), (1000, 50))
_DEEP = 200  # layers, from which a step is slow enough to be timed less often
_ByDepth = dict[int, dict[str, float]]


def sublinear(workspace: Workspace) -> list[Sheet]:
    deep = [20, 56, 110, 218, 506, 1004]
    depths = workspace.by_scale(smoke=[8, 14], cpu=deep, paper=deep)
    batch_size = workspace.by_scale(smoke=2, cpu=16, paper=128)

    def measure(depth: int, strategy: str) -> dict[str, float]:
        plain = workload_of(workspace, f"model.depth={depth}", batch_size)
        if strategy == "none":
            return {"peak": plain.peak_bytes(), "time": 1}
        saving = workload_of(workspace, f"model.depth={depth} ckpt={strategy}", batch_size)
        pairs = 11 if depth < _DEEP else 5
        if workspace.is_smoke:
            pairs = 1
        cost = Comparison(plain, pairs).cost(saving.step)
        return {"peak": cost.peak_bytes, "time": cost.time_ratio}

    found: dict[str, _ByDepth] = {strategy: {} for strategy in _STRATEGIES}
    for depth in depths:
        for strategy in _STRATEGIES:
            if workspace.is_smoke and strategy == "auto" and depth > depths[0]:
                continue  # a plan takes seconds
            found[strategy][depth] = workspace.measured(
                f"depth {depth}, {strategy}", functools.partial(measure, depth, strategy)
            )
    save_figure(functools.partial(_draw_depths, found), workspace.folder / "sublinear")

    def text(strategy: str, depth: int) -> str:
        if (cell := found[strategy].get(depth)) is None:
            return NOT_RUN
        peak = f"{cell['peak'] / MIB:,.1f} MiB"
        return peak if strategy == "none" else f"{peak}, {cell['time']:.2f}x"

    def share(cells: _ByDepth) -> str:
        deepest = depths[-1]
        if deepest not in cells:
            return NOT_RUN
        return f"{cells[deepest]['peak'] / found['none'][deepest]['peak']:.1%}"

    rows = [[f"{depth:,}", *(text(each, depth) for each in _STRATEGIES)] for depth in depths]
    rows += [
        ["Fitted exponent", *map(_exponent, found.values())],
        ["Chen et al.: exponent", "1", "0.5", "", ""],
        [f"Share of none at {depths[-1]:,}", *map(share, found.values())],
        ["Chen et al.: at 1,000", "48 GB", f"7 GB ({7 / 48:.1%}), 1.30x", "", ""],
    ]
    note = (
        "Published: Chen et al. 2016 (arXiv 1604.06174). The setting differs: ours is the CIFAR "
        f"ResNet on {batch_size} images of 32 by 32 pixels, and the step peak leaves out weights "
        "and their gradients. Times are relative to `none`, and `auto` has its least budget. The "
        "exponent is the slope of log peak against log depth, over all rows."
    )
    return [Sheet(["Depth", *_STRATEGIES], rows, "Step peak and time against depth", [note])]


def _exponent(cells: _ByDepth) -> str:
    if len(cells) < 2:
        return NOT_RUN
    peaks = [cell["peak"] for cell in cells.values()]
    slope, _ = np.polyfit(np.log(list(cells)), np.log(peaks), deg=1)
    return f"{slope:.2f}"


def _draw_depths(found: dict[str, _ByDepth], figure: Figure) -> None:
    figure.set_size_inches(7, 2.9)
    memory, time = figure.subplots(1, 2)
    for (strategy, cells), marker in zip(found.items(), MARKERS, strict=False):
        peaks = [cell["peak"] / MIB for cell in cells.values()]
        memory.loglog(list(cells), peaks, marker=marker, label=strategy)
        time.semilogx(list(cells), [cell["time"] for cell in cells.values()], marker=marker)
    for axes in (memory, time):
        axes.set_xticks(list(found["none"]), map(str, found["none"]))
        axes.set_xticks([], minor=True)
        axes.set_xlabel("Depth")
    memory.yaxis.set_major_formatter("{x:g}")
    memory.yaxis.set_minor_formatter(NullFormatter())
    memory.set_ylabel("Step peak (MiB)")
    time.set(ylabel="Time, relative to none", ylim=(0, None))
    memory.legend()


def revolve(workspace: Workspace) -> list[Sheet]:
    rows = []
    for steps, snapshots in workspace.shortened(_REVOLVE_CASES, smoke=2):
        found = workspace.measured(
            f"{steps} steps, {snapshots} snapshots",
            functools.partial(_count_calls, steps, snapshots, workspace.device),
        )
        repeats = next(r for r in range(steps) if math.comb(snapshots + r, snapshots) >= steps)
        closed_form = repeats * steps - math.comb(snapshots + repeats, snapshots + 1)
        counts = steps, snapshots, found["calls"] - steps, closed_form
        backward = 2 * steps  # in forward calls
        work = (found["calls"] + backward) / (steps + backward)
        rows.append([*(f"{n:,}" for n in counts), f"{found['share']:.1%}", f"{work:.2f}x"])
    columns = ["Steps n", "Snapshots s", "Counted", "Closed form", "Step peak", "Work"]
    note = (
        "Forward calls of `checkpoint_binomial`, beyond the n that record. Closed form: Griewank "
        "and Walther 2000, r·n - C(s+r, s+1) for the least r with C(s+r, s) >= n. Step peak and "
        "work are relative to the plain chain, and work takes a backward for two forwards. "
        "Gruslys et al. 2016 report, at length 1,000, 5% of the memory for 1.33x the time."
    )
    return [Sheet(columns, rows, "Forward calls of binomial checkpointing", [note], labels=0)]


def _count_calls(steps: int, snapshots: int, device: torch.device) -> dict[str, Any]:
    calls = 0
    x = torch.randn(2**16, device=device, requires_grad=True)
    x.grad = torch.zeros_like(x)

    def block(x: Tensor) -> Tensor:
        nonlocal calls
        calls += 1
        return x.sin()

    def saving() -> None:
        tightfit.checkpoint_binomial([block] * steps, snapshots, x).sum().backward()

    def plain() -> None:
        functools.reduce(lambda y, _: y.sin(), range(steps), x).sum().backward()

    peak = tightfit.measure(saving, device).peak_bytes
    plain_peak = tightfit.measure(plain, device).peak_bytes
    return {"calls": calls, "share": peak / plain_peak}
