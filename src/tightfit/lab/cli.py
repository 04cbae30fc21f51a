"""The command line behind `train.py` and `tightfit-train`.

It imports torch only once a job starts, so that `--help` and a mistyped key are answered at once.
"""

from __future__ import annotations

import argparse
import itertools
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf

from tightfit.core.names import suggestion
from tightfit.lab.config_files import check_config_file, naming_the_undecodable
from tightfit.lab.errors import UsageError, as_override, exiting_in_one_line, one_line
from tightfit.lab.files import user_path
from tightfit.lab.help import showing_help
from tightfit.lab.keys import config_folder, unknown_key
from tightfit.lab.parallel.launch import as_a_rank, find_launch
from tightfit.lab.runs.grid import fitting_each_job, left_to_the_jobs

_FLAGS_WITH_A_PATH = ("-cd", "--config-dir", "-cp", "--config-path", "-cn", "--config-name")
_MEANT_FOR_HYDRA = r"[\[{]|\$\{|(range|choice|interval|glob|tag|sort|shuffle|int|float)\("


def main() -> None:
    wants_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors instead of printing them
    OmegaConf.register_new_resolver("job_folder", _job_folder, replace=True)

    with exiting_in_one_line(wants_traceback), as_a_rank(), tempfile.TemporaryDirectory() as unused:
        varied = _varied_keys(sys.argv)

        @hydra.main(str(config_folder()), "config", version_base="1.3")
        def job(config: DictConfig) -> Any:
            from tightfit.lab.runs.hydra_job import run_hydra_job

            values = run_hydra_job(config, varied, wants_traceback)
            return values[0] if len(values) == 1 else values

        _adapt(sys.argv, unused)
        if "-m" in sys.argv or "--multirun" in sys.argv:
            for at in _places_of_overrides(sys.argv):
                sys.argv[at] = left_to_the_jobs(sys.argv[at], varied)
        name, folders = _config_file_in(sys.argv)
        try:
            with naming_the_undecodable([*folders, str(config_folder())]), fitting_each_job():
                check_config_file(name, folders)
                with showing_help(sys.argv, folders):
                    job()
        except HydraException as error:
            explain(error)
            raise


def _job_folder(number: int, *, _root_: DictConfig) -> str:
    from tightfit.lab.runs.sweep import job_folder

    return job_folder(number, _root_)


def _config_file_in(arguments: list[str]) -> tuple[str, list[str]]:
    """The config's name, and the user's folder if the command has one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("--config-dir", "-cd", action="append", default=[])
    parser.add_argument("-c")  # Hydra's, which would otherwise be short for both of those
    given = parser.parse_known_args(arguments[1:])[0]
    return given.config_name, given.config_dir[-1:]


def _places_of_overrides(arguments: list[str]) -> list[int]:
    places = []
    for at, (before, word) in enumerate(itertools.pairwise(arguments), start=1):
        if "=" in word and not word.startswith("-") and before not in _FLAGS_WITH_A_PATH:
            places.append(at)
    return places


def _varied_keys(arguments: list[str]) -> list[str]:
    """The keys that the command sweeps. It says how to quote a value that Hydra cannot read."""
    parser, varied = OverridesParser.create(), []
    for word in (arguments[at] for at in _places_of_overrides(arguments)):
        try:
            override = parser.parse_overrides([word])[0]
        except OverrideParseException as error:
            key, _, value = word.partition("=")
            if not re.fullmatch(r"[+~]*[\w./@]+", key) or re.match(_MEANT_FOR_HYDRA, value):
                raise UsageError(f"cannot read {word}: {one_line(error)}") from None
            raise UsageError(
                f"the value of {key} needs quotes within the shell's own: {as_override(key, value)}"
            ) from None
        if override.is_sweep_override():
            varied.append(override.key_or_group)
    return varied


def _adapt(arguments: list[str], unused_folder: str) -> None:
    """Changes the command line for a job that has an earlier run, and for all ranks but the first.

    Hydra would refuse the keys that only the earlier run's config has, so those get a `++`. It
    would also make a new run folder for a resumed run and for each rank, so there it gets one
    that is thrown away.
    """
    places = _places_of_overrides(arguments)
    given = {key: value.strip("'\"") for key, _, value in (a.partition("=") for a in arguments)}
    launch, added = find_launch(), []
    for key in ("resume", "evaluate", "init"):
        if given.get(key, "null") == "null":
            continue
        earlier = user_path(given[key]).resolve()
        earlier = earlier.parent if earlier.suffix == ".pt" else earlier
        folder = Path(given["hydra.run.dir"]).resolve() if "hydra.run.dir" in given else None
        if key == "resume":
            if folder not in (None, earlier):
                raise UsageError("a resumed run goes on in its own folder; leave out hydra.run.dir")
            added = [f"hydra.run.dir='{unused_folder}'", "hydra.job.chdir=false"]
        elif folder == earlier and "resume" not in given:
            raise UsageError(f"{key}= leaves its run as it is; choose another hydra.run.dir")
        for at in places:
            if re.match(r"(?!hydra\.)\w+\.", arguments[at]):
                arguments[at] = f"++{arguments[at]}"
    if launch is not None and launch.rank:
        added += [f"hydra.{mode}.dir='{unused_folder}'" for mode in ("run", "sweep")]
    # Overrides must stand together, and the last one for a key wins.
    after = places[-1] + 1 if places else len(arguments)
    arguments[after:after] = added


def explain(error: HydraException) -> None:
    """Raises a more helpful error for an unknown option or key."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        near, options = suggestion(name, error.options), ", ".join(error.options)
        raise UsageError(f"unknown {group} {name!r}{near}; use one of {options}") from error
    if match := re.match(r"Ambiguous value for argument '([^=]+)=(.*)'", str(error)):
        raise UsageError(
            f"{match[1]}={match[2]} has several values; add -m to sweep over them, or if it is one "
            f"value, write {as_override(match[1], match[2])}"
        ) from error
    # Hydra's own advice, to add the key with "+", would only hide a typing error.
    if match := re.match(r"Could not override '([^']+)'", str(error)):
        siblings = getattr(error.__cause__, "parent_node", None) or ()
        raise unknown_key(match[1], list(map(str, siblings))) from error
