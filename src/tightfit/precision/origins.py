"""Where each tensor of an emulated forward comes from, which is how a weight is told from the rest.

In `x @ (2 * self.weight).T`, the second factor is no Parameter, and yet it is a weight. So each
call's result gets the highest `Origin` among its arguments. The mark is kept on the storage. Views
therefore share it, and a checkpoint's replay finds it as the first forward did.
"""

from __future__ import annotations

import enum
import functools
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tightfit.core.nested import are_leaves, tensors_in
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.modules import module_tables
from tightfit.core.torch_private.tensors import base_of, has_memory

_KEY = "tightfit_origin"
# These read only the type or the shape of any further tensor.
_CASTS = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_LOOKUPS = frozenset({"getitem", "index_select", "gather"})
_DRAWS = frozenset({"rand", "randn", "randint", "randperm", "normal"})
_WRITING_OPERATORS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})


class Origin(enum.IntEnum):
    CONSTANT = 0  # a buffer, or something like `arange`
    WEIGHT = 1  # a parameter, or computed from parameters and constants
    GENERATED = 2  # what a layer makes of those, as in a hypernetwork
    GIVEN = 3  # from outside the forward, such as the input
    ACTIVATION = 4  # computed from the input and a weight


class Mark(NamedTuple):
    origin: Origin
    sources: tuple[weakref.ref[Tensor], ...] = ()  # the parameters behind a weight
    is_stored: bool = False  # whether this memory is a parameter's or a buffer's own
    row: int = 0  # in a layer's output, how many neighbouring elements belong to one token


_GIVEN, _CONSTANT = Mark(Origin.GIVEN), Mark(Origin.CONSTANT)
_BUFFER = Mark(Origin.CONSTANT, is_stored=True)
# These go by the tensor's id, and not by its storage, which a buffer may share with an activation.
_buffers = weakref.WeakValueDictionary[int, Tensor]()
_plain_weights = weakref.WeakValueDictionary[int, Tensor]()  # trained, but no Parameters
_used = weakref.WeakValueDictionary[int, Tensor]()  # the weights that some call was seen to apply


@functools.lru_cache(maxsize=4096)
def name_of_function(function: Any) -> str:
    """The same for a function, its method, its operator, and its form that works in place."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


@functools.lru_cache(maxsize=4096)
def works_in_place(function: Any) -> bool:
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def operands_of(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values a call reads."""
    name = name_of_function(function)
    if name.startswith("new_"):
        return []
    if name in _CASTS:
        return tensors_in(args[:1])
    if not kwargs and are_leaves(args):
        return [value for value in args if isinstance(value, Tensor)]
    return tensors_in((args, {key: value for key, value in kwargs.items() if key != "out"}))


def _notes_on(tensor: Tensor) -> dict[str, Any]:
    """The attributes of its storage. A tensor that has none gets a dictionary that nobody keeps."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout is not torch.strided or tensor.is_nested:
        return {}
    return vars(tensor.untyped_storage()) if has_memory(tensor) else {}


def _mark_of(tensor: Tensor) -> Mark:
    base = base_of(tensor)
    if isinstance(base, nn.Parameter) or id(base) in _plain_weights:
        return Mark(Origin.WEIGHT, (weakref.ref(base),), is_stored=True)
    if id(base) in _buffers:
        return _BUFFER
    mark: Mark = _notes_on(tensor).get(_KEY, _GIVEN)
    return mark


def mark_of(tensor: Tensor) -> Mark:
    with no_function_modes():
        return _mark_of(tensor)


def origin_of(tensor: Tensor) -> Origin:
    return mark_of(tensor).origin


def weights_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    with no_function_modes():
        return [tensor for tensor in tensors if _mark_of(tensor).origin is Origin.WEIGHT]


def share_memory(first: Tensor, second: Tensor) -> bool:
    with no_function_modes():
        return _notes_on(first) is _notes_on(second)


def note_state(modules: Iterable[nn.Module]) -> None:
    """Learns of the modules' buffers, and of their weights that are no Parameters."""
    with no_function_modes():
        for module in modules:
            parameters, buffers, _ = module_tables(module)
            for held in buffers.values():
                if held is not None:
                    _buffers[id(base_of(held))] = base_of(held)
            for held in parameters.values():
                if type(held) is Tensor:  # as under `functional_call`
                    _plain_weights[id(base_of(held))] = base_of(held)
            for held in vars(module).values():
                if type(held) is Tensor and held.requires_grad and held.is_leaf:
                    _plain_weights[id(held)] = held


def was_used(parameter: Tensor) -> bool:
    return id(parameter) in _used


def note_use(parameters: Iterable[Tensor | None]) -> None:
    for parameter in parameters:
        if parameter is not None:
            _used[id(parameter)] = parameter


def _origin_after_use(marks: Sequence[Mark]) -> Origin:
    note_use(source() for mark in marks for source in mark.sources)
    reads_the_input = any(mark.origin >= Origin.GIVEN for mark in marks)
    return Origin.ACTIVATION if reads_the_input else Origin.GENERATED


def mark_output(output: Tensor, operands: Iterable[Tensor], axis: int | None = None) -> Tensor:
    """For the result of a call that has applied a weight. `axis` is that of a layer's features."""
    with no_function_modes():
        origin, row = _origin_after_use([*map(_mark_of, operands)]), 0
        notes = _notes_on(output)
        if axis is not None and not output.is_nested and output.layout is torch.strided:
            has_rows = -output.dim() <= axis < output.dim() and output.stride(axis) == 1
            row = output.size(axis) if has_rows else 0
        notes[_KEY] = Mark(origin, row=row)
    return output


def deciding_origin(function: Any, operands: Sequence[Tensor]) -> Origin:
    """The highest origin among the operands that count."""
    with no_function_modes():
        return _deciding_origin(function, operands, [*map(_mark_of, operands)])


def _deciding_origin(function: Any, operands: Sequence[Tensor], marks: Sequence[Mark]) -> Origin:
    name = name_of_function(function)
    if not operands:
        return Origin.GIVEN if name in _DRAWS else Origin.CONSTANT
    if name in _LOOKUPS and marks[0].origin is Origin.WEIGHT and operands[0].dim() > 2:
        return Origin.WEIGHT  # experts that are picked by their indices are still weights
    # A weight stays one if it is scaled by a single number, wherever that comes from.
    origins = [mark.origin for mark, x in zip(marks, operands, strict=True) if x.dim()]
    scalars = [mark.origin for mark, x in zip(marks, operands, strict=True) if not x.dim()]
    if origins and max(origins) is not Origin.CONSTANT:
        return max(origins)
    return max(origins + scalars)


def follow(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    """Marks what a call has made or written to, unless `mark_output` has done so."""
    targets = tensors_in(args[:1] if works_in_place(function) else kwargs.get("out"))
    if not (targets or isinstance(result, (Tensor, tuple, list))) or type(result) is torch.Size:
        return
    with no_function_modes():
        operands = operands_of(function, args, kwargs)
        marks = [*map(_mark_of, operands)]
        for target in targets:
            # What came from outside keeps its mark, since a replay would not get that back.
            if (old := _mark_of(target)) is not _GIVEN and not old.is_stored:
                _notes_on(target)[_KEY] = _combined(function, operands, marks, target)
        for made in () if targets else tensors_in(result):
            notes = _notes_on(made)
            if _KEY not in notes:
                viewed = [m for m, x in zip(marks, operands, strict=True) if _notes_on(x) is notes]
                mark = viewed[0] if viewed else _combined(function, operands, marks, made)
                if mark is not _GIVEN:
                    notes[_KEY] = mark


def _combined(
    function: Any, operands: Sequence[Tensor], marks: Sequence[Mark], made: Tensor
) -> Mark:
    origin = _deciding_origin(function, operands, marks)
    sources = {id(source()): source for mark in marks for source in mark.sources}
    if origin is Origin.WEIGHT and (made.is_floating_point() or made.is_complex()):
        return Mark(origin, tuple(sources.values()))
    if origin <= Origin.WEIGHT:
        return _CONSTANT
    if sources:
        origin = _origin_after_use(marks)
    if origin is Origin.GIVEN:
        return _GIVEN
    rows = [
        _row_passed_on(function, x, mark, made) for x, mark in zip(operands, marks, strict=True)
    ]
    return Mark(origin, row=max(rows))


def _row_passed_on(function: Any, operand: Tensor, mark: Mark, made: Tensor) -> int:
    if not (mark.row or mark.sources):
        return 0
    if any(x.is_nested or x.layout is not torch.strided for x in (operand, made)):
        return 0
    if mark.row:
        return mark.row if (operand.shape, operand.stride()) == (made.shape, made.stride()) else 0
    # A matrix of weights that the input modulates is still a matrix of weights.
    matrix = operand.shape[-2:]
    is_matrix = len(matrix) == 2 and min(matrix) > 1 and matrix == made.shape[-2:]
    modulates = made.dim() == 2 or name_of_function(function) in ("mul", "div")
    return math.prod(matrix) if is_matrix and modulates else 0
