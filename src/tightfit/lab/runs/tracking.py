"""Sends a run to wandb, without ever prompting or hanging for its sake."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tightfit.lab.diagnoses import PREFIX, Diagnosis, diagnoses_in
from tightfit.lab.errors import UsageError, first_line
from tightfit.lab.runs.origin import Config, RunOrigin, only_scores
from tightfit.lab.schema import OneOf

_LONGEST_TAG, _LONGEST_NAME = 64, 128  # wandb's limits


@dataclass
class WandbSettings:
    mode: Annotated[str, OneOf(("auto", "online", "offline", "disabled"))]
    project: str | None
    entity: str | None
    name: str | None
    group: str | None = None
    tags: Any = None

    def __post_init__(self) -> None:
        tags = [] if self.tags is None else self.tags
        self.tags = [str(tag) for tag in (tags if isinstance(tags, list) else [tags])]
        if not all(0 < len(tag) <= _LONGEST_TAG for tag in self.tags):
            raise UsageError(f"wandb.tags must each have 1 to {_LONGEST_TAG} characters")


def start_wandb(mode: str, folder: Path, arguments: Callable[[Any], dict[str, Any]]) -> Any:
    """A wandb run, or None if it is disabled. `arguments` gets the user's settings of wandb."""
    if mode == "disabled":
        return None
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb  # here, because it takes a second to import

    own = wandb.setup().settings  # from WANDB_MODE and the like, and from `wandb offline`
    mode = own.mode if mode == "auto" else mode
    if mode == "disabled":
        return None

    def init(mode: Any) -> wandb.Run:
        return wandb.init(
            **arguments(own),
            resume="allow" if mode == "online" else None,
            dir=folder,
            mode=mode,
            reinit="create_new",  # or a sweep's next job might be handed this one's run
            settings=wandb.Settings(console="off", init_timeout=15, finish_timeout=60),
        )

    why = ""
    if mode not in ("offline", "dryrun"):
        try:
            if wandb.login(prompt=False, verify=False):
                run = init("online")
                print(f"wandb: {run.url}", flush=True)
                return run
            why = " (not logged in)"
        except wandb.Error as error:
            why = f" ({first_line(error).partition('. ')[0]})"
            wandb.teardown()  # or its service would keep the run's id for the failed attempt
    run = init("offline")
    log = shlex.quote(str(Path(run.dir).parent))
    print(f"wandb is offline{why}; upload with: wandb sync {log}", flush=True)
    return run


def placing(settings: WandbSettings, origin: RunOrigin, own: Any) -> dict[str, Any]:
    """Where in wandb a run goes. The config goes before the user's `own` settings of wandb."""
    return {
        "project": settings.project or own.project or "tightfit",
        "entity": settings.entity,
        "group": settings.group or own.run_group or origin.sweep[-_LONGEST_NAME:] or None,
    }


class Tracker:
    """It sends nothing unless it is started."""

    def __init__(self) -> None:
        self._run: Any = None
        self._first_unsent = 0  # stays 0 offline, where runs do not resume
        self._diagnoses: list[list[Any]] = []  # the rows of the next table

    def start(
        self, settings: WandbSettings, config: Config, folder: Path, origin: RunOrigin
    ) -> None:
        name = origin.job or origin.name(config)

        def arguments(own: Any) -> dict[str, Any]:
            return placing(settings, origin, own) | {
                "name": settings.name or own.run_name or name[:_LONGEST_NAME],
                "tags": [*settings.tags, *(own.run_tags or ())],
                "job_type": own.run_job_type or ("evaluate" if only_scores(config) else "train"),
                "id": origin.wandb_id,
                "config": config,
            }

        self._run = start_wandb(settings.mode, folder, arguments)
        if self._run is not None:
            self._first_unsent = 0 if self._run.offline else self._run.step
            self._run.define_metric(f"{PREFIX}*", hidden=True)  # or each would get a panel

    def add_diagnostics(self, row: dict[str, Any]) -> None:
        """They go out as a table, with the next row that is logged."""
        if self._run is not None:
            self._diagnoses += [[row["step"], *each] for each in diagnoses_in(row)]

    def log(self, row: dict[str, Any]) -> None:
        """Skips the steps that the server already has from before the run was resumed."""
        if self._run is None or row["step"] < self._first_unsent:
            return
        import wandb

        self.add_diagnostics(row)
        row, columns = dict(row), ["step", *Diagnosis._fields]
        if self._diagnoses:
            row["diagnostics"] = wandb.Table(columns=[*columns], data=self._diagnoses)
            self._diagnoses = []
        self._run.log(row, step=row["step"], commit=True)

    def finish(self, summary: dict[str, Any]) -> None:
        if self._run is not None:
            self._run.summary.update(summary)
            self._run.finish(exit_code=int(summary["status"] in ("failed", "interrupted")))
