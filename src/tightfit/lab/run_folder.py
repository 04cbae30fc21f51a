"""The files of one run. docs/lab.md describes their format."""

from __future__ import annotations

import io
import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor

from tightfit.lab.files import write_atomically

FORMAT_VERSION = 1
_CONFIG, _METRICS, _SUMMARY, _SNAPSHOT, _PLAN = (
    "config.yaml",
    "metrics.jsonl",
    "summary.json",
    "snapshot.pt",
    "plan.json",
)


def _as_json(values: Mapping[str, Any], indent: int | None = None) -> str:
    # JSON has no NaN or infinity.
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }
    return json.dumps(finite, indent=indent) + "\n"


class RunFolder:
    def __init__(self, path: Path, config: dict[str, Any], writes: bool = True):
        """Of the ranks that share a folder, one `writes`."""
        self.path, self._config, self._writes = path, config, writes
        if writes:
            path.mkdir(parents=True, exist_ok=True)
            self._set_earlier_run_aside()
        self._write(_CONFIG, OmegaConf.to_yaml(config).encode())

    def _write(self, name: str, content: bytes) -> None:
        if self._writes:
            write_atomically(self.path / name, content)

    def _set_earlier_run_aside(self) -> None:
        files = [self.path / name for name in (_CONFIG, _METRICS, _SUMMARY, _SNAPSHOT, _PLAN)]
        if files := [file for file in files if file.exists()]:
            names = (self.path / f"earlier-{number}" for number in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            aside.mkdir()
            for file in files:
                file.rename(aside / file.name)

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        if self._writes:
            with (self.path / _METRICS).open("a") as file:
                file.write(_as_json(row))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        content = _as_json({"format_version": FORMAT_VERSION, **summary}, indent=2)
        self._write(_SUMMARY, content.encode())

    def write_plan(self, state: Mapping[str, Any]) -> None:
        self._write(_PLAN, _as_json(state).encode())

    def write_snapshot(
        self, state: Mapping[str, Tensor], step: int, labels: list[str] | None
    ) -> None:
        if not self._writes:
            return
        weights = {name: tensor.cpu() for name, tensor in state.items()}
        snapshot = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "config": self._config,
            "model": weights,
            "labels": labels,
        }
        torch.save(snapshot, buffer := io.BytesIO())
        self._write(_SNAPSHOT, buffer.getvalue())
