"""The checksums that a run stores of its data and of the user's code."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from tightfit.lab.allowed import Allowed
from tightfit.lab.errors import UsageError
from tightfit.lab.runs.folder import ENVIRONMENT, RunFolder

BASIC = "basic"  # the name of `Batches.checksum` among others


class Inputs(NamedTuple):
    """Checksums of what a run depends on beside its config."""

    data: dict[str, int]  # as `Batches.checksums` gives them
    code: dict[str, int]  # of each definition in the user's modules
    reading: str = ""  # stands for the settings under which the same data has these checksums
    source: int | None = None  # of the file that `init=` or `evaluate=` names

    @classmethod
    def in_environment(cls, folder: RunFolder) -> Inputs | None:
        starts = [x["inputs"] for x in folder.read(ENVIRONMENT).get("starts", []) if "inputs" in x]
        # A resumed run reads its data again, but not the weights that it began with.
        return cls(**starts[-1])._replace(source=starts[0]["source"]) if starts else None

    @classmethod
    def in_folder(cls, folder: RunFolder) -> Inputs | None:
        if (inputs := cls.in_environment(folder)) is not None:
            return inputs
        with suppress(UsageError):
            if snapshot := folder.read_snapshot(with_tensors=False):
                return cls(**snapshot["inputs"])
        return None

    def has_other_data(self, other: Inputs) -> bool:
        return bool(_differing(self.data, other.data))

    def check_data(self, now: Inputs, since: str, allowed: Allowed) -> None:
        if self.has_other_data(now):
            allowed.raise_if(f"the data has changed since {since}", unless="changed_data")

    def check_code(self, now: Inputs, since: str, allowed: Allowed) -> None:
        if names := _differing(self.code, now.code):
            allowed.raise_if(f"{', '.join(names)} has changed since {since}", unless="changed_code")


def _differing(before: dict[str, int], now: dict[str, int]) -> list[str]:
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name])
