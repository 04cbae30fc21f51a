"""ReLU and max-pooling round nothing, but save bits and bytes in place of floats."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.tensors import base_of
from tightfit.core.views import is_plain
from tightfit.formats.format import DTYPES
from tightfit.precision.scope import (
    Arguments,
    Scope,
    is_under_torchs_checkpoint,
)
from tightfit.storage.pooling import Pooling
from tightfit.storage.relu import BitReLU
from tightfit.storage.saved import savings_are_on, storing

# On other devices, such as MPS, the backward of max-pooling reads the input's values.
POOLING_BY_INDICES = {"cpu", "cuda"}


def _saves(args: Arguments) -> bool:
    """Whether a call saves its first argument, as a tensor that our kernels can read."""
    x = args[0] if args else None
    return (
        isinstance(x, Tensor)
        and torch.is_grad_enabled()
        and savings_are_on()
        and x.requires_grad
        and x.dtype in DTYPES
        and is_plain(x)
        and not is_under_torchs_checkpoint()
    )


def relu(_: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    in_place = func.__name__ == "relu_" or bool(kwargs.get("inplace"))
    # In place on a leaf is an error, which torch raises before it changes anything.
    if not _saves(args) or (in_place and base_of(args[0]).is_leaf):
        return func(*args, **kwargs)
    return BitReLU.apply(args[0], in_place)


def max_pool(dimensions: int, _: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if not _saves(args) or args[0].device.type not in POOLING_BY_INDICES:
        return func(*args, **kwargs)
    with storing(Pooling.of(dimensions, *args, **kwargs).store):
        return func(*args, **kwargs)
