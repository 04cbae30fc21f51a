"""The jobs that a sweep's last command asked for, so that a report can tell if some are missing."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

import yaml

from tightfit.lab.files import read_json, write_atomically

JOBS = "jobs.json"
_OVERRIDES = ".hydra/overrides.yaml"  # Hydra writes it anew for each job of each command


def write_jobs(sweep: Path, jobs: Iterable[Iterable[str]]) -> None:
    """Each job is its overrides. Those of Hydra's own keys are no part of a job."""
    listed = [[word for word in job if not _is_for_hydra(word)] for job in jobs]
    write_atomically(sweep / JOBS, json.dumps({"jobs": listed}).encode())


def _is_for_hydra(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def missing_jobs(sweep: Path, runs: Iterable[Path]) -> str | None:
    """Says how many jobs have none of these runs. None if all have one, or there is no telling."""
    jobs = read_json(sweep / JOBS).get("jobs", [])
    try:
        begun = [yaml.safe_load((run / _OVERRIDES).read_bytes()) for run in runs]
    except (OSError, yaml.YAMLError):
        return None
    missing = [job for job in jobs if job not in begun]
    if not missing:
        return None
    return f"The sweep in {sweep} has not begun {len(missing)} of its {len(jobs)} jobs."
