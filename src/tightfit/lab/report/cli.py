"""Shows a sweep as a table, and writes it as Markdown, LaTeX, CSV and plots."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from tightfit.lab.errors import exiting_in_one_line
from tightfit.lab.report.dashboard import log_report
from tightfit.lab.report.reporting import Report

_EXAMPLES = """examples:
  tightfit-report SWEEP --heatmap exponent_bits mantissa_bits --metric val/accuracy
  tightfit-report SWEEP --x optim.lr --log x --lines precision --where ckpt=none
  tightfit-report SWEEP --x step --metric train/loss --label 'precision=Number format'
  tightfit-report SWEEP --x role --lines format --baseline precision=fp32 --name int4 INT4

A KEY is a group such as precision, a key such as optim.lr, or a metric such as val/loss.
Its end is enough if no other key ends so. `role` is the role that a run rounds, and `variant` a
short name for all the settings that vary."""


def _arguments() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "tightfit-report", description=__doc__, epilog=_EXAMPLES, formatter_class=layout
    )
    add = parser.add_argument
    several = functools.partial(add, action="append", default=[], metavar="KEY")
    add("folder", type=Path, help="a sweep, a run, or any folder above them")
    add("--out", type=Path, help="where the files go; by default FOLDER/report")
    several("--metric", help="a column of the table; the first is also the one that is plotted")
    several("--where", metavar="CONDITION", help="keeps only runs with KEY=A,B, KEY!=A or KEY<1")
    several("--over", help="a setting to average over, beside the seed")
    add("--x", metavar="KEY", help="plots the metric against step, a setting or another metric")
    several("--lines", help="a setting that the plot's lines stand for; others then make panels")
    add("--heatmap", nargs=2, metavar=("ROWS", "COLUMNS"), help="maps the metric over two settings")
    add("--log", action="append", default=[], choices="xy", help="a log scale; y is the metric")
    several("--label", metavar="KEY=TEXT", help="what to call a setting or a metric")
    several("--baseline", metavar="CONDITION", help="adds paired gaps from the runs that meet it")
    several("--name", nargs=2, metavar=("SHOWN", "TEXT"), help="what to call a variant or a value")
    add("--wandb", action="store_true", help="also logs the tables and figures to wandb")
    return parser.parse_args()


def report(asked: argparse.Namespace) -> None:
    made = Report(asked)
    made.write_tables()
    made.draw()
    files = [*(f"{name}.{kind}" for name in made.sheets for kind in ("md", "tex")), "table.csv"]
    pictures = dict.fromkeys(
        x.stem if x.parent == made.out else "diagnostics/" for x in made.pictures
    )
    plots = f", and as PNG and PDF {', '.join(pictures)}" if pictures else ""
    print(f"{made.out} has {', '.join(files)}{plots}")
    if asked.wandb:
        log_report(made.groups[0].runs[0], made.sheets, made.pictures, made.out)


def main() -> None:
    asked = _arguments()
    with exiting_in_one_line():
        report(asked)
