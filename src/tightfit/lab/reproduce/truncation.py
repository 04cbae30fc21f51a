"""The `truncation` table: accuracy over a grid of exponent and mantissa widths."""

from __future__ import annotations

import functools
import itertools
import math

from matplotlib.figure import Figure

from tightfit.lab.report.heatmap import HeatMap, Panel, Side
from tightfit.lab.report.runs import Group
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.style import save_figure
from tightfit.lab.report.tables import ACCURACY, cell
from tightfit.lab.reproduce.workspace import Workspace, describe

_PANELS = list(itertools.product(("true", "false"), ("nearest", "truncate")))
_COLOUR_SCALE = 10, 95  # percent, from chance
_FP32 = "precision=fp32"


def truncation(workspace: Workspace) -> list[Sheet]:
    exponents, mantissas, rates = workspace.by_scale(
        smoke=([5], [2], [0.1]),
        cpu=([3, 5], [2, 4, 7], [0.03, 0.1, 0.3]),
        paper=([2, 3, 4, 5, 6, 8], [1, 2, 3, 4, 5, 7, 10, 15], [0.01, 0.03, 0.1, 0.3]),
    )
    setting = "experiment=truncation " + workspace.by_scale(
        smoke="data=fashion_sample train.max_steps=1", cpu="", paper="train.max_steps=null"
    )
    seeds = workspace.by_scale(smoke=1, cpu=2, paper=3)
    cells: dict[tuple[Panel, str, str], str] = {}  # the overrides of each
    for panel, exponent, mantissa in itertools.product(_PANELS, exponents, mantissas):
        master, rounding = panel
        cells[panel, str(exponent), str(mantissa)] = (
            f"precision.format=e{exponent}m{mantissa}ieee precision.rounding={rounding} "
            f"precision.master_weights={master}"
        )
    best = _best_rates(workspace, setting, [_FP32, *cells.values()], rates)
    at_best_rate = {variant: f"{variant} optim.lr={rate}" for variant, rate in best.items()}
    grid = workspace.trained(setting, at_best_rate, seeds)

    rows = Side("Exponent bits", [*map(str, exponents)])
    columns = Side("Mantissa bits", [*map(str, mantissas)])
    groups = {place: grid[variant] for place, variant in cells.items()}
    heat_map = HeatMap(ACCURACY, rows, columns, ["Master weights", "Rounding"], groups)
    draw = functools.partial(_draw, heat_map, ACCURACY.of(grid[_FP32])[0])
    save_figure(draw, workspace.folder / "truncation")

    sheet = heat_map.as_sheet("m = {}")
    with_rates = []
    for row in sheet.rows:
        master, rounding, bits = row[:3]
        variants = [cells[(master, rounding), bits, column] for column in columns.values]
        with_rates.append([*row, ", ".join(str(best[variant]) for variant in variants)])
    notes = [
        f"Each cell has its best of the learning rates {', '.join(map(str, rates))}, as found with "
        f"the first seed. The fp32 baseline reaches {cell(grid[_FP32], ACCURACY)}%, at "
        f"{best[_FP32]}. No paper has this grid. Every point is rounded to an IEEE-style format, "
        "under a dynamic loss scale.",
        describe(f"{setting} precision.format=eXmYieee optim.lr=RATE", seeds),
    ]
    title = "Accuracy (%) against the format's widths"
    return [Sheet([*sheet.columns, "Rates"], with_rates, title, notes, labels=sheet.labels)]


def _best_rates(
    workspace: Workspace, setting: str, variants: list[str], rates: list[float]
) -> dict[str, float]:
    """A narrow format may need another rate, and one rate for all would blame the format."""
    pairs = itertools.product(variants, rates)
    overrides = {(variant, rate): f"{variant} optim.lr={rate}" for variant, rate in pairs}
    tried = workspace.trained(setting, overrides, seeds=1)
    best = {}
    for variant in variants:
        _, best[variant] = max((_accuracy(tried[variant, rate]), rate) for rate in rates)
    return best


def _accuracy(group: Group) -> float:
    spread = group.spread(ACCURACY.key)
    return 0 if spread is None else spread.mean


def _draw(heat_map: HeatMap, baseline: float, figure: Figure) -> None:
    bar = heat_map.draw(figure, limits=_COLOUR_SCALE)
    if math.isfinite(baseline):
        bar.ax.axhline(baseline, color="k")
        figure.suptitle(f"fp32 reaches {baseline:.1f}%", fontsize=9)
