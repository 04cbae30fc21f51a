"""Torch's many ways to write a product, each as the `einsum` that it equals."""

from __future__ import annotations

import functools
import inspect
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_LETTERS = string.ascii_letters


class Factor(NamedTuple):
    tensor: Tensor
    axes: str  # a letter for each dimension

    def size(self, axis: str) -> int:
        return self.tensor.size(self.axes.index(axis))


class Equation(NamedTuple):
    """`alpha * product + beta * addend`."""

    factors: list[Factor]
    output: str
    addend: Tensor | None = None
    beta: complex = 1
    alpha: complex = 1


def equation_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Equation | None:
    """None if `name` is no product, or its arguments are not ones that we know."""
    spelling = _SPELLINGS.get(name)
    if spelling is None:
        return None
    try:
        return spelling(*args, **{key: value for key, value in kwargs.items() if key != "out"})
    except (TypeError, ValueError, IndexError):  # torch will say what is wrong, or it is refused
        return None


def einsum(equation: str, *operands: Any) -> Equation:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    inputs, output = _parse(equation, tuple(map(_dimensions, operands)))
    factors = [*map(Factor, operands, inputs)]
    for axis in set("".join(inputs)):
        sizes = {factor.size(axis) for factor in factors if axis in factor.axes}
        if len(sizes - {1}) > 1:
            raise ValueError(f"axis {axis} has the sizes {sizes}")
    return Equation(factors, output)


def _dimensions(operand: object) -> int:
    if not isinstance(operand, Tensor) or operand.is_nested:
        raise TypeError("a factor must be a tensor with a shape")
    return operand.dim()


@functools.lru_cache(maxsize=1024)
def _parse(equation: str, dimensions: tuple[int, ...]) -> tuple[tuple[str, ...], str]:
    """The axes of each operand and of the output, with letters in place of each ellipsis."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms, spare = left.split(","), "".join(c for c in _LETTERS if c not in equation)
    extras = [n - len(term.replace("...", "")) for term, n in zip(terms, dimensions, strict=True)]
    shared = spare[: max(extras)]
    inputs = tuple(
        term.replace("...", shared[len(shared) - extra :])
        for term, extra in zip(terms, extras, strict=True)
    )
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = output.replace("...", shared)
    is_output_valid = len(set(output)) == len(output) and set(output) <= set("".join(inputs))
    if tuple(map(len, inputs)) != dimensions or not is_output_valid:
        raise ValueError(f"{equation} does not suit its operands")
    return inputs, output


def _product(equation: str, *operands: Tensor) -> Equation:
    """As `einsum`, but an axis that is summed over does not broadcast."""
    found = einsum(equation, *operands)
    for axis in set(equation) - set(found.output):
        if len({factor.size(axis) for factor in found.factors if axis in factor.axes}) > 1:
            raise ValueError(f"axis {axis} has two sizes")
    return found


def matmul(input: Tensor, other: Tensor) -> Equation:
    rows = "i" if _dimensions(input) > 1 else ""
    columns = "k" if _dimensions(other) > 1 else ""
    return _product(f"...{rows}j,...j{columns}->...{rows}{columns}", input, other)


def _tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Equation:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    left, right = _LETTERS[: a.dim()], list(_LETTERS[a.dim() : a.dim() + b.dim()])
    for of_a, of_b in zip(*dims, strict=True):
        right[of_b] = left[of_a]
    output = [axis for axis in (*left, *right) if (axis in left) != (axis in right)]
    return einsum(f"{left},{''.join(right)}->{''.join(output)}", a, b)


def _inner(input: Tensor, other: Tensor) -> Equation:
    return _tensordot(input, other, ([-1], [-1]) if input.dim() and other.dim() else 0)


def summed_product(x: Tensor, y: Tensor, dim: int | Sequence[int] | None = -1) -> Equation:
    """`(x * y).sum(dim)`."""
    axes = _LETTERS[: max(x.dim(), y.dim())]
    if isinstance(dim, int):
        dim = [dim]
    summed = [axes[each] for each in dim] if dim else list(axes)
    output = "".join(axis for axis in axes if axis not in summed)
    return einsum(f"{axes[len(axes) - x.dim() :]},{axes[len(axes) - y.dim() :]}->{output}", x, y)


def _chain(tensors: Sequence[Tensor]) -> Equation:
    terms = [_LETTERS[number : number + 2] for number in range(len(tensors))]
    rows = terms[0][0] if tensors[0].dim() > 1 else ""
    columns = terms[-1][1] if tensors[-1].dim() > 1 else ""
    terms[0], terms[-1] = rows + terms[0][1], terms[-1][0] + columns
    return _product(f"{','.join(terms)}->{rows}{columns}", *tensors)


def _bilinear(
    input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Equation:
    return _product("...i,...j,oij->...o", input1, input2, weight)._replace(addend=bias)


def _fixed(equation: str, *names: str) -> Callable[..., Equation]:
    """A function of two factors with these names. A third name, the first, is an addend's."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def spelling(*args: Any, beta: complex = 1, alpha: complex = 1, **kwargs: Any) -> Equation:
        *addend, left, right = signature.bind(*args, **kwargs).args
        factors, output, *_ = _product(equation, left, right)
        return Equation(factors, output, addend[0] if addend else None, beta, alpha)

    return spelling


_SPELLINGS: dict[str, Callable[..., Equation]] = {
    "einsum": einsum,
    "matmul": matmul,
    "linalg_matmul": matmul,
    "rmatmul": lambda right, left: matmul(left, right),
    "mm": _fixed("ij,jk->ik", "input", "mat2"),
    "bmm": _fixed("bij,bjk->bik", "input", "mat2"),
    "mv": _fixed("ij,j->i", "input", "vec"),
    "dot": _fixed("i,i->", "input", "tensor"),
    "vdot": _fixed("i,i->", "input", "other"),
    "addmm": _fixed("ij,jk->ik", "input", "mat1", "mat2"),
    "addmv": _fixed("ij,j->i", "input", "mat", "vec"),
    "addbmm": _fixed("bij,bjk->ik", "input", "batch1", "batch2"),
    "baddbmm": _fixed("bij,bjk->bik", "input", "batch1", "batch2"),
    "tensordot": _tensordot,
    "inner": _inner,
    "linalg_vecdot": summed_product,
    "linalg_multi_dot": _chain,
    "chain_matmul": lambda *matrices: _chain(matrices),
    "bilinear": _bilinear,
}
