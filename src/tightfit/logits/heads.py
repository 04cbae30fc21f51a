"""The nodes where deferred logits start, and where their deferred gradient is used at last."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.tensors import base_of
from tightfit.logits import rules
from tightfit.logits.anticipation import seed_if_expected
from tightfit.logits.deferred import Deferred, RowTable, table_of, true_values
from tightfit.logits.origin import BACKWARD, LogitsOrigin
from tightfit.logits.sources import Gradients, Product, StoredLogits

rules.install()

STILL_HELD = "their gradient, since they are still held in the backward"
_GRADIENT = "their gradient"


def _own_table(gradient: Tensor, origin: LogitsOrigin) -> RowTable | None:
    table = table_of(gradient)
    return table if table and table.origin is origin and table.selection.is_everything else None


class OneCopy(torch.autograd.Function):
    """Defers whatever follows from real logits. Their gradient goes over them, if it may."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, origin: LogitsOrigin, is_private: bool) -> Tensor:
        ctx.origin = origin
        with origin.working():
            held = StoredLogits(logits)
            deferred = RowTable(origin, held, origin.everything).as_tensor(
                logits.shape, held.memory, stands_in=False
            )
            origin.ledger.note_plain_owner(deferred.cell if is_private else base_of(logits), logits)
        return deferred

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if type(gradient) is not Deferred or torch.is_grad_enabled():
            return gradient, None, None
        origin, cell = ctx.origin, gradient.cell
        values = true_values(gradient, STILL_HELD if cell.shares_its_source() else _GRADIENT)
        if origin.ledger.is_open:
            values.cell = cell  # type: ignore[attr-defined]  # the plain step's gradient lives on
        return values, None, None


class NoCopy(torch.autograd.Function):
    """`F.linear`, in `dtype`, with a deferred result."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        origin: LogitsOrigin,
        needs: list[bool],
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.origin, ctx.dtype = origin, dtype
        with origin.working():
            product = Product((hidden, weight, bias), needs, dtype)
        if origin.ledger.is_open:
            for operand in hidden, weight:  # autocast's copies
                if operand.dtype != dtype:
                    nbytes = operand.numel() * dtype.itemsize
                    origin.ledger.note_plain_allocation(product, nbytes, origin.device)
        return RowTable(origin, product, origin.everything).as_tensor(
            (*hidden.shape[:-1], len(weight))
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands, needs, origin = ctx.saved_tensors, ctx.needs_input_grad[:3], ctx.origin
        with origin.working():
            table = _own_table(gradient, origin)
        if table is None or torch.is_grad_enabled():
            origin.anticipated = None
            if type(gradient) is not Deferred:
                origin.outcome.note_whole(_GRADIENT, gradient.nbytes)
            found = _whole_gradients(gradient, operands, needs)
        else:
            with origin.working():
                product = table.formula.source
                if not isinstance(product, Product):
                    product = Product(operands, needs, ctx.dtype)
                found = _tiled_gradients(table, product)
            for each in found:
                if each is not None:
                    origin.ledger.note_plain_allocation(each, each.nbytes, origin.device)
        # Autograd casts each to its operand's dtype. It would never add in place to a view.
        hidden = None if found.hidden is None else found.hidden.view(operands[0].shape)
        return hidden, found.weight, found.bias, None, None, None


def _whole_gradients(gradient: Tensor, operands: Any, needs: tuple[bool, ...]) -> Gradients:
    hidden, weight = (each.to(gradient.dtype) for each in operands[:2])
    rows = gradient.reshape(-1, len(weight))
    needs_hidden, needs_weight, needs_bias = needs
    return Gradients(
        hidden=rows @ weight if needs_hidden else None,
        weight=rows.t() @ hidden.reshape(len(rows), -1) if needs_weight else None,
        bias=rows.sum(0) if needs_bias else None,
    )


def _tiled_gradients(table: RowTable, product: Product) -> Gradients:
    origin, (expected, gradients) = table.origin, table.origin.anticipated or (None, None)
    origin.anticipated, product.has_run_backward = None, True
    seed = seed_if_expected(table.formula, expected) if origin.outcome.nll_losses == 1 else None
    origin.outcome.gradient_was_anticipated = seed is not None
    if seed is not None and gradients is not None:
        factor = seed.factor()
        return Gradients(*(None if each is None else each.mul_(factor) for each in gradients))
    del gradients
    found = product.new_gradients()
    add = functools.partial(product.add_to, found)
    origin.sweep(BACKWARD, [table.formula], table.selection, lambda _: None, product, add)
    return found
