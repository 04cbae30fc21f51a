"""Runs one of Hydra's jobs, and reports its error as its sweep or its ranks need."""

from __future__ import annotations

import sys
import traceback
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from tightfit.lab.config import read_settings, resolved
from tightfit.lab.errors import EXPECTED, UsageError, exiting_in_one_line, one_line
from tightfit.lab.parallel.launch import find_launch
from tightfit.lab.runs.derived import derived
from tightfit.lab.runs.jobs import run_job
from tightfit.lab.runs.origin import Config, RunOrigin
from tightfit.lab.runs.sweep import contain_failure


def run_hydra_job(command: DictConfig, varied: list[str], wants_traceback: bool) -> list[float]:
    job, launch = HydraConfig.get(), find_launch()
    in_sweep = job.mode == RunMode.MULTIRUN

    def run() -> list[float]:
        config, origin = resolved(command), RunOrigin.of_job(job)
        if in_sweep:
            origin = origin.in_sweep(job, varied, config)
            _check_directions(job.sweeper.get("direction"), config, origin)
        return run_job(config, Path(job.runtime.output_dir), origin, in_sweep)

    if launch is not None and launch.processes > 1:
        try:
            return run()
        except Exception as error:  # ends a sweep too, because the other ranks wait for this one
            if wants_traceback or not isinstance(error, EXPECTED):
                traceback.print_exc()
            sys.exit(f"error on rank {launch.rank}: {one_line(error)}")
    if in_sweep:
        return list(contain_failure(run, job.job.num, Path(job.sweep.dir), wants_traceback))
    with exiting_in_one_line(wants_traceback):  # before Hydra adds lines of its own
        return run()


def _check_directions(direction: Any, config: Config, origin: RunOrigin) -> None:
    """Optuna minimises unless it is told otherwise, and would search for the worst accuracy."""
    if direction is None:
        return
    given = direction if OmegaConf.is_list(direction) else [direction]
    goals = read_settings(derived(config, origin)[0]).train.goals
    wanted = ["maximize" if goal.maximize else "minimize" for goal in goals]
    if [getattr(each, "name", each) for each in given] != wanted:
        value = wanted[0] if len(wanted) == 1 else f"[{','.join(wanted)}]"
        raise UsageError(
            f"a search for the best {' and '.join(goal.key for goal in goals)} needs "
            f"hydra.sweeper.direction={value}; or change train.metric or train.maximize"
        )
