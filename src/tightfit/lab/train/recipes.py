"""The keys of `precision=`, and the recipes that they make."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import torch
from omegaconf import OmegaConf

import tightfit
from tightfit.core.names import check_choice, suggestion
from tightfit.formats.format import OVERFLOWS, ROUNDINGS, Format
from tightfit.formats.names import parse_format
from tightfit.lab.errors import UsageError, blaming, first_line
from tightfit.lab.schema import OneOf, Positive, Range, check_limits, keys_of
from tightfit.optim.optimizers import UPDATES
from tightfit.precision.recipe import (
    BACKWARD_OPERANDS,
    FIRST_VERSION,
    NOTHING,
    ROLES,
    describe,
    gradient_quantizer,
    with_each,
)

RECIPES_VERSION = 3
"""A snapshot has this, and its run goes on in that version.

1. Names mean their "_v1" form, and all weights have one format.
2. Only torch's usual layers are rounded. `products_only` leaves the weights' gradients as they are
   in the named recipe.
"""
AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclasses.dataclass(kw_only=True)
class RecipeSettings:
    """The keys that a layer, or the end of a run, can set for itself."""

    format: str | None = None
    exponent_bits: Annotated[int | None, Range(most=8)] = None
    mantissa_bits: Annotated[int | None, Range(with_zero=True, most=23)] = None
    rounding: Annotated[str | None, OneOf(ROUNDINGS)] = None
    overflow: Annotated[str | None, OneOf(OVERFLOWS)] = None
    roles: str | None = None
    weights: str | None = None
    activations: str | None = None
    activation_gradients: str | None = None
    weight_gradients: str | None = None
    products_only: bool | None = None
    six_operands: bool | None = None
    attention: bool | None = None
    residuals: bool | None = None
    hadamard: int | None = None
    history: int = 0
    accumulator: str | None = None
    chunk: int | None = 64


@dataclasses.dataclass(kw_only=True)
class PrecisionSettings(RecipeSettings):
    autocast: Annotated[str | None, OneOf(AUTOCAST_DTYPES)]
    keep_fp32: list[str]
    loss_scale: Positive[float | None]
    master_weights: bool
    state_format: str | None
    update: Annotated[str | None, OneOf(UPDATES)]
    diagnostics: bool
    formats: dict[str, Any] | None = None
    layers: dict[str, Any] | None = None
    switch_after: Positive[int | None] = None
    switch_to: Any = None

    def __post_init__(self) -> None:
        if (self.switch_after is None) != (self.switch_to is None):
            raise UsageError("precision.switch_after and precision.switch_to need each other")


class Phase(NamedTuple):
    """The arguments of `emulate` for one stretch of a run."""

    recipe: tightfit.Recipe
    overrides: dict[Any, tightfit.Recipe]

    @property
    def emulates(self) -> bool:
        return any(describe(each) != "nothing" for each in (self.recipe, *self.overrides.values()))

    def __str__(self) -> str:
        words = [describe(self.recipe)]
        for layers, recipe in self.overrides.items():
            words.append(f"{layers}: {describe(recipe)}")
        return "; ".join(words)


def phases_of(settings: PrecisionSettings, version: int) -> list[Phase]:
    """One, or two if the run switches."""
    kept = dict.fromkeys(settings.keep_fp32, NOTHING)
    layers = {
        name: _own_recipe(f"precision.layers.{name}", given, settings, version)
        for name, given in (settings.layers or {}).items()
    }
    phases = [Phase(build_recipe(settings, "precision", version), layers | kept)]
    if settings.switch_to is not None:
        later = _own_recipe("precision.switch_to", settings.switch_to, settings, version)
        phases.append(Phase(later, kept))
    return phases


def _own_recipe(key: str, given: Any, run: RecipeSettings, version: int) -> tightfit.Recipe:
    """A name is a whole recipe. Keys without a `format` change the run's recipe."""
    if given is None or given == "fp32":
        return NOTHING
    changes = dict(given) if isinstance(given, Mapping) else {"format": given}
    names = keys_of(RecipeSettings)
    for name in changes.keys() - names:
        raise UsageError(f"{key} has no key {name!r}{suggestion(str(name), names)}")
    inherited = {} if "format" in changes else {name: getattr(run, name) for name in names}
    try:
        merged = OmegaConf.merge(OmegaConf.structured(RecipeSettings), inherited | changes)
    except ValueError as error:
        raise UsageError(f"{key}: {first_line(error)}") from None
    settings: Any = OmegaConf.to_object(merged)
    check_limits(settings, f"{key}.")
    return build_recipe(settings, key, max(version, 2))  # version 1 had no such keys


def _format_of(settings: RecipeSettings) -> str | None:
    """A width that is not set is that of `format`, or else that of float32."""
    exponent, mantissa = settings.exponent_bits, settings.mantissa_bits
    if exponent is None and mantissa is None:
        return settings.format
    base = None
    with suppress(ValueError):
        base = parse_format(settings.format or "fp32")
    if not (isinstance(base, Format) and base.exponent_bits):
        raise ValueError(f"they make a plain float format, and cannot change {settings.format}")
    exponent = base.exponent_bits if exponent is None else exponent
    mantissa = base.mantissa_bits if mantissa is None else mantissa
    # Some widths would otherwise get the OCP's special values, and stand out in a sweep.
    return parse_format(f"e{exponent}m{mantissa}ieee").name


def build_recipe(
    settings: RecipeSettings, key: str = "precision", version: int = RECIPES_VERSION
) -> tightfit.Recipe:
    is_first_version = version == 1
    with blaming(f"{key}.exponent_bits and {key}.mantissa_bits"):
        name = _format_of(settings)
    with blaming(f"{key}.format"):
        suffix = FIRST_VERSION * is_first_version
        recipe = NOTHING if name is None else tightfit.Recipe.named(name.strip() + suffix)
        if settings.rounding is not None:
            recipe = with_each(recipe, rounding=settings.rounding)
    if settings.roles is not None:
        with blaming(f"{key}.roles"):
            recipe = _only(recipe, settings.roles.split("+"))
    changes: dict[str, Any] = {}
    for role in ROLES:
        if (text := getattr(settings, role)) is not None:
            with blaming(f"{key}.{role}"):
                changes[role] = _quantizer(role, text, getattr(recipe, role), settings.rounding)
    for option in ("products_only", "attention", "residuals"):
        if getattr(settings, option) is not None:
            changes[option] = getattr(settings, option)
    if settings.weight_gradients is None and settings.products_only is not None:
        changes["weight_gradients"] = _weight_gradients(recipe, settings.products_only, version)
        if settings.roles is not None:
            changes["weight_gradients"] = _chosen(recipe.weight_gradients)
    if settings.accumulator is not None:
        with blaming(f"{key}.accumulator"):
            rounding = settings.rounding or "nearest"
            changes["accumulator"] = tightfit.Accumulator(
                settings.accumulator, rounding, chunk=settings.chunk
            )
    is_as_first_released = is_first_version or (name or "").strip().lower().endswith(FIRST_VERSION)
    if not (recipe.backward or is_as_first_released) and any(map(_has_blocks, changes.values())):
        recipe = dataclasses.replace(recipe, backward=tightfit.BackwardProducts())
    if settings.six_operands is not None:
        if settings.hadamard and not settings.six_operands:
            raise UsageError(f"{key}.hadamard needs {key}.six_operands=true")
        backward = recipe.backward or tightfit.BackwardProducts()
        recipe = dataclasses.replace(recipe, backward=backward if settings.six_operands else None)
    if settings.hadamard or (settings.hadamard == 0 and recipe.backward):
        with blaming(f"{key}.hadamard"):
            backward = recipe.backward or tightfit.BackwardProducts()
            changes["backward"] = dataclasses.replace(backward, hadamard=settings.hadamard or None)
    elif (
        settings.history and not settings.six_operands
    ):  # such scales are the same along every axis
        changes["backward"] = None
    overflow = {} if settings.overflow is None else {"overflow": settings.overflow}
    with blaming(f"{key}.history"):
        recipe = dataclasses.replace(recipe, **changes)
        return with_each(recipe, history=settings.history, **overflow)


def _only(recipe: tightfit.Recipe, roles: list[str]) -> tightfit.Recipe:
    for role in roles:
        check_choice("role", role, ROLES)
        if recipe != NOTHING and getattr(recipe, role) is None:
            raise ValueError(f"this recipe does not round {role}; set precision.{role}")
    others: dict[str, Any] = {role: None for role in ROLES if role not in roles}
    operands: dict[str, Any] = {x: None for x, role in BACKWARD_OPERANDS.items() if role in others}
    backward = recipe.backward and dataclasses.replace(recipe.backward, **operands)
    return dataclasses.replace(recipe, backward=backward, **others)


def _chosen(quantizer: tightfit.Quantizer | None) -> tightfit.Quantizer | None:
    """As if the user had set it, so that `products_only` does not drop it."""
    return quantizer and tightfit.Quantizer(**vars(quantizer))


def _weight_gradients(
    named: tightfit.Recipe, products_only: bool, version: int
) -> tightfit.Quantizer | None:
    """In every format, they are among "every point" and not among "products"."""
    own = named.weight_gradients
    if version < 3:
        return _chosen(own)
    return None if products_only else own or named.activation_gradients


def _has_blocks(value: object) -> bool:
    format = parse_format(value.format) if isinstance(value, tightfit.Quantizer) else None
    return getattr(format, "block", None) is not None


def _quantizer(
    role: str, text: str, old: tightfit.Quantizer | None, rounding: str | None
) -> tightfit.Quantizer:
    """`text` is a format, a rounding, or both as in "e5m2_stochastic"."""
    text = text.strip().lower()
    own = next((each for each in ROUNDINGS if f"_{text}".endswith(f"_{each}")), None)
    format = text.removesuffix(own).removesuffix("_") if own else text
    if own and not format:
        if old is None:
            raise ValueError(f"the recipe does not round {role}; name a format, as in bf8_{own}")
        return dataclasses.replace(old, rounding=own)
    make = gradient_quantizer if role.endswith("gradients") else tightfit.Quantizer
    return make(format, own or rounding or (old.rounding if old else "nearest"))
