"""What a run shows on the terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from tqdm import tqdm

from tightfit.lab.diagnoses import first_break
from tightfit.lab.errors import as_override
from tightfit.lab.train.evaluator import Evaluator
from tightfit.lab.train.summary_table import summary_table, validation_scores, warnings_about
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


def show_start(name: str, trainer: Trainer, steps_done: int) -> None:
    print(f"{name}: {trainer.parameters:,} parameters on {trainer.device}")
    print(f"data: {trainer.batches.description}")
    if trainer.engine.description:
        print(f"parallel: {trainer.engine.description}")
    if trainer.precision.changes_the_step:
        print(f"rounded: {trainer.precision.description}")
    print(f"checkpointing: {trainer.fit or trainer.plan or trainer.ckpt_description}")
    if steps_done:
        print(f"resumed after step {steps_done}")


def show_how_to_resume(path: Path, step: int) -> None:
    print(f"the snapshot is of step {step}; go on with: {as_override('resume', path)}")


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """It is drawn only on a terminal. A log file gets just the line of each validation."""

    monitor_interval = 0  # or tqdm would start a thread, which disturbs the step times

    def __init__(self, steps_done: int, steps: int):
        super().__init__(
            initial=steps_done, total=steps, unit="step", file=sys.stdout, leave=False, disable=None
        )

    def show(self, row: Mapping[str, Any]) -> None:
        if "train/loss" not in row:  # a step that only a callback has logged
            return
        loss = f"loss {row['train/loss']:.4f}"
        self.set_postfix_str(loss, refresh=False)
        self.update(row["step"] - self.n)
        if "val/loss" in row:
            scores = ", ".join(f"{name} {value}" for name, value in validation_scores(row))
            place = f"epoch {row['epoch']}, step {row['step']}/{self.total}"
            self.write(f"{place}: {loss}, validation {scores}")


def show_diagnostics(step: int, table: object, rows: Iterable[Mapping[str, Any]]) -> None:
    print(f"diagnostics of step {step}:\n{table}")
    print(f"first point that broke: {first_break(rows) or 'none'}", flush=True)


def show_summary(summary: Mapping[str, Any], path: Path, evaluator: Evaluator) -> None:
    settings = evaluator.settings
    if summary.get("sample"):
        # A terminal may lack some characters, and must not act on control codes from the text.
        shown = "".join(c if c.isprintable() or c in "\n\t" else " " for c in summary["sample"])
        encoding = sys.stdout.encoding or "utf-8"
        print(f"sample:\n{shown.encode(encoding, 'replace').decode(encoding)}\n")
    Console().print(summary_table(summary))
    for warning in warnings_about(summary, settings, evaluator.ranks.count):
        print(f"warning: {warning}")
    could_diagnose = evaluator.precision.emulates and not (
        settings.diagnoses or settings.only_scores
    )
    if summary["status"] == "diverged" and could_diagnose:
        print("to see which rounding broke first, run it again with train.diagnose_every=10")
    print(f"run folder: {path}")
