"""The files of one run. docs/lab.md describes their format."""

from __future__ import annotations

import itertools
import json
import math
import os
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from tightfit.lab.errors import UsageError, first_line, say_once
from tightfit.lab.files import read_json, remove_partial_files, replacing, write_atomically
from tightfit.lab.runs.origin import Config, RunOrigin, fingerprint_of
from tightfit.lab.runs.upgrade import upgrade_config, upgrade_snapshot
from tightfit.lab.schema import keys_of

FORMAT_VERSION = 2  # in version 1, each rank of FSDP stored its shards of the optimiser's state
CONFIG, ORIGIN, METRICS, SUMMARY, SNAPSHOT, BEST, PLAN, ENVIRONMENT = _FILES = (
    "config.yaml",
    "origin.json",
    "metrics.jsonl",
    "summary.json",
    "snapshot.pt",
    "best.pt",
    "plan.json",
    "environment.json",
)
EARLIER = "earlier-"
RESULTS = ("finished", "diverged")  # the statuses of a run that has nothing left to do
Row = dict[str, Any]
Snapshot = dict[str, Any]


def _as_json(values: Mapping[str, Any], indent: int | None = None) -> bytes:
    # JSON has no NaN or infinity, so they are stored as null.
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }
    return (json.dumps(finite, indent=indent) + "\n").encode()


def _with_nans(values: Row) -> Row:
    return {key: math.nan if value is None else value for key, value in values.items()}


def _check_version(stored: object, path: Path) -> None:
    if not (isinstance(stored, dict) and isinstance(version := stored.get("format_version"), int)):
        raise UsageError(f"{path} has no format version, so tightfit did not write it")
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}; upgrade tightfit to open it")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def holds_a_run(self) -> bool:
        return any((self.path / name).exists() for name in _FILES)

    def is_run_of(self, config: Config) -> bool:
        """Whether the run here began with this config. The snapshot tells if the origin is lost."""
        stored = self.read(ORIGIN).get("fingerprint")
        if stored is None and (snapshot := self.read_snapshot()):
            stored = fingerprint_of(snapshot["config"])
        return bool(stored == fingerprint_of(config))

    def read(self, name: str) -> Row:
        """The summary or the origin. It is empty if the file is absent or damaged."""
        if stored := read_json(self.path / name):
            _check_version(stored, self.path / name)
        return _with_nans(stored)

    def read_origin(self) -> RunOrigin:
        return RunOrigin(
            **{key: x for key, x in self.read(ORIGIN).items() if key in keys_of(RunOrigin)}
        )

    def read_config(self) -> Config:
        try:
            config: Any = OmegaConf.to_container(OmegaConf.load(self.path / CONFIG))
        except Exception as error:  # the system's, YAML's or OmegaConf's
            raise UsageError(f"cannot read {self.path / CONFIG}: {first_line(error)}") from None
        if not isinstance(config, dict) or not config:
            raise UsageError(f"{self.path / CONFIG} holds no config")
        return upgrade_config(config)

    def read_metrics(self) -> list[Row]:
        """Leaves out damaged lines, with a warning unless the last one is merely unfinished."""
        path, rows = self.path / METRICS, list[Row]()
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        damaged = []
        for number, line in enumerate(lines, start=1):
            try:
                row = _with_nans(json.loads(line))
                if row["step"] > (rows[-1]["step"] if rows else -1):
                    rows.append(row)
            except (ValueError, AttributeError, KeyError, TypeError):
                if line.strip() and line.endswith((b"\n", b"\r")):
                    damaged.append(number)
        if damaged:
            say_once(f"warning: {path} has damaged lines, from line {damaged[0]}; skipping them")
        return rows

    def read_snapshot(self, name: str = SNAPSHOT, with_tensors: bool = True) -> Snapshot | None:
        """Without `with_tensors` it is quick, because they are neither read nor checked."""
        if not (path := self.path / name).exists():
            return None
        import torch  # here, so that a report need not wait for it

        try:
            with zipfile.ZipFile(path) as archive:  # torch does not compare the checksums
                if with_tensors and (damaged := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(damaged)
            snapshot = torch.load(
                path, map_location="cpu", weights_only=True, mmap=not with_tensors
            )
        except pickle.UnpicklingError:
            raise UsageError(f"{path} holds objects that weights_only=True does not load") from None
        except (zipfile.BadZipFile, RuntimeError, EOFError, ValueError):
            raise UsageError(f"{path} is truncated or damaged") from None
        _check_version(snapshot, path)
        return upgrade_snapshot(snapshot)

    def begin(self, config: Config, origin: RunOrigin) -> None:
        self.set_run_aside()
        self.write_origin(origin, config)
        self.write_config(config)

    def set_run_aside(self) -> None:
        if files := [self.path / name for name in _FILES if (self.path / name).exists()]:
            names = (self.path / f"{EARLIER}{number}" for number in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            aside.mkdir()
            for file in files:
                file.rename(aside / file.name)

    def rewind(self, rows: list[Row]) -> None:
        """Keeps only these rows of the metrics, and removes what a killed process has left."""
        write_atomically(self.path / METRICS, b"".join(map(_as_json, rows)))
        remove_partial_files(self.path)

    def append_metrics(self, row: Row) -> None:
        with (self.path / METRICS).open("ab") as file:
            file.write(_as_json(row))

    def write_config(self, config: Config) -> None:
        write_atomically(self.path / CONFIG, OmegaConf.to_yaml(config).encode())

    def write_origin(self, origin: RunOrigin, config: Config) -> None:
        self._write(ORIGIN, {**asdict(origin), "fingerprint": fingerprint_of(config)})

    def write_summary(self, summary: Row) -> None:
        self._write(SUMMARY, summary)

    def write_plan(self, state: Mapping[str, Any]) -> None:
        write_atomically(self.path / PLAN, _as_json(state))

    def add_environment(self, step: int, environment: Row) -> None:
        """A resumed run gets a further entry if its code, versions or device have changed."""
        starts = [each for each in self.read(ENVIRONMENT).get("starts", []) if each["step"] < step]
        if not starts or starts[-1] | environment != starts[-1]:
            starts.append({"step": step, **environment})
        self._write(ENVIRONMENT, {"starts": starts})

    def write_snapshot(self, snapshot: Snapshot) -> None:
        with (self.path / METRICS).open("ab") as metrics:
            os.fsync(metrics.fileno())  # or a power cut could leave the snapshot ahead of them
        self._save(SNAPSHOT, snapshot)

    def write_best(self, weights: Snapshot) -> None:
        self._save(BEST, weights)

    def _save(self, name: str, snapshot: Snapshot) -> None:
        import torch

        with replacing(self.path / name) as file:
            try:
                torch.save({"format_version": FORMAT_VERSION, **snapshot}, file)
            except RuntimeError as error:  # after a failed write, torch also fails to close the zip
                cause = error.__context__
                raise cause if isinstance(cause, OSError) else error from None

    def _write(self, name: str, values: Row) -> None:
        versioned = {"format_version": FORMAT_VERSION, **values}
        write_atomically(self.path / name, _as_json(versioned, indent=2))
