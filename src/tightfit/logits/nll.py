"""`nll_loss` of deferred log-probabilities, which is where `cross_entropy` ends as well."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.core.torch_private.modes import no_dispatch_modes
from tightfit.core.views import is_plain
from tightfit.logits.anticipation import MEAN, NONE, Seed, anticipate
from tightfit.logits.deferred import Deferred, RowTable, table_of
from tightfit.logits.formulas import PerRow
from tightfit.logits.sources import StoredLogits
from tightfit.replay.graph import nodes_behind
from tightfit.replay.operators import Arguments, Keywords, Operator

aten = torch.ops.aten


def _table_if_usual(logp: Tensor, target: Tensor, weight: Tensor | None) -> RowTable | None:
    """Anything else goes to torch, which has the errors for it."""
    table = table_of(logp)
    if table is None or logp.dim() != 2 or not is_plain(target) or target.dtype != torch.int64:
        return None
    if target.shape != logp.shape[:1] or target.device != logp.device:
        return None
    if weight is None:
        return table
    expected = logp.shape[1:], logp.dtype, logp.device
    is_usual = is_plain(weight) and (weight.shape, weight.dtype, weight.device) == expected
    return table if is_usual else None


def forward(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    logp, target, weight, reduction, ignore_index = args
    if (table := _table_if_usual(logp, target, weight)) is None:
        return None
    origin, is_ignored = table.origin, target == ignore_index
    classes = target.masked_fill(is_ignored, 0)[:, None]
    if classes.is_cpu and (is_wrong := (classes < 0) | (classes >= logp.shape[1])).any():
        raise IndexError(f"Target {classes[is_wrong][0]} is out of bounds.")
    origin.outcome.reached_a_loss = True
    origin.outcome.nll_losses += 1
    picked = torch.empty(len(target), 1, dtype=logp.dtype, device=logp.device)

    def pick(place: slice, tile: Tensor) -> None:
        torch.gather(tile, 1, classes[place], out=picked[place])

    if reduction == NONE or not anticipate(table, target, weight, ignore_index, pick):
        origin.sweep("the loss", [table.formula], table.selection, pick)

    # Torch's own kernel adds up the picked numbers, so that their sum keeps its order.
    if weight is None:
        return operator.call(picked, is_ignored.long(), None, reduction, 1)
    weights = weight[classes[:, 0]]
    if not origin.keeps_bits or reduction == NONE:
        losses = (picked[:, 0] * -weights).masked_fill(is_ignored, 0)
        total = weights.masked_fill(is_ignored, 0).sum()
        if reduction == NONE:
            return losses, total
        return (losses.sum() / total if reduction == MEAN else losses.sum()), total
    return _weighted(table, picked, classes, weights, is_ignored, args)


def _weighted(
    table: RowTable,
    picked: Tensor,
    classes: Tensor,
    weights: Tensor,
    ignored: Tensor,
    args: Arguments,
) -> Any:
    """The kernel may fuse each weight's product into its sum, so it must do that product itself.

    It then needs a matrix in which each row has its number in the column of its weight.
    """
    logp, *options = args
    source, count = table.formula.source, len(picked)
    is_roomy = isinstance(source, StoredLogits) and source.memory.numel() >= logp.numel()
    if isinstance(source, StoredLogits) and is_roomy and source.dtype == logp.dtype:
        matrix = source.memory.flatten()[: logp.numel()].view(logp.shape)
        borrowed = matrix.gather(1, classes)
        try:
            return aten.nll_loss_forward(matrix.scatter_(1, classes, picked), *options)
        finally:
            matrix.scatter_(1, classes, borrowed)
    if count >= logp.shape[1]:
        matrix = picked.new_empty(logp.shape).scatter_(1, classes, picked)
        return aten.nll_loss_forward(matrix, *options)
    diagonal = torch.arange(count, device=picked.device).masked_fill(ignored, -1)
    return aten.nll_loss_forward(torch.diag(picked[:, 0]), diagonal, weights, options[2], -1)


def backward(operator: Operator, args: Arguments, kwargs: Keywords) -> Tensor | None:
    gradient, logp, target, weight, reduction, ignore_index, total_weight = args
    table = _table_if_usual(logp, target, weight)
    if table is None or not (is_plain(gradient) and is_plain(total_weight)):
        return None
    seed = Seed(table, gradient, target, weight, reduction, ignore_index, total_weight)
    return table.with_formula(seed).as_tensor(logp.shape)


_SIGNATURES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}


def _loss(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    options = _SIGNATURES[function].bind(*args, **kwargs).arguments
    logits, target = options.pop("input"), options.pop("target")
    if type(logits) is not Deferred:
        return function(logits, target, **options)
    has_classes_within = logits.dim() > 2 and target.shape == logits.shape[:1] + logits.shape[2:]
    if has_classes_within and not logits.cell.origin.keeps_bits:
        # For these torch has other kernels, which take no single rows.
        rows = logits.movedim(1, -1).reshape(-1, logits.shape[1])
        loss = _loss(function, rows, target.reshape(-1), **options)
        return loss.view(target.shape) if loss.dim() else loss
    if options.get("weight") is None or not options.get("label_smoothing"):
        return function(logits, target, **options)
    with no_dispatch_modes():  # under a mode, torch adds up the class weights in another order
        loss = function(logits, target, **options)
    if (table := table_of(logits)) is not None and logits.dim() == 2:
        _defer_smoothings_gradient(loss, logits, table)
    return loss


def _defer_smoothings_gradient(loss: Tensor, logits: Tensor, table: RowTable) -> None:
    """It is one number for each row, until it is multiplied by the class weights."""
    origin, _, selection = table

    def defer(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor] | None:
        (gradient,) = gradients
        if type(gradient) is not Tensor or gradient.requires_grad or gradient.stride()[1:] != (0,):
            return None
        with origin.working():
            formula = PerRow(selection, gradient[:, 0], gradient.shape[1])
            rows = RowTable(origin, formula, selection)
            return (rows.as_tensor(gradient.shape, stands_in=False),)

    for node in nodes_behind([loss], {logits.grad_fn}):
        if node.name() == "SumBackward1":
            node.register_hook(defer)


FUNCTIONS = dict.fromkeys(_SIGNATURES, _loss)
