"""Runs any product with a weight as emulated Linears, so that every recipe applies to it.

The weight's axes are of three kinds. Those that are summed over are the Linear's input features,
and those that only the weight has are its output features. The rest pick one of several matrices,
as a mixture's experts do, and each matrix gets a Linear of its own.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from tightfit.formats.format import DTYPES
from tightfit.precision import coverage, origins
from tightfit.precision.attention import rounded_matmul
from tightfit.precision.elementwise import apply_weights
from tightfit.precision.equations import Equation, Factor
from tightfit.precision.origins import Origin
from tightfit.precision.scope import Scope, linear, refuse_torchs_checkpoint
from tightfit.precision.sites import CallSite


def contract(scope: Scope, function: Any, equation: Equation) -> Tensor | None:
    """The equation's value, with its factors taken from the left. None if nothing is rounded."""
    factors, output, addend, beta, alpha = equation
    if len(factors) == 2:
        product = _multiply(scope, function, factors[0], factors[1], output)
    else:
        product = _multiply_in_turn(scope, function, factors, output)
    if product is None:
        return None
    operands = [factor.tensor for factor in factors]
    if alpha != 1:
        product = origins.mark_output(product * alpha, operands)
    if addend is None or not beta:  # a beta of 0 ignores even NaN
        return product
    total: Tensor = apply_weights(scope, torch.add, (product, addend), {"alpha": beta})
    return total.to(product.dtype)  # which autocast may have narrowed


def _multiply_in_turn(
    scope: Scope, function: Any, factors: list[Factor], output: str
) -> Tensor | None:
    found = {origins.origin_of(factor.tensor) for factor in factors}
    has_weight = Origin.WEIGHT in found or Origin.GENERATED in found
    if len(factors) < 2 or not (has_weight or scope.recipe.attention):
        return None
    left = factors[0]
    for number, right in enumerate(factors[1:], start=2):
        later = "".join(factor.axes for factor in factors[number:])
        kept = output
        if number < len(factors):
            kept = "".join(dict.fromkeys(a for a in left.axes + right.axes if a in later + output))
        product = _multiply(scope, function, left, right, kept)
        if product is None:
            product = torch.einsum(f"{left.axes},{right.axes}->{kept}", left.tensor, right.tensor)
            origins.follow(torch.einsum, (left.tensor, right.tensor), {}, product)
        left = Factor(product, kept)
    return left.tensor


def weight_of(left: Factor, right: Factor, output: str) -> Factor | None:
    """The factor that is a weight, if either is one."""
    summed = [axis for axis in left.axes if axis in right.axes and axis not in output]
    terms = math.prod(min(left.size(axis), right.size(axis)) for axis in summed)
    pairs = (right, left), (left, right)
    origin = {id(factor): origins.origin_of(factor.tensor) for factor in (left, right)}
    for factor, other in pairs:
        if origin[id(factor)] is Origin.WEIGHT:
            # Learned frequencies times fixed positions sum nothing. They only make a new weight.
            is_outer = terms == 1 and origin[id(other)] <= Origin.WEIGHT
            return None if is_outer else factor
    if terms == 1 or origins.share_memory(left.tensor, right.tensor):
        return None
    if not (_is_dense_float(left.tensor) and _is_dense_float(right.tensor)):
        return None  # such as a graph's sparse adjacency
    for factor, other in pairs:
        if _is_one_tokens_features(factor, other, summed):
            return factor
        if origin[id(factor)] is Origin.GENERATED and origin[id(other)] >= Origin.GIVEN:
            return factor
    for factor, other in pairs:
        # A fixed matrix, or one that the caller passed in, serves all tokens as a weight does.
        is_matrix = factor.tensor.dim() == 2 and not {*factor.axes} & {*other.axes} & {*output}
        own, others = origin[id(factor)], origin[id(other)]
        if is_matrix and own <= min(others, Origin.GIVEN) and others is not Origin.CONSTANT:
            return factor
    return None


def _is_dense_float(tensor: Tensor) -> bool:
    return tensor.dtype in DTYPES and tensor.layout is torch.strided


def _is_one_tokens_features(factor: Factor, other: Factor, summed: list[str]) -> bool:
    """Whether a layer has made a whole matrix for one token, as a hypernetwork does.

    Attention's keys are a layer's output too, but one axis of their matrix runs over tokens.
    """
    row = origins.mark_of(factor.tensor).row
    if not row:
        return False
    long = [axis for axis in factor.axes if factor.size(axis) > 1]
    inputs, outputs = [a for a in long if a in summed], [a for a in long if a not in other.axes]
    reaches = [
        factor.tensor.stride(factor.axes.index(a)) * factor.size(a) for a in inputs + outputs
    ]
    return bool(inputs and outputs) and all(0 < reach <= row for reach in reaches)


def _multiply(
    scope: Scope, function: Any, left: Factor, right: Factor, output: str
) -> Tensor | None:
    weight = weight_of(left, right, output)
    if weight is None:
        return _of_activations(scope, function, left, right, output)
    x = left if weight is right else right
    if not set(x.axes) & set(weight.axes) - set(output):
        return _elementwise(scope, x, weight, output)
    site = scope.start_product(function, weight.tensor)
    if site is None:
        return None
    result = _as_linears(site, x, weight, output)
    return origins.mark_output(result, (x.tensor, weight.tensor), -1)


def _elementwise(scope: Scope, x: Factor, weight: Factor, output: str) -> Tensor:
    def spread(factor: Factor) -> Tensor:
        tensor, axes = _reduced(factor, output)
        tensor = _arranged(Factor(tensor, axes), "".join(a for a in output if a in axes))
        tensor = tensor[tuple(slice(None) if axis in axes else None for axis in output)]
        origins.follow(torch.einsum, (factor.tensor,), {}, tensor)
        return tensor

    result: Tensor = apply_weights(scope, torch.mul, (spread(x), spread(weight)), {})
    return result


def _as_linears(site: CallSite, x: Factor, weight: Factor, output: str) -> Tensor:
    x, weight, batch, summed = _paired(x, _unexpanded(weight, x, output), output)
    tokens = "".join(axis for axis in x.axes if axis not in weight.axes)
    features = "".join(axis for axis in weight.axes if axis not in x.axes)
    leading = [batch] if batch else []
    inputs = _merged(x, [*leading, *tokens, summed])
    matrices = _merged(weight, [*leading, features, summed])
    if not batch:
        product = linear(site, inputs, matrices)
    elif len(matrices):
        pairs = zip(inputs.unbind(), matrices.unbind(), strict=True)
        product = torch.stack([linear(site, *pair) for pair in pairs])
    else:
        product = torch.einsum("b...i,boi->b...o", inputs, matrices)
    shape = *map(x.size, batch + tokens), *map(weight.size, features)
    if product.shape != shape:
        product = product.reshape(shape)
    # Contiguous, as torch's products are, since the caller may go on with `view`.
    return _arranged(Factor(product, batch + tokens + features), output).contiguous()


def _of_activations(
    scope: Scope, function: Any, left: Factor, right: Factor, output: str
) -> Tensor | None:
    """Such a product counts as attention's."""
    tensors = left.tensor, right.tensor
    summed = [axis for axis in left.axes if axis in right.axes and axis not in output]
    if not scope.recipe.attention or math.prod(map(left.size, summed)) < 2:
        return None
    if any(not _is_dense_float(x) or origins.origin_of(x) <= Origin.WEIGHT for x in tensors):
        return None
    refuse_torchs_checkpoint(function)
    left, right, batch, inner = _paired(left, right, output)
    rows = "".join(axis for axis in left.axes if axis not in right.axes)
    columns = "".join(axis for axis in right.axes if axis not in left.axes)
    matrices = _merged(left, [batch, rows, inner]), _merged(right, [batch, inner, columns])
    product = rounded_matmul(CallSite(scope.module, scope.recipe, None), *matrices)
    product = product.reshape((*map(left.size, batch + rows), *map(right.size, columns)))
    result = _arranged(Factor(product, batch + rows + columns), output).contiguous()
    return coverage.note_inner_product(tensors, result)


def _unexpanded(weight: Factor, x: Factor, output: str) -> Factor:
    """One matrix that was expanded over the batch needs only one Linear."""
    tensor = weight.tensor
    if tensor.layout is not torch.strided:
        return weight
    for place, axis in enumerate(weight.axes):
        is_shared = axis in output and axis in x.axes and x.size(axis) > 1
        if is_shared and tensor.stride(place) == 0:
            tensor = tensor.narrow(place, 0, 1)
    return Factor(tensor, weight.axes)


def _paired(left: Factor, right: Factor, output: str) -> tuple[Factor, Factor, str, str]:
    """Both factors with nothing left to broadcast, their batch axes, and those to sum over."""
    left, right = _squeezed(left, right), _squeezed(right, left)
    left, right = _reduced(left, right.axes + output), _reduced(right, left.axes + output)
    shared = [axis for axis in right.axes if axis in left.axes]
    batch = "".join(axis for axis in shared if axis in output)
    return left, right, batch, "".join(axis for axis in shared if axis not in output)


def _squeezed(factor: Factor, other: Factor) -> Factor:
    tensor, axes = factor
    for place, axis in reversed([*enumerate(axes)]):
        if tensor.size(place) == 1 and axis in other.axes and other.size(axis) != 1:
            tensor, axes = tensor.squeeze(place), axes[:place] + axes[place + 1 :]
    return Factor(tensor, axes)


def _reduced(factor: Factor, needed: str) -> Factor:
    """Takes diagonals, and sums over the axes that nothing else has."""
    axes = "".join(dict.fromkeys(axis for axis in factor.axes if axis in needed))
    if axes == factor.axes:
        return factor
    return Factor(torch.einsum(f"{factor.axes}->{axes}", factor.tensor), axes)


def _arranged(factor: Factor, axes: str) -> Tensor:
    is_in_order = factor.axes == axes
    return factor.tensor if is_in_order else factor.tensor.permute([*map(factor.axes.index, axes)])


def _merged(factor: Factor, groups: list[str]) -> Tensor:
    """The tensor with one dimension for each group of axes."""
    tensor = _arranged(factor, "".join(groups))
    shape = tuple(math.prod(map(factor.size, group)) for group in groups)
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def grouped_product(
    scope: Scope,
    function: Any,
    x: Tensor,
    weight: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | None:
    """`grouped_mm`: expert i multiplies the rows of `x` from `offs[i - 1]` to `offs[i]`."""
    if bias is not None or weight.dim() != 3 or x.dim() != (3 if offs is None else 2):
        return None
    if offs is None:
        product = _multiply(scope, function, Factor(x, "bij"), Factor(weight, "bjk"), "bik")
        return None if product is None else product.to(out_dtype or x.dtype)
    site = scope.start_product(function, weight)
    if site is None:
        return None
    bounds = [0, *offs.tolist(), len(x)]
    *groups, beyond = x.split([stop - start for start, stop in itertools.pairwise(bounds)])
    pairs = [*zip(groups, weight.mT.unbind(), strict=True)]
    busy = [(rows, expert) for rows, expert in pairs if len(rows)] or pairs[:1]
    products = [linear(site, rows, expert) for rows, expert in busy]
    products.append(products[0].new_zeros(len(beyond), weight.size(2)))
    return origins.mark_output(torch.cat(products).to(out_dtype or x.dtype), (x, weight), -1)
