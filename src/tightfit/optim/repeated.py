"""Repeats one weight's update for others like it, at a fraction of the Python.

`FusedStep` decides much that is the same for most weights of a group. A weight that has the same
dtype, count of steps and names of state needs only its own tensors checked. It then waits for
others, and one call of the kernel updates them all. Nothing here outlives a step, so there is
nothing to go stale.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tightfit.core.views import PLAIN_TYPES
from tightfit.formats.rounder import SEEDS
from tightfit.optim.kernels import cpu
from tightfit.optim.kernels.lane_update import LONGEST_GROUP
from tightfit.optim.kernels.variant import EIGHT_BIT
from tightfit.optim.state import (
    SQUARES,
    add_mask_if_needed,
    format_of_codes,
    has_tensor_scale,
    layout_of,
    needs_a_mask,
)

_MOST_WAITING = 1 << 23  # elements. Each may need a bit of a mask until the kernel has run


class WaitingWeights:
    """The weights of one group, as they wait for their `RepeatedStep`s."""

    def __init__(self, update_alone: Callable[[Tensor, dict[str, Any]], RepeatedStep | None]):
        self._update_alone = update_alone
        self._repeats: dict[object, RepeatedStep] = {}
        self._elements = self._draws = 0

    def add(self, parameter: Tensor, state: dict[str, Any]) -> None:
        """The weight is updated by the end of the next `update`."""
        likeness = parameter.dtype, state.get("step"), *state
        repeat = self._repeats.get(likeness)
        if repeat is not None and (count := repeat.take(parameter, state, self._draws)):
            self._elements += count
            self._draws += repeat.draws
            if self._elements >= _MOST_WAITING:
                self.update()
            return
        self.update()  # so that the weights draw their seeds in order
        if (repeat := self._update_alone(parameter, state)) is not None:
            self._repeats[likeness] = repeat

    def update(self) -> None:
        if not self._elements:
            return
        drawn = np.empty(self._draws, np.int64)
        if self._draws:  # the same seeds as from that many calls of `draw_seed`
            torch.from_numpy(drawn).random_(0, SEEDS)
        self._elements = self._draws = 0
        for repeat in self._repeats.values():
            repeat.run(drawn)


class RepeatedStep:
    def __init__(
        self,
        kernel: cpu.Kernel,
        *,
        formats: dict[str, str | None],
        real: torch.dtype,
        seeds: list[int | None],
        step: int | None,
    ):
        """A seed of None is drawn for each weight. `step` is the count after this one."""
        self._kernel, self._formats, self._real = kernel, formats, real
        self._seeds, self._step = seeds, step
        coded = [format for format in formats.values() if format not in (None, EIGHT_BIT)]
        self._multiple = LONGEST_GROUP if any(map(cpu.needs_whole_groups, coded)) else 1
        self.draws = seeds.count(None)
        self._start_again()

    def _start_again(self) -> None:
        self._parameters: list[Tensor] = []
        self._states: list[dict[str, Any]] = []
        self._rows: list[int] = []  # for each weight: its count, its first draw and its addresses

    def take(self, parameter: Tensor, state: dict[str, Any], first_draw: int) -> int:
        """Returns the weight's count of elements, or 0 if it needs a `FusedStep` of its own."""
        count, dtype = parameter.numel(), parameter.dtype
        gradient: Any = parameter.grad
        if count == 0 or count % self._multiple:
            return 0
        row = [count, first_draw, _address_of(parameter, dtype), _address_of(gradient, dtype)]
        if not (row[-2] and row[-1]):
            return 0
        for name, format in self._formats.items():
            held: Any = state.get(name)
            if format is None:
                if not (address := _address_of(held, self._real)) or held.numel() != count:
                    return 0
                row.append(address)
            elif addresses := _addresses_of_packed(held, format, count, name in SQUARES):
                row += addresses
            else:
                return 0

        if self._step is not None:
            state["step"] = self._step
        self._rows += row
        self._parameters.append(parameter)
        self._states.append(state)
        return count

    def run(self, drawn: np.ndarray) -> None:
        """Updates the weights that it has taken."""
        parameters, states = self._parameters, self._states
        if not parameters:
            return
        rows = np.frombuffer(array.array("q", self._rows), np.int64).reshape(len(parameters), -1)
        self._start_again()
        columns = iter(rows.T.copy())
        counts, first_draws, weights, gradients = itertools.islice(columns, 4)
        addresses, masks, notes = [weights, gradients, weights], {}, {}
        for name, format in self._formats.items():
            addresses += itertools.islice(columns, 1 if format is None else len(states[0][name]))
            if needs_a_mask(format):
                masks[name] = cpu.Zeros(-(-counts // 8))
                addresses.append(masks[name].addresses)
            if has_tensor_scale(format):
                notes[name] = cpu.Zeros.for_notes(len(counts))
                addresses.append(notes[name].addresses)
        own_seeds = (drawn[first_draws + number] for number in range(self.draws))
        seeds = [next(own_seeds) if seed is None else seed for seed in self._seeds]

        self._kernel.run(counts, addresses, seeds)
        increment_version(parameters)
        for name, mask in masks.items():
            if np.count_nonzero(mask.bytes):
                for number, state in enumerate(states):
                    add_mask_if_needed(state[name], mask.of_weight(number))


def _address_of(value: Any, dtype: torch.dtype) -> int:
    """0 unless it is a plain CPU tensor of this dtype, whose elements lie there in order."""
    if type(value) not in PLAIN_TYPES or value.dtype is not dtype or not value.is_cpu:
        return 0
    try:
        return value.data_ptr() if value.is_contiguous() and not value.is_neg() else 0
    except RuntimeError:  # as for a sparse tensor
        return 0


def _addresses_of_packed(held: Any, format: str, count: int, is_square: bool) -> list[int] | None:
    """None unless it is packed as the kernel expects, which takes raw pointers."""
    layout = layout_of(format, count, is_square)
    if not isinstance(held, list) or len(held) != len(layout):
        return None
    addresses = []
    for number, ((length,), dtype) in enumerate(layout):
        tensor = held[number]
        if type(tensor) is not Tensor or tensor.dtype is not dtype or tensor.numel() != length:
            return None
        if not (tensor.is_cpu and tensor.is_contiguous()):
            return None
        addresses.append(tensor.data_ptr())
    return addresses if format_of_codes(held, format) == format else None
