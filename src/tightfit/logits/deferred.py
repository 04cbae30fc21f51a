"""`Deferred`: a tensor as wide as the logits, whose values are computed only when they are read.

It works beneath autograd. So the graph is torch's own, with its hooks, its casts and its order of
sums, and gradients pass through it as deferred tensors too. An operator with a rule returns another
deferred tensor, or reads its arguments in tiles. Any other operator gets their true values.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tightfit.core.nested import map_leaves, tensors_of
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.modes import consulting_subclasses, no_subclass_dispatch
from tightfit.core.torch_private.subclasses import change_class, tensor_without_memory
from tightfit.core.views import View
from tightfit.logits.formulas import Formula, columns
from tightfit.logits.origin import Cell, LogitsOrigin
from tightfit.logits.selection import Selection
from tightfit.replay.operators import Arguments, Keywords, Operator, operator_of

Rule = Callable[[Operator, Arguments, Keywords], Any]  # returns None to leave the call to torch
_DEEPEST = 100  # formulas are computed by recursion
_FEW = 8  # a read of under an eighth of the rows computes just those
_LAYOUT_QUERIES = frozenset({"__get__", "size", "dim", "numel", "stride", "__len__"})


class RowTable(NamedTuple):
    """A deferred tensor seen as rows."""

    origin: LogitsOrigin
    formula: Formula
    selection: Selection

    def matches(self, other: RowTable) -> bool:
        return self.origin is other.origin and self.selection.equals(other.selection)

    def with_formula(self, formula: Formula) -> RowTable:
        return self._replace(formula=formula)

    def as_tensor(
        self, shape: Sequence[int], memory: Tensor | None = None, stands_in: bool = True
    ) -> Deferred:
        """A new contiguous tensor. Unless it `stands_in`, the plain step allocates none here."""
        strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
        view = View(self.formula.dtype, torch.Size(shape), strides, 0)
        cell = Cell(*self, memory)
        if stands_in:
            self.origin.ledger.note_plain_allocation(cell, cell.nbytes, self.origin.device)
        return Deferred.over(cell, view)


class Deferred(Tensor):
    cell: Cell
    # Both are filled by `rules.py`: the first sees operators, and the second Python's calls.
    rule_for: ClassVar[Callable[[Operator], Rule | None]]
    functions: ClassVar[dict[Any, Callable[..., Any]]] = {}

    @staticmethod
    def over(cell: Cell, view: View) -> Deferred:
        tensor = tensor_without_memory(Deferred, *view, cell.origin.device)
        tensor.cell = cell
        cell.origin.tensors[id(tensor)] = tensor
        return tensor

    @classmethod
    @left_uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with consulting_subclasses(False):
            kwargs, name = kwargs or {}, getattr(func, "__name__", "")
            if torch.compiler.is_compiling():
                _note_the_compiler(args)
            if (handler := cls.functions.get(func)) is not None:
                return handler(func, *args, **kwargs)
            if torch.is_inference_mode_enabled() and name not in _LAYOUT_QUERIES:
                # Here operators arrive in forms that may or may not return views.
                args, kwargs = map_leaves((args, kwargs), lambda x: _lent(x, name))
            return func(*args, **kwargs)

    @classmethod
    @left_uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        with consulting_subclasses(False):
            if operator.is_view or operator.only_changes_shape:
                return _view(operator, args, kwargs)
            if (rule := cls.rule_for(operator)) is not None:
                first = next(t for t in tensors_of((*args, *kwargs.values())) if type(t) is cls)
                with first.cell.origin.ledger.own():
                    result = rule(operator, args, kwargs)
                if result is not None:
                    return result
            return _on_true_values(operator, args, kwargs)

    # Torch implements these by reading a tensor's memory, or refuses them to any subclass.

    def numpy(self, *, force: bool = False) -> Any:
        return _lent(self, "numpy").requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return true_values(self, "tolist").tolist()

    def data_ptr(self) -> int:
        return _lent(self, "data_ptr").data_ptr()  # type: ignore[no-any-return]

    def untyped_storage(self) -> torch.UntypedStorage:
        return _lent(self, "untyped_storage").untyped_storage()  # type: ignore[no-any-return]

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _lent(self, "dlpack").requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(true_values(self, "repr").requires_grad_(self.requires_grad))

    def __format__(self, spec: str) -> str:
        return format(true_values(self, "repr"), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = true_values(self, "pickle").requires_grad_(self.requires_grad)
        return values.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the graph supports deepcopy; detach the logits")
        return copy.deepcopy(true_values(self, "deepcopy")).requires_grad_(self.requires_grad)


def _note_the_compiler(args: Arguments) -> None:
    """It would run eagerly the code that gets deferred logits, and so round differently."""
    for tensor in tensors_of(args):
        if type(tensor) is Deferred:
            tensor.cell.origin.outcome.met_the_compiler = True


def table_of(tensor: Any) -> RowTable | None:
    """None unless it is a deferred tensor whose last dimension runs along distinct rows."""
    if type(tensor) is not Deferred or tensor.dim() == 0 or tensor.numel() == 0:
        return None
    cell, (*shape, width), (*strides, last) = tensor.cell, tensor.shape, tensor.stride()
    first, column = divmod(int(tensor.storage_offset()), cell.width)
    if cell.formula is None or cell.formula.depth > _DEEPEST or tensor.dtype != cell.dtype:
        return None
    if last != 1 or width == 1 or column + width > cell.width:
        return None
    reach = cell.width
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and (stride < reach or stride % cell.width):
            return None
        reach += (size - 1) * stride
    selection = cell.selection.strided(shape, [each // cell.width for each in strides], first)
    return RowTable(cell.origin, columns(cell.formula, column, width), selection)


def true_values(tensor: Deferred, cause: str) -> Tensor:
    """A plain tensor with no history, to be read."""
    cell, origin = tensor.cell, tensor.cell.origin
    origin.outcome.first_other_use = origin.outcome.first_other_use or cause
    with origin.working():
        view = View.of(tensor)
        if cell.memory is None and view.dtype == cell.dtype and tensor.numel():
            assert cell.formula is not None
            reach = sum((n - 1) * step for n, step in zip(view.shape, view.strides, strict=True))
            first, last = view.offset // cell.width, (view.offset + reach) // cell.width
            if (last - first) * _FEW < len(cell.selection):
                rows = cell.selection.strided([last + 1 - first], [1], first)
                view = view._replace(offset=view.offset - first * cell.width)
                return view.over(origin.collect(None, cell.formula, rows)).detach()
            table = None if origin.keeps_bits else table_of(tensor)  # which would lose the strides
            if table is not None and len(table.selection) * _FEW < len(cell.selection):
                return (
                    origin.collect(None, table.formula, table.selection).view(view.shape).detach()
                )
        return view.over(cell.values(cause)).detach()


def _lent(tensor: Any, cause: str) -> Any:
    """A plain tensor on the same memory, which may be written to at any time."""
    if type(tensor) is not Deferred:
        return tensor
    with tensor.cell.origin.working():
        return View.of(tensor).over(tensor.cell.memory_to_write(cause)).detach()


def make_plain(origin: LogitsOrigin) -> None:
    """Turns all deferred tensors of these logits into plain ones, in place, for compiled code."""
    origin.outcome.met_the_compiler = True
    tensors = list(origin.tensors.values())
    memories = [_lent(tensor, "compiled code") for tensor in tensors]
    with origin.working():
        for tensor, memory in zip(tensors, memories, strict=True):
            change_class(tensor, Tensor)
            tensor.data = memory
            del vars(tensor)["cell"]
    origin.tensors.clear()


def _view(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    tensor, *rest = args
    if type(tensor) is not Deferred:
        return _on_true_values(operator, args, kwargs)
    if operator.short_name == "set_":
        raise RuntimeError(
            "`set_` cannot give other memory to logits that a plan computes in tiles"
        )
    if operator.only_changes_shape:
        with no_subclass_dispatch():
            return operator.call(*args, **kwargs)
    cell, view = tensor.cell, View.of(tensor)
    if operator.short_name == "detach":
        return Deferred.over(cell, view)
    if operator.short_name in _TAKING_ROWS and (table := table_of(tensor)) is not None:
        cell.origin.sliced.append((tensor.shape, table.selection))
    memory = torch.empty(cell.nbytes // view.dtype.itemsize, dtype=view.dtype, device="meta")
    call = Tensor.view if operator.short_name == "_unsafe_view" else operator.call
    views = call(view.over(memory), *rest, **kwargs)
    return map_leaves(views, lambda each: Deferred.over(cell, View.of(each)))


_TAKING_ROWS = frozenset({"slice", "select", "split", "split_with_sizes", "unbind"})


def _on_true_values(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    cause = operator.short_name
    written = [t for t in operator.written_tensors(args, kwargs) if type(t) is Deferred]
    plain = {id(tensor): _lent(tensor, cause) for tensor in written}

    def replace(argument: Any) -> Any:
        if type(argument) is Deferred and id(argument) not in plain:
            plain[id(argument)] = true_values(argument, cause)
        return plain.get(id(argument), argument)

    plain_args, plain_kwargs = map_leaves((args, kwargs), replace)
    result = operator.call(*plain_args, **plain_kwargs)
    if any(plain[id(tensor)].shape != tensor.shape for tensor in written):
        raise RuntimeError(f"{cause} cannot resize logits that a plan computes in tiles")
    originals = {id(plain[id(tensor)]): tensor for tensor in written}
    return map_leaves(result, lambda each: originals.get(id(each), each)) if written else result
