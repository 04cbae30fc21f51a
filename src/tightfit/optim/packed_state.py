"""What `optimizer.state[weight][name]` is when it is packed."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from tightfit.formats.quantize import pack_vector
from tightfit.formats.rounder import checked_quantizer
from tightfit.optim.kernels.variant import EIGHT_BIT
from tightfit.optim.state import format_of_codes


class PackedState(list[Tensor]):
    """The codes and their scales. Of a tensor's operations it has `zero_`, as a restart needs.

    It refuses all others, some of which a plain list would take to mean something else.
    """

    def __init__(self, parts: Any = (), format: str | None = None, elements: int = 0):
        super().__init__(parts)
        self._format, self._elements = format, elements

    def zero_(self) -> PackedState:
        if self._format in (None, EIGHT_BIT):
            for part in self:
                part.zero_()
            return self
        # In a table of values, the code 0 is not the number 0.
        dtype = next((part.dtype for part in self if part.is_floating_point()), torch.float32)
        zeros = torch.zeros(self._elements, dtype=dtype, device=self[0].device)
        self[:] = pack_vector(zeros, checked_quantizer(self._format), None, may_wait=True)
        vars(self[0])["format"] = self._format
        return self

    def _message(self) -> str:
        return (
            f"this optimiser state is packed in {self._format}, so it is no tensor. Call zero_() "
            "to reset it, or assign a tensor of the weight's shape, which the next step packs"
        )

    def __getattr__(self, name: str) -> NoReturn:
        is_a_tensors = not name.startswith("_") and hasattr(Tensor, name)
        raise AttributeError(self._message() if is_a_tensors else name)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(self._message())

    __mul__ = __rmul__ = __imul__ = __iadd__ = __isub__ = __itruediv__ = _refuse

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, (Tensor, tuple)) or not isinstance(value, (Tensor, list)):
            self._refuse()
        super().__setitem__(index, value)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{function.__name__} cannot take packed optimiser state. Call its zero_() to reset "
            "it, or assign a tensor of the weight's shape, which the next step packs"
        )


def guarded(held: Any, format: str | None, elements: int) -> Any:
    """Any entry of a weight's state. `format` is for codes that do not name their own."""
    if type(held) is not list:
        return held
    return PackedState(held, format_of_codes(held, format), elements)
