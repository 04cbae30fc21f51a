"""Stores a saved tensor in fewer bytes: as bits, as a format's codes, or as pooling places.

`emulate` and plans both do so through `Compact`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tightfit.formats import operators
from tightfit.formats.kernels.cpu import backend, integer_groups
from tightfit.formats.layout import flat
from tightfit.formats.names import parse_format
from tightfit.formats.packed import Packed, take_apart
from tightfit.formats.quantize import pack_without_waiting
from tightfit.storage.saved import Store, Stored


class Compact:
    """A few small tensors, and the function that rebuilds the saved tensor from them.

    If there is a store `beneath`, it gets the small tensors, and may drop or offload them.
    """

    __slots__ = ("__weakref__", "_parts", "_rebuild", "nbytes")

    def __init__(
        self, rebuild: Callable[..., Tensor], *parts: Tensor, beneath: Store | None = None
    ):
        self._rebuild, self.nbytes = rebuild, sum(part.nbytes for part in parts)
        self._parts: list[Tensor | Stored] = [beneath(part) if beneath else part for part in parts]

    def stored_in(self, store: Store) -> Compact:
        self._parts = [store(part) if isinstance(part, Tensor) else part for part in self._parts]
        return self

    def load(self) -> Tensor:
        return self._rebuild(*(p if isinstance(p, Tensor) else p.load() for p in self._parts))


def as_bits(tensor: Tensor) -> Compact:
    """Loads flat, in memory order: 1 where the tensor is positive, and 0 elsewhere."""
    if tensor.dtype is torch.bool:
        bits = operators.pack_bits(flat(tensor).view(torch.uint8), 1)
    elif tensor.is_cpu:  # the operator's own torch calls would take as long as the kernel
        bits = torch.empty((tensor.numel() + 7) // 8, dtype=torch.uint8, device="cpu")
        backend.make_mask(bits, tensor, "positive")
    else:
        bits = operators.positive_mask(tensor.detach())
    return Compact(partial(_ones_and_zeros, tensor.numel(), tensor.dtype), bits)


def _ones_and_zeros(count: int, dtype: torch.dtype, bits: Tensor) -> Tensor:
    if bits.is_cpu and dtype is not torch.bool:
        out = torch.empty(count, dtype=dtype, device="cpu")
        backend.mask_as_ones(out, bits)
        return out
    ones: Tensor = operators.unpack_bits(bits, 1, count)
    return ones.view(torch.bool) if dtype is torch.bool else ones.to(dtype)


def as_codes(format: str, overflow: str, tensor: Tensor) -> Compact:
    """Loads flat, in memory order, rounded to the nearest values of `format`."""
    return from_packed(pack_without_waiting(flat(tensor.detach()), format, overflow))


def as_lossy(format: str, tensor: Tensor) -> Compact:
    """Like `as_codes`, with the quicker loops that a CPU has for integer formats."""
    if parts := integer_groups.encode(tensor, parse_format(format)):
        return Compact(partial(_from_integers, tensor.shape, tensor.stride(), tensor.dtype), *parts)
    return as_codes(format, "saturate", tensor)


def _from_integers(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, codes: Tensor, scales: Tensor
) -> Tensor:
    out = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    return integer_groups.decode(out, codes, scales)


def from_packed(
    packed: Packed, beneath: Store | None = None, share: Callable[[Tensor], Tensor] | None = None
) -> Compact:
    """`share` may swap the codes for equal ones that are already in memory."""
    (codes, *rest), unpack = take_apart(packed)
    return Compact(unpack, share(codes) if share else codes, *rest, beneath=beneath)
