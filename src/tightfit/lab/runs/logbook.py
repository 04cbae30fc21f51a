"""Records a run as it goes, in its folder and in wandb."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

import tightfit
from tightfit.lab.allowed import Allowed
from tightfit.lab.diagnoses import PREFIX
from tightfit.lab.errors import one_line, say_once
from tightfit.lab.metrics import THROUGHPUTS
from tightfit.lab.runs.checksums import Inputs
from tightfit.lab.runs.environment import environment_of
from tightfit.lab.runs.folder import METRICS, Row, RunFolder, Snapshot
from tightfit.lab.runs.inputs import check_other_jobs
from tightfit.lab.runs.origin import Config, RunOrigin
from tightfit.lab.runs.tracking import Tracker, WandbSettings

_TIMES = ("time/step_seconds", "time/data_seconds", *THROUGHPUTS)


@dataclass
class Logbook:
    folder: RunFolder
    config: Config
    origin: RunOrigin
    wandb: WandbSettings
    resumes: bool  # whether it goes on with the run in the folder
    writes: bool  # false on every rank except the first, which still keep the summary
    device: torch.device

    def rows_until(self, step: int, log_every: int) -> list[Row]:
        """The stored rows that a resumed run keeps. It takes the later steps again."""
        if not (self.resumes and self.writes):
            return []
        rows = [row for row in self.folder.read_metrics() if row["step"] <= step]
        if step - (rows[-1]["step"] if rows else 0) >= log_every:
            say_once(f"warning: {self.folder.path / METRICS} lacks steps from before the snapshot")
        return rows

    def check_inputs_match_sweep(self, inputs: Inputs, allowed: Allowed) -> None:
        """Refuses data or code that differs from what the sweep's other jobs had."""
        if self.writes and self.origin.sweep:
            check_other_jobs(self.folder, self.config, inputs, allowed)

    @contextmanager
    def recording(
        self, step: int, earlier: list[Row], facts: Row, inputs: Inputs, plan: tightfit.Plan | None
    ) -> Iterator[Row]:
        """Yields the summary, which starts from the `earlier` rows and from `facts`.

        `add` and `add_snapshot` update that same dict, so it has each metric's latest value.
        On exit it writes the summary, with the status that any error calls for.
        """
        self._tracker = Tracker()
        if self.writes:
            if self.resumes:
                self.folder.rewind(earlier)
            else:
                self.folder.begin(self.config, self.origin)
            if plan is not None:
                self.folder.write_plan(plan.state_dict())
            environment = environment_of(Path(self.origin.directory), self.device)
            self.folder.add_environment(step, environment | {"inputs": inputs._asdict()})
            config = self.config | {
                "environment": environment,
                "options": self.origin.options(self.config),
            }
            self._tracker.start(self.wandb, config, self.folder.path, self.origin)
        self._summary: Row = {"status": "running", "steps": 0}
        self._times: dict[str, list[float]] = {key: [] for key in _TIMES}
        for row in earlier:
            self._note(row)
        self._summary |= facts
        if step:
            self._summary |= {"steps": step, "snapshot_step": step}
        try:
            self._write_summary()
            yield self._summary
        except BaseException as error:
            if isinstance(error, Exception):
                self._summary |= {"status": "failed", "error": one_line(error)}
            else:
                self._summary["status"] = "interrupted"
            with suppress(OSError):  # which would hide the first error
                self._write_summary()
            raise
        else:
            self._write_summary()
        finally:
            self._tracker.finish(self._summary)

    def add(self, row: Row) -> None:
        """Logs the row, and puts its values in the summary."""
        if self.writes:
            self.folder.append_metrics(row)
        self._note(row)

    def amend(self, row: Row) -> None:
        """Adds diagnostics to the step before the current one, which may have its row already."""
        if self.writes:
            rows = self.folder.read_metrics()
            earlier = rows.pop() if rows and rows[-1]["step"] == row["step"] else {}
            self.folder.rewind([*rows, earlier | row])
        self._tracker.add_diagnostics(row)
        self._note_diagnostics(row)

    def _note_diagnostics(self, row: Row) -> None:
        """The summary has those of one step, whose keys may be fewer than an earlier step's."""
        if found := {key: value for key, value in row.items() if key.startswith(PREFIX)}:
            for key in [key for key in self._summary if key.startswith(PREFIX)]:
                del self._summary[key]
            self._summary |= found

    def add_snapshot(self, step: int, state: Snapshot) -> None:
        if self.writes:
            self.folder.write_snapshot({"step": step, "config": self.config, **state})
        self._summary |= {"steps": step, "snapshot_step": step}
        self._write_summary()

    def add_best(self, step: int, weights: Snapshot) -> None:
        if self.writes:
            self.folder.write_best({"step": step, "config": self.config, **weights})

    def _note(self, row: Row) -> None:
        self._tracker.log(row)
        self._note_diagnostics(row)
        self._summary |= {"steps" if key == "step" else key: value for key, value in row.items()}
        for key, values in self._times.items():
            if key in row:
                values.append(row[key])

    def _write_summary(self) -> None:
        self._summary |= {key: statistics.median(x) for key, x in self._times.items() if x}
        if self.writes:
            self.folder.write_summary(self._summary)
