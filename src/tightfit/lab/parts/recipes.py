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
from tightfit.lab.runs.upgrade import Versions
from tightfit.lab.schema import Bounds, OneOf, Positive, check_limits, keys_of
from tightfit.optim.optimizers import UPDATES
from tightfit.precision.recipe import (
    BACKWARD_OPERANDS,
    NOTHING,
    ROLES,
    describe,
    first_release_recipe,
    gradient_quantizer,
    with_each,
)

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclasses.dataclass(kw_only=True)
class RecipeSettings:
    """The keys that a layer, or the end of a run, can set for itself."""

    format: str | None = None
    exponent_bits: Annotated[int | None, Bounds(most=8)] = None
    mantissa_bits: Annotated[int | None, Bounds(with_zero=True, most=23)] = None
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


def phases_of(settings: PrecisionSettings, versions: Versions) -> list[Phase]:
    """One, or two if the run switches."""
    kept = dict.fromkeys(settings.keep_fp32, NOTHING)
    layers = {
        name: _own_recipe(f"precision.layers.{name}", given, settings, versions)
        for name, given in (settings.layers or {}).items()
    }
    phases = [Phase(build_recipe(settings, "precision", versions), layers | kept)]
    if settings.switch_to is not None:
        later = _own_recipe("precision.switch_to", settings.switch_to, settings, versions)
        phases.append(Phase(later, kept))
    return phases


def _own_recipe(key: str, given: Any, run: RecipeSettings, versions: Versions) -> tightfit.Recipe:
    """A name is a whole recipe. Keys without a `format` change the run's recipe."""
    if given is None or given == "fp32":
        return NOTHING
    changes = dict(given) if isinstance(given, Mapping) else {"format": given}
    names = keys_of(RecipeSettings)
    for name in changes:
        if name not in names:
            raise UsageError(f"{key} has no key {name!r}{suggestion(str(name), names)}")
    inherited = {} if "format" in changes else {name: getattr(run, name) for name in names}
    try:
        merged = OmegaConf.merge(OmegaConf.structured(RecipeSettings), inherited | changes)
    except ValueError as error:
        raise UsageError(f"{key}: {first_line(error)}") from None
    settings: Any = OmegaConf.to_object(merged)
    check_limits(settings, f"{key}.")
    return build_recipe(settings, key, versions)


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


def build_recipe(settings: RecipeSettings, key: str, versions: Versions) -> tightfit.Recipe:
    """Starts from the recipe that the format names, and applies the other keys to it."""
    with blaming(f"{key}.exponent_bits and {key}.mantissa_bits"):
        name = _format_of(settings)
    is_first_release = versions.means_first_recipe(name or "")
    with blaming(f"{key}.format"):
        named = first_release_recipe if is_first_release else tightfit.Recipe.named
        recipe = NOTHING if name is None else named(name)
        if settings.rounding is not None:
            recipe = with_each(recipe, rounding=settings.rounding)
    if settings.roles is not None:
        with blaming(f"{key}.roles"):
            recipe = _only(recipe, settings.roles.split("+"))

    changes = _changed_fields(recipe, settings, key, versions)
    backward = recipe.backward
    if backward is None and not is_first_release and any(map(_has_blocks, changes.values())):
        backward = tightfit.BackwardProducts()  # blocks run along another axis in the backward
    changes["backward"] = _changed_backward(backward, settings, key)
    of_each_role: dict[str, Any] = {"history": settings.history}
    if settings.overflow is not None:
        of_each_role["overflow"] = settings.overflow
    with blaming(f"{key}.history"):
        return with_each(dataclasses.replace(recipe, **changes), **of_each_role)


def _changed_fields(
    recipe: tightfit.Recipe, settings: RecipeSettings, key: str, versions: Versions
) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for role in ROLES:
        if (text := getattr(settings, role)) is not None:
            with blaming(f"{key}.{role}"):
                changes[role] = _quantizer(role, text, getattr(recipe, role), settings.rounding)
    for option in ("products_only", "attention", "residuals"):
        if getattr(settings, option) is not None:
            changes[option] = getattr(settings, option)
    # In every format, the weights' gradients are among "every point" and not among "products".
    if settings.weight_gradients is None and settings.products_only is not None:
        if settings.roles is not None or versions.products_include_weight_gradients:
            changes["weight_gradients"] = _chosen(recipe.weight_gradients)
        elif settings.products_only:
            changes["weight_gradients"] = None
        else:
            changes["weight_gradients"] = recipe.weight_gradients or recipe.activation_gradients
    if settings.accumulator is not None:
        with blaming(f"{key}.accumulator"):
            changes["accumulator"] = tightfit.Accumulator(
                settings.accumulator, settings.rounding or "nearest", chunk=settings.chunk
            )
    return changes


def _changed_backward(
    backward: tightfit.BackwardProducts | None, settings: RecipeSettings, key: str
) -> tightfit.BackwardProducts | None:
    """Applies `six_operands`, `hadamard` and `history`. None reuses the forward's roundings."""
    if settings.six_operands is False:
        if settings.hadamard:
            raise UsageError(f"{key}.hadamard needs {key}.six_operands=true")
        return None
    if backward is None and (settings.six_operands or settings.hadamard):
        backward = tightfit.BackwardProducts()
    if backward is not None and settings.hadamard is not None:
        with blaming(f"{key}.hadamard"):
            return dataclasses.replace(backward, hadamard=settings.hadamard or None)
    if settings.history and not settings.six_operands:  # such scales are the same along every axis
        return None
    return backward


def _only(recipe: tightfit.Recipe, roles: list[str]) -> tightfit.Recipe:
    for role in roles:
        check_choice("role", role, ROLES)
        if recipe != NOTHING and getattr(recipe, role) is None:
            raise ValueError(f"this recipe does not round {role}; set precision.{role}")
    others: dict[str, Any] = {role: None for role in ROLES if role not in roles}
    operands: dict[str, Any] = {x: None for x, role in BACKWARD_OPERANDS.items() if role in others}
    backward = None if recipe.backward is None else dataclasses.replace(recipe.backward, **operands)
    return dataclasses.replace(recipe, backward=backward, **others)


def _chosen(quantizer: tightfit.Quantizer | None) -> tightfit.Quantizer | None:
    """As if the user had set it, so that `products_only` does not drop it."""
    return None if quantizer is None else tightfit.Quantizer(**vars(quantizer))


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
