"""Adds an embedding's gradient to that of its tied head row by row, with no second table.

Torch makes the gradient of a lookup as large as the table, and nearly all zeros. Here its node
gives a `_PendingSum` in its place. Autograd adds that to the weight's other gradients in its own
order, and the values are computed as the sum reaches the weight. They have the plain step's bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightfit.core.denormals import keeps_denormals, threads_agree_on_denormals
from tightfit.core.nested import map_leaves, tensors_of
from tightfit.core.torch_private.backward import will_accumulate
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.hooks import has_gradient_hooks
from tightfit.core.torch_private.modes import dispatch_modes, subclasses_are_consulted
from tightfit.core.torch_private.subclasses import tensor_without_memory
from tightfit.core.torch_private.tensors import (
    base_of,
    detach_below_autograd,
    storage_has_one_tensor,
)
from tightfit.core.views import is_plain
from tightfit.formats.format import INTEGERS
from tightfit.formats.layout import fills_its_storage
from tightfit.logits.ledger import TileLedger
from tightfit.logits.tied import feeds
from tightfit.replay.graph import nodes_behind

_ADD, _LOOKUP_BACKWARD = torch.ops.aten.add.Tensor, torch.ops.aten.embedding_dense_backward.default
_COPIES_OF_THE_ROWS = 2  # that `_Lookup.add_to` holds at once


class _Lookup(NamedTuple):
    """The arguments of torch's kernel."""

    gradient: Tensor
    indices: Tensor
    table_rows: int
    padding_index: int
    scales_by_frequency: bool

    def add_to(self, table: Tensor) -> Tensor:
        """Torch's kernel sums the rows, with the indices renumbered in the same order."""
        indices, count = self.indices.flatten().long(), self.indices.numel()
        places = torch.searchsorted(indices.sort().values, indices)  # `unique` would wait for a GPU
        places.masked_fill_(indices == self.padding_index, count)
        renumbered = places.view(self.indices.shape), count + 1, count, self.scales_by_frequency
        rows = _LOOKUP_BACKWARD(self.gradient, *renumbered)[places].add_(table[indices])
        if not table.is_cpu or _has_a_negative_zero(table):
            table.add_(0)  # the plain sum makes it positive
        return table.index_copy_(0, indices, rows)


def _has_a_negative_zero(table: Tensor) -> bool:
    """Its bits are the least integer. Reading the table takes half as long as adding to it."""
    integers = INTEGERS[table.itemsize]
    return int(table.view(integers).amin()) == torch.iinfo(integers).min


class _Wrapper(Tensor):
    ledger: TileLedger

    def plain(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    @left_uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A node's hook gets the values. So only autograd's own calls go on to the next method."""
        return _call_with_values(func, args, kwargs)

    @classmethod
    @left_uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _LOOKUP_BACKWARD:
            return _PendingSum.of(_Lookup(args[0].plain(), *args[1:]), args[0].ledger)
        if func is not _ADD:
            return _call_with_values(func, args, kwargs)
        earlier, later = args
        if type(later) is _PendingSum:
            return later.added_to(_plain(earlier))
        return earlier.plus(later)


def _call_with_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves((args, kwargs or {}), _plain)
    return function(*args, **kwargs)


def _plain(value: Any) -> Any:
    return value.plain() if isinstance(value, _Wrapper) else value


class _Incoming(_Wrapper):
    """The gradient of a lookup's result. It brings the node's kernel to `__torch_dispatch__`."""

    _gradient: Tensor

    @staticmethod
    def of(gradient: Tensor, ledger: TileLedger) -> _Incoming:
        layout = gradient.dtype, gradient.shape, gradient.stride(), 0, gradient.device
        incoming = tensor_without_memory(_Incoming, *layout)
        incoming._gradient, incoming.ledger = gradient, ledger
        return incoming

    def plain(self) -> Tensor:
        return self._gradient


class _Token:
    """A ledger counts bytes for as long as their owner lives."""


class _PendingSum(_Wrapper):
    """A lookup's gradient, and the sum of those that came before it."""

    _lookup: _Lookup | None  # until it has been added
    _sum: Tensor | None
    _plain_table: _Token | None  # while the plain step holds the lookup's gradient

    @staticmethod
    def of(lookup: _Lookup, ledger: TileLedger, earlier: Tensor | None = None) -> _PendingSum:
        """It has the strides that its values will have, since autograd goes by those."""
        gradient, width = lookup.gradient, lookup.gradient.shape[-1]
        strides = (width, 1) if earlier is None else earlier.stride()
        layout = gradient.dtype, (lookup.table_rows, width), strides, 0, gradient.device
        pending = tensor_without_memory(_PendingSum, *layout)
        pending._lookup, pending._sum, pending.ledger = lookup, earlier, ledger
        if earlier is None:
            pending._plain_table, nbytes = _Token(), lookup.table_rows * width * gradient.itemsize
            ledger.note_plain_allocation(pending._plain_table, nbytes, gradient.device)
        return pending

    def added_to(self, earlier: Tensor) -> Tensor:
        if self._lookup is None or not fills_its_storage(earlier):
            return earlier + self.plain()
        if base_of(earlier) is not earlier:  # autograd adds nothing to a view in place
            self.ledger.note_plain_scratch(earlier.nbytes, earlier.device)
        return _PendingSum.of(self._lookup, self.ledger, detach_below_autograd(earlier))

    def plus(self, later: Tensor) -> Tensor:
        if self._lookup is None or type(later) is not Tensor or not is_plain(later):
            return self.plain() + later  # a hook has read it, or autograd would not add in place
        return self._new_values(self._lookup).add_(later)

    def plain(self) -> Tensor:
        if self._lookup is not None:
            self._sum, self._lookup = self._new_values(self._lookup), None
        assert self._sum is not None
        return self._sum

    def _new_values(self, lookup: _Lookup) -> Tensor:
        """Only a lookup's own gradient, which a hook may have kept, can give them twice."""
        self._plain_table, earlier = None, self._sum
        _keep_for_this_stream(tensors_of((*lookup, earlier)))
        if earlier is None:
            return _LOOKUP_BACKWARD(*lookup)  # type: ignore[no-any-return]
        # Autograd has let go of it by now, but another input or a hook may hold it.
        return lookup.add_to(earlier if storage_has_one_tensor(earlier) else earlier.clone())


def _keep_for_this_stream(tensors: list[Tensor]) -> None:
    """Autograd does this for a plain gradient, whose next node may run on another stream."""
    for tensor in tensors:
        if not tensor.is_cpu:
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))


def add_gradient_by_rows(embedded: Tensor, table: Tensor, ledger: TileLedger) -> None:
    """`embedded` is what a module has made of a lookup in `table`."""
    if not 0 < _COPIES_OF_THE_ROWS * embedded.numel() < table.numel() or table.is_complex():
        return
    for node in nodes_behind([embedded], ()):
        if node.name() == "EmbeddingBackward0" and feeds(node, table):
            accumulator = node.next_functions[0][0]
            node.register_prehook(functools.partial(_wrapped, accumulator, ledger))


def _wrapped(
    accumulator: Any, ledger: TileLedger, gradients: tuple[Tensor | None, ...]
) -> tuple[Tensor] | None:
    """Not if the user would get the pending sum: in a hook, or from `autograd.grad`."""
    (gradient,) = gradients
    if gradient is None or type(gradient) is not Tensor or not is_plain(gradient):
        return None
    if torch.is_grad_enabled() or dispatch_modes() or not subclasses_are_consulted():
        return None
    if gradient.is_cpu and not (keeps_denormals() and threads_agree_on_denormals()):
        return None  # the plain sum would flush those of other rows too
    if has_gradient_hooks(accumulator.variable) or not will_accumulate(accumulator):
        return None
    return (_Incoming.of(gradient, ledger),)
