"""What tensors and storages hold: versions, bases, users, and memory that may be missing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.binding import bind
from tightfit.core.torch_private.modes import inside_functorch, no_function_modes

_C: Any = torch._C
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_IN_PLACE_OR_VIEW = bind("_C.DispatchKey.ADInplaceOrView")
is_a_batch_of_gradients: Callable[[Tensor], bool] = bind("_C._functorch.is_legacy_batchedtensor")
"""As under `is_grads_batched`. It has no memory of its own."""


def version_of(tensor: Tensor) -> int:
    """Counts in-place changes. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(version_of, tensors))


def assert_in_graph(condition: Tensor, message: str) -> None:
    """An operator that raises unless this boolean is true. The host does not wait for it."""
    torch._assert_async(condition, message)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def shard_of(dtensor: Any) -> Tensor:
    """This rank's part. Unlike `to_local`, it runs no operator, and so works within one."""
    shard: Tensor = dtensor._local_tensor
    return shard


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """A sparse tensor's values, and then its indices."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


def set_versions(tensors: Sequence[Tensor], versions: Sequence[int]) -> None:
    _C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def tracking_changes() -> AbstractContextManager[None]:
    """For a dispatch mode, where a detached tensor would otherwise lose track of changes."""
    return _C._SetExcludeDispatchKeyGuard(_IN_PLACE_OR_VIEW, False)  # type: ignore[no-any-return]


def detach_below_autograd(tensor: Tensor) -> Tensor:
    with tracking_changes():
        return tensor.detach()


def version_counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor whose version follows this one's, but which holds none of its memory."""
    with no_function_modes():
        alias = detach_below_autograd(tensor)
        alias.data = alias.new_empty(0)
    return alias


def has_memory(tensor: Tensor) -> bool:
    """False for torch's stand-in for zeros, and for the wrappers of `torch.func`."""
    return not (tensor._is_zerotensor() or _C._functorch.is_functorch_wrapped_tensor(tensor))


def dispatcher_has_work(tensor: Tensor) -> bool:
    """Whether anything would see or change an operator on its way to the kernel."""
    return bool(
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or tensor.is_neg()
        or not has_memory(tensor)
        or _C._len_torch_dispatch_stack()
        or inside_functorch()
        or _C._is_tracing()
    )


def is_bare_cpu_tensor(tensor: Tensor) -> bool:
    """Whether its memory holds its values, and nothing would hear of an operator on it.

    The caller has ruled out the compiler.
    """
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and not (tensor.is_neg() or tensor._is_zerotensor() or is_a_batch_of_gradients(tensor))
        and not (_C._len_torch_dispatch_stack() or inside_functorch() or _C._is_tracing())
    )


def storage_has_one_tensor(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # which is a holder too
    return bool(_C._storage_Use_Count(storage._cdata) == 2)


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors are views of it."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # the Python object is none


def after_reading_each_storage(
    replace: Callable[[torch.UntypedStorage], torch.UntypedStorage],
) -> None:
    """For `torch.load`. Its public registry is passed over when `map_location` is a function."""
    serialization: Any = torch.serialization
    choose = serialization._get_restore_location

    def restore_location(map_location: object) -> Callable[..., Any]:
        restore = choose(map_location)

        def restore_and_replace(storage: Any, location: str) -> Any:
            restored = restore(storage, location)
            # The format of torch before 1.6 fills a storage only afterwards, which works too.
            return replace(restored) if type(restored) is torch.UntypedStorage else restored

        return restore_and_replace

    serialization._get_restore_location = restore_location
