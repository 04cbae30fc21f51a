"""Applies `--wandb`: a report's figures and tables become one wandb run, beside the sweep's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tightfit.lab.report.runs import Run
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.runs.tracking import WandbSettings, placing, start_wandb


def log_report(
    first: Run, sheets: Mapping[str, Sheet], pictures: Sequence[Path], out: Path
) -> None:
    """It takes the project and the group of the `first` run."""
    given = first.folder.read_config().get("wandb", {})
    mode = "offline" if given.get("mode") == "offline" else "auto"
    settings = WandbSettings(
        mode, given.get("project"), given.get("entity"), None, given.get("group")
    )

    def arguments(own: Any) -> dict[str, Any]:
        place = placing(settings, first.folder.read_origin(), own)
        return place | {"name": "report", "job_type": "report"}

    if (run := start_wandb(mode, out, arguments)) is None:
        print("wandb is disabled, so the report is not logged")
        return
    import wandb

    logged: dict[str, Any] = {}
    for picture in pictures:
        logged[f"report/{picture.relative_to(out).with_suffix('').as_posix()}"] = wandb.Image(
            picture
        )
    for name, sheet in sheets.items():
        rows = [[*row] for row in sheet.rows]
        logged[f"report/{name}_table"] = wandb.Table(columns=[*sheet.columns], data=rows)
    run.log(logged)
    run.finish()
