"""Notices that a run's data or the user's code has changed, before results of both are mixed."""

from __future__ import annotations

import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tightfit.lab.allowed import Allowed
from tightfit.lab.config import RunSettings, read_settings
from tightfit.lab.data.batches import Batches
from tightfit.lab.errors import UsageError
from tightfit.lab.models import pretrained
from tightfit.lab.own_formats import register_formats
from tightfit.lab.parts.earlier_run import encoding_for
from tightfit.lab.runs.checksums import Inputs
from tightfit.lab.runs.folder import ORIGIN, RESULTS, SUMMARY, RunFolder
from tightfit.lab.runs.origin import WITHOUT_EFFECT, Config, settings_in
from tightfit.lab.runs.source import read_source, source_file

_NOT_READ = [key.removeprefix("data.") for key in WITHOUT_EFFECT]
_NAMES_THE_DATA = ("data.name", "data.path", "data._target_")


def inputs_of(settings: RunSettings, batches: Batches, began_in: Path) -> Inputs:
    steps = 0 if settings.evaluate else settings.train.steps(batches.per_epoch)
    keys = {key: x for key, x in vars(settings.data).items() if key not in _NOT_READ}
    is_pretrained = settings.model.get("_target_") == pretrained.TARGET
    reading = [
        keys,
        is_pretrained and settings.model.get("name"),  # it brings its tokenizer
        settings.evaluate or settings.init,  # and an earlier run its characters
        [settings.seed, settings.train.batch_size, steps] if batches.is_read_as_needed else [],
    ]
    text = json.dumps(reading, sort_keys=True, default=str)
    return Inputs(
        data=batches.checksums(steps),
        code={str(definition): definition.checksum for definition in settings.own_code()},
        reading=hashlib.sha256(text.encode()).hexdigest()[:16],
        source=source_checksum(settings, began_in),
    )


def source_of(settings: RunSettings, began_in: Path) -> Path | None:
    key, named = ("evaluate", settings.evaluate) if settings.evaluate else ("init", settings.init)
    return None if named is None else source_file(key, named, began_in)


def source_checksum(settings: RunSettings, began_in: Path) -> int | None:
    """From the checksums that the file holds of its parts. A resumed run may have lost the file."""
    with suppress(UsageError, zipfile.BadZipFile):
        if (file := source_of(settings, began_in)) is not None:
            with zipfile.ZipFile(file) as archive:
                tensors = [x.CRC for x in archive.infolist() if "/data/" in x.filename]
            return zlib.crc32(repr(tensors).encode())
    return None


def _read_again(folder: RunFolder, settings: RunSettings) -> Inputs:
    """The inputs that a stored run would have now."""
    began_in = Path(folder.read_origin().directory)
    if (stored := folder.read_snapshot(with_tensors=False)) is None:
        file = source_of(settings, began_in)
        stored = None if file is None else read_source(file, with_tensors=False)
    encoding, cpu = encoding_for(settings, stored), torch.device("cpu")
    batches = settings.data.load(settings.train.batch_size, settings.seed, cpu, encoding)
    return inputs_of(settings, batches, began_in)


def _since(folder: RunFolder) -> str:
    return f"the job in {folder.path} ran; put it back, or start a sweep in another folder"


def check_finished_job(folder: RunFolder, settings: RunSettings, allowed: Allowed) -> None:
    """A sweep may skip the job only if its result is still that of its config."""
    if (before := Inputs.in_folder(folder)) is not None:
        now = _read_again(folder, settings)
        before.check_data(now, _since(folder), allowed)
        before.check_code(now, _since(folder), allowed)


def check_other_jobs(own: RunFolder, config: Config, now: Inputs, allowed: Allowed) -> None:
    """A job that is about to run must have the data and the code that its sweep's others had."""
    alike = []
    for folder, theirs, before in _other_jobs(own):
        before.check_code(now, _since(folder), allowed)
        source = config.get("evaluate") or config.get("init")
        is_same_source = source == (theirs.get("evaluate") or theirs.get("init"))
        if is_same_source and len({before.source, now.source} - {None}) > 1:
            allowed.raise_if(f"{source} has changed since {_since(folder)}", unless="changed_data")
        if all(settings_in(theirs).get(x) == settings_in(config).get(x) for x in _NAMES_THE_DATA):
            alike.append((folder, theirs, before))
    comparable = [(folder, before) for folder, _, before in alike if before.reading == now.reading]
    for folder, before in comparable:
        before.check_data(now, _since(folder), allowed)
    if alike and not comparable and "changed_data" not in allowed.names:
        # One job stands for all, since each was checked against those before it.
        folder, theirs, before = alike[0]
        try:
            again = _read_again(folder, read_settings(theirs))
        except UsageError:  # its own arguments may name a file that this job does not need
            return
        finally:
            register_formats(config["precision"].get("formats"))  # in place of the other job's
        before.check_data(again, _since(folder), allowed)


def _other_jobs(own: RunFolder) -> Iterator[tuple[RunFolder, dict[str, Any], Inputs]]:
    """Those that have a result, or a snapshot to go on from."""
    for origin in sorted(own.path.parent.glob(f"*/{ORIGIN}")):
        with suppress(UsageError, OSError):  # such a job reports its own damage
            summary = (folder := RunFolder(origin.parent)).read(SUMMARY)
            counts = summary.get("status") in RESULTS or "snapshot_step" in summary
            if folder != own and counts and (inputs := Inputs.in_folder(folder)) is not None:
                yield folder, folder.read_config(), inputs
