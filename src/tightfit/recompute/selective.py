"""Selective checkpointing: the outputs of named operators are kept, and the rest recomputed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tightfit.core.names import suggestion
from tightfit.core.nested import map_leaves, tensors_in
from tightfit.core.torch_private.modes import UncompiledDispatchMode
from tightfit.core.torch_private.operators import (
    is_composite,
    makes_new_tensors,
    operator_names,
    schema_of,
)
from tightfit.core.torch_private.tensors import detach_below_autograd
from tightfit.core.versions import Versioned
from tightfit.core.views import UNDECLARED_VIEWS, storage_id
from tightfit.replay.generators import default_generators, get_state, set_state
from tightfit.replay.operators import operator_of


def operator_name(operator: Any) -> str:
    """The full name, such as "aten.mm", of an operator whose output can be kept."""
    parts = str(operator).split(".")
    namespace, name = parts[:2] if len(parts) > 1 and parts[1] != "default" else ("aten", parts[0])
    packet = getattr(getattr(torch.ops, namespace, None), name, None)
    if not hasattr(packet, "overloads"):
        near = suggestion(name, operator_names())
        raise ValueError(f"cannot keep {operator!r}: there is no such operator{near}")
    overloads = [getattr(packet, overload) for overload in packet.overloads()]  # type: ignore[union-attr]
    overloads = [overload for overload in overloads if makes_new_tensors(overload)]
    if not overloads:
        raise ValueError(f"cannot keep {operator!r}: it returns a view, or works in place")
    if all(map(is_composite, overloads)):
        raise ValueError(
            f"cannot keep {operator!r}: torch runs it as other operators. Name those, such as "
            "'addmm' and 'mm' for linear and matmul, or 'convolution' for conv2d"
        )
    return f"{namespace}.{name}"


@dataclass(slots=True)
class _KeptOutput:
    operator: Any
    value: Any
    random_states: list[Any] | None  # after the call, if the operator draws
    # The value's tensors and their undeclared views, each with its version when it was made.
    watched: list[Versioned] = field(default_factory=list)

    def watch(self, tensors: Any) -> None:
        self.watched += map(Versioned, tensors_in(tensors))

    def is_intact(self) -> bool:
        return bool(self.watched) and not any(map(Versioned.has_changed, self.watched))


def _detached(value: Any) -> Any:
    return map_leaves(value, lambda x: detach_below_autograd(x) if isinstance(x, Tensor) else x)


class Keeping(UncompiledDispatchMode):
    """Keeps the named operators' outputs in a first forward."""

    def __init__(self, names: Collection[str]):
        super().__init__()
        self.names = names
        self.results: list[_KeptOutput] = []
        self._by_storage: dict[int, _KeptOutput] = {}

    def is_kept(self, operator: Any) -> bool:
        name = str(getattr(operator, "overloadpacket", None))
        return name in self.names and makes_new_tensors(operator)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = schema_of(func)
        given = dict(zip(schema.arguments, args, strict=False)) | (kwargs or {})
        for written in tensors_in([given.get(schema.arguments[at]) for at in schema.written]):
            if (result := self._by_storage.get(storage_id(written))) is not None:
                result.watched = []  # a version counter need not show it
        value = schema.call(*args, **(kwargs or {}))
        if self.is_kept(func) and (kwargs or {}).get("generator") is None:
            draws = torch.Tag.nondeterministic_seeded in func.tags
            states = list(map(get_state, default_generators())) if draws else None
            self.results.append(result := _KeptOutput(func, _detached(value), states))
            result.watch(result.value)
            self._by_storage |= dict.fromkeys(map(storage_id, tensors_in(value)), result)
        elif schema.name.removeprefix("aten::").partition(".")[0] in UNDECLARED_VIEWS:
            viewed = self._by_storage.get(storage_id(args[0]))
            if viewed is not None and viewed.watched:
                viewed.watch(_detached(value))
        return value

    def drop_changed(self, was_written: Callable[[Tensor], bool]) -> None:
        """What the forward changed in place will be computed again."""
        for result in self.results:
            if not result.is_intact() or any(map(was_written, tensors_in(result.value))):
                result.value, result.watched = None, []


class Reusing(UncompiledDispatchMode):
    """Returns the kept outputs in a recomputation, in place of running their operators."""

    def __init__(self, keeping: Keeping):
        super().__init__()
        self._keeping = keeping
        self._results: Iterator[_KeptOutput] = iter(keeping.results)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._keeping.is_kept(func) and (kwargs or {}).get("generator") is None:
            result = next(self._results, None)
            if result is not None and result.operator is func and result.is_intact():
                for generator, state in zip(
                    default_generators(), result.random_states or (), strict=False
                ):
                    set_state(generator, state)
                return _detached(result.value)
        return operator_of(func).call(*args, **(kwargs or {}))
