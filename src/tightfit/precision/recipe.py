"""Recipes: which format and rounding each kind of tensor gets."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from tightfit.core.names import suggestion
from tightfit.formats.format import ROUNDINGS, ComputedFormat, ScaledFormat
from tightfit.formats.names import UnknownFormatError, known_names, parse_format, registered
from tightfit.formats.rounder import Quantizer, stored_as
from tightfit.precision.accumulation import Accumulator
from tightfit.precision.own_modules import is_module

ROLES = ("weights", "activations", "activation_gradients", "weight_gradients")
# Each operand of the backward's two products, and the role that it takes after by default.
BACKWARD_OPERANDS = {
    "gradient_for_input": "activation_gradients",
    "weight": "weights",
    "gradient_for_weight": "activation_gradients",
    "input": "activations",
}
_HADAMARD_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)


def _check_types(holder: object, kinds: dict[str, type]) -> None:
    for name, kind in kinds.items():
        value = getattr(holder, name)
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} takes a {kind.__name__} or None, not {value!r}")


class _Implied(Quantizer):
    """The weight gradients' quantizer that comes with a format's name, and that nobody chose.

    `products_only` drops it, and so rounds the same tensors in every format.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantizer) and vars(self) == vars(other)

    __hash__ = Quantizer.__hash__

    def __repr__(self) -> str:
        return repr(Quantizer(**vars(self)))


@dataclass(frozen=True, kw_only=True)
class BackwardProducts:
    """In a `Recipe`, has the backward's two products round their own operands, as hardware does.

    Each operand is rounded from the unrounded tensor, in blocks along the axis that its product
    sums over. An operand with no `Quantizer` here takes that of its role in the recipe.

    Args:
        gradient_for_input: For the output's gradient, in the product that gives the input's.
        weight: For the weight, in that product.
        gradient_for_weight: For the output's gradient, in the product that gives the weight's.
        input: For the input, in that product. The layer saves these codes.
        hadamard: Before they are rounded, both operands of the weight's gradient go through a
            random Hadamard transform of this size, a power of two from 2 to 256.

    Example:
        >>> import dataclasses, tightfit
        >>> backward = tightfit.BackwardProducts(input=tightfit.Quantizer("mxfp8"), hadamard=32)
        >>> recipe = dataclasses.replace(tightfit.Recipe.named("mxfp4"), backward=backward)
    """

    gradient_for_input: Quantizer | None = None
    weight: Quantizer | None = None
    gradient_for_weight: Quantizer | None = None
    input: Quantizer | None = None
    hadamard: int | None = None

    def __post_init__(self) -> None:
        _check_types(self, dict.fromkeys(BACKWARD_OPERANDS, Quantizer) | {"hadamard": int})
        if self.hadamard not in (None, *_HADAMARD_SIZES):
            raise ValueError(f"hadamard must be a power of two from 2 to 256, not {self.hadamard}")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Says how `emulate` rounds each kind of tensor. A role with no `Quantizer` is not rounded.

    Args:
        weights: For weights and biases.
        activations: For each layer's input and output.
        activation_gradients: For the gradients of those.
        weight_gradients: For the gradients of weights and biases.
        products_only: Round only what a low-precision matrix unit reads: the input, weight and
            incoming gradient of each product with a weight. The weight's gradient is then rounded
            only if you set that role yourself. Otherwise every layer rounds all that goes in and
            comes out.
        accumulator: How Linear adds up its products, in both passes. None leaves that to torch.
        backward: How the backward's products round their operands. With None, they read the input
            and weight as the forward rounded them, and share one rounding of the gradient.
        attention: Also round the operands of attention's two inner products, as activations.
        residuals: Also round each sum of two activations of one shape, and its gradient.

    Example:
        >>> import torch, tightfit
        >>> recipe = tightfit.Recipe(activations=tightfit.Quantizer("e4m3"), products_only=True)
        >>> model = tightfit.emulate(torch.nn.Linear(8, 8), recipe)
    """

    weights: Quantizer | None = None
    activations: Quantizer | None = None
    activation_gradients: Quantizer | None = None
    weight_gradients: Quantizer | None = None
    products_only: bool = False
    accumulator: Accumulator | None = None
    backward: BackwardProducts | None = None
    attention: bool = False
    residuals: bool = False

    def __post_init__(self) -> None:
        others = {"accumulator": Accumulator, "backward": BackwardProducts}
        _check_types(self, dict.fromkeys(ROLES, Quantizer) | others)
        if self.products_only and isinstance(self.weight_gradients, _Implied):
            object.__setattr__(self, "weight_gradients", None)
        if self.attention or self.residuals:
            for quantizer in (self.activations, self.activation_gradients):
                if quantizer is None or not is_module(quantizer):
                    continue
                raise ValueError(
                    f"attention and residuals cannot round to {quantizer.format!r}: it is a "
                    "module, and their tensors belong to no layer that could hold its state"
                )
        if self.backward and any(q and q.history for q in backward_quantizers(self).values()):
            raise ValueError(
                "history cannot be used with BackwardProducts. A scale for the whole tensor is "
                "the same along every axis, so leave backward at None"
            )

    @classmethod
    def named(cls, name: str) -> Recipe:
        """The recipe that `emulate` uses for a name.

        Args:
            name: A preset such as "fp8", or a format. A rounding may follow, as in "bf8_truncate".
                An unscaled format applies everywhere, and a scaled one to products only. A module
                rounds the products' inputs and weights, and no gradient.

        Example:
            >>> import tightfit
            >>> tightfit.Recipe.named("fp8").activation_gradients.format
            'e5m2_scaled'
        """
        if not isinstance(name, str):
            raise TypeError(f"a recipe is a Recipe or a name such as 'bf8', not {name!r}")
        base, rounding = _split_rounding(name)
        recipe = PRESETS.get(base) or _of_format(base)
        return recipe if rounding is None else with_each(recipe, rounding=rounding)


NOTHING = Recipe()


def _split_rounding(name: str) -> tuple[str, str | None]:
    name = name.strip().lower()
    for rounding in ROUNDINGS:
        if name.endswith(f"_{rounding}"):
            return name.removesuffix(f"_{rounding}"), rounding
    return name, None


def first_release_recipe(name: str) -> Recipe:
    """What a name meant in the first release, whose backward reused the forward's codes.

    It serves stored runs. Those of the second release asked for it with the suffix "_v1".
    """
    base, rounding = _split_rounding(name.strip().lower().removesuffix("_v1"))
    recipe = _FIRST_PRESETS.get(base) or PRESETS.get(base) or _of_format(base)
    recipe = dataclasses.replace(recipe, backward=None)
    return recipe if rounding is None else with_each(recipe, rounding=rounding)


def backward_quantizers(recipe: Recipe) -> dict[str, Quantizer | None]:
    quantizers = {}
    for operand, role in BACKWARD_OPERANDS.items():
        quantizer = getattr(recipe.backward, operand) or getattr(recipe, role)
        is_rounded_already = follows_the_forward(recipe, operand)
        quantizers[operand] = stored_as(quantizer) if is_rounded_already else quantizer
    return quantizers


def follows_the_forward(recipe: Recipe, operand: str) -> bool:
    """Whether the backward reads what a module made of the input or weight, as it learned to."""
    if operand not in ("input", "weight") or getattr(recipe.backward, operand) is not None:
        return False
    return is_module(getattr(recipe, BACKWARD_OPERANDS[operand]))


def quantizers_of(recipe: Recipe) -> list[Quantizer]:
    of_roles = [getattr(recipe, role) for role in ROLES]
    of_backward = [getattr(recipe.backward, operand, None) for operand in BACKWARD_OPERANDS]
    return [quantizer for quantizer in (*of_roles, *of_backward) if quantizer is not None]


def has_own_rounding(recipe: Recipe) -> bool:
    """Whether the user's function or module does any of the rounding."""
    formats = (parse_format(quantizer.format) for quantizer in quantizers_of(recipe))
    return any(isinstance(format, ComputedFormat) for format in formats)


def has_modules(recipe: Recipe) -> bool:
    return any(map(is_module, quantizers_of(recipe)))


def gradient_quantizer(format: str, rounding: str = "nearest") -> Quantizer:
    """An unscaled gradient that overflows becomes infinite, so that a loss scaler sees it."""
    is_scaled = isinstance(parse_format(format), ScaledFormat)
    return Quantizer(format, rounding, "saturate" if is_scaled else "infinity")


def with_each(recipe: Recipe, **changes: Any) -> Recipe:
    """The recipe, with these changes to each of its quantizers."""

    def changed(holder: Any, **others: object) -> Any:
        quantizers = {
            name: dataclasses.replace(value, **changes)
            for name, value in vars(holder).items()
            if isinstance(value, Quantizer)
        }
        return dataclasses.replace(holder, **quantizers, **others)

    result: Recipe = changed(recipe, backward=recipe.backward and changed(recipe.backward))
    return result


def describe(recipe: Recipe) -> str:
    """What a recipe rounds, in a few words."""
    roles = [role for role in ROLES if getattr(recipe, role)]
    in_backward = recipe.backward and any(backward_quantizers(recipe).values())
    if not (roles or in_backward or recipe.accumulator):
        return "nothing"
    parts = ["products" if recipe.products_only else "every point"]
    usual = [role for role in ROLES if role != "weight_gradients" or not recipe.products_only]
    if roles and roles != usual:
        parts[0] += f" ({' and '.join(roles).replace('_', ' ')})"
    if recipe.backward is not None:
        parts.append("six operands")
        if recipe.backward.hadamard:
            parts.append("Hadamard")
    parts += [option for option in ("attention", "residuals") if getattr(recipe, option)]
    if recipe.accumulator is not None:
        parts.append("Linear's sums")
    return ", ".join(parts)


def _of_format(name: str) -> Recipe:
    try:
        format = parse_format(name)
    except UnknownFormatError:
        names = [*dict.fromkeys((*known_names(), *PRESETS))]
        near = suggestion(name, [*names, *(f"bf8_{r}" for r in ROUNDINGS)])
        raise ValueError(
            f"unknown format or recipe {name!r}{near}; use eXmY, qI.F or one of {', '.join(names)}"
        ) from None
    if isinstance(format, ScaledFormat) and format.like in PRESETS and registered(name):
        return _renamed(PRESETS[format.like], format.like, name)
    if is_module(Quantizer(name)):  # its parameters could learn nothing from rounding gradients
        return Recipe(weights=Quantizer(name), activations=Quantizer(name), products_only=True)
    if isinstance(format, ScaledFormat):
        return _for_products(name, name, backward=BackwardProducts() if format.block else None)
    forward, backward = Quantizer(name), gradient_quantizer(name)
    return Recipe(
        weights=forward,
        activations=forward,
        activation_gradients=backward,
        weight_gradients=_Implied(**vars(backward)),
    )


def _renamed(preset: Recipe, old: str, new: str) -> Recipe:
    """Each role's format keeps its suffix, as in nvfp4_g16x16."""
    roles: dict[str, Any] = {
        role: dataclasses.replace(quantizer, format=quantizer.format.replace(old, new))
        for role in ROLES
        if (quantizer := getattr(preset, role)) is not None
    }
    return dataclasses.replace(preset, **roles)


def _for_products(
    forward: str,
    gradients: str,
    *,
    gradient_rounding: str = "nearest",
    weights: str | None = None,
    backward: BackwardProducts | None = None,
) -> Recipe:
    return Recipe(
        weights=Quantizer(weights or forward),
        activations=Quantizer(forward),
        activation_gradients=gradient_quantizer(gradients, gradient_rounding),
        products_only=True,
        backward=backward,
    )


# docs/precision.md says what each follows. With no blocks, rounding again gives the same codes.
PRESETS = {
    "hfp8": _for_products("e4m3b11fnuz", "e5m2"),
    "fp8": _for_products("e4m3_scaled", "e5m2_scaled"),
    "fp8_blocks": _for_products(
        "e4m3_absmax_g128",
        "e4m3_absmax_g128",
        weights="e4m3_absmax_g128x128",
        backward=BackwardProducts(),
    ),
    # Under the OCP's scale the largest gradients would saturate, which biases their rounding.
    "mxfp4": _for_products(
        "mxfp4", "mxfp4_fit", gradient_rounding="stochastic", backward=BackwardProducts()
    ),
    "nvfp4": _for_products(
        "nvfp4",
        "nvfp4",
        gradient_rounding="stochastic",
        weights="nvfp4_g16x16",
        backward=BackwardProducts(hadamard=16),
    ),
}
_FIRST_PRESETS = {
    "hfp8": _for_products("e4m3", "e5m2"),
    "nvfp4": _for_products("nvfp4", "nvfp4", gradient_rounding="stochastic"),
}


def as_recipe(recipe: Recipe | str) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)
