"""Finds a model's weights as its forward rounds them, by watching the forward.

So the axis of each block, every override and the user's own quantisers need no second account.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

import tightfit
from tightfit.core.views import storage_id
from tightfit.formats.format import ComputedFormat
from tightfit.formats.rounder import Rounder
from tightfit.lab.errors import UsageError
from tightfit.lab.train.evaluator import Evaluator
from tightfit.precision.diagnostics import listen
from tightfit.precision.overrides import is_product_layer
from tightfit.precision.recipe import NOTHING
from tightfit.precision.sites import recipe_of

_INSTEAD = "--master exports the weights without their rounding"


class WeightView(NamedTuple):
    """The part of a weight that one call rounds: all of it, its transpose, or one expert's."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, weight: Tensor) -> Tensor:
        return weight.as_strided(self.shape, self.strides, weight.storage_offset() + self.offset)


class RoundedWeights:
    def __init__(self, evaluator: Evaluator, master: Mapping[str, Tensor], packs: bool):
        self._model, self.master, self._packs = evaluator.model, master, packs
        self._paths: dict[nn.Module, list[str]] = defaultdict(list)
        for path, module in self._model.named_modules(remove_duplicate=False):
            self._paths[module].append(path)
        self.rounded: dict[str, Tensor] = {}
        self.codes: dict[str, dict[WeightView, tightfit.Packed | None]] = defaultdict(dict)
        self.rounds_more = False  # whether the forward also rounds what is no weight
        self._problems: list[str] = []
        if recipe_of(self._model) is not None:
            self._watch(evaluator)
        with evaluator.precision.autocast():
            if torch.is_autocast_enabled("cpu"):
                self._cast(torch.get_autocast_dtype("cpu"))

    def _watch(self, evaluator: Evaluator) -> None:
        with tightfit.diagnose(self._model) as found, evaluator.evaluating():
            listen(found, self._hear)
            for inputs, _ in evaluator.batches.validation():
                evaluator.objective.logits(inputs)
                if self._problems:
                    raise UsageError(f"{self._problems[0]}; {_INSTEAD}")
                if not (unseen := self._unseen()):  # an expert may wait for a later batch
                    return
        raise UsageError(f"no validation batch runs all of {unseen[0]}; {_INSTEAD}")

    def _hear(
        self, module: nn.Module, point: str, x: Tensor, rounded: Tensor, rounder: Rounder
    ) -> None:
        recipe = recipe_of(module) or NOTHING
        self.rounds_more |= point not in ("weight", "bias") or recipe.accumulator is not None
        if point not in ("weight", "bias"):
            return
        layer = self._paths[module][0] or type(module).__name__
        if not (names := self._names_of(module, x)):
            self._problems.append(f"{layer} rounds a tensor that it computes from its weights")
        if isinstance(module, nn.Embedding) and recipe.products_only:
            self._problems.append(f"{layer} has one weight, which a product rounds and it does not")
        for name in names:
            weight = self.master[name]
            offset = int(x.storage_offset() - weight.storage_offset())
            view = WeightView(tuple(x.shape), x.stride(), offset)
            if view not in self.codes[name]:
                if name not in self.rounded:
                    self.rounded[name] = weight.clone()
                view.of(self.rounded[name]).copy_(rounded)
                self.codes[name][view] = self._packed(name, x, rounded, rounder)

    def _packed(
        self, name: str, x: Tensor, rounded: Tensor, rounder: Rounder
    ) -> tightfit.Packed | None:
        if not self._packs:
            return None
        element = rounder.format.element
        # The user's own function has given its result, and must not run a second time.
        is_own = isinstance(rounder.format, ComputedFormat)
        packed = tightfit.pack(rounded, element.name) if is_own else rounder.packed(x)
        if element.bits >= 32 or not packed.unpack().equal(rounded):
            self._problems.append(f"the format of {name} has no codes, so leave out --packed")
        return packed

    def _names_of(self, module: nn.Module, x: Tensor) -> list[str]:
        """A weight that two layers share has a name in each, and only one of them may round it."""
        names = [name for name, weight in self.master.items() if _holds(weight, x)]
        return [name for name in names if name.rpartition(".")[0] in self._paths[module]] or names

    def _unseen(self) -> list[str]:
        unseen = [
            name
            for name, views in self.codes.items()
            if sum(torch.Size(x.shape).numel() for x in views) < self.master[name].numel()
        ]
        for name, layer in self._weights_of_products():
            is_rounded = (recipe_of(layer) or NOTHING).weights is not None
            if is_rounded and self.master[name].dim() > 1 and name not in self.codes:
                unseen.append(name)
        return unseen

    def _cast(self, dtype: torch.dtype) -> None:
        """Autocast casts the operands of each product."""
        self.rounds_more = True
        for name, _ in self._weights_of_products():
            self.rounded[name] = self.rounded.get(name, self.master[name]).to(dtype).float()
            if self._packs and name not in self.codes:
                weight, format = self.rounded[name], "bf16" if dtype == torch.bfloat16 else "fp16"
                view = WeightView(tuple(weight.shape), weight.stride(), 0)
                self.codes[name][view] = tightfit.pack(weight, format)

    def _weights_of_products(self) -> list[tuple[str, nn.Module]]:
        owners = ((x, self._model.get_submodule(x.rpartition(".")[0])) for x in self.master)
        return [(name, layer) for name, layer in owners if is_product_layer(layer)]


def _holds(weight: Tensor, x: Tensor) -> bool:
    """Weights that were loaded from one file may lie side by side in one storage."""
    if storage_id(weight) != storage_id(x):
        return False
    return 0 <= int(x.storage_offset() - weight.storage_offset()) < weight.numel()
