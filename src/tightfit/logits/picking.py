"""Calls that pick classes or rows from deferred logits, and calls that ask to keep their values.

Torch's backward for `gather` and for indexing fills a whole tensor with zeros, without a look at
the logits. So these two get nodes of their own, whose gradients are deferred.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightfit.core.views import is_plain
from tightfit.logits.deferred import Deferred, RowTable, table_of, true_values
from tightfit.logits.formulas import Applied, Merged, PerRow


def _scattered(index: Tensor, gradient: Tensor, width: int) -> Tensor:
    return gradient.new_zeros(*index.shape[:-1], width).scatter_add_(-1, index, gradient)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, table: RowTable) -> Tensor:
        ctx.save_for_backward(index)
        ctx.origin, ctx.selection, ctx.shape = table.origin, table.selection, logits.shape
        with table.origin.working():
            picked = torch.empty(index.shape, dtype=logits.dtype, device=logits.device)
            index, rows = index.reshape(len(table.selection), -1), picked.flatten(0, -2)
            table.origin.sweep(
                "gather",
                [table.formula],
                table.selection,
                lambda place, tile: rows[place].copy_(tile.gather(1, index[place])),
            )
        return picked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (index,), width = ctx.saved_tensors, ctx.shape[-1]
        if torch.is_grad_enabled() or not is_plain(gradient):
            return _scattered(index, gradient, width), None, None
        with ctx.origin.working():
            args = PerRow(ctx.selection, index), PerRow(ctx.selection, gradient), width
            formula = Applied(_scattered, args, width, gradient.dtype)
            return RowTable(ctx.origin, formula, ctx.selection).as_tensor(ctx.shape), None, None


def _is_index_for(index: Any, logits: Tensor) -> bool:
    is_tensor = isinstance(index, Tensor) and is_plain(index)
    return is_tensor and index.dtype == torch.int64 and index.device == logits.device


def _gathered(logits: Any, dim: Any, index: Any) -> Tensor | None:
    table = table_of(logits)
    if table is None or logits.dim() < 2 or dim not in (-1, logits.dim() - 1):
        return None
    if not (_is_index_for(index, logits) and index.shape[:-1] == logits.shape[:-1]):
        return None
    if not 0 < index.shape[-1] < logits.shape[-1]:
        return None
    table.origin.outcome.reached_a_loss |= logits.cell.memory is None
    return _Gather.apply(logits, index, table)  # type: ignore[no-any-return]


def _gather(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    names = ("input", "dim", "index")
    if function.__name__ == "take_along_dim":
        names = ("input", "indices", "dim")
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.keys() == set(names):
        index: Any = given.get("index", given.get("indices"))
        if function.__name__ == "take_along_dim" and _is_index_for(index, given["input"]):
            index = _from_the_end(index, given["input"].shape[-1])
        if (picked := _gathered(given["input"], given["dim"], index)) is not None:
            return picked
    return function(*args, **kwargs)


def _from_the_end(index: Tensor, width: int) -> Tensor:
    return torch.where(index < 0, index + width, index)


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, mask: Tensor, table: RowTable) -> Tensor:
        ctx.save_for_backward(mask)
        origin = table.origin
        with origin.working():
            places = mask.flatten().nonzero()[:, 0]  # waits for the device, as torch's own does
            if not len(places):
                return torch.empty(0, logits.shape[-1], dtype=logits.dtype, device=logits.device)
            ctx.picked = table.selection.picked(places, next(origin.names))
            ctx.origin, ctx.selection = origin, table.selection
            return table._replace(selection=ctx.picked).as_tensor((len(places), logits.shape[-1]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (mask,), table = ctx.saved_tensors, table_of(gradient)
        shape = *mask.shape, gradient.shape[-1]
        is_ours = table and table.origin is ctx.origin and table.selection.equals(ctx.picked)
        if table is None or not is_ours or torch.is_grad_enabled():
            return gradient.new_zeros(shape).index_put((mask,), gradient, True), None, None
        with table.origin.working():
            # Torch adds the gradient to zeros, which turns -0 into 0.
            added = Applied(torch.add, (table.formula, 0), shape[-1], gradient.dtype)
            formula = Merged([(added, ctx.picked)], gradient.device)
            return RowTable(ctx.origin, formula, ctx.selection).as_tensor(shape), None, None


def _index(function: Callable[..., Tensor], logits: Tensor, key: Any) -> Tensor:
    """`logits[mask]`, which takes rows, and `logits[arange, classes]`, which is a `gather`."""
    keys = key if type(key) is tuple else (key,)
    if len(keys) == 2 and isinstance(keys[1], slice) and keys[1] == slice(None):
        keys = keys[:1]
    table, first = table_of(logits), keys[0] if keys else None
    if table is None or not isinstance(first, Tensor) or not is_plain(first):
        return function(logits, key)
    if first.shape != logits.shape[:-1] or first.device != logits.device or not first.dim():
        return function(logits, key)
    if len(keys) == 1 and first.dtype == torch.bool:
        return _Masked.apply(logits, first, table)  # type: ignore[no-any-return]
    # Only on a CPU can the first index be read without a wait.
    is_pair = len(keys) == 2 == logits.dim() and all(_is_index_for(k, logits) for k in keys)
    if is_pair and first.is_cpu and torch.equal(first, torch.arange(len(first), device="cpu")):
        picked = _gathered(logits, 1, _from_the_end(keys[1], logits.shape[1]).unsqueeze(-1))
        if picked is not None:
            return picked[:, 0]
    return function(logits, key)


def _keep(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A copy of detached logits is usually made to be read after the weights have changed."""
    result = function(*args, **kwargs)
    if type(result) is not Deferred or result.requires_grad or result.cell.origin.keeps_bits:
        return result
    return true_values(result, function.__name__)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.gather, Tensor.gather), _gather),
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), _gather),
    **dict.fromkeys((torch.clone, Tensor.clone, Tensor.cpu), _keep),
    Tensor.__getitem__: _index,
}
