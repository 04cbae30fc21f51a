"""What a run shows on the terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tightfit.lab.config import Settings
from tightfit.lab.diagnoses import first_break
from tightfit.lab.errors import as_override
from tightfit.lab.metrics import ROUNDED
from tightfit.lab.train.closing import closing_table, validation_scores, warnings_about
from tightfit.lab.train.trainer import Trainer


class _Output:
    """Wraps stdout, and goes silent once that fails. A run must outlive its terminal or pipe."""

    def __init__(self, file: TextIO):
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> int:
        try:
            self._file.write(text)
            self._file.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._file.fileno())
        return len(text)


@contextmanager
def output(is_shown: bool) -> Iterator[None]:
    """Wraps a job. Only the first rank's output is shown."""
    with Path(os.devnull).open("w") as nowhere:
        file: Any = _Output(sys.stdout) if is_shown else nowhere
        with redirect_stdout(file):
            yield


def show_start(name: str, trainer: Trainer, resumed_at: int | None) -> None:
    print(f"{name}: {trainer.parameters:,} parameters on {trainer.device}")
    print(f"data: {trainer.batches.description}")
    if trainer.engine.description:
        print(f"parallel: {trainer.engine.description}")
    if trainer.precision.changes_the_step:
        print(f"rounded: {trainer.precision.rounded}")
    print(f"checkpointing: {trainer.fit or trainer.plan or trainer.checkpointing}")
    if resumed_at is not None:
        print(f"resumed after step {resumed_at}")


def show_how_to_resume(path: Path, step: int) -> None:
    print(f"the snapshot is of step {step}; go on with: {as_override('resume', path)}")


@contextmanager
def progress(done: int, steps: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function that shows a row of metrics. A log file gets no bar, only its lines."""
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    console = Console()
    # Drawn once per step, since a drawing thread would disturb the step times.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=steps, completed=done)

        def advance(row: Mapping[str, Any]) -> None:
            if "train/loss" not in row:  # a step that only a callback has logged
                return
            loss = f"loss {row['train/loss']:.4f}"
            bar.update(task, completed=row["step"], description=loss, refresh=True)
            if "val/loss" in row:
                scores = ", ".join(map(" ".join, validation_scores(row)))
                print(
                    f"epoch {row['epoch']}, step {row['step']}/{steps}: {loss}, validation {scores}"
                )

        yield advance


def show_diagnostics(step: int, table: object, rows: Iterable[Mapping[str, Any]]) -> None:
    print(f"diagnostics of step {step}:\n{table}")
    print(f"first point that broke: {first_break(rows) or 'none'}", flush=True)


def show_summary(summary: Mapping[str, Any], path: Path, settings: Settings) -> None:
    if summary.get("sample"):
        # A terminal may lack some characters, and must not act on control codes from the text.
        shown = "".join(c if c.isprintable() or c in "\n\t" else " " for c in summary["sample"])
        encoding = sys.stdout.encoding or "utf-8"
        print(f"sample:\n{shown.encode(encoding, 'replace').decode(encoding)}\n")
    Console().print(closing_table(summary))
    for warning in warnings_about(summary, settings):
        print(f"warning: {warning}")
    rounds = summary.get(ROUNDED) not in ("nothing", "autocast")
    if (
        summary["status"] == "diverged"
        and rounds
        and not (settings.diagnoses or settings.only_scores)
    ):
        print("to see which rounding broke first, run it again with train.diagnose_every=10")
    print(f"run folder: {path}")
