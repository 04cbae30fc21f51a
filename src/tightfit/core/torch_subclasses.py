"""Private torch APIs that turn a tensor into a subclass's instance and back, in place."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types as _optimizers_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types

_C: Any = torch._C
_WORDS_IN_A_TENSOR = 24  # c10::TensorImpl has at least so many, and its dispatch keys among them

no_torch_function = _C._disabled_torch_function_impl
storage_of = _C.TensorBase.untyped_storage  # whatever a subclass makes of that method
PARAMETER_MARK = "_is_param"
"""An attribute with which a subclass's instance counts as an `nn.Parameter`."""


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
    _C._clear_storage_data_ptr_access_error_msg(storage._cdata)  # `set_` asks
    try:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    finally:
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def count_as_plain_for_foreach(kind: type[Tensor]) -> None:
    """Torch picks its foreach kernels by a tensor's class, and on CUDA they give other bits."""
    for kinds in (_foreach_supported_types, _optimizers_foreach_types):
        if kind not in kinds:
            kinds.append(kind)


def run_decomposed(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that `is_composite` as the others that torch makes of it."""
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
