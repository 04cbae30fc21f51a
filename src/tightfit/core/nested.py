"""Finds and replaces the tensors in nested arguments and results.

Torch's pytrees would miss dataclasses and unregistered subclasses of dict, list and tuple.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

_COMMON_LEAVES = frozenset({Tensor, type(None), bool, int, float, str})


def _entries(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's keys and items, or None for anything else."""
    if type(value) in _COMMON_LEAVES:
        return None
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, nn.Module)):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def are_leaves(values: Iterable[object]) -> bool:
    """A quick test for the usual arguments. If false, they may be leaves all the same."""
    return _COMMON_LEAVES.issuperset(map(type, values))


def leaves(value: Any, _parents: tuple[int, ...] = ()) -> Iterator[Any]:
    entries = _entries(value)
    if entries is None:
        yield value
    elif id(value) not in _parents:
        for _, item in entries:
            yield from leaves(item, (*_parents, id(value)))


def tensors_in(value: Any) -> list[Tensor]:
    """Each tensor once, in order."""
    if isinstance(value, Tensor):
        return [value]
    return list({id(leaf): leaf for leaf in leaves(value) if isinstance(leaf, Tensor)}.values())


def tensors_of(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results, which nest one level at most."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def map_leaves(
    value: Any,
    replace: Callable[[Any], Any],
    in_place: bool = False,
    _parents: tuple[int, ...] = (),
) -> Any:
    """`value` with each leaf replaced. Mutable containers are copied, unless `in_place`."""
    entries = _entries(value)
    if entries is None:
        return replace(value)
    if id(value) in _parents:
        return value
    parents = (*_parents, id(value))
    changed = {
        key: new
        for key, old in entries
        if (new := map_leaves(old, replace, in_place, parents)) is not old
    }
    if isinstance(value, tuple):
        if not changed:
            return value
        items = [changed.get(index, item) for index, item in enumerate(value)]
        # Past the type's own constructor, which may inspect its items, as PackedSequence's does.
        if hasattr(value, "n_fields"):
            return type(value)(items)
        rebuilt = tuple.__new__(type(value), items)
        getattr(rebuilt, "__dict__", {}).update(getattr(value, "__dict__", {}))
        return rebuilt
    result = value if in_place else copy.copy(value)
    for key, item in changed.items():
        if not isinstance(result, (list, dict)):
            object.__setattr__(result, key, item)  # also when the dataclass is frozen
            continue
        try:
            result[key] = item
        except TypeError:  # an immutable subclass, as in torch.fx
            plain: Any = list if isinstance(result, list) else dict
            plain.__setitem__(result, key, item)
    return result


def substitute(
    value: Any, old: Iterable[object], new: Iterable[object], in_place: bool = False
) -> Any:
    """`value` with each object of `old` replaced by its partner in `new`."""
    partners = dict(zip(map(id, old), new, strict=True))
    return map_leaves(value, lambda leaf: partners.get(id(leaf), leaf), in_place)
