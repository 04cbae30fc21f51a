"""Tensors as views of storages: telling which share one, and restoring a view's exact layout."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.subclasses import storage_of
from tightfit.core.torch_private.tensors import base_of, has_memory, sparse_parts

# Some kernels round differently at another alignment, so a copy keeps its place in a cache line.
CACHE_LINE = 64  # bytes
PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
# Their results share memory with their input, but have version counters of their own.
UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})


class PagedTensor(Tensor):
    """Its bytes may be away from its device. `storage/paging/` has the rest."""


def is_paged(value: object) -> bool:
    return isinstance(value, PagedTensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is no more than a strided view of real memory."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
        and has_memory(tensor)
    )


def is_sparse(tensor: Tensor) -> bool:
    return "sparse" in str(tensor.layout)


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The tensors that a wrapper subclass, such as DTensor, is made of, by attribute."""
    # A collective's result may still be arriving, so it cannot be read or copied.
    if not _is_wrapper(tensor) or is_paged(tensor) or hasattr(tensor, "trigger_wait"):
        return {}
    flatten = getattr(tensor, "__tensor_flatten__", None)
    names = vars(tensor) if flatten is None else flatten()[0]
    return {name: value for name in names if isinstance(value := getattr(tensor, name), Tensor)}


def parts_of(tensor: Tensor) -> list[Tensor]:
    """Plain tensors that hold any tensor's memory, the main one first. There may be none."""
    with no_function_modes():
        if is_plain(tensor):
            return [tensor]
        if _is_wrapper(tensor):
            parts = [part for inner in inner_tensors(tensor).values() for part in parts_of(inner)]
            return sorted(parts, key=lambda part: -part.nbytes)
        if tensor.is_meta or tensor.is_quantized or tensor.is_mkldnn or not has_memory(tensor):
            return []
        with no_dispatch_modes():
            tensor = tensor.detach()  # which drops a subclass
            if is_sparse(tensor):
                return sparse_parts(tensor)
            if tensor.is_nested:
                return [tensor.values()] if tensor.is_contiguous() else []
            if tensor.is_conj() or tensor.is_neg():
                return [View.of(tensor).over(bytes_of(tensor.untyped_storage()))]
            return [tensor]


def is_weight(tensor: Tensor) -> bool:
    base = base_of(tensor)
    return type(base) is not Tensor and isinstance(base, nn.Parameter)  # whose "no" runs Python


def storage_id(tensor: Tensor) -> int:
    """Equal for views of one storage. Like any `id`, it may be reused once that is freed."""
    if type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and has_memory(tensor):
        return id(tensor.untyped_storage())
    with no_function_modes():
        if is_paged(tensor):
            return id(storage_of(tensor))
        # A sparse tensor's parts are replaced when it is changed in place.
        parts = [] if is_sparse(tensor) else parts_of(tensor)
        return id(parts[0].untyped_storage() if parts else base_of(tensor))


def byte_range(tensor: Tensor) -> range:
    """The part of its storage that a plain tensor reads, from an aligned start."""
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    stop = first + (reach + 1 if tensor.numel() else 0)
    return range(first * tensor.itemsize // CACHE_LINE * CACHE_LINE, stop * tensor.itemsize)


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    """A view of a whole storage, with a version counter of its own."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def storage_bytes(tensor: Tensor, part: range) -> Tensor:
    bytes_ = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return bytes_.set_(tensor.untyped_storage(), part.start, (len(part),), (1,))


class View(NamedTuple):
    """How a tensor reads a stretch of bytes."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, first_byte: int = 0) -> View:
        offset = tensor.storage_offset() - (first_byte and first_byte // tensor.itemsize)
        return tuple.__new__(cls, (tensor.dtype, tensor.shape, tensor.stride(), offset))

    def describes(self, tensor: Tensor) -> bool:
        return self == (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def over(self, memory: Tensor) -> Tensor:
        """The view, on the storage of `memory`."""
        if memory.dtype == self.dtype:
            return memory.as_strided(self.shape, self.strides, self.offset)
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
        return tensor.set_(memory.untyped_storage(), self.offset, self.shape, self.strides)


def exact_copy(tensor: Tensor) -> Tensor:
    """A copy with no history that, unlike `clone`, keeps gaps and overlaps in the layout."""
    if type(tensor) is Tensor and tensor.is_conj():  # `clone` would resolve it
        return exact_copy(tensor.conj()).conj()
    if not is_plain(tensor) or (tensor.is_contiguous() and tensor.storage_offset() == 0):
        return tensor.detach().clone()
    part = byte_range(tensor)
    return View.of(tensor, part.start).over(storage_bytes(tensor, part).clone()).detach()
