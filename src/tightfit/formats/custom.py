"""`register_format`: formats that users define."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from tightfit.formats.computed import as_function
from tightfit.formats.format import AnyFormat, ComputedFormat, ScaledFormat
from tightfit.formats.names import add_format, free_name, parse_format, registered
from tightfit.formats.tables import MAX_VALUES, Table

_COMBINATIONS = (
    *(["values"], ["function"], ["module"]),
    *(["values", "function"], ["values", "module"], ["like", "scale"]),
)


def register_format(
    name: str,
    values: Iterable[float] | None = None,
    *,
    function: Callable[[Tensor], Tensor] | type[torch.autograd.Function] | None = None,
    module: Callable[[], nn.Module] | None = None,
    like: str | None = None,
    scale: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Adds a number format, whose name then works wherever that of a built-in one does.

    It lasts as long as the process. Registering the very same format again does nothing.

    Args:
        name: A letter, and then letters, digits and underscores. Letter case does not matter.
        values: The format's values, in any order: up to 65,536 finite numbers that are distinct in
            float32. They are packed in the fewest bits that can number them.
        function: Takes a tensor, and returns it rounded, in place of tightfit's own rounding. With
            `values` too, its results are stored as the nearest of those. Otherwise they are stored
            as float32, which saves no memory. A custom autograd Function keeps its backward, and
            so does a function that calls one. Any other passes the gradient straight through.
        module: Makes an `nn.Module` that rounds as a `function` does, and is differentiated as
            any module is. `emulate` calls this once for each tensor that it rounds in a model,
            and the parameters and buffers become the model's.
        like: A format with blocks. The new one differs from it only in its `scale`.
        scale: Takes a matrix with one block in each row, and gives for each row the value that an
            element of 1 should stand for. That is then rounded as the scales of `like` are.

    Example:
        >>> import torch, tightfit
        >>> tightfit.register_format("ternary", values=[-1, 0, 1])
        >>> tightfit.quantize(torch.tensor([-0.7, 0.2, 3.0]), "ternary").tolist()
        [-1.0, 0.0, 1.0]
        >>> tightfit.register_format("halves", function=lambda x: (2 * x).floor() / 2)
        >>> tightfit.quantize(torch.tensor([0.9]), "halves").item()
        0.5
        >>> tightfit.register_format("by_mean", like="int2", scale=lambda x: x.abs().mean(1))
        >>> tightfit.quantize(torch.tensor([1.5, -2.5]), "by_mean").tolist()
        [2.0, -2.0]
    """
    if not isinstance(name, str):
        raise TypeError(f"a format's name is a string, not {name!r}")
    _check_arguments(name, values=values, function=function, module=module, like=like, scale=scale)
    numbers = None if values is None else _sorted_values(name, values)
    function, layout = as_function(function), None if like is None else _block_format(like)
    definition = numbers, function, module, layout and layout.name, scale
    if (earlier := registered(name)) is not None and _definition_of(earlier) == definition:
        return
    name = free_name(name)
    if layout is not None:
        add_format(dataclasses.replace(layout, name=name, scale=scale, like=layout.name))
    elif function is None and module is None:
        add_format(Table(name, numbers or ()))
    elif numbers is None:
        add_format(ComputedFormat(name, function, parse_format("fp32").element, module))
    else:
        add_format(table := Table(f"{name}_values", numbers))
        add_format(ComputedFormat(name, function, table, module))


def _check_arguments(name: str, **arguments: object) -> None:
    given = [key for key, value in arguments.items() if value is not None]
    if given not in _COMBINATIONS:
        found = f", not {' with '.join(f'{key}=' for key in given)}" if given else ""
        raise TypeError(
            f"the format {name!r} needs values= or function= or module=, values= with either of "
            f"those, or like= with scale={found}"
        )
    for key in ("function", "module", "scale"):
        if key in given and not callable(arguments[key]):
            raise TypeError(f"{key} must be callable, not {arguments[key]!r}")
    if isinstance(arguments["module"], nn.Module):
        kind = type(arguments["module"]).__name__
        raise TypeError(f"module= makes a module for each tensor, so give {kind} and not {kind}()")
    if isinstance(kind_ := arguments["function"], type) and issubclass(kind_, nn.Module):
        raise TypeError(f"{kind_.__name__} is a module, so give it as module=")


def _block_format(like: str) -> ScaledFormat:
    format = parse_format(like)
    if not isinstance(format, ScaledFormat) or format.block is None:
        raise ValueError(f"like= takes a format with blocks, such as nvfp4 or int4, not {like!r}")
    return format


def _definition_of(format: AnyFormat) -> tuple[object, ...]:
    numbers = None if isinstance(format, ScaledFormat) else getattr(format.element, "values", None)
    return numbers, *(getattr(format, key, None) for key in ("function", "module", "like", "scale"))


def _sorted_values(name: str, values: Iterable[float]) -> tuple[float, ...]:
    what = f"the values of the format {name!r}"
    try:
        numbers = [] if isinstance(values, (str, bytes)) else _first_floats(values)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"{what} must be a flat list of numbers ({error})") from None
    if not 1 <= len(numbers) <= MAX_VALUES:
        raise ValueError(f"{what} must be a list of 1 to {MAX_VALUES:,} numbers")
    with np.errstate(over="ignore"):
        stored = np.array(numbers, np.float32) + 0  # -0 becomes 0
    for number, value in zip(numbers, stored, strict=True):
        if not math.isfinite(value):
            raise ValueError(f"{what} must be finite in float32, and {number} is not")
    distinct, counts = np.unique(stored, return_counts=True)
    if len(distinct) < len(stored):
        raise ValueError(f"{what} hold {distinct[counts > 1][0]!s} twice, in float32")
    return tuple(distinct.tolist())


def _first_floats(values: Iterable[float]) -> list[float]:
    return [float(value) for value, _ in zip(values, range(MAX_VALUES + 1), strict=False)]
