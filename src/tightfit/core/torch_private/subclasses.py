"""Making a tensor subclass's instances, and turning a tensor into one and back in place."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tightfit.core.torch_private.binding import bind

_C: Any = torch._C
_T = TypeVar("_T")
_WORDS_IN_A_TENSOR = 24  # c10::TensorImpl has at least so many, and its dispatch keys among them
no_torch_function = bind("_C._disabled_torch_function_impl")
storage_of = bind("_C.TensorBase.untyped_storage")  # whatever a subclass makes of that method
CAN_REUSE_A_STORAGE_WITHOUT_AN_ADDRESS = hasattr(_C, "_clear_storage_data_ptr_access_error_msg")
"""Whether `bytes_without_an_address` may be called twice on one storage. Not in torch 2.11."""
PARAMETER_MARK = "_is_param"
"""An attribute with which a subclass's instance counts as an `nn.Parameter`."""


def leaf_of_class(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    """An alias of a tensor that has no history, as an instance of a subclass."""
    return Tensor._make_subclass(kind, tensor, tensor.requires_grad)


def tensor_without_memory(
    kind: type[_T],
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    device: torch.device,
) -> _T:
    """A wrapper subclass's instance. A C++ kernel that asks for its memory gets an error."""
    make: Any = Tensor._make_wrapper_subclass
    tensor: _T = make(kind, shape, strides, offset, dtype=dtype, device=device)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def change_class(tensor: Tensor, kind: type[Tensor]) -> None:
    """From now on its operators go to that class's `__torch_dispatch__`, or straight to torch.

    `swap_tensors` would put another C++ tensor behind the Python object, and DDP and any graph
    would go on with the old one. Torch has no call that changes the dispatch keys, so this does.
    """
    offset, python_keys = _dispatch_keys()
    keys = ctypes.c_uint64.from_address(tensor._cdata + offset)
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        keys.value &= ~python_keys
        tensor.__class__ = kind
    else:
        tensor.__class__ = kind
        keys.value |= python_keys


@functools.cache
def _dispatch_keys() -> tuple[int, int]:
    """Their offset in a C++ tensor, and the bits that send an operator to Python."""

    class Probe(Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)  # type: ignore[assignment]

    plain = torch.empty(1, device="cpu")
    wrapper = Tensor._make_wrapper_subclass(Probe, (1,), device=plain.device)
    keys = [_C._dispatch_keys(each).raw_repr() for each in (plain, wrapper)]
    words = (ctypes.c_uint64 * _WORDS_IN_A_TENSOR).from_address
    pairs = zip(words(plain._cdata), words(wrapper._cdata), strict=True)
    found = [index for index, pair in enumerate(pairs) if list(pair) == keys]
    if len(found) != 1:
        raise RuntimeError(
            f"offload cannot page tensors on torch {torch.__version__}, which lays them out in a "
            "way that tightfit does not know. Leave offload out"
        )
    return found[0] * ctypes.sizeof(ctypes.c_uint64), keys[0] ^ keys[1]


def storage_without_memory(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = _C._construct_storage_from_data_pointer(0, device, nbytes)
    return storage


def bytes_without_an_address(storage: torch.UntypedStorage, message: str) -> Tensor:
    """Views of the result can be made. Whatever asks for its address gets a RuntimeError."""
    if CAN_REUSE_A_STORAGE_WITHOUT_AN_ADDRESS:
        _C._clear_storage_data_ptr_access_error_msg(storage._cdata)  # `set_` asks
    try:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    finally:
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def count_as_plain_for_foreach(kind: type[Tensor]) -> None:
    """Torch picks its foreach kernels by a tensor's class, and on CUDA they give other bits."""
    for home in ("torch.utils._foreach_utils", "torch.optim.optimizer"):
        kinds = getattr(importlib.import_module(home), "_foreach_supported_types", None)
        if kinds is not None and kind not in kinds:
            kinds.append(kind)
