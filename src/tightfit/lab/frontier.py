"""Measures a model's step peak and time under each way to checkpoint, and draws the frontier.

Each point is timed in turns with the plain step, so a machine whose speed drifts does no harm.
"""

from __future__ import annotations

import argparse
import csv
import functools
import io
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hydra.errors import HydraException
from matplotlib.figure import Figure

from tightfit.core.names import check_choice
from tightfit.lab.ckpt.strategy import Target
from tightfit.lab.cli import explain
from tightfit.lab.config import RunSettings, composed, read_settings
from tightfit.lab.errors import UsageError, blaming, exiting_in_one_line
from tightfit.lab.files import write_atomically
from tightfit.lab.models.streams import TwoStreams
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.style import MARKERS, save_figure
from tightfit.lab.report.tables import PEAK
from tightfit.lab.timing import keep_freed_memory, time_ratio
from tightfit.lab.train.trainer import Trainer

STRATEGIES = ("block", "selective", "sequential", "binomial", "reversible", "auto")
_BUDGETS = ("80%", "60%", "45%", "30%", "20%", "min")
_TIME = "Time, relative to none"


class Point(NamedTuple):
    strategy: str
    setting: str
    peak_bytes: int
    time: float


def _settings(overrides: Sequence[str]) -> RunSettings:
    try:
        return read_settings(composed(overrides)[0])
    except HydraException as error:
        explain(error)
        raise


def _trainer(overrides: Sequence[str], folder: Path) -> Trainer:
    settings = _settings(overrides)
    return Trainer(settings, settings.parallel.join(settings.device), folder)


def _step_of(trainer: Trainer) -> Callable[[], object]:
    return functools.partial(trainer.engine.backward, trainer.batches.first())


def _settings_of(strategy: str, plain: Trainer, folder: Path) -> list[str]:
    """Values of the key that trades its memory for time. An empty one is for no such key."""
    if strategy == "auto":
        return [f"ckpt.budget={budget}" for budget in _BUDGETS]
    if strategy not in ("sequential", "binomial"):
        return [""]
    few = [tensor[:2] for tensor in plain.batches.first()]
    blocks = len(Target(plain.model, lambda: plain.objective(*few), plain.device, folder).blocks())
    counts = [2**power for power in range(math.ceil(math.log2(blocks)))]
    if strategy == "binomial":
        return [f"ckpt.snapshots={count}" for count in counts[::-1] or [1]]
    return [f"ckpt.segments={count}" for count in (*counts[1:], blocks)]


def measure(
    overrides: Sequence[str], strategies: Sequence[str], pairs: int, folder: Path
) -> Iterator[Point]:
    """The plain step comes first. A point that cannot run is left out, and its cause printed."""
    plain = _trainer(overrides, folder)
    yield Point("none", "", plain.measure_step().peak_bytes, 1.0)
    is_reversible = isinstance(getattr(plain.model, "blocks", None), TwoStreams)
    usual = [name for name in STRATEGIES if is_reversible or name != "reversible"]
    for strategy in strategies or usual:
        try:
            settings = _settings_of(strategy, plain, folder)
        except UsageError as error:
            print(f"ckpt={strategy} is left out: {error}", flush=True)
            continue
        for setting in settings:
            choice = f"ckpt={strategy} {setting}".split()
            try:
                trainer = _trainer([*overrides, *choice], folder)
            except UsageError as error:
                print(
                    f"{' '.join(choice)} is left out: {str(error).partition('. ')[0]}", flush=True
                )
                continue
            time = time_ratio(_step_of(trainer), _step_of(plain), pairs, plain.device)
            yield Point(strategy, setting, trainer.measure_step().peak_bytes, time)
            del trainer  # before the next is built


def _draw(points: Sequence[Point], figure: Figure) -> None:
    axes = figure.add_subplot()
    for at, strategy in enumerate(dict.fromkeys(point.strategy for point in points)):
        own = sorted((x.peak_bytes * PEAK.factor, x.time) for x in points if x.strategy == strategy)
        axes.plot(*zip(*own, strict=True), marker=MARKERS[at], label=strategy)
    axes.set(xlabel=PEAK.name, ylabel=_TIME, xlim=(0, None))
    axes.legend(title="ckpt", loc="upper left", bbox_to_anchor=(1.02, 1))


def save(points: Sequence[Point], title: str, pairs: int, out: Path) -> None:
    def row(point: Point) -> list[str]:
        peak, share = point.peak_bytes * PEAK.factor, point.peak_bytes / points[0].peak_bytes
        return [*point[:2], f"{peak:.1f}", f"{share:.0%}", f"{point.time:.2f}x"]

    note = f"Forward, loss and backward. A time is the median ratio over {pairs} pairs of steps."
    header = ["ckpt", "Setting", PEAK.name, "Share", _TIME]
    sheet = Sheet(header, [*map(row, points)], title, [note], labels=2)
    sheet.show()
    sheet.save(out / "frontier")
    csv.writer(text := io.StringIO()).writerows([Point._fields, *points])
    write_atomically(out / "frontier.csv", text.getvalue().encode())
    save_figure(functools.partial(_draw, points), out / "frontier")
    print(f"{out} has frontier.md, .tex, .csv, .png and .pdf")


def main() -> None:
    parser = argparse.ArgumentParser("tightfit-frontier", description=__doc__)
    add = parser.add_argument
    add("overrides", metavar="KEY=VALUE", nargs="*", help="as for tightfit-train, without ckpt")
    add("--ckpt", default="", metavar="A,B", help=f"some of {', '.join(STRATEGIES)}")
    add("--pairs", type=int, default=9, help="timed pairs of steps for each point (default: 9)")
    add("--out", type=Path, default=Path("outputs/frontier"), help="(default: outputs/frontier)")
    asked = parser.parse_intermixed_args()
    with exiting_in_one_line(), tempfile.TemporaryDirectory() as folder:
        strategies = [*dict.fromkeys(filter(None, asked.ckpt.split(",")))]
        with blaming("--ckpt"):
            for strategy in strategies:
                check_choice("strategy", strategy, STRATEGIES)
        if asked.pairs < 1:
            raise UsageError(f"--pairs must be above 0, not {asked.pairs}")
        if own := [x for x in asked.overrides if x.lstrip("+").startswith(("ckpt=", "ckpt."))]:
            raise UsageError(f"the frontier sets ckpt itself; leave out {own[0]}, or use --ckpt")
        keep_freed_memory()
        points = []
        for point in measure(asked.overrides, strategies, asked.pairs, Path(folder)):
            print(f"measured ckpt={point.strategy} {point.setting}", flush=True)
            points.append(point)
        save(points, " ".join(asked.overrides), asked.pairs, asked.out)
