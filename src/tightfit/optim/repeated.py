"""Repeats one weight's update for others like it, at a fraction of the Python.

`FusedStep` decides much that is the same for most weights of a group. A weight that has the same
dtype, count of steps and names of state needs only its own tensors checked. Nothing here outlives a
step, so there is nothing to go stale.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tightfit.core.torch_private.optimizers import is_contiguous_cpu_memory
from tightfit.formats.rounder import SEEDS
from tightfit.optim.kernels import cpu
from tightfit.optim.kernels.variant import EIGHT_BIT
from tightfit.optim.state import SQUARES, NanMask, format_of_codes, layout_of, needs_a_mask


def likeness(parameter: Tensor, state: dict[str, Any]) -> tuple[object, ...]:
    """Equal for the weights of a group that may share a `RepeatedStep`."""
    return parameter.dtype, state.get("step"), *state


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
        self._kernel, self._real, self._seeds, self._step = kernel, real, seeds, step
        self._states = [(name, format, needs_a_mask(format)) for name, format in formats.items()]
        coded = [format for format in formats.values() if format not in (None, EIGHT_BIT)]
        self._multiple = cpu.LONGEST_GROUP if any(map(cpu.needs_whole_groups, coded)) else 1
        self._drawn = torch.zeros((), dtype=torch.int64, device="cpu") if None in seeds else None

    def try_on(self, parameter: Tensor, gradient: Tensor, state: dict[str, Any]) -> bool:
        """Returns False, and changes nothing, if the weight needs a `FusedStep` of its own."""
        count, dtype = parameter.numel(), parameter.dtype
        if count == 0 or count % self._multiple:
            return False
        if not (
            is_contiguous_cpu_memory(parameter, dtype) and is_contiguous_cpu_memory(gradient, dtype)
        ):
            return False
        weights = parameter.data_ptr()
        addresses, masks = [weights, gradient.data_ptr(), weights], []
        for name, format, needs_mask in self._states:
            held: Any = state.get(name)
            if format is None:
                if not is_contiguous_cpu_memory(held, self._real) or held.numel() != count:
                    return False
                addresses.append(held.data_ptr())
                continue
            if not _is_packed_as(held, format, count, name in SQUARES):
                return False
            addresses += map(Tensor.data_ptr, held)
            if needs_mask:
                masks.append((NanMask(count), held))
                addresses.append(masks[-1][0].bits.ctypes.data)

        seeds: list[Any] = self._seeds
        if (drawn := self._drawn) is not None:  # as `draw_seed` does, without a new tensor
            seeds = [drawn.random_(0, SEEDS).item() if seed is None else seed for seed in seeds]
        if self._step is not None:
            state["step"] = self._step
        self._kernel.run(addresses, seeds, count)
        for mask, packed in masks:
            mask.add_if_needed(packed)
        increment_version(parameter)
        return True


def _is_packed_as(held: Any, format: str, count: int, is_square: bool) -> bool:
    layout = layout_of(format, count, is_square)
    if not isinstance(held, list) or len(held) != len(layout):
        return False
    for tensor, (shape, dtype) in zip(held, layout, strict=False):
        if not is_contiguous_cpu_memory(tensor, dtype) or tensor.shape != shape:
            return False
    return format_of_codes(held, format) == format
