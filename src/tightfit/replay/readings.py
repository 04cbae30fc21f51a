"""Reads numbers from an accelerator once, when the backward has ended.

The host runs ahead of the device, and each read stops it until the device has caught up. So checks
leave their evidence on the device, and are all settled together.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from tightfit.core.torch_private.backward import BackwardLocal, after_this_backward, backward_number
from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes

Use = Callable[[list[list[int]]], object]
DISCARD_GRADIENTS = "This was found when the backward had ended, so discard its gradients."


class _Readings(list[tuple[Sequence[Tensor], Use]]):
    """Only the backward's callback keeps these alive, so they go if that backward fails."""

    def settle(self) -> None:
        values = iter(read([tensor for tensors, _ in self for tensor in tensors]))
        readings = [(use, list(itertools.islice(values, len(tensors)))) for tensors, use in self]
        self.clear()
        for use, its_values in readings:
            use(its_values)


_by_backward: weakref.WeakValueDictionary[int, _Readings] = weakref.WeakValueDictionary()
_outer_backward = BackwardLocal("outer backward", -1)


def read(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The values of one-dimensional int64 tensors, with one wait for each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    with no_function_modes(), no_dispatch_modes():
        for tensor in tensors:
            by_device.setdefault(tensor.device, []).append(tensor)
        values = {device: iter(torch.cat(each).tolist()) for device, each in by_device.items()}
        return [list(itertools.islice(values[t.device], t.numel())) for t in tensors]


def read_later(tensors: Sequence[Tensor], use: Use) -> None:
    """Calls `use` with `read(tensors)` when the running backward ends; `use` may raise.

    That happens at once if no backward is running, or if the tensors are on the CPU.
    """
    if backward_number() == -1 or all(tensor.is_cpu for tensor in tensors):
        use(read(tensors))
    else:
        _readings().append((tensors, use))


def reading_with_this_backward() -> AbstractContextManager[None]:
    """A backward that starts within this context leaves its readings to the one that runs now."""
    if _outer_backward.get() == -1:
        _readings()  # its callback can only be queued from here
    return _outer_backward.set(_number())


def _number() -> int:
    outer = _outer_backward.get()
    return backward_number() if outer == -1 else outer


def _readings() -> _Readings:
    new = _Readings()
    readings = _by_backward.setdefault(_number(), new)
    if readings is new:
        # Queued twice to come last, since an error skips the callbacks after it, such as DDP's.
        after_this_backward(functools.partial(after_this_backward, new.settle))
    return readings
