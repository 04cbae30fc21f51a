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

from tightfit.core.nested import tensors_in
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.modules import buffer_table, parameter_table
from tightfit.core.torch_private.tensors import base_of
from tightfit.core.views import PLAIN_TYPES

UNUSUAL = object()
_KEY = "tightfit_origin"
# These read only the type or the shape of any further tensor.
_CASTS = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_LOOKUPS = frozenset({"getitem", "index_select", "gather"})
_DRAWS = frozenset({"rand", "randn", "randint", "randperm", "normal"})
_WRITING_OPERATORS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})
_NO_TENSORS = frozenset(
    {int, float, bool, str, type(None), type(...), slice, torch.dtype, torch.device, torch.Size}
)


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


class TensorIds(dict[int, object]):
    """Holds each tensor's id for as long as the tensor lives. Asking it runs no Python."""

    def add(self, tensor: Tensor) -> None:
        if (key := id(tensor)) not in self:
            self[key] = weakref.ref(tensor, lambda _: self.pop(key, None))


# An enum is slow to look into.
_WEIGHT, _GENERATED, _ACTIVATION = Origin.WEIGHT, Origin.GENERATED, Origin.ACTIVATION
_GIVEN, _CONSTANT = Mark(Origin.GIVEN), Mark(Origin.CONSTANT)
_BUFFER = Mark(Origin.CONSTANT, is_stored=True)
# These go by the tensor's id, and not by its storage, which a buffer may share with an activation.
_buffers = TensorIds()
_plain_weights = TensorIds()  # trained, but no Parameters
_used = TensorIds()  # the weights that some call was seen to apply


@functools.lru_cache(maxsize=4096)
def name_of_function(function: Any) -> str:
    """The same for a function, its method, its operator, and its form that works in place."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


@functools.lru_cache(maxsize=4096)
def works_in_place(function: Any) -> bool:
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


@functools.lru_cache(maxsize=4096)
def may_be_usual(function: Any) -> bool:
    """Whether it writes to no argument, and its result comes from a tensor that it is given."""
    return not (name_of_function(function).startswith("new_") or works_in_place(function))


def operands_of(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values a call reads."""
    name = name_of_function(function)
    if name.startswith("new_"):
        return []
    if name in _CASTS:
        return _tensors_among(args[:1])
    operands = _tensors_among(args)
    if kwargs:
        operands += _tensors_among([value for key, value in kwargs.items() if key != "out"])
    return operands


def _tensors_among(values: Iterable[object]) -> list[Tensor]:
    """Like `tensors_in`, but quicker for the usual arguments. A tensor may come twice."""
    found: list[Any] = []
    for value in values:
        if (kind := type(value)) in PLAIN_TYPES:
            found.append(value)
        elif kind in _NO_TENSORS:
            continue
        elif kind is tuple or kind is list:
            found += _tensors_among(value)  # type: ignore[arg-type]
        else:
            found += tensors_in(value)
    return found


def _notes_on(tensor: Tensor) -> dict[str, Any]:
    """The attributes of its storage. A tensor that has none gets a dictionary that nobody keeps."""
    kind = type(tensor)
    if kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return {}  # a wrapper
    try:
        return tensor.untyped_storage().__dict__
    except RuntimeError:  # as for a sparse tensor
        return {}


def is_parameter(value: object) -> bool:
    return type(value) is nn.Parameter or isinstance(value, nn.Parameter)  # the latter is slow


def _mark_of(tensor: Tensor) -> Mark:
    base = base_of(tensor)
    key = id(base)
    if key in _plain_weights or (type(base) is not Tensor and is_parameter(base)):
        return Mark(_WEIGHT, (weakref.ref(base),), is_stored=True)
    if key in _buffers:
        return _BUFFER
    mark: Mark = _notes_on(tensor).get(_KEY, _GIVEN)
    return mark


@functools.lru_cache(maxsize=1024)
def _computed(origin: Origin, row: int) -> Mark:
    return Mark(origin, row=row)


def mark_of(tensor: Tensor) -> Mark:
    with no_function_modes():
        return _mark_of(tensor)


def marks_of(tensors: Iterable[Tensor]) -> list[Mark]:
    with no_function_modes():
        return [*map(_mark_of, tensors)]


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
            for held in buffer_table(module).values():
                if held is not None:
                    _buffers.add(base_of(held))
            for held in parameter_table(module).values():
                if type(held) is Tensor:  # as under `functional_call`
                    _plain_weights.add(base_of(held))
            attributes = vars(module).values()
            if Tensor not in map(type, attributes):  # as in most modules
                continue
            for held in attributes:
                if type(held) is Tensor and held.requires_grad and held.is_leaf:
                    _plain_weights.add(held)


def was_used(parameter: Tensor) -> bool:
    return id(parameter) in _used


def note_use(parameters: Iterable[Tensor | None]) -> None:
    for parameter in parameters:
        if parameter is not None and id(parameter) not in _used:
            _used.add(parameter)


def _origin_after_use(marks: Sequence[Mark]) -> Origin:
    origin = _GENERATED
    for mark in marks:
        for source in mark.sources:
            if (parameter := source()) is not None:
                _used.add(parameter)
        if mark.origin > _GENERATED:
            origin = _ACTIVATION
    return origin


def mark_output(output: Tensor, operands: Iterable[Tensor], axis: int | None = None) -> Tensor:
    """For the result of a call that has applied a weight. `axis` is that of a layer's features."""
    with no_function_modes():
        origin, row = _GENERATED, 0
        for operand in operands:
            if type(operand) is nn.Parameter:
                if id(operand) not in _used:
                    _used.add(operand)
            elif (mark := _mark_of(operand)).sources:
                origin = max(origin, _origin_after_use([mark]))
            elif mark.origin > _GENERATED:
                origin = _ACTIVATION
        if axis is not None and _is_strided(output):
            strides = output.stride()
            if -len(strides) <= axis < len(strides) and strides[axis] == 1:
                row = output.shape[axis]
        _notes_on(output)[_KEY] = _computed(origin, row)
    return output


def row_of_activation(x: Tensor) -> int | None:
    """Its mark's `row`, or None unless it is an activation with at least one axis."""
    with no_function_modes():
        mark = _mark_of(x)
        return mark.row if mark.origin is _ACTIVATION and x.dim() > 0 else None


def mark_scaled(result: Tensor, x: Tensor, row: int, vector: Tensor) -> None:
    """What `follow` comes to for an activation with this `row`, times a parameter with one axis."""
    _used.add(vector)
    with no_function_modes():
        row = row if row and _have_one_layout(x, result) else 0
        _notes_on(result)[_KEY] = _computed(_ACTIVATION, row)


def deciding_origin(function: Any, operands: Sequence[Tensor]) -> Origin:
    """The highest origin among the operands that count."""
    with no_function_modes():
        return _deciding_origin(function, operands, [*map(_mark_of, operands)])


def _deciding_origin(function: Any, operands: Sequence[Tensor], marks: Sequence[Mark]) -> Origin:
    if not operands:
        return Origin.GIVEN if name_of_function(function) in _DRAWS else Origin.CONSTANT
    if len(operands) == 1:
        return marks[0].origin
    is_of_weights = marks[0].origin is Origin.WEIGHT
    if is_of_weights and name_of_function(function) in _LOOKUPS and operands[0].dim() > 2:
        return Origin.WEIGHT  # experts that are picked by their indices are still weights
    # A weight stays one if it is scaled by a single number, wherever that comes from.
    of_arrays = of_scalars = Origin.CONSTANT
    for mark, operand in zip(marks, operands, strict=False):
        if operand.dim() == 0:
            of_scalars = max(of_scalars, mark.origin)
        elif mark.origin > of_arrays:
            of_arrays = mark.origin
    return of_scalars if of_arrays is Origin.CONSTANT else of_arrays


def follow(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    """Marks what a call has made or written to, unless `mark_output` has done so."""
    with no_function_modes():
        if works_in_place(function) and (targets := tensors_in(args[:1])):
            _mark_written(function, operands_of(function, args, kwargs), targets)
        elif kwargs.get("out") is not None:
            _mark_written(function, operands_of(function, args, kwargs), tensors_in(kwargs["out"]))
        elif isinstance(result, Tensor):
            if _KEY not in (notes := _notes_on(result)):
                _mark_made(function, operands_of(function, args, kwargs), result, notes)
        elif isinstance(result, (tuple, list)) and type(result) is not torch.Size:
            for made in tensors_in(result):
                if _KEY not in (notes := _notes_on(made)):
                    _mark_made(function, operands_of(function, args, kwargs), made, notes)


def call_if_usual(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Makes and follows a call that applies no weight. Else gives `UNUSUAL`.

    Most calls are such, so this spares them the handlers. The function `may_be_usual`.
    """
    if kwargs and _tensors_among(kwargs.values()):
        return UNUSUAL
    operands: list[Any] = []
    for value in args:
        if (kind := type(value)) is Tensor:
            operands.append(value)
        elif kind is nn.Parameter:
            return UNUSUAL
        elif kind not in _NO_TENSORS:
            operands += _tensors_among(value if kind is tuple else (value,))
    if len(operands) != 1:
        return _call_unless_weighted(function, args, kwargs, operands)

    # One operand is applied to nothing, so it needs a look only if the result has new memory.
    (operand,), result = operands, function(*args, **kwargs)
    if not isinstance(result, Tensor):
        follow(function, args, kwargs, result)
    elif result is not operand:
        with no_function_modes():
            if _KEY in (notes := _notes_on(result)):
                return result
            if (mark := _mark_of(operand)).origin is not _ACTIVATION:
                _mark_made(function, operands, result, notes)
            elif mark.row and not _have_one_layout(operand, result):
                notes[_KEY] = _computed(_ACTIVATION, 0)
            else:
                notes[_KEY] = mark
    return result


def _call_unless_weighted(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor]
) -> Any:
    """`call_if_usual` for several operands, of which one must be an activation."""
    with_rows, has_activation = [], False
    with no_function_modes():
        for operand in operands:
            if (mark := _mark_of(operand)).origin is _WEIGHT:
                return UNUSUAL
            if mark.origin is _ACTIVATION and not has_activation:
                has_activation = operand.dim() > 0
            if mark.row:
                with_rows.append((operand, mark.row))
    if not has_activation or name_of_function(function) in _CASTS:
        return UNUSUAL
    result = function(*args, **kwargs)
    if not isinstance(result, Tensor):
        follow(function, args, kwargs, result)
        return result
    with no_function_modes():
        if _KEY not in (notes := _notes_on(result)):
            longest = 0
            for operand, row in with_rows:
                if row > longest and _have_one_layout(operand, result):
                    longest = row
            notes[_KEY] = _computed(_ACTIVATION, longest)
    return result


def _have_one_layout(first: Tensor, second: Tensor) -> bool:
    try:
        return first.shape == second.shape and first.stride() == second.stride()
    except RuntimeError:  # as for a nested tensor
        return False


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _mark_written(function: Any, operands: list[Tensor], targets: list[Tensor]) -> None:
    marks = list(map(_mark_of, operands))
    for target in targets:
        # What came from outside keeps its mark, since a replay would not get that back.
        if (old := _mark_of(target)) is not _GIVEN and not old.is_stored:
            _notes_on(target)[_KEY] = _combined(function, operands, marks, target)


def _mark_made(function: Any, operands: list[Tensor], made: Tensor, notes: dict[str, Any]) -> None:
    marks = list(map(_mark_of, operands))
    for mark, operand in zip(marks, operands, strict=False):
        # If it is a view, its storage has no mark, and so that of this operand came from elsewhere.
        if (mark is _GIVEN or mark.is_stored) and _notes_on(operand) is notes:
            break
    else:
        mark = _combined(function, operands, marks, made)
    if mark is not _GIVEN:
        notes[_KEY] = mark


def _combined(
    function: Any, operands: Sequence[Tensor], marks: Sequence[Mark], made: Tensor
) -> Mark:
    origin = _deciding_origin(function, operands, marks)
    if origin is Origin.WEIGHT and (made.is_floating_point() or made.is_complex()):
        sources = {id(source()): source for mark in marks for source in mark.sources}
        return Mark(origin, tuple(sources.values()))
    if origin <= Origin.WEIGHT:
        return _CONSTANT
    row, applies_a_weight = 0, False
    for operand, mark in zip(operands, marks, strict=False):
        if mark.row or mark.sources:
            row = max(row, _row_passed_on(function, operand, mark, made))
            applies_a_weight |= bool(mark.sources)
    if applies_a_weight:
        origin = _origin_after_use(marks)
    return _GIVEN if origin is Origin.GIVEN else _computed(origin, row)


def _row_passed_on(function: Any, operand: Tensor, mark: Mark, made: Tensor) -> int:
    if mark.row:
        return mark.row if _have_one_layout(operand, made) else 0
    if not (_is_strided(operand) and _is_strided(made)):
        return 0
    # A matrix of weights that the input modulates is still a matrix of weights.
    matrix = operand.shape[-2:]
    is_matrix = len(matrix) == 2 and min(matrix) > 1 and matrix == made.shape[-2:]
    modulates = made.dim() == 2 or name_of_function(function) in ("mul", "div")
    return math.prod(matrix) if is_matrix and modulates else 0
