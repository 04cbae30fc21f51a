"""Recognises the calls that may be a head, however a model spells its last product."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.core.views import is_paged, is_plain

_EINSUM = re.compile(r"([a-zA-Z.]+)([a-zA-Z]),([a-zA-Z]{2})->\1([a-zA-Z])")
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64

LOSSES = frozenset({F.cross_entropy, F.log_softmax, torch.log_softmax, Tensor.log_softmax})


class Head(NamedTuple):
    """The arguments of `F.linear`, except that the weight may be its transpose."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    is_transposed: bool = False

    @property
    def width(self) -> int:
        return self.weight.shape[1 if self.is_transposed else 0]

    @property
    def features(self) -> int:
        return self.weight.shape[0 if self.is_transposed else 1]

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.hidden, self.weight, self.bias) if each is not None]

    def dtype(self) -> torch.dtype | None:
        """That of the product, or None if torch would refuse these operands."""
        device, dtypes = self.hidden.device.type, {each.dtype for each in self.tensors}
        is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        if is_cast and torch.float64 not in dtypes:
            return torch.get_autocast_dtype(device)
        return dtypes.pop() if len(dtypes) == 1 else None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Head:
    return Head(input, weight, bias)


def _matmul(input: Tensor, other: Tensor) -> Head:
    return Head(input, other, is_transposed=True)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Head | None:
    return Head(mat1, mat2, input, is_transposed=True) if mat1.dim() == 2 else None


def _mm(input: Tensor, mat2: Tensor) -> Head | None:
    return _matmul(input, mat2) if input.dim() == 2 else None


def _einsum(equation: str, hidden: Tensor, weight: Tensor) -> Head | None:
    match = isinstance(equation, str) and _EINSUM.fullmatch(equation.replace(" ", ""))
    if not match:
        return None
    rows, feature, indices, label = match.groups()
    letters = rows.replace("...", "") + feature + label
    if {*indices} != {feature, label} or len({*letters}) < len(letters):
        return None
    if "..." not in rows and hidden.dim() != len(rows) + 1:
        return None
    return Head(hidden, weight, is_transposed=indices[0] == feature)


PRODUCTS: dict[Any, Any] = {
    F.linear: _linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), _mm),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    torch.einsum: _einsum,
}


def _holds_floats(tensor: Tensor) -> bool:
    return (is_plain(tensor) or is_paged(tensor)) and tensor.dtype in _FLOATS


def has_rows(tensor: Any) -> bool:
    """Whether it is a plain tensor of floats, with several rows to make tiles of."""
    is_usual = isinstance(tensor, Tensor) and _holds_floats(tensor)
    return is_usual and tensor.dim() >= 2 and tensor.numel() > tensor.shape[-1]


def head_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Head | None:
    """None for any other call, and for one that torch will refuse."""
    try:
        head: Head | None = PRODUCTS[function](*args, **kwargs)
    except TypeError:  # such as `out=` or `alpha=`
        return None
    if head is None or not (has_rows(head.hidden) and has_rows(head.weight)):
        return None
    if head.weight.dim() != 2 or head.features != head.hidden.shape[-1]:
        return None
    bias = head.bias
    if bias is not None and not (_holds_floats(bias) and bias.shape == (head.width,)):
        return None
    return head if len({each.device for each in head.tensors}) == 1 and head.dtype() else None
