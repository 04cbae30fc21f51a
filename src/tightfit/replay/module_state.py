"""Rewinds one module: its mode, which tensors it holds, and the attributes that a forward sets."""

from __future__ import annotations

import enum
import functools
import numbers
import weakref
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tightfit.core.class_cache import cached_by_class
from tightfit.core.identity import Identity
from tightfit.core.nested import leaves
from tightfit.core.object_kinds import DISTRIBUTED
from tightfit.core.restoring import Undos
from tightfit.core.torch_private.modules import module_tables, script_attributes
from tightfit.core.views import storage_id

_MISSING = object()
_AS_IT_IS = object()  # not rewound, but put back after the replay
PLAIN_DATA = (
    numbers.Number,
    str,
    type(None),
    enum.Enum,
    np.generic,
    np.ndarray,
    torch.dtype,
    torch.device,
)

# By a module's id: each attribute that some forward has set, with its value before the first did.
# A forward that left such an attribute alone may still have read it.
_ever_set: dict[int, dict[str, Any]] = {}


@cached_by_class
def _is_tensor(kind: type) -> bool:
    return issubclass(kind, Tensor)


def holds_a_tensor(values: Iterable[object]) -> bool:
    return any(map(_is_tensor, set(map(type, values))))


def have_set_attributes(modules: list[nn.Module]) -> bool:
    """Whether any forward so far has set an attribute of one of them."""
    return bool(_ever_set) and not _ever_set.keys().isdisjoint(map(id, modules))


def _same_values(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first.values(), second.values()))


def _is_plain_data(value: Any) -> bool:
    return value is _MISSING or all(isinstance(leaf, PLAIN_DATA) for leaf in leaves(value))


def _differs(before: Any, now: Any) -> bool:
    is_number = type(before) is type(now) and type(now) in (int, float)
    return before is not now and not (is_number and repr(before) == repr(now))


class _DetachedNonLeaf:
    """Stands for a tensor with a history that a module holds, such as the last step's output.

    Its graph may hold the last step's region, which would hold the one before, without end. A
    replay needs only its values.
    """

    def __init__(self, tensor: Tensor):
        self.values, self.is_changed = tensor.detach(), False
        self._identity = Identity(tensor)

    def stand_in(self) -> Tensor:
        leaf = self.values.detach().requires_grad_()
        with torch.enable_grad():
            return self._identity.give_to(leaf.clone() if self.is_changed else leaf)


def without_history(value: Any) -> Any:
    return (
        _DetachedNonLeaf(value)
        if isinstance(value, Tensor) and value.grad_fn is not None
        else value
    )


def for_replay(value: Any) -> Any:
    return value.stand_in() if type(value) is _DetachedNonLeaf else value


def _for_replay(values: dict[str, Any]) -> dict[str, Any]:
    return {name: for_replay(value) for name, value in values.items()}


class Tables(NamedTuple):
    """Copies of a module's dicts."""

    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]


class ModuleState:
    """A module's attributes at one moment. `Writes` holds the contents of its tensors."""

    def __init__(self, module: nn.Module, tables: Tables):
        self.module, self.is_scripted = module, isinstance(module, torch.jit.ScriptModule)
        self._children, self._parameters = tables.children, tables.parameters
        self._buffers = {name: without_history(value) for name, value in tables.buffers.items()}
        self._attributes = attributes = tables.attributes
        self._rewound: dict[str, Any] = {"training": attributes.get("training", _MISSING)}
        if holds_a_tensor(attributes.values()):
            for name, value in attributes.items():
                if isinstance(value, Tensor):
                    self._rewound[name] = without_history(value)

    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in self._parameters.values() if parameter is not None]

    def buffers(self) -> list[Tensor]:
        """Tensors in plain attributes count as buffers."""
        if not self._buffers and len(self._rewound) == 1 and not self.is_scripted:
            return []
        held = [*self._buffers.values(), *self._rewound.values()]
        if self.is_scripted:
            held += [getattr(self.module, name) for name in script_attributes(self.module)]
        return [value for value in held if isinstance(value, Tensor)]

    def copy_result(self, storage: int) -> bool:
        """Copies held results that are about to change in place. Returns whether there are any."""
        held = *self._buffers.values(), *self._rewound.values()
        results = [
            r for r in held if type(r) is _DetachedNonLeaf and storage_id(r.values) == storage
        ]
        for result in results:
            result.values, result.is_changed = result.values.clone(), True
        return bool(results)

    def name_of(self, tensor: Tensor) -> str | None:
        held = {**self._parameters, **self._buffers, **self._rewound}
        return next((name for name, value in held.items() if value is tensor), None)

    def note_changes(
        self,
        was_written: Callable[[Tensor], bool],
        gained_layers_or_hooks: Callable[[nn.Module], bool],
    ) -> None:
        """Decides which of the attributes that a forward assigns are rewound.

        - All, if the module also changes its tensors.
        - Otherwise none, if it has gained layers or hooks: without its flags it would do so again.
        - Otherwise those that held plain data, such as numbers and strings.
        """
        before, now = self._attributes, vars(self.module)
        ever_set = _ever_set.get(id(self.module), {})
        if not ever_set and _same_values(before, now):
            return
        assigned = self._assigned_attributes()
        changes_tensors = bool(assigned) and self._changes_tensors(assigned, was_written)
        if self._is_distributed() and not changes_tensors:
            return
        is_new_set_up = bool(assigned) and gained_layers_or_hooks(self.module)
        if assigned and not ever_set:
            _ever_set[id(self.module)] = ever_set
            weakref.finalize(self.module, _ever_set.pop, id(self.module), None)
        for name in (*assigned, *ever_set):
            old = before.get(name, _MISSING)
            # Any other object may hold the last step's graph, and so cannot be kept.
            old_if_safe = old if _is_plain_data(old) and not is_new_set_up else _AS_IT_IS
            # The flags and sizes of a module that changes its tensors must go back with them.
            self._rewound.setdefault(name, old if changes_tensors else old_if_safe)
            if name != "training" and not self._is_distributed():
                ever_set.setdefault(name, old_if_safe)

    def _assigned_attributes(self) -> list[str]:
        before, now, kind = self._attributes, vars(self.module), type(self.module)
        return [
            name
            for name in before | now
            if _differs(before.get(name, getattr(kind, name, _MISSING)), now.get(name, _MISSING))
        ]

    def _changes_tensors(self, assigned: list[str], was_written: Callable[[Tensor], bool]) -> bool:
        attributes, (_, buffers, _) = vars(self.module), module_tables(self.module)
        return (
            any(isinstance(attributes.get(name), Tensor) for name in assigned)
            or not _same_values(self._buffers, buffers)
            or any(map(was_written, (*self.parameters(), *self.buffers())))
        )

    def _is_distributed(self) -> bool:
        return str(getattr(type(self.module).forward, "__module__", "")).startswith(DISTRIBUTED)

    def has_other_parts(self) -> bool:
        parameters, _, children = module_tables(self.module)
        is_same = _same_values(children, self._children)
        return not (is_same and _same_values(parameters, self._parameters))

    def finish(self) -> None:
        self._attributes = {}

    def rewind(self, undos: Undos) -> None:
        """First appends to `undos` what will undo this, and whatever a replay changes meanwhile."""
        attributes, (parameters, buffers, _) = vars(self.module), module_tables(self.module)
        ever_set = _ever_set.get(id(self.module))
        rewound = ever_set | self._rewound if ever_set else self._rewound
        swapped = {}
        if not _same_values(parameters, self._parameters):
            # `functional_call` swaps in plain tensors. FSDP swaps Parameters, and must be left to.
            swapped = {
                name: parameters[name]
                for name, earlier in self._parameters.items()
                if name in parameters
                and not all(isinstance(p, nn.Parameter) for p in (earlier, parameters[name]))
            }
        holds_state = swapped or buffers or self._buffers or len(rewound) > 1
        if not holds_state and attributes.get("training", _MISSING) is rewound["training"]:
            return

        def assign(values: dict[str, Any], held: dict[str, Any], weights: dict[str, Any]) -> None:
            for name, value in values.items():
                if value is _MISSING:
                    attributes.pop(name, None)
                elif value is not _AS_IT_IS:
                    attributes[name] = value
            buffers.clear()
            buffers.update(held)
            parameters.update(weights)

        current = {name: attributes.get(name, _MISSING) for name in rewound}
        undos.append(functools.partial(assign, current, buffers.copy(), swapped))
        earlier_weights = {name: self._parameters[name] for name in swapped}
        assign(_for_replay(rewound), _for_replay(self._buffers), earlier_weights)
