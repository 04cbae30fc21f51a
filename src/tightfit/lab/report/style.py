"""The look that all figures share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

# Okabe and Ito's, which people with colour blindness can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = "os^DvPX"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=_COLOURS),
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 5,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,  # labels are the user's text
}


def colours(count: int) -> Sequence[Any]:
    if count <= len(_COLOURS):
        return _COLOURS[:count]
    return [mpl.colormaps["turbo"](0.05 + 0.9 * at / (count - 1)) for at in range(count)]


def save_figure(draw: Callable[[Figure], object], path: Path) -> Path:
    """Writes a PNG, and a PDF beside it. Neither needs a display."""
    with mpl.rc_context(_STYLE):
        draw(figure := Figure((4.4, 3.1), layout="constrained"))
        legends = [legend for axes in figure.axes if (legend := axes.get_legend()) is not None]
        drawn = [*figure.get_default_bbox_extra_artists(), *legends]
        for suffix in (".pdf", ".png"):
            figure.savefig(
                path.with_suffix(suffix), dpi=200, bbox_inches="tight", bbox_extra_artists=drawn
            )
    return path.with_suffix(".png")
