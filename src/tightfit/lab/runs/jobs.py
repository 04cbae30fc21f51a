"""One job of the command line: starts its run, resumes it, or finds that it is done."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from pathlib import Path

from tightfit.lab.allowed import Allowed, names_in
from tightfit.lab.config import RunSettings, check_folder_names, read_settings
from tightfit.lab.errors import UsageError, one_line
from tightfit.lab.files import sole_use_of
from tightfit.lab.parallel.launch import find_launch
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.runs.checksums import Inputs
from tightfit.lab.runs.derived import derived
from tightfit.lab.runs.determinism import deterministic_algorithms
from tightfit.lab.runs.folder import CONFIG, RESULTS, SNAPSHOT, SUMMARY, RunFolder, Snapshot
from tightfit.lab.runs.inputs import check_finished_job, source_checksum
from tightfit.lab.runs.isolation import leaving_the_process_as_found
from tightfit.lab.runs.logbook import Logbook
from tightfit.lab.runs.origin import Config, RunOrigin
from tightfit.lab.runs.resume import check_same_run, reopen, repair
from tightfit.lab.runs.source import read_source, source_file
from tightfit.lab.state.snapshot import threads_of
from tightfit.lab.targets import look_for_modules_in
from tightfit.lab.train import display
from tightfit.lab.train.evaluation import evaluate
from tightfit.lab.train.loop import train


def run_job(config: Config, path: Path, origin: RunOrigin, in_sweep: bool) -> list[float]:
    """Returns the run's value of each metric in `train.metric`.

    A sweep's job goes on with the run in its folder, if that run has the same config.
    """
    check_folder_names(config)
    if resumes := config.get("resume") is not None:
        config, path, origin = reopen(config, origin)
    else:
        config, origin = derived(config, origin)
        look_for_modules_in(Path.cwd(), *map(Path, origin.config_folders))
    folder, launch = RunFolder(path), find_launch()
    is_first = launch is None or launch.rank == 0
    keeps_sweep = in_sweep and is_first and not resumes  # whether it answers for a sweep's folder

    with sole_use_of(path) if is_first else nullcontext(), display.output(is_first):
        if keeps_sweep and folder.is_run_of(config):
            repair(folder, origin)
        elif keeps_sweep and (path / CONFIG).exists():
            raise UsageError(
                f"{path} holds a run with another config; set hydra.sweep.subdir so that each job "
                "has a folder of its own"
            )
        try:
            has_begun = (resumes or keeps_sweep) and (path / CONFIG).exists()
            return _run(config, path, origin, has_begun, in_sweep, checks_if_done=resumes)
        except Exception as error:
            # An error before training leaves a folder as it was, but a sweep must list every job.
            if keeps_sweep:
                with suppress(OSError, UsageError):
                    if not (path / CONFIG).exists():
                        folder.begin(config, origin)
                    if (summary := folder.read(SUMMARY)).get("status") not in RESULTS:
                        failed = {"status": "failed", "error": one_line(error)}
                        folder.write_summary({"steps": 0} | summary | failed)
            raise


def _run(
    config: Config,
    path: Path,
    origin: RunOrigin,
    has_begun: bool,
    in_sweep: bool,
    checks_if_done: bool,
) -> list[float]:
    """The first rank's `path` and `has_begun` hold for all ranks."""
    settings, snapshot = read_settings(config), None
    goals = settings.train.goals
    with deterministic_algorithms() if settings.deterministic else nullcontext():
        ranks = settings.parallel.join(settings.device)
        folder, has_begun = ranks.from_rank(0, (RunFolder(path), has_begun))
        if has_begun:
            summary, origin = ranks.from_rank(0, (folder.read(SUMMARY), folder.read_origin()))
            is_done = summary.get("status") in RESULTS
            if (checks_if_done or not is_done) and (snapshot := folder.read_snapshot()):
                check_same_run(snapshot["config"], config)
            if is_done and settings.evaluate:
                is_done = not ranks.from_rank(0, _has_new_weights(settings, folder, origin))
            if is_done:
                if ranks.is_first and not checks_if_done:
                    with leaving_the_process_as_found(settings, ranks.device):
                        check_finished_job(folder, settings, Allowed(names_in(settings.allow)))
                print(f"nothing to do: the run in {folder.path} has already {summary['status']}")
                return [goal.value_in(summary) for goal in goals]
            _check_not_lost(snapshot, folder.path / SNAPSHOT, summary.get("snapshot_step"), ranks)
        book = Logbook(
            folder=folder,
            config=config,
            origin=origin,
            wandb=settings.wandb,
            resumes=has_begun,
            writes=ranks.is_first,
            device=ranks.device,
        )
        with leaving_the_process_as_found(settings, ranks.device) if in_sweep else nullcontext():
            if settings.only_scores:
                summary = evaluate(settings, ranks, book)
            else:
                with threads_of(snapshot):
                    summary = train(settings, ranks, book, snapshot)
    return [goal.value_in(summary) for goal in goals]


def _has_new_weights(settings: RunSettings, folder: RunFolder, origin: RunOrigin) -> bool:
    """Whether the run that a finished job evaluated has gone on since, or was trained anew."""
    began_in, inputs = Path(origin.directory), Inputs.in_folder(folder)
    file = source_file("evaluate", str(settings.evaluate), began_in)
    if inputs is not None:
        return inputs.source != source_checksum(settings, began_in)
    return bool(folder.read(SUMMARY).get("steps") != read_source(file, with_tensors=False)["step"])


def _check_not_lost(snapshot: Snapshot | None, path: Path, step: int | None, ranks: Ranks) -> None:
    if len(set(ranks.gather(snapshot is None))) > 1:
        raise UsageError(f"every rank must be able to read {path}")
    if snapshot is None and step is not None:
        raise UsageError(
            f"{path}, of step {step}, is missing; put it back, or delete the folder and start again"
        )
