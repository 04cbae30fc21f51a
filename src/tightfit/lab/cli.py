"""The command line behind `train.py` and `tightfit-train`."""

from __future__ import annotations

import os
import re
import sys
import traceback
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig

from tightfit.formats.names import suggestion
from tightfit.lab.parallel.launch import as_a_rank, find_launch
from tightfit.lab.settings import UsageError, unknown_key

_EXPECTED = (UsageError, HydraException, OSError)
_NAMING_GROUPS = ("model", "data", "ckpt", "precision")


def config_folder() -> Path:
    """A wheel carries `conf` inside the package; a checkout has it at the top."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"


def _job(config: DictConfig, wants_traceback: bool) -> None:
    from tightfit.lab.loop import train  # here, so that --help and typing errors answer sooner

    job = HydraConfig.get()
    name = " ".join(f"{group}={job.runtime.choices[group]}" for group in _NAMING_GROUPS)
    if (parallel := job.runtime.choices["parallel"]) != "none":
        name += f" parallel={parallel}"
    try:
        train(config, Path(job.runtime.output_dir), name)
    except Exception as error:
        if (launch := find_launch()) is not None and launch.processes > 1:
            # At once, in a sweep too, for the other ranks wait for this one.
            if wants_traceback or not isinstance(error, _EXPECTED):
                traceback.print_exc()
            sys.exit(f"error on rank {launch.rank}: {_one_line(error)}")
        if job.mode == RunMode.RUN and isinstance(error, _EXPECTED) and not wants_traceback:
            sys.exit(f"error: {_one_line(error)}")  # before Hydra adds lines of its own
        if job.mode == RunMode.MULTIRUN:
            # Hydra goes on in silence, and the traceback would keep this job's tensors alive.
            print(f"job {job.job.num} failed: {_one_line(error)}", file=sys.stderr, flush=True)
            traceback.clear_frames(error.__traceback__)
        raise


def _one_line(error: BaseException) -> str:
    text = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        near = suggestion(name, error.options)
        return f"unknown {group} {name!r}{near}; use one of {', '.join(error.options)}"
    if isinstance(error, HydraException):
        # Hydra's own advice, to add the key with "+", would only hide a typing error.
        if match := re.match(r"Could not override '([^']+)'", text):
            return str(unknown_key(match[1]))
        cause = (
            f": {error.__cause__}" if error.__cause__ and str(error.__cause__) not in text else ""
        )
        return f"{text.splitlines()[0]}{cause}".splitlines()[0]
    return text if isinstance(error, UsageError) else f"{type(error).__name__}: {text}"


def main() -> None:
    wants_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors instead of printing them

    @hydra.main(str(config_folder()), "config", version_base="1.3")
    def job(config: DictConfig) -> None:
        _job(config, wants_traceback)

    try:
        with as_a_rank():
            job()
    except _EXPECTED as error:
        if wants_traceback:
            raise
        sys.exit(f"error: {_one_line(error)}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
