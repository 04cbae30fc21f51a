"""The operators that keep a tensor deferred, or that read one in tiles.

A rule returns None where it does not apply, and torch's own operator then gets the true values.
An exact plan may use only operators whose bits cannot depend on where a tile starts or ends: those
that round each element once, and those whose kernels take one row at a time. `tanh` is neither,
since a CPU's vector and scalar code may round it differently.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightfit.core.torch_private.operators import out_of_place
from tightfit.core.views import is_plain
from tightfit.logits import nll, picking
from tightfit.logits.deferred import Deferred, RowTable, Rule, table_of
from tightfit.logits.formulas import Applied, Formula, Merged, PerRow, cast, padded
from tightfit.replay.operators import Arguments, Keywords, Operator, operator_of

_ROUNDING_ONCE = frozenset({"add", "sub", "mul", "div", "neg", "masked_fill"})
_COMPARING = frozenset({"argmax", "argmin", "max", "min", "amax", "amin", "any", "all"})
_REDUCING = _COMPARING | {"sum", "mean", "logsumexp", "topk", "var", "std", "linalg_vector_norm"}
_SOFTMAXES = ("_log_softmax", "_softmax")
_ALIGNMENT = 16  # bytes


def _is_in_order(tensor: Tensor) -> bool:
    """Whether torch would give a contiguous result, as a deferred tensor is."""
    strides = [
        step for step, n in zip(tensor.stride(), tensor.shape, strict=True) if step and n > 1
    ]
    return strides == sorted(strides, reverse=True)


def _operand(argument: Any, table: RowTable, shape: torch.Size) -> Any:
    """What stands for an argument in a formula, or NotImplemented. Plain tensors are copied."""
    if not isinstance(argument, Tensor):
        return argument
    if not _is_in_order(argument):
        return NotImplemented
    if type(argument) is Deferred:
        other = table_of(argument)
        is_alike = other is not None and argument.shape == shape and other.matches(table)
        return other.formula if other is not None and is_alike else NotImplemented
    sizes = zip(reversed(argument.shape), reversed(shape), strict=False)
    if (
        not is_plain(argument)
        or argument.dim() > len(shape)
        or any(a not in (1, b) for a, b in sizes)
    ):
        return NotImplemented
    if argument.dim() == 0:
        return argument.clone()
    spread = argument.expand(shape)
    if spread.stride(-1) == 0:
        return PerRow(table.selection, spread[..., 0], shape[-1])
    if all(n == 1 or not step for n, step in zip(shape[:-1], spread.stride(), strict=False)):
        return spread[(0,) * (len(shape) - 1)].clone()
    return NotImplemented


def _deferred_among(args: Arguments) -> tuple[RowTable | None, torch.Size]:
    tensor = next((each for each in args if type(each) is Deferred), None)
    table = table_of(tensor)
    if tensor is None or table is None or len(table.selection) < 2:
        return None, torch.Size()
    return table, tensor.shape


def _apply(
    function: Callable[..., Any],
    args: Arguments,
    kwargs: Keywords,
    table: RowTable,
    shape: torch.Size,
) -> Formula | None:
    operands = [_operand(argument, table, shape) for argument in args]
    if any(each is NotImplemented for each in operands):
        return None
    # On no rows, torch checks the arguments and chooses the dtype.
    empty = functools.partial(torch.empty, 0, shape[-1], device=table.origin.device)
    result = function(
        *(empty(dtype=each.dtype) if isinstance(each, Formula) else each for each in operands),
        **kwargs,
    )
    if type(result) is not Tensor or result.is_complex():
        return None
    return Applied(function, operands, shape[-1], result.dtype, kwargs)


def _pointwise_formula(operator: Operator, args: Arguments, kwargs: Keywords) -> RowTable | None:
    table, shape = _deferred_among(args)
    if table is None or any(isinstance(value, Tensor) for value in kwargs.values()):
        return None
    has_alpha = kwargs or (len(args) > 2 and operator.short_name != "masked_fill")
    if table.origin.keeps_bits and (operator.short_name not in _ROUNDING_ONCE or has_alpha):
        return None
    formula = _apply(operator.overload, args, kwargs, table, shape)
    return None if formula is None else table.with_formula(formula)


def _pointwise(operator: Operator, args: Arguments, kwargs: Keywords) -> Tensor | None:
    table = _pointwise_formula(operator, args, kwargs)
    return table and table.as_tensor(_deferred_among(args)[1])


def _in_place(operator: Operator, args: Arguments, kwargs: Keywords) -> Tensor | None:
    """Gives the cell a new formula, if the whole of it is written."""
    target: Tensor = args[0]
    if type(target) is not Deferred or not target.is_contiguous():
        return None
    if target.nbytes != target.cell.nbytes or target.shape[-1:] != (target.cell.width,):
        return None
    table = _pointwise_formula(operator_of(out_of_place(operator.overload)), args, kwargs)
    if table is None or not torch.can_cast(table.formula.dtype, target.dtype):
        return None
    target.cell.formula, target.cell.memory = cast(table.formula, target.dtype), None
    return target


def _copy(operator: Operator, args: Arguments, kwargs: Keywords) -> Tensor | None:
    (tensor,) = args
    table = table_of(tensor)
    layout, dtype = kwargs.get("memory_format"), kwargs.get("dtype") or tensor.dtype
    keeps_order = layout in (None, torch.preserve_format) and _is_in_order(tensor)
    if table is None or not (keeps_order or layout == torch.contiguous_format):
        return None
    if kwargs.get("device") not in (None, tensor.device) or not dtype.is_floating_point:
        return None
    if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
        return None
    return table.with_formula(cast(table.formula, dtype)).as_tensor(tensor.shape)


def _softmax(operator: Operator, args: Arguments, kwargs: Keywords) -> Tensor | None:
    """Softmax, log-softmax and their backwards: tensors, a dimension, and one option."""
    *tensors, dim, option = args
    table, shape = _deferred_among(args)
    for tensor in tensors:
        if type(tensor) is Deferred:
            tensor.cell.origin.outcome.met_a_softmax = True
    if table is None or dim not in (-1, len(shape) - 1):
        return None
    if table.origin.keeps_bits and table.origin.device.type != "cpu":
        # A GPU adds up a row in an order that depends on its alignment, which a shift changes.
        is_aligned = shape[-1] * min(t.itemsize for t in tensors) % _ALIGNMENT == 0
        if not (is_aligned or table.selection.is_everything):
            return None
    if any(type(t) is not Deferred and t.stride(-1) for t in tensors):
        return None
    formula = _apply(operator.overload, (*tensors, 1, option), kwargs, table, shape)
    return None if formula is None else table.with_formula(formula).as_tensor(shape)


def _reduce(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    table, shape = _deferred_among(args[:1])
    name = operator.short_name
    if name == "logsumexp" and type(args[0]) is Deferred:
        args[0].cell.origin.outcome.met_a_softmax = True
    if table is None or args[0].cell.memory is not None:
        return None
    dim = operator.named("dim", args, kwargs)
    if dim is None and name == "topk":
        dim = -1
    given = [dim] if isinstance(dim, int) else dim or range(len(shape))
    if not all(-len(shape) <= each < len(shape) for each in given):
        return None
    dims, origin = sorted(each % len(shape) for each in given), table.origin
    is_by_row_on_cpu = origin.device.type == "cpu" and name in ("sum", "topk")
    if origin.keeps_bits and not (name in _COMPARING or is_by_row_on_cpu):
        return None
    if dims == [len(shape) - 1]:
        origin.outcome.reached_a_loss |= name == "logsumexp"
        return _each_row(name, table, shape, lambda tile: operator.call(tile, *args[1:], **kwargs))
    is_all = dims == list(range(len(shape)))
    if origin.keeps_bits or not (is_all or dims == list(range(len(shape) - 1))):
        return None
    if name in ("sum", "mean") and table.formula.dtype.is_floating_point:
        total = _column_sums(name, table)
        if is_all:
            total = total.sum()
        if name == "mean":
            total = total / (shape.numel() // total.numel())
        total = total.to(kwargs.get("dtype") or table.formula.dtype)
    elif is_all and name in _COMPARING - {"argmax", "argmin"}:
        reduce = getattr(torch, name)
        total = reduce(
            _each_row(name, table, shape, lambda tile: reduce(tile).expand(tile.shape[:-1]))
        )
    else:
        return None
    keeps_dims = operator.named("keepdim", args, kwargs)
    return total.reshape([1] * len(dims) + list(total.shape)) if keeps_dims else total


def _each_row(
    cause: str, table: RowTable, shape: torch.Size, function: Callable[[Tensor], Any]
) -> Any:
    """`function` gets tiles with as many dimensions as the tensor, so that its `dim` holds."""
    ones, parts = [1] * (len(shape) - 2), []
    table.origin.sweep(
        cause,
        [table.formula],
        table.selection,
        lambda _, tile: parts.append(function(tile.reshape(*ones, *tile.shape))),
    )

    def join(pieces: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(pieces), len(ones))
        return joined.reshape((*shape[:-1], *joined.shape[len(ones) + 1 :]))

    return join(parts) if type(parts[0]) is Tensor else tuple(map(join, zip(*parts, strict=True)))


def _column_sums(cause: str, table: RowTable) -> Tensor:
    wide = torch.promote_types(table.formula.dtype, torch.float32)
    total = torch.zeros(table.formula.width, dtype=wide, device=table.origin.device)
    table.origin.sweep(
        cause, [table.formula], table.selection, lambda _, tile: total.add_(tile.sum(0, dtype=wide))
    )
    return total


def _in_a_sliced_tensor(
    shape: Sequence[int], dim: int, parts: Sequence[tuple[RowTable, slice | int]]
) -> Tensor | None:
    """The gradient of a tensor that the forward took these parts from, along `dim`."""
    origin, before = parts[0][0].origin, (slice(None),) * (dim % len(shape))
    if dim % len(shape) == len(shape) - 1 or any(part.origin is not origin for part, _ in parts):
        return None
    for sliced_shape, selection in reversed(origin.sliced):
        labels = selection.labels.reshape(sliced_shape[:-1])
        if labels.shape == tuple(shape[:-1]) and all(
            np.array_equal(labels[(*before, place)].ravel(), part.selection.labels)
            for part, place in parts
        ):
            merged = Merged([(part.formula, part.selection) for part, _ in parts], origin.device)
            return RowTable(origin, merged, selection).as_tensor(shape)
    return None


def _slice_backward(operator: Operator, args: Arguments, kwargs: Keywords) -> Tensor | None:
    gradient, shape, dim, *place = args
    if (table := table_of(gradient)) is None:
        return None
    if operator.short_name == "select_backward":
        return _in_a_sliced_tensor(shape, dim, [(table, place[0])])
    if dim % len(shape) < len(shape) - 1:
        return _in_a_sliced_tensor(shape, dim, [(table, slice(*place))])
    first, _, step = slice(*place).indices(shape[-1])
    formula = padded(table.formula, first, shape[-1])
    return table.with_formula(formula).as_tensor(shape) if step == 1 else None


def _join(operator: Operator, args: Arguments, kwargs: Keywords) -> Tensor | None:
    """`cat` and `stack`, where they are the backward of `split` and `unbind`."""
    tensors, dim = args[0], operator.named("dim", args, kwargs) or 0
    tables = [table for table in map(table_of, tensors) if table is not None]
    kinds = {(table.formula.dtype, table.formula.width) for table in tables}
    if len(tables) < len(tensors) or len(kinds) > 1:
        return None
    shape = operator.call([torch.empty(t.shape, device="meta") for t in tensors], dim).shape
    places: Sequence[slice | int] = range(len(tensors))
    if operator.short_name == "cat":
        stops = np.cumsum([tensor.shape[dim] for tensor in tensors])
        places = [slice(stop - t.shape[dim], stop) for t, stop in zip(tensors, stops, strict=True)]
    return _in_a_sliced_tensor(shape, dim, list(zip(tables, places, strict=True)))


def _new(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """`new_zeros`, `zeros_like` and their kin read no values."""
    tensor = args[0]
    is_like = operator.short_name.endswith("_like")
    if type(tensor) is not Deferred or (is_like and not tensor.is_contiguous()):
        return None
    blank = torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    return operator.call(blank, *args[1:], **kwargs)


_FILLS = ("empty", "zeros", "ones", "full")
_BY_NAME: dict[str, Rule] = {
    **dict.fromkeys(("clone", "_to_copy"), _copy),
    **dict.fromkeys((*_SOFTMAXES, *(f"{name}_backward_data" for name in _SOFTMAXES)), _softmax),
    **dict.fromkeys(("slice_backward", "select_backward"), _slice_backward),
    **dict.fromkeys(("cat", "stack"), _join),
    **dict.fromkeys(_REDUCING, _reduce),
    **dict.fromkeys((*(f"new_{fill}" for fill in _FILLS), "new_empty_strided"), _new),
    **dict.fromkeys((f"{fill}_like" for fill in _FILLS), _new),
    "nll_loss_forward": nll.forward,
    "nll_loss_backward": nll.backward,
}


def _is_pointwise(operator: Operator) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(operator.overload, "tags", ())
    return (is_tagged or operator.short_name in _ROUNDING_ONCE) and not operator.is_random


@functools.cache
def _rule_for(operator: Operator) -> Rule | None:
    if not operator.written:
        return _BY_NAME.get(operator.short_name, _pointwise if _is_pointwise(operator) else None)
    functional = out_of_place(operator.overload) if operator.written == [0] else None
    return _in_place if functional and _is_pointwise(operator_of(functional)) else None


def install() -> None:
    Deferred.rule_for = _rule_for
    Deferred.functions = {**nll.FUNCTIONS, **picking.FUNCTIONS}
