"""Formats by name. docs/formats.md has the grammar."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tightfit.core.names import suggestion
from tightfit.formats.format import (
    ROUNDINGS,
    AnyFormat,
    Element,
    Format,
    ScaledFormat,
    ScaleRule,
    Specials,
)
from tightfit.formats.tables import NF4_VALUES, Table, posit_table

_ALIASES = {
    "bf8": "e5m2",
    "fp16": "e5m10",
    "bf16": "e8m7",
    "fp32": "e8m23",
    "mxfp8_e4m3": "mxfp8",
    "mxfp6_e3m2": "mxfp6",
}
# The Open Compute Project's formats give up special values for range.
_OCP: dict[tuple[int, int], Specials] = {
    (4, 3): "fn",
    (3, 2): "finite",
    (2, 3): "finite",
    (2, 1): "finite",
}
_BLOCK_FORMATS: dict[str, tuple[str, int, ScaleRule]] = {
    "mxfp8": ("e4m3", 32, "floor"),
    "mxfp8_e5m2": ("e5m2", 32, "floor"),
    "mxfp6": ("e3m2", 32, "floor"),
    "mxfp6_e2m3": ("e2m3", 32, "floor"),
    "mxfp4": ("e2m1", 32, "floor"),
    "mxint8": ("q2.6", 32, "floor"),
    "nvfp4": ("e2m1", 16, "two_level"),
    "nf4": ("nf4_values", 64, "absmax"),
}
MAX_BLOCK = 2**31 - 1  # elements
_MAX_NAME = 64  # characters
_BUILT_IN_NAMES = (
    *("e5m2", "e4m3", "e4m3fnuz", "e5m2fnuz", *_ALIASES, *_BLOCK_FORMATS),
    *("int8", "int4", "int2", "posit8", "posit16"),
)
RECIPE_NAMES = ("hfp8", "fp8", "fp8_blocks")  # `emulate` takes these beside formats

_registered: dict[str, AnyFormat] = {"nf4_values": Table("nf4_values", NF4_VALUES)}

_FLOAT = re.compile(r"e(\d+)m(\d+)(?:b(-?\d+))?(ieee|fnuz|fn|finite)?(_nosub)?")
_FIXED = re.compile(r"q(\d+)\.(\d+)")
_INTEGER = re.compile(r"int(\d+)")
_POSIT = re.compile(r"posit(\d+)(?:es(\d+))?")
_BLOCKS = re.compile(r"(.+?)(?:_(floor|ceil|fit|absmax))?(?:_g(?:([1-9]\d*)x)?([1-9]\d*))?")
_OWN_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")
_SUFFIX = re.compile(
    rf"_(floor|ceil|fit|absmax|g(\d+x)?\d+|scaled|values|v1|{'|'.join(ROUNDINGS)})$"
)


_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []


def cached_by_name(function: _Function) -> _Function:
    """Caches a function of formats' names, until a name is freed for another format."""
    _caches.append(functools.lru_cache(maxsize=4096)(function))
    return cast(_Function, _caches[-1])


class UnknownFormatError(ValueError):
    """The name does not follow the grammar. Numbers out of range give a plain ValueError."""


def parse_format(name: str) -> AnyFormat:
    """The format with this name, in any letter case."""
    if not isinstance(name, str):
        raise TypeError(f"a number format is a name such as 'e5m2', not {name!r}")
    return _parse(name)


@functools.cache
def _parse(name: str) -> AnyFormat:
    if len(name) > _MAX_NAME:
        raise _out_of_range(f"{name[:20]}...", f"a name takes at most {_MAX_NAME} characters")
    plain = name.strip().lower()
    if (plain := _ALIASES.get(plain, plain)) != name:
        return _parse(plain)
    if match := _FLOAT.fullmatch(name):
        return _float_format(name, *match.groups())
    if match := _FIXED.fullmatch(name):
        whole, fraction = map(int, match.groups())
        if whole < 1 or not 2 <= whole + fraction <= 24:
            raise _out_of_range(name, "qI.F takes 2 to 24 bits in all, and I counts the sign bit")
        return Format(name, 0, whole + fraction - 1, bias=2 - whole, specials="fixed")
    if match := _POSIT.fullmatch(name):
        bits, exponent_bits = int(match[1]), int(match[2] or 2)
        if not (3 <= bits <= 16 and exponent_bits <= 3):
            raise _out_of_range(name, "positNesK takes 3 to 16 bits, and 0 to 3 exponent bits")
        return posit_table(name, bits, exponent_bits)
    if format := _registered.get(name) or _scaled_format(name):
        return format
    known = known_names()
    raise UnknownFormatError(
        f"unknown number format {name!r}{suggestion(name, known)}; use eXmY, qI.F or one of "
        f"{', '.join(known)}, or add it with tightfit.register_format"
    )


def _element(name: str) -> Element | None:
    is_known = name in _registered or any(p.fullmatch(name) for p in (_FLOAT, _FIXED, _POSIT))
    format = _parse(name) if is_known else None
    return format if isinstance(format, Format | Table) else None


def _scaled_format(name: str) -> ScaledFormat | None:
    if name.endswith("_scaled"):
        base = name.removesuffix("_scaled")
        element = _element(_ALIASES.get(base, base))
        return ScaledFormat(name, element, block=None, rule="fit") if element else None
    if not (match := _BLOCKS.fullmatch(name)):
        return None
    base, named_rule = _ALIASES.get(match[1], match[1]), cast(ScaleRule | None, match[2])
    rows, length = int(match[3] or 1), int(match[4] or 0)
    if max(rows, length) > MAX_BLOCK:
        raise _out_of_range(name, f"a block takes at most {MAX_BLOCK:,} elements")
    rule: ScaleRule
    if integer := _INTEGER.fullmatch(base):
        if not 2 <= int(integer[1]) <= 24:
            raise _out_of_range(name, "intN takes 2 to 24 bits")
        element_name, block, rule = f"q{integer[1]}.0", 64, "absmax"
    elif isinstance(own := _registered.get(base), ScaledFormat):
        if named_rule is not None and own.rule != "floor":
            return None
        shape = {"block": length, "rows": rows} if length else {}
        return dataclasses.replace(own, name=name, rule=named_rule or own.rule, **shape)  # type: ignore[arg-type]
    elif base in _BLOCK_FORMATS:
        element_name, block, rule = _BLOCK_FORMATS[base]
    else:
        if not length or named_rule not in (None, "absmax") or not (element := _element(base)):
            return None
        return ScaledFormat(name, element, block=length, rule=named_rule or "fit", rows=rows)
    if named_rule is not None and rule != "floor":
        return None
    element = _parse(element_name).element
    return ScaledFormat(name, element, block=length or block, rule=named_rule or rule, rows=rows)


def known_names() -> list[str]:
    users = [name for name in _registered if not name.endswith("_values")]
    return [*_BUILT_IN_NAMES, *users]


def registered(name: str) -> AnyFormat | None:
    return _registered.get(name.strip().lower())


def free_name(name: str) -> str:
    """The name in lower case. Raises unless a new format may have it."""
    name = name.strip().lower()
    if not _OWN_NAME.fullmatch(name):
        raise ValueError(
            "a format's name is a letter and then up to 31 letters, digits and underscores, "
            f"not {name[:_MAX_NAME]!r}"
        )
    is_taken = name in (*_registered, *_BUILT_IN_NAMES, *RECIPE_NAMES)
    if is_taken or any(p.fullmatch(name) for p in (_FLOAT, _POSIT, _INTEGER)):
        raise ValueError(f"the format name {name!r} is taken; choose another")
    if suffix := _SUFFIX.search(name):
        raise ValueError(f"a format's name cannot end in {suffix[0]}, which has a meaning")
    return name


def add_format(format: AnyFormat) -> None:
    _registered[format.name] = format


def remove_format(name: str) -> None:
    """Frees the name. Whatever was packed in that format can no longer be unpacked."""
    for each in (name, f"{name}_values"):
        _registered.pop(each.strip().lower(), None)
    for cache in (_parse, *_caches):
        cache.cache_clear()


def _float_format(
    name: str,
    exponent: str,
    mantissa: str,
    bias: str | None,
    specials: str | None,
    nosub: str | None,
) -> Format:
    widths = int(exponent), int(mantissa)
    if not (1 <= widths[0] <= 8 and widths[1] <= 23 and sum(widths) > 1):
        raise _out_of_range(
            name, "eXmY takes 1 to 8 exponent bits and 0 to 23 mantissa bits, and at least 2 in all"
        )
    kind = cast(Specials, specials or _OCP.get(widths, "ieee"))
    usual_bias = (1 << (widths[0] - 1)) - 1
    if kind == "fnuz":
        usual_bias += 1
    format = Format(name, *widths, int(bias or usual_bias), kind, subnormals=not nosub)
    if not -126 <= format.min_exponent <= 127 or format.max_exponent > 127:
        raise _out_of_range(name, "its normal values must lie within those of float32")
    if nosub and format.max_code < 1 << format.mantissa_bits:
        raise _out_of_range(name, "it has nothing but subnormals")
    return format


def _out_of_range(name: str, why: str) -> ValueError:
    return ValueError(f"number format {name!r} is out of range: {why}")
