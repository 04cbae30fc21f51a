"""Recipes: which format and rounding each kind of tensor gets."""

from __future__ import annotations

from dataclasses import dataclass, fields

from tightfit.formats.quantize import Quantizer


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A quantizer for each role. A role that has none is not rounded."""

    weights: Quantizer | None = None
    activations: Quantizer | None = None
    activation_gradients: Quantizer | None = None
    weight_gradients: Quantizer | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and not isinstance(value, Quantizer):
                raise TypeError(f"{field.name} takes a Quantizer or None, not {value!r}")

    @classmethod
    def uniform(cls, format: str, rounding: str = "nearest") -> Recipe:
        """One format at every point.

        Values saturate. A gradient that overflows becomes infinite, whatever the format and the
        rounding, so that `torch.amp.GradScaler` sees it and lowers its scale.
        """
        forward, backward = Quantizer(format, rounding), Quantizer(format, rounding, "infinity")
        return cls(
            weights=forward,
            activations=forward,
            activation_gradients=backward,
            weight_gradients=backward,
        )


def as_recipe(recipe: Recipe | str) -> Recipe:
    """A name is a format, with a rounding after an underscore if it is not nearest."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"a recipe is a Recipe or a name such as 'bf8', not {recipe!r}")
    format, _, rounding = recipe.lower().partition("_")
    return Recipe.uniform(format, rounding or "nearest")
