"""Which recipe each module of a model gets. "first" and "last" go by the order of running."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from tightfit.core.torch_private.modules import module_tables
from tightfit.precision.recipe import NOTHING, Recipe, as_recipe
from tightfit.recompute.selectors import Selector, as_test, no_match

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCTS = (*CONVOLUTIONS, *_TRANSPOSED, nn.Linear, nn.MultiheadAttention)
_PLACES = {"first": 0, "last": -1}


def is_product_layer(module: nn.Module) -> bool:
    is_gpt2s = type(module).__name__ == "Conv1D" and hasattr(module, "nf")
    return is_gpt2s or isinstance(module, _PRODUCTS)


@dataclass(frozen=True)
class Assignment:
    """A recipe and its overrides, in a form that can be copied and pickled with the model."""

    recipe: Recipe
    # Each override's modules, or their place among the product layers.
    overrides: Sequence[tuple[list[nn.Module] | int, Recipe]]

    @classmethod
    def of(
        cls,
        model: nn.Module,
        recipe: Recipe | str,
        overrides: Mapping[Selector, Recipe | str | None],
    ) -> Assignment:
        if not isinstance(overrides, Mapping):
            raise TypeError(f"overrides maps selectors to recipes, so it cannot be {overrides!r}")
        chosen = [
            (_selected(model, selector), as_recipe(NOTHING if other is None else other))
            for selector, other in overrides.items()
        ]
        return cls(as_recipe(recipe), chosen)

    @property
    def depends_on_order(self) -> bool:
        return any(isinstance(selected, int) for selected, _ in self.overrides)

    def recipes(self, model: nn.Module, ran: Sequence[nn.Module] = ()) -> dict[nn.Module, Recipe]:
        """Until some product layer `ran`, the order in which they were defined stands in."""
        recipes = dict.fromkeys(model.modules(), self.recipe)
        layers = [module for module in ran if module in recipes]
        layers = layers or list(filter(is_product_layer, recipes))
        for selected, recipe in self.overrides:
            if not isinstance(selected, int):
                modules = [module for part in selected for module in part.modules()]
            elif is_product_layer(layers[selected]):
                modules = list(_with_adapters(model, layers[selected]).modules())
            else:
                modules = [layers[selected]]  # it owns the weight, as for a tied head
            recipes |= dict.fromkeys(modules, recipe)
        return recipes


def _with_adapters(model: nn.Module, layer: nn.Module) -> nn.Module:
    """A layer and the adapters beside it, as of LoRA, are one layer."""
    adapted = (module for module in model.modules() if "base_layer" in module_tables(module)[2])
    return next((each for each in adapted if layer in each.modules()), layer)


def _selected(model: nn.Module, selector: Selector) -> list[nn.Module] | int:
    test = as_test(selector)
    if found := [module for name, module in model.named_modules() if test(name, module)]:
        return found
    if selector in ("first", "last") and any(map(is_product_layer, model.modules())):
        return _PLACES[str(selector)]
    raise no_match(selector, model)
