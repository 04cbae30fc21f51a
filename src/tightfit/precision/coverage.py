"""Follows the products of an emulated forward, and refuses a layer that cannot be rounded.

Attention's scores are followed too, since adding a mask to them is no residual sum.
"""

from __future__ import annotations

import functools
import re
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from tightfit.core.nested import tensors_in
from tightfit.core.torch_private.graph import tensors_held_by
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.modules import parameter_table
from tightfit.core.torch_private.operators import is_operator
from tightfit.core.torch_private.tensors import base_of
from tightfit.precision import diagnostics, origins
from tightfit.precision.origins import Origin
from tightfit.precision.recipe import NOTHING
from tightfit.precision.sites import recipe_of
from tightfit.recompute.region import is_recomputing
from tightfit.replay.effects import RAW_ACCESS
from tightfit.replay.graph import nodes_behind
from tightfit.wrapping import wrapper_of

_PRODUCT_NAMES = re.compile(r"mm|mv$|matmul|dot|einsum|inner|linear|conv(?!ert)|lstm|gru|rnn_")
_NOT_PRODUCTS = re.compile(r"gamma|cumm|upsample")


class _SeenInForward(threading.local):
    """`emulate` resets this for each outermost forward."""

    def __init__(self) -> None:
        self.products: list[nn.Module] = []
        """The layer of each product so far, in the order in which they ran."""
        self.scores = origins.TensorIds()
        """By id: attention's scores, and what is computed from them until the second product."""
        self.lent: set[int] = set()
        """The ids of the weights whose memory has been handed to code outside torch."""


this_forward = _SeenInForward()


def reset() -> None:
    this_forward.products = []
    this_forward.scores.clear()
    this_forward.lent.clear()


def note_product(layer: nn.Module) -> None:
    this_forward.products.append(layer)
    diagnostics.note_product(layer, is_rounded=True)


@functools.lru_cache(maxsize=4096)
def is_product(function: Any) -> bool:
    name = origins.name_of_function(function)
    return bool(_PRODUCT_NAMES.search(name)) and not _NOT_PRODUCTS.search(name)


@functools.lru_cache(maxsize=4096)
def is_foreign(function: Any) -> bool:
    """Whether it is another library's operator, which may do anything with a weight."""
    return is_operator(function) and not str(function).startswith(("aten.", "tightfit."))


def has_scores(values: Iterable[object]) -> bool:
    return any(id(value) in this_forward.scores for value in values)


def is_inner_product(operands: Sequence[Tensor]) -> bool:
    """An outer product, as of a rotary embedding's frequencies and positions, sums nothing."""
    return min(x.dim() for x in operands) > 2 and operands[0].size(-1) > 1


def note_inner_product(operands: Iterable[object], result: Tensor) -> Tensor:
    """The first of attention's two gives the scores, and the second reads them."""
    if not has_scores(operands):
        this_forward.scores.add(result)
    return result


def follow_scores(args: Sequence[object], result: object) -> None:
    if this_forward.scores and isinstance(result, Tensor) and has_scores(args):
        this_forward.scores.add(result)


def follow(running: nn.Module, function: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Hears of each call that was not rounded as a product."""
    if function in RAW_ACCESS:
        this_forward.lent.update(id(source()) for source in origins.mark_of(args[0]).sources)
    if not is_product(function):
        follow_scores(args, result)
        return
    operands = tensors_in((args, kwargs))
    with no_function_modes():
        if origins.weights_among(operands) or all(tensor.dim() < 2 for tensor in operands):
            return
        if is_inner_product(operands) and isinstance(result, Tensor):
            note_inner_product(operands, result)
    name = origins.name_of_function(function)
    diagnostics.note_unrounded(running, f"a product in {name} that reads no weight")


def name_of(module: nn.Module) -> str:
    name = getattr(wrapper_of(module, "emulate"), "name", "")
    return f"{name} ({type(module).__name__})" if name else type(module).__name__


def refuse(layer: nn.Module, how: str) -> None:
    """Returns only if the layer was left out, or was stored by a release that let this pass."""
    wrapper: Any = wrapper_of(layer, "emulate")
    if wrapper is None or wrapper.recipe == NOTHING:
        return
    if wrapper.rounds_every_weight:
        key = repr(wrapper.name) if wrapper.name else type(layer).__name__
        raise ValueError(  # within `x @ weight`, torch would swallow a TypeError
            f"emulate cannot round {name_of(layer)}: {how}. Write the layer with torch's own "
            f"functions, such as F.linear, or leave it out with overrides={{{key}: None}} "
            "(in the lab, precision.keep_fp32)."
        )
    if not is_recomputing():
        diagnostics.note_product(layer, is_rounded=False)
        diagnostics.note_unrounded(layer, how)
        warnings.warn(
            f"{name_of(layer)} goes on as it was stored, without all of its rounding: {how}. To "
            "change that, call emulate again, or start a new run.",
            stacklevel=1,  # the user's call is any number of frames away
        )


def refuse_unseen_weights(
    modules: list[nn.Module], inputs: set[Node | None], output: object
) -> None:
    """Refuses a matrix that the forward has read, though no call was seen to apply it.

    TorchScript and kernels of the user's own leave such traces: the weight's address was asked
    for, or the graph leads to it, or has saved it. `inputs` are the nodes where the forward began.
    """
    with no_function_modes():
        unseen = {
            id(weight): module
            for module in modules
            for weight in parameter_table(module).values()
            if weight is not None and not origins.was_used(weight)
            if not nn.parameter.is_lazy(weight) and weight.dim() > 1
            if recipe_of(module) != NOTHING
        }
        if not unseen:
            return
        results = [x for x in tensors_in(output) if origins.origin_of(x) is not Origin.WEIGHT]
        read = set(this_forward.lent)
        for node in nodes_behind(results, inputs):
            read.add(id(getattr(node, "variable", None)))
            read.update(id(base_of(x)) for x in tensors_held_by(node) if x.is_floating_point())
    for key, layer in unseen.items():
        if key in read:
            refuse(layer, "it applies its weight in code that emulate cannot see into")
