"""The few operators that must see a paged tensor before autograd does.

Torch runs these kernels only for a subclass or under a dispatch mode. They are registered on first
use, for the life of the process, and pass on any call that has no paged tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightfit.core.views import is_paged
from tightfit.storage.paging.tensor import bring_back, mark

_BEFORE_AUTOGRAD = "PythonTLSSnapshot"
_aten = torch.ops.aten
# For a subclass, torch computes these or their derivatives by formulas that round otherwise.
_WITH_OTHER_FORMULAS = (
    *(_aten.linalg_svdvals.default, _aten.linalg_eigvalsh.default, _aten.linalg_eigvals.default),
    *(_aten._linalg_det.default, _aten._linalg_slogdet.default),
    *(_aten.prod.default, _aten.prod.dim_int, _aten.cumprod.default),
)


@functools.cache
def register() -> torch.library.Library:
    """The cache keeps the library alive, and with it the kernels."""
    library = torch.library.Library("aten", "IMPL")

    def override(operator: Any, kernel: Callable[..., Any]) -> None:
        torchs = torch.library.get_kernel(operator, _BEFORE_AUTOGRAD).call_boxed
        own = functools.partial(kernel, operator, torchs)
        library.impl(operator, own, _BEFORE_AUTOGRAD, with_keyset=True)

    for operator in _WITH_OTHER_FORMULAS:
        override(operator, _on_a_plain_copy)
    override(_aten._has_compatible_shallow_copy_type.default, _before_new_data)
    return library


def _on_a_plain_copy(
    operator: Any, torchs: Callable[..., Any], keys: Any, first: Tensor, *rest: Any, **options: Any
) -> Any:
    if not is_paged(first):
        return torchs(keys, first, *rest, **options)
    bring_back(copy := first.clone())  # within an update, it would be paged too
    return operator(copy, *rest, **options)


def _before_new_data(
    _: Any, torchs: Callable[..., Any], keys: Any, tensor: Tensor, data: Tensor
) -> Any:
    """Torch asks this just before `tensor.data = data`, of which a subclass hears nothing else."""
    is_compatible = torchs(keys, tensor, data)
    if is_compatible and is_paged(data) and not is_paged(tensor):
        mark(tensor)
    return is_compatible
