"""Finds the ways in which a plan could pack a value, and times each on its first tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from tightfit.budget.probe.records import PackingRecord, ValueRecord, Work, kind_of
from tightfit.budget.runtime.packing import Packer, exact_packer
from tightfit.formats.format import DTYPES
from tightfit.replay.operators import Arguments, Operator
from tightfit.storage.compact import as_bits, as_lossy

Timer = Callable[[Hashable, Callable[[], Any]], tuple[Any, Work]]
"""It takes the kind of work and a function, and also returns that function's result."""


class Packings:
    def __init__(self, lossy: str | None):
        self._lossy = lossy
        self._by_kind: dict[Hashable, PackingRecord] = {}

    def works(self) -> list[Work]:
        return [work for each in self._by_kind.values() for work in (each.pack, each.unpack)]

    def try_on(
        self, value: ValueRecord, output: Tensor, operator: Operator, args: Arguments, timed: Timer
    ) -> None:
        """Sets the value's `packing` or its `mask`, if it can have one."""

        def record(name: Hashable, packer: Packer, is_lossy: bool = False) -> PackingRecord:
            kind = name, output.shape, output.dtype, output.device
            if kind not in self._by_kind:
                packed, packing = timed(("pack", kind), lambda: packer(output))
                _, unpacking = timed(("unpack", kind), packed.load)
                self._by_kind[kind] = PackingRecord(packed.nbytes, is_lossy, packing, unpacking)
            return self._by_kind[kind]

        if packer := exact_packer(operator, args, output):
            value.packing = record((operator.name, kind_of(args)), packer)
        elif output.dtype in DTYPES:
            if operator.is_relu:
                value.mask = record("mask", as_bits)
            is_activation = value.position == 0 and operator.may_pack_lossily
            has_values = operator.is_repeatable  # the output of `empty` has none
            if self._lossy is not None and is_activation and has_values and output.sum().isfinite():
                packer = functools.partial(as_lossy, self._lossy)
                value.packing = record(self._lossy, packer, is_lossy=True)
