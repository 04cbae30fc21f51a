"""Reads the run that `evaluate=` or `init=` names. Nothing here changes that run's folder."""

from __future__ import annotations

from pathlib import Path

from tightfit.lab.errors import UsageError
from tightfit.lab.files import user_path
from tightfit.lab.runs.folder import CONFIG, SNAPSHOT, RunFolder, Snapshot
from tightfit.lab.runs.origin import only_scores


def source_file(key: str, named: str, directory: Path = Path()) -> Path:
    """A run folder stands for its snapshot. A relative path is also looked for in `directory`."""
    path = user_path(named)
    path = directory / path if not path.exists() and (directory / path).exists() else path
    if (file := path / SNAPSHOT if path.is_dir() else path).is_file():
        return file
    if (path / CONFIG).exists():
        is_evaluation = only_scores(RunFolder(path).read_config())
        why = "is an evaluation, and has no weights" if is_evaluation else "has no snapshot yet"
    elif any(path.glob(f"*/{CONFIG}")):
        why = "holds several runs; name one of them, or after -m several with commas between"
    else:
        why = "is not a run folder" if path.exists() else "does not exist"
    raise UsageError(f"{key}: {path} {why}")


def read_source(file: Path, with_tensors: bool = True) -> Snapshot:
    snapshot = RunFolder(file.parent).read_snapshot(file.name, with_tensors)
    assert snapshot is not None
    return snapshot
