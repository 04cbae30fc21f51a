"""A *stand-in* has an operand's shape and no values. A Function returns and saves it.

Codes cannot carry a gradient, so a second derivative comes back to the Function as that of the
stand-in. Saved-tensor hooks could swap the operand itself for codes, but they are slow.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.graph import innermost_saved_tensor_hooks
from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.operators import apply_function, untracked_view
from tightfit.formats.quantize import straight_through
from tightfit.storage.saved import Kept, Store, Stored, storing

_QUICKER_TO_COPY = 2**14  # bytes; up to here a copy takes less time than a view


@functools.lru_cache(maxsize=4096)
def expanded_zero(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Each `detach()` of it is a stand-in. Its memory is Python's, and no part of a step's peak."""
    with torch.inference_mode(False), no_function_modes(), no_dispatch_modes():
        zero = torch.frombuffer(bytearray(dtype.itemsize), dtype=dtype)
        return zero.as_strided(shape, (0,) * len(shape))


def in_place_of(stand_in: Tensor, values: Tensor | None) -> Tensor | None:
    """The values, whose gradient goes to the stand-in."""
    return None if values is None else straight_through(stand_in, lambda _: values.detach())


def apply_with_stand_ins(function: type[torch.autograd.Function], *args: Any) -> Tensor:
    """The Function's first result. The others are stand-ins.

    It gets a node of its own, since a user's hook on that node expects a single gradient.
    """
    results: tuple[Tensor, ...]
    if innermost_saved_tensor_hooks() is None:
        results = apply_function(function, *args)
    else:
        with storing(_keeping_stand_ins):
            results = apply_function(function, *args)
    first = results[0]
    return first.clone() if first.nbytes <= _QUICKER_TO_COPY else untracked_view(first)


def _keeping_stand_ins(saved: Tensor, beneath: Store) -> Stored:
    """Other savers would take one for a tensor of its full size."""
    is_stand_in = saved.dim() > 0 and not any(saved.stride())
    return Kept(saved) if is_stand_in else beneath(saved)
