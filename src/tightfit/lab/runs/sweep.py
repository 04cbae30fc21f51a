"""Keeps a sweep's jobs apart: each has its own folder, and its failure is its own."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from tightfit.lab.config import resolved
from tightfit.lab.errors import EXPECTED, UsageError, as_override, one_line
from tightfit.lab.runs.derived import derived
from tightfit.lab.runs.folder import ORIGIN, RunFolder
from tightfit.lab.runs.origin import RunOrigin, fingerprint_of


class JobFailed(UsageError):
    """Stands for a job's error, whose traceback would keep the job's tensors alive."""


def job_folder(number: int, root: DictConfig) -> str:
    """The name of a job's folder. Hydra resolves `${job_folder:NUMBER}` with it.

    A sweep that is run again with more values numbers its jobs differently. So a job goes to the
    folder where its config ran before, and never to that of another config.
    """
    sweep = Path(root.hydra.sweep.dir)
    own = OmegaConf.masked_copy(root, [str(key) for key in root if key != "hydra"])
    try:
        config = derived(resolved(own), RunOrigin.of_job(root.hydra))[0]
    except (UsageError, OSError):
        return str(number)  # the job will report it

    def is_own(name: str) -> bool:
        with suppress(UsageError, OSError):
            return RunFolder(sweep / name).is_run_of(config)
        return False

    # Only the folders of earlier launches count, so a config that is listed twice runs twice.
    launch = sweep / "multirun.yaml"
    launched = launch.stat().st_mtime_ns if launch.exists() else 0
    earlier = [p.parent.name for p in sweep.glob(f"*/{ORIGIN}") if p.stat().st_mtime_ns < launched]
    beside = f"{number}-{fingerprint_of(config)[:6]}"
    unused = beside if RunFolder(sweep / str(number)).holds_a_run() else str(number)
    return next(filter(is_own, [str(number), beside, *sorted(earlier)]), unused)


def contain_failure(job: Callable[[], Any], number: int, sweep: Path, verbose: bool) -> Any:
    """Runs a job and frees its memory. It reports an error at once, which Hydra would not."""
    message = result = None
    advice = "To run only the unfinished jobs, add " + as_override("hydra.sweep.dir", sweep)
    try:
        result = job()
    except (KeyboardInterrupt, SystemExit):
        with suppress(OSError):  # the terminal or the pipe may be gone
            print(advice, file=sys.stderr)
        raise
    except Exception as error:
        if verbose or not isinstance(error, EXPECTED):
            traceback.print_exc()
        message = f"job {number} failed: {one_line(error)}"
        print(message, file=sys.stderr, flush=True)
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
    if message is not None:
        raise JobFailed(f"{message}\n{advice}")
    return result
