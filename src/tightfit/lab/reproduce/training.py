"""Runs a table's training jobs as a sweep would, several at a time."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch

from tightfit.lab.config import composed
from tightfit.lab.errors import one_line
from tightfit.lab.runs.folder import RunFolder
from tightfit.lab.runs.jobs import run_job
from tightfit.lab.timing import keep_freed_memory


class Job(NamedTuple):
    name: str
    overrides: list[str]
    path: Path

    @classmethod
    def of(cls, folder: Path, setting: list[str], variant: str) -> Job:
        own = variant.split()
        subfolder = re.sub(r"[^\w.=]+", "-", variant.replace("precision.", "")).strip("-")
        return cls(name=" ".join(own), overrides=setting + own, path=folder.absolute() / subfolder)


class _Outcome(NamedTuple):
    job: Job
    seconds: float
    error: str | None


def train_all(jobs: Sequence[Job], workers: int, is_pinned: bool) -> list[str]:
    """Returns the errors. `is_pinned` gives each job one thread, as results depend on the count."""
    errors, start = [], time.monotonic()
    if is_pinned or workers > 1:
        outcomes = _in_processes(jobs, workers, is_pinned)
    else:
        outcomes = map(_train, jobs)
    for number, (job, seconds, error) in enumerate(outcomes, start=1):
        minutes = (time.monotonic() - start) / 60
        result = f"{seconds:.0f} s" if error is None else f"failed: {error}"
        print(f"  {number}/{len(jobs)} after {minutes:.0f} min, {job.name}: {result}", flush=True)
        if error is not None:
            errors.append(error)
    return errors


def _train(job: Job) -> _Outcome:
    config, origin = composed(job.overrides)
    job.path.mkdir(parents=True, exist_ok=True)
    if not (folder := RunFolder(job.path)).is_run_of(config):
        folder.set_run_aside()  # it is of another device, or of an earlier recipe
    start, error = time.monotonic(), None
    with (job.path / "log.txt").open("a", encoding="utf-8") as log, redirect_stdout(log):
        try:
            run_job(config, job.path, origin, in_sweep=True)
        except Exception as failure:
            error = one_line(failure)
    return _Outcome(job, time.monotonic() - start, error)


def _in_processes(jobs: Sequence[Job], workers: int, is_pinned: bool) -> Iterator[_Outcome]:
    waiting, context = iter(jobs), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        workers, context, initializer=_start_worker, initargs=(is_pinned,)
    ) as pool:
        # Jobs are not queued ahead, because a queued job would still start after Ctrl-C.
        running = {pool.submit(_train, job) for job in itertools.islice(waiting, workers)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
            running |= {pool.submit(_train, job) for job in itertools.islice(waiting, len(done))}


def _start_worker(is_pinned: bool) -> None:
    keep_freed_memory()
    if is_pinned:
        torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Otherwise a worker whose parent was killed would keep its run folder locked."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
