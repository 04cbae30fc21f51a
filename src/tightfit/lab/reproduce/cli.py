"""Puts tightfit's measurements beside published tables. Run it again to go on where it ended."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tightfit.core.names import check_choice
from tightfit.lab.errors import exiting_in_one_line
from tightfit.lab.files import write_atomically
from tightfit.lab.parallel.ranks import usable_cores
from tightfit.lab.parts.device import choose_device
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.reproduce import (
    checkpoints,
    formats,
    fp4_error,
    gpipe,
    networks,
    posits,
    precision,
    truncation,
)
from tightfit.lab.reproduce.workspace import SCALES, Workspace
from tightfit.lab.timing import keep_freed_memory

TABLES: dict[str, Callable[[Workspace], list[Sheet]]] = {
    "formats": formats.formats,
    "sublinear": checkpoints.sublinear,
    "revolve": checkpoints.revolve,
    "resnet": networks.resnet,
    "revnet": networks.revnet,
    "rev_vit": networks.rev_vit,
    "gpipe": gpipe.gpipe,
    "truncation": truncation.truncation,
    "rounding": precision.rounding,
    "fp8": precision.fp8,
    "fp4_error": fp4_error.fp4_error,
    "posits": posits.posits,
    "nanogpt": networks.nanogpt,
}
_MOST_WORKERS = 8  # each holds torch and a data set


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=f"{', '.join(TABLES)}; by default all")
    add("--scale", choices=SCALES, default="cpu", help="seconds; over an hour; or days on a GPU")
    add("--out", type=Path, default=Path("outputs/reproduce"), help="default: %(default)s")
    add("--device", default="auto", help="as for train.py")
    add("--workers", type=int, help="training runs at a time; at cpu scale one for each core")
    add("--data-root", type=Path, help="where data sets are kept, in place of ~/.cache/tightfit")
    add("--wandb", action="store_true", help="also send the training runs to wandb")
    arguments = parser.parse_args()
    try:
        for name in arguments.tables:
            check_choice("table", name, TABLES)
    except ValueError as error:
        parser.error(str(error))
    if arguments.workers is not None and arguments.workers < 1:
        parser.error(f"--workers must be 1 or more, not {arguments.workers}")
    return arguments


def _reproduce(arguments: argparse.Namespace) -> list[str]:
    """Returns the errors of the runs that failed."""
    device, scale = choose_device(arguments.device), arguments.scale
    workers = arguments.workers or 1
    if arguments.workers is None and scale == "cpu" and device.type == "cpu":
        workers = min(usable_cores(), _MOST_WORKERS)
    overrides = [f"device={device}", f"wandb.mode={'auto' if arguments.wandb else 'disabled'}"]
    if arguments.data_root is not None:
        overrides.append(f"++data.root={json.dumps(str(arguments.data_root), ensure_ascii=False)}")
    names, failures = list(dict.fromkeys(arguments.tables or TABLES)), []
    for number, name in enumerate(names, start=1):
        print(f"{name} (table {number} of {len(names)}, at {scale} scale)", flush=True)
        start, folder = time.monotonic(), arguments.out / scale / name
        folder.mkdir(parents=True, exist_ok=True)
        workspace = Workspace(scale, folder, device, workers, overrides)
        sheets = TABLES[name](workspace)
        for sheet in sheets:
            sheet.show()
        _write_table(name, sheets, workspace)
        print(f"wrote {folder / 'table.md'} after {(time.monotonic() - start) / 60:.1f} min\n")
        failures += workspace.failures
    return failures


def _write_table(name: str, sheets: list[Sheet], workspace: Workspace) -> None:
    command = f"python scripts/reproduce.py {name} --scale {workspace.scale}"
    markdown = [f"# {name}\n\n`{command}`, with {workspace.conditions}.\n"]
    markdown += [sheet.as_markdown() for sheet in sheets]
    markdown += [f"Not run: {error}\n" for error in dict.fromkeys(workspace.failures)]
    latex = [sheet.as_latex() for sheet in sheets]
    write_atomically(workspace.folder / "table.md", "\n".join(markdown).encode())
    write_atomically(workspace.folder / "table.tex", "\n".join(latex).encode())


def main() -> None:
    arguments = _arguments()
    keep_freed_memory()
    with exiting_in_one_line(on_ctrl_c="interrupted; the same command goes on from here"):
        failures = _reproduce(arguments)
    if failures:
        sys.exit(f"error: {len(failures)} runs failed, the first with: {failures[0]}")
