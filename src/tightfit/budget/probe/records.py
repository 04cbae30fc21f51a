"""What a probe finds out about a step. A mark is a moment of its timeline."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tightfit.budget.runtime.follower import Use
from tightfit.core.views import is_plain
from tightfit.replay.fingerprint import Fingerprint
from tightfit.replay.operators import Operator
from tightfit.storage.timeline import Reader, Role, Span


@dataclass(eq=False)
class Work:
    """Something that the probe ran and timed."""

    kind: Hashable  # equal for work that takes equally long
    seconds: float
    mark: int


@dataclass(eq=False)
class PackingRecord:
    """One way to store a value in fewer bytes."""

    nbytes: int
    is_lossy: bool
    pack: Work
    unpack: Work


@dataclass(eq=False, kw_only=True)
class StorageRecord(Span):
    """The probe holds no saved tensor, so it is `freed` when the forward lets go of it."""

    device: torch.device
    readers: list[SaveRecord] = field(default_factory=list)
    must_stay: bool = False  # after saving it, the forward itself loads, releases or replaces it

    @property
    def is_outside(self) -> bool:
        """Whether it was there before the step."""
        return self.role is not Role.ACTIVATION


@dataclass(eq=False)
class ValueRecord:
    """What a storage holds between two writes."""

    storage: StorageRecord
    maker: OperatorRecord | None = None
    position: int = 0  # among its maker's outputs
    is_repeatable: bool = False
    is_overwritten: bool = False
    is_saved: bool = False
    was_saved: bool = False  # until a write made those tensors views of the next value
    needs_gradient: bool = False
    checksum: Fingerprint = None
    packing: PackingRecord | None = None
    mask: PackingRecord | None = None
    readers: list[OperatorRecord] = field(default_factory=list)


@dataclass(eq=False)
class OperatorRecord:
    operator: Operator
    name: str  # as in a plan's instructions
    inputs: list[ValueRecord]
    written: ValueRecord | None  # what it changes in place, unless it overwrites all of it
    module: str | None  # the name of the innermost that is running
    is_repeatable: bool = False
    is_smooth: bool = False
    has_gradient: bool = False
    extra_bytes: int = 0  # held to run it again: random state, and copies of small inputs
    touched_bytes: int = 0
    multiplications: int = 0
    elements: int = 0
    start: int = 0  # a mark, as `end` is
    end: int = 0
    writes: list[StorageRecord] = field(default_factory=list)
    work: Work = field(init=False)  # of running it again
    outputs: list[ValueRecord] = field(default_factory=list)


@dataclass(eq=False)
class SaveRecord(Reader):
    value: ValueRecord
    use: Use
    nbytes: int  # of the blank that stands in for it, if the backward reads only its shape
    module: str | None


@dataclass(eq=False)
class CallRecord:
    """One call of a module. Each range holds the numbers of what lies within it."""

    kind: str
    only_reads: bool  # it is known to write to none of its inputs
    operators: range
    saves: range
    calls: range  # itself included
    views: int = 0  # those that it makes outside inner calls, which a tape must pass on too


def kind_of(argument: Any) -> Hashable:
    """Equal for arguments on which an operator takes equally long."""
    if isinstance(argument, Tensor) and is_plain(argument):
        return argument.shape, argument.stride(), argument.dtype, argument.device
    if isinstance(argument, (list, tuple)):
        return tuple(map(kind_of, argument))
    return argument if isinstance(argument, (int, str, torch.dtype)) else None
