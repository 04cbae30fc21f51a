"""Shows where a format fails: each layer's overflow, underflow and error against the step."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from tightfit.lab.diagnoses import FIGURES, PREFIX, Break, Diagnosis, diagnoses_in, first_break
from tightfit.lab.errors import say_once
from tightfit.lab.report.runs import Group, Run
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.style import plain_numbers, save_figure
from tightfit.lab.report.tables import ABSENT, shown_values
from tightfit.lab.report.variants import short_names

_LEAST = 0.01  # per cent, where the scale of colours begins
_MOST_LAYERS, _MOST_STEPS = 60, 6  # that get a label
Steps = dict[int, list[Diagnosis]]


def save_diagnostics(
    groups: Sequence[Group], columns: Sequence[str], labels: Mapping[str, str], folder: Path
) -> tuple[Sheet | None, list[Path]]:
    """For each group, the run that broke first. Pictures from an earlier report are removed."""
    for earlier in [*folder.glob("[0-9]*.png"), *folder.glob("[0-9]*.pdf")]:
        earlier.unlink()
    names = short_names([group.runs[0] for group in groups], columns)
    rows, pictures = [], list[Path]()
    for group in groups:
        found = [each for run in group.runs if (each := _read(run)) is not None]
        if not found:
            continue
        run, steps, broken = min(found, key=lambda each: each[2].step if each[2] else math.inf)
        name, seed = names[run.values_of(columns)], str(run.settings.get("seed"))
        slug = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:60].strip("-")
        title = ", ".join(filter(None, [name, f"seed {seed}", run.status]))
        draw = functools.partial(_draw, steps, broken, title)
        pictures.append(save_figure(draw, folder / f"{len(pictures)}-{slug}".rstrip("-")))
        count = f"{sum(each[2] is not None for each in found)} of {len(found)}"
        rows.append(
            [*shown_values(group, columns), count, str(broken or ABSENT), pictures[-1].name]
        )
    header = [*(labels.get(key, key) for key in columns), "Broken runs", "First point", "Picture"]
    sheet = Sheet(header, rows, "The first point that broke", labels=len(header))
    return sheet if rows else None, pictures


def _read(run: Run) -> tuple[Run, Steps, Break | None] | None:
    if not any(key.startswith(PREFIX) for key in run.summary):
        return None
    try:
        rows = run.folder.read_metrics()
    except OSError as error:
        say_once(f"warning: a run's diagnostics are left out: {error}")
        return None
    steps = {row["step"]: found for row in rows if (found := diagnoses_in(row))}
    return (run, steps, first_break(rows)) if steps else None


def _worst(steps: Steps, layers: Sequence[str], figure: str, is_backward: bool) -> np.ndarray:
    """In per cent, of each layer's points in that pass. It is NaN where none is known."""
    shares = np.full((len(layers), len(steps)), np.nan)
    places = {layer: row for row, layer in enumerate(layers)}
    for column, found in enumerate(steps.values()):
        for each in found:
            if each.is_backward == is_backward:
                place = places[each.layer], column
                shares[place] = np.fmax(shares[place], 100 * getattr(each, figure))
    return shares


def _draw(steps: Steps, broken: Break | None, title: str, figure: Figure) -> None:
    every = [each for found in steps.values() for each in found]
    in_order = (each.layer for each in every if not each.is_backward)
    layers = [*dict.fromkeys([*in_order, *(each.layer for each in reversed(every))])]
    passes = sorted({each.is_backward for each in every})
    height = min(max(0.14 * len(layers), 1.1), 0.14 * _MOST_LAYERS)
    figure.set_size_inches(7 + 0.055 * max(map(len, layers)), len(passes) * (height + 0.35) + 0.9)
    panels = figure.subplots(len(passes), len(FIGURES), sharex=True, sharey=True, squeeze=False)
    colours = mpl.colormaps["viridis"].with_extremes(bad="#F2F2F2")
    for row, is_backward in zip(panels, passes, strict=True):
        for axes, name in zip(row, FIGURES, strict=True):
            shares = _worst(steps, layers, name, is_backward).clip(_LEAST, 100)
            image = axes.imshow(shares, colours, LogNorm(_LEAST, 100), aspect="auto")
            axes.set_title(f"{'Backward' if is_backward else 'Forward'}: {name}")
            axes.grid(False)
            if broken is not None and broken.diagnosis.is_backward == is_backward:
                place = [*steps].index(broken.step), layers.index(broken.diagnosis.layer)
                axes.plot(*place, "X", color="#D00000", markeredgecolor="w", markersize=8)
        stride = math.ceil(len(layers) / _MOST_LAYERS)
        row[0].set_yticks(range(0, len(layers), stride), layers[::stride], fontsize=7)
    shown = range(len(steps))[:: -math.ceil(len(steps) / _MOST_STEPS)]
    for axes in panels[-1]:
        axes.set_xticks(shown, [str([*steps][column]) for column in shown])
        axes.set_xlabel("Diagnosed step")
    bar = figure.colorbar(image, ax=panels, label="The layer's worst point (%)", extend="min")
    plain_numbers(bar.ax.yaxis)
    figure.suptitle(f"{title}\nFirst point that broke: {broken or 'none'}", fontsize=9)
