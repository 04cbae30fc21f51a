"""Notices that a run's data or the user's code has changed, before results of both are mixed."""

from __future__ import annotations

import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tightfit.lab.allowed import Allowed
from tightfit.lab.config import Settings, read_settings
from tightfit.lab.data.batches import BASIC, Batches
from tightfit.lab.errors import UsageError
from tightfit.lab.models import pretrained
from tightfit.lab.own_formats import register_formats
from tightfit.lab.runs.folder import ENVIRONMENT, ORIGIN, RESULTS, SUMMARY, RunFolder, Snapshot
from tightfit.lab.runs.origin import WITHOUT_EFFECT, Config, settings_in
from tightfit.lab.runs.source import read_source, source_file
from tightfit.lab.train.weights import encoding_for

_NOT_READ = [key.removeprefix("data.") for key in WITHOUT_EFFECT]
_NAMES_THE_DATA = ("data.name", "data.path", "data._target_")


class Inputs(NamedTuple):
    """Checksums of what a run depends on beside its config."""

    data: dict[str, int]  # as `Batches.checksums` gives them
    code: dict[str, int]  # of each definition in the user's modules
    reading: str = ""  # stands for the settings under which the same data has these checksums
    source: int | None = None  # of the file that `init=` or `evaluate=` names

    @classmethod
    def of(cls, settings: Settings, batches: Batches, began_in: Path) -> Inputs:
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
        return cls(
            data=batches.checksums(steps),
            code={str(definition): definition.checksum for definition in settings.own_code()},
            reading=hashlib.sha256(text.encode()).hexdigest()[:16],
            source=source_checksum(settings, began_in),
        )

    @classmethod
    def in_snapshot(cls, snapshot: Snapshot) -> Inputs:
        """Those of the first two releases have only one checksum."""
        if "inputs" in snapshot:
            return cls(**snapshot["inputs"])
        return cls(data={BASIC: snapshot["data_checksum"]}, code={})

    @classmethod
    def in_folder(cls, folder: RunFolder) -> Inputs | None:
        starts = [x["inputs"] for x in folder.read(ENVIRONMENT).get("starts", []) if "inputs" in x]
        if starts:  # a resumed run reads its data again, but not the weights that it began with
            return cls(**starts[-1])._replace(source=starts[0]["source"])
        with suppress(UsageError):
            if snapshot := folder.read_snapshot(with_tensors=False):
                return cls.in_snapshot(snapshot)
        return None

    def has_other_data(self, other: Inputs) -> bool:
        return bool(_differing(self.data, other.data))

    def check_data(self, now: Inputs, since: str, allowed: Allowed) -> None:
        if self.has_other_data(now):
            allowed.check("changed_data", f"the data has changed since {since}")

    def check_code(self, now: Inputs, since: str, allowed: Allowed) -> None:
        if names := _differing(self.code, now.code):
            allowed.check("changed_code", f"{', '.join(names)} has changed since {since}")


def _differing(before: dict[str, int], now: dict[str, int]) -> list[str]:
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name])


def _source_of(settings: Settings, began_in: Path) -> Path | None:
    key, named = ("evaluate", settings.evaluate) if settings.evaluate else ("init", settings.init)
    return None if named is None else source_file(key, named, began_in)


def source_checksum(settings: Settings, began_in: Path) -> int | None:
    """From the checksums that the file holds of its parts. A resumed run may have lost the file."""
    with suppress(UsageError, zipfile.BadZipFile):
        if (file := _source_of(settings, began_in)) is not None:
            with zipfile.ZipFile(file) as archive:
                tensors = [x.CRC for x in archive.infolist() if "/data/" in x.filename]
            return zlib.crc32(repr(tensors).encode())
    return None


def _read_again(folder: RunFolder, settings: Settings) -> Inputs:
    """The inputs that a stored run would have now."""
    began_in = Path(folder.read_origin().directory)
    if (stored := folder.read_snapshot(with_tensors=False)) is None:
        file = _source_of(settings, began_in)
        stored = None if file is None else read_source(file, with_tensors=False)
    encoding, cpu = encoding_for(settings, stored), torch.device("cpu")
    batches = settings.data.load(settings.train.batch_size, settings.seed, cpu, encoding)
    return Inputs.of(settings, batches, began_in)


def _since(folder: RunFolder) -> str:
    return f"the job in {folder.path} ran; put it back, or start a sweep in another folder"


def check_finished_job(folder: RunFolder, settings: Settings, allowed: Allowed) -> None:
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
            allowed.check("changed_data", f"{source} has changed since {_since(folder)}")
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
