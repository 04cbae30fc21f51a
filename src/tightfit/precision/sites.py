"""A site is one call of a layer function. Its module and recipe decide where it rounds."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from tightfit.core.torch_private.modules import buffer_table, module_tables, parameter_table
from tightfit.core.torch_private.tensors import base_of
from tightfit.formats.computed import own_rounding
from tightfit.formats.format import ComputedFormat
from tightfit.formats.names import parse_format
from tightfit.formats.rounder import Quantizer
from tightfit.precision.accumulation import Accumulator
from tightfit.precision.diagnostics import OPERANDS, is_diagnosed, observer_for
from tightfit.precision.overrides import is_product_layer
from tightfit.precision.own_modules import QuantizerPlace, instance_at
from tightfit.precision.points import BackwardPoints, History, PointPair, RoundingPoint
from tightfit.precision.recipe import NOTHING, ROLES, Recipe, backward_quantizers, has_own_rounding
from tightfit.wrapping import wrapper_of

T = TypeVar("T")
HISTORY = "tightfit_scale_history"
_PARTS = 3  # attention cuts one weight into query, key and value


def add_history(module: nn.Module, recipe: Recipe) -> None:
    """Gives a layer a buffer of past maxima for delayed scaling. Checkpoints rewind buffers.

    The buffer stays out of the `state_dict`, whose keys must be those of the plain model.
    """
    length = max(getattr(getattr(recipe, role), "history", 0) for role in ROLES)
    weights = list(module.parameters(recurse=hasattr(module, "parametrizations")))
    if length and weights:
        shape = len(weights) * _PARTS, len(OPERANDS), 2, length
        module.register_buffer(
            HISTORY, torch.zeros(shape, device=weights[0].device), persistent=False
        )


# By identity, since hashing a recipe is slow. Each entry holds its recipe, so its id is not reused.
_memories: dict[int, tuple[Recipe, dict[object, Any] | None]] = {}
_MOST_RECIPES, _MOST_ENTRIES = 1024, 4096


def _memory_of(recipe: Recipe) -> dict[object, Any] | None:
    """None if the user's code rounds, which may have an instance for each layer."""
    if (entry := _memories.get(id(recipe))) is None:
        if len(_memories) >= _MOST_RECIPES:
            _memories.clear()
        entry = _memories[id(recipe)] = recipe, None if has_own_rounding(recipe) else {}
    return entry[1]


@dataclass(slots=True)
class CallSite:
    module: nn.Module
    recipe: Recipe
    histories: Tensor | None  # by operand, then forward or backward
    weight_name: str = "weight"  # a layer with several weights has a site for each
    _in_use: dict[tuple[str, int], History] = dataclasses.field(default_factory=dict)

    def remembered(self, key: tuple[object, ...], make: Callable[[], T]) -> T:
        """What `make` gives, which may depend on this site's points and on `key`.

        Unless those points have state or are watched, all layers with this recipe share it.
        """
        memory = _memory_of(self.recipe)
        if memory is None or self.histories is not None or is_diagnosed(self.module):
            return make()
        key = self.module.training, *key
        try:
            found: T = memory[key]
            return found
        except KeyError:
            if len(memory) >= _MOST_ENTRIES:  # a key may hold a shape
                memory.clear()
        found = memory[key] = make()
        return found

    def rounds(self, is_product: bool) -> bool:
        recipe = self.recipe
        if recipe.products_only:
            return is_product
        return recipe.weights is not None or recipe != NOTHING  # the first is the quicker test

    def points(self, operand: str, axis: int) -> PointPair:
        recipe = self.recipe
        if operand in ("weight", "bias"):
            forward, backward = recipe.weights, recipe.weight_gradients
        else:
            forward, backward = recipe.activations, recipe.activation_gradients
        if recipe.products_only:
            if operand not in ("input", "weight"):
                forward = None
            if operand not in ("output", "weight"):
                backward = None

        pair = (
            self.point(forward, operand, axis),
            self.point(backward, f"{operand} gradient", axis, in_backward=True),
        )
        for direction, point in enumerate(pair):
            if point is not None and point.quantizer.history and self.histories is not None:
                maxima = self.histories[OPERANDS.index(operand), direction]
                advances = self.module.training and torch.is_grad_enabled()
                history = History(maxima[: point.quantizer.history], advances)
                point.history = self._in_use.setdefault((operand, direction), history)
        return PointPair(*pair, operand)

    def backward_points(self, output_axis: int) -> BackwardPoints:
        """`output_axis` is the weight's axis of output features."""
        assert self.recipe.backward is not None
        for_input, weight, for_weight, x = backward_quantizers(self.recipe).values()
        later = functools.partial(self.point, in_backward=True)
        return BackwardPoints(
            gradient_for_input=later(for_input, "output gradient", axis=1),
            weight=later(weight, "weight, for the input's gradient", axis=output_axis),
            gradient_for_weight=later(for_weight, "output gradient, for the weight's", axis=0),
            input=self.point(x, "input, for the weight's gradient", axis=0),
            hadamard=self.recipe.backward.hadamard,
        )

    def point(
        self, quantizer: Quantizer | None, name: str, axis: int, *, in_backward: bool = False
    ) -> RoundingPoint | None:
        if quantizer is None:
            return None
        if quantizer.rounding == "stochastic" and not (in_backward or self.module.training):
            quantizer = _to_nearest(quantizer)  # as dropout is off in evaluation
        point = RoundingPoint(quantizer, axis, observer_for(self.module, name, in_backward))
        if isinstance(format := parse_format(quantizer.format), ComputedFormat):
            instance = None if format.module is None else instance_at(self._place(format, name))
            point.own = functools.partial(own_rounding, format, module=instance)
        return point

    def _place(self, format: ComputedFormat, point: str) -> QuantizerPlace:
        is_named = self.weight_name not in ("weight", point)
        tensor = f"{self.weight_name} {point}" if is_named else point
        return QuantizerPlace(self.module, format.name, tensor, has_gradient=point in OPERANDS)

    @property
    def accumulator(self) -> Accumulator | None:
        accumulator = self.recipe.accumulator
        if accumulator and accumulator.rounding == "stochastic" and not self.module.training:
            return cast(Accumulator, _to_nearest(accumulator))
        return accumulator


@functools.lru_cache(maxsize=256)
def _to_nearest(rounder: Any) -> Any:
    return dataclasses.replace(rounder, rounding="nearest")


def recipe_of(module: nn.Module) -> Recipe | None:
    return getattr(wrapper_of(module, "emulate"), "recipe", None)


def visit_usual_points(layer: nn.Module) -> None:
    """Makes the rounding points that a call of one of torch's layers would, and runs nothing."""
    recipe, is_product = recipe_of(layer) or NOTHING, is_product_layer(layer)
    name = "in_proj_weight" if isinstance(layer, nn.MultiheadAttention) else "weight"
    site = CallSite(layer, recipe, None, name)
    has_weight = is_product or module_tables(layer)[0].get("weight") is not None
    if not (has_weight and site.rounds(is_product)):
        return
    lacks = {
        "input": isinstance(layer, nn.Embedding | nn.EmbeddingBag),
        "bias": getattr(layer, name.replace("weight", "bias"), None) is None,
    }
    for operand in OPERANDS:
        if not lacks.get(operand):
            site.points(operand, -1)
    if is_product and recipe.backward is not None:
        site.backward_points(0)


def _part_of(weight: Tensor, base: Tensor) -> int:
    if weight is base:
        return 0
    return _PARTS * int(weight.storage_offset() - base.storage_offset()) // max(base.numel(), 1)


def _holder_of(base: Tensor, modules: Iterable[nn.Module]) -> tuple[nn.Module, int, str] | None:
    """The first module that has this parameter, with the parameter's number and name there."""
    for module in modules:
        for number, (name, parameter) in enumerate(parameter_table(module).items()):
            if parameter is base:
                return module, number, name
    return None


def site_of(running: nn.Module, recipe: Recipe, weight: Tensor | None) -> CallSite:
    """The call belongs to the running module, or to a module within it whose weight it uses."""
    if type(weight) is nn.Parameter and HISTORY not in buffer_table(running):
        for name, parameter in parameter_table(running).items():
            if parameter is weight:  # as nearly always
                return CallSite(running, recipe, None, name)
    module, slot, name = running, 0, "weight"
    if weight is not None:
        base = base_of(weight)
        holder = _holder_of(base, [running])
        if holder is None:
            holder = _holder_of(base, itertools.chain(running.children(), running.modules()))
        if holder is not None:
            module, number, name = holder
            slot = number * _PARTS + _part_of(weight, base)
    if module is not running:
        recipe = recipe_of(module) or recipe
    histories = module_tables(module)[1].get(HISTORY)
    if histories is not None:
        histories = histories[slot % len(histories)]
    return CallSite(module, recipe, histories, name)
