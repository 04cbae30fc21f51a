"""Where a table is worked out. Results stay in its folder, so an interrupted table can go on."""

from __future__ import annotations

import json
import platform
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from tightfit.lab.files import read_json, write_atomically
from tightfit.lab.report.runs import Group, Run
from tightfit.lab.reproduce.training import Job, train_all

SCALES = ("smoke", "cpu", "paper")
TINY_GPT = "data=text model.depth=1 model.width=16 data.context=8 data.holdout=0.001"
Value = TypeVar("Value")
Key = TypeVar("Key", bound=Hashable)


@dataclass
class Workspace:
    scale: str
    folder: Path
    device: torch.device
    workers: int = 1
    overrides: Sequence[str] = ()  # for every training run
    failures: list[str] = field(default_factory=list)

    @property
    def conditions(self) -> str:
        if self.device.type == "cuda":
            hardware = torch.cuda.get_device_name(self.device)
        else:
            hardware = f"{platform.machine()}, {torch.get_num_threads()} threads"
        return f"torch {torch.__version__} on {hardware}"

    @property
    def is_smoke(self) -> bool:
        return self.scale == "smoke"

    def shortened(self, items: Iterable[Value], *, smoke: int) -> list[Value]:
        """All the items, or at smoke scale only the first few."""
        return list(items)[:smoke] if self.is_smoke else list(items)

    def by_scale(self, *, smoke: Value, cpu: Value, paper: Value) -> Value:
        return {"smoke": smoke, "cpu": cpu, "paper": paper}[self.scale]

    def measured(self, name: str, measure: Callable[[], Any]) -> Any:
        """Calls `measure`, unless its result on this hardware is stored. It must be plain data."""
        path = self.folder / "measured.json"
        stored = read_json(path)
        known = stored.setdefault(self.conditions, {})
        if name not in known:
            start = time.monotonic()
            torch.manual_seed(0)
            known[name] = measure()
            write_atomically(path, json.dumps(stored, indent=1).encode())
            print(f"  {name}: {time.monotonic() - start:.0f} s", flush=True)
        return known[name]

    def trained(self, setting: str, variants: Mapping[Key, str], seeds: int) -> dict[Key, Group]:
        """Trains with the overrides of `setting` and of each variant, from each seed."""
        common = [*setting.split(), *self.overrides]
        jobs = {
            key: [Job.of(self.folder, common, f"{variant} seed={seed}") for seed in range(seeds)]
            for key, variant in variants.items()
        }
        # Seed by seed, so that an early look at the folder shows every variant.
        by_seed = [jobs[key][seed] for seed in range(seeds) for key in variants]
        self.failures += train_all(by_seed, self.workers, is_pinned=self.scale == "cpu")
        return {key: Group([Run.read(job.path) for job in own]) for key, own in jobs.items()}


def describe(setting: str, seeds: int) -> str:
    command = " ".join(["python train.py", *setting.split()])
    over = f"mean ± standard deviation of {seeds} seeds" if seeds > 1 else "one seed"
    return f"Runs: `{command}`; {over}."
