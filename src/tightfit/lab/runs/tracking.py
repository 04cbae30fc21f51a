"""Sends a run to wandb, without ever prompting or hanging for its sake."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tightfit.lab.errors import UsageError, first_line
from tightfit.lab.runs.origin import Config, Origin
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


class Tracker:
    """It sends nothing unless it is started."""

    _run: Any = None
    _first_unsent = 0  # stays 0 offline, where runs do not resume and each log gets every step

    def start(self, settings: WandbSettings, config: Config, folder: Path, origin: Origin) -> None:
        if settings.mode == "disabled":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb  # here, because it takes a second to import

        own = wandb.setup().settings  # from WANDB_MODE and the like, and from `wandb offline`
        mode = own.mode if settings.mode == "auto" else settings.mode
        if mode == "disabled":
            return

        name = origin.job or origin.name(config)
        only_scores = config.get("evaluate") or config["train"]["max_steps"] == 0

        def init(mode: Any) -> wandb.Run:
            return wandb.init(
                project=settings.project or own.project or "tightfit",
                entity=settings.entity,
                name=settings.name or own.run_name or name[:_LONGEST_NAME],
                group=settings.group or own.run_group or origin.sweep[-_LONGEST_NAME:] or None,
                tags=[*settings.tags, *(own.run_tags or ())],
                job_type=own.run_job_type or ("evaluate" if only_scores else "train"),
                id=origin.wandb_id,
                resume="allow" if mode == "online" else None,
                config=config,
                dir=folder,
                mode=mode,
                reinit="create_new",  # or a sweep's next job might be handed this one's run
                settings=wandb.Settings(console="off", init_timeout=15, finish_timeout=60),
            )

        why = ""
        if mode not in ("offline", "dryrun"):
            try:
                if wandb.login(prompt=False, verify=False):
                    self._run = init("online")
                    self._first_unsent = self._run.step
                    print(f"wandb: {self._run.url}", flush=True)
                    return
                why = " (not logged in)"
            except wandb.Error as error:
                why = f" ({first_line(error).partition('. ')[0]})"
                wandb.teardown()  # or its service would keep the run's id for the failed attempt
        self._run = init("offline")
        log = shlex.quote(str(Path(self._run.dir).parent))
        print(f"wandb is offline{why}; upload with: wandb sync {log}", flush=True)

    def log(self, row: dict[str, Any]) -> None:
        """Skips the steps that the server already has from before the run was resumed."""
        if self._run is not None and row["step"] >= self._first_unsent:
            self._run.log(dict(row), step=row["step"], commit=True)

    def finish(self, summary: dict[str, Any]) -> None:
        if self._run is not None:
            self._run.summary.update(summary)
            self._run.finish(exit_code=int(summary["status"] in ("failed", "interrupted")))
