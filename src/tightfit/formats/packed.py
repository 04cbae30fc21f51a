"""A tensor held as the codes of a format."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import no_function_modes
from tightfit.formats import operators
from tightfit.formats.format import AnyFormat, ScaledFormat
from tightfit.formats.layout import Blocks, flat, working_dtype
from tightfit.formats.names import parse_format
from tightfit.formats.prepared import prepared_unpacking
from tightfit.formats.scales import for_each_row, scale_values


@dataclass(frozen=True, eq=False)
class Packed:
    """A tensor held as the codes of a format. `pack` makes one.

    `format` is the format's name. `shape` and `dtype` are those of the tensor that was packed.

    Example:
        >>> import torch, tightfit
        >>> packed = tightfit.pack(torch.tensor([1.3, -2.0]), "e2m1")
        >>> packed.shape, packed.unpack().tolist()
        (torch.Size([2]), [1.5, -2.0])
    """

    format: str
    shape: torch.Size
    dtype: torch.dtype
    _strides: tuple[int, ...]
    _blocks: Sequence[int]  # one `Blocks`, and a second if a block has several rows
    # The codes; any scales; and a mask of the NaNs, if there may be any and they have no code.
    _tensors: tuple[Tensor, ...]

    @property
    def nbytes(self) -> int:
        """The memory that the codes, scales and any NaN mask take."""
        return sum(tensor.nbytes for tensor in self._tensors)

    def unpack(self) -> Tensor:
        """Returns what `quantize` gives for the tensor that was packed, with no gradient."""
        format, count = parse_format(self.format), self.shape.numel()
        sizes = tuple(self._blocks or ())  # a pickle of the first release may have None
        if (quick := self._unpack_if_prepared(format, sizes)) is not None:
            return quick
        levels = 0  # of scales
        if isinstance(format, ScaledFormat):
            levels = 2 if format.rule == "two_level" else 1
        codes, *rest = self._tensors
        scales, nan_mask = rest[:levels], rest[levels:]
        if format.element.bits < 8:
            codes = operators.unpack_bits(codes, format.element.bits, count)
        floats, blocks, across = None, sizes[:3], sizes[3:]
        if isinstance(format, ScaledFormat):
            floats = for_each_row(scale_values(scales, format, working_dtype(self.dtype)), across)
        layout = self.shape, self._strides, self.dtype
        values: Tensor = operators.decode(codes, self.format, *layout, floats, blocks)
        if nan_mask:
            del codes  # the mask's bytes can then take their place
            is_nan = operators.unpack_bits(*nan_mask, 1, count).view(torch.bool)
            flat(values).masked_fill_(is_nan, math.nan)
        return values

    def _unpack_if_prepared(self, format: AnyFormat, blocks: tuple[int, ...]) -> Tensor | None:
        if torch.compiler.is_compiling():
            return None
        prepared = prepared_unpacking(format, self.dtype, self.shape.numel(), blocks)
        with no_function_modes():
            if prepared is None or not prepared.can_unpack(self._tensors):
                return None
            out = torch.empty_strided(self.shape, self._strides, dtype=self.dtype, device="cpu")
            prepared.unpack(out, self._tensors)
            return out

    def __repr__(self) -> str:
        return f"Packed({self.format}, shape={tuple(self.shape)}, nbytes={self.nbytes})"


def take_apart(packed: Packed) -> tuple[tuple[Tensor, ...], Callable[..., Tensor]]:
    """The tensors that `packed` holds, and a function that unpacks them."""
    header = packed.format, packed.shape, packed.dtype, packed._strides, packed._blocks
    return packed._tensors, lambda *tensors: Packed(*header, tensors).unpack()


def unpack_vector(tensors: Sequence[Tensor], format: str, count: int, dtype: torch.dtype) -> Tensor:
    """Unpacks a one-dimensional tensor from what `pack_vector` gave."""
    parsed = parse_format(format)
    blocks = Blocks.of((count,), (1,), 0, parsed.block) if isinstance(parsed, ScaledFormat) else ()
    return Packed(format, torch.Size([count]), dtype, (1,), blocks, tuple(tensors)).unpack()
