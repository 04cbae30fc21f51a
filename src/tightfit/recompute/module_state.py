"""Rewinds one module: its mode, and which tensors it holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tightfit.recompute.randomness import GENERATOR_TYPES
from tightfit.torch_private import module_tables

_MISSING = object()
_NEVER_STATE = frozenset(vars(nn.Module()))  # torch's own tables and flags


class ModuleState:
    """A module's attributes at one moment. `Writes` holds the contents of its tensors.

    Plain attributes, such as a count of calls, are left to change twice. The exception is a module
    that changes its own tensors: its flags and sizes must go back together with them.
    """

    __slots__ = ("_attributes", "_buffers", "_frozen", "_parameters", "_rewound", "module")

    def __init__(self, module: nn.Module):
        self.module = module
        parameters, buffers, _ = module_tables(module)
        self._parameters, self._buffers = dict(parameters), dict(buffers)
        self._frozen = [(p, not p.requires_grad) for p in parameters.values() if p is not None]
        attributes = vars(module)
        self._attributes = {name: attributes[name] for name in attributes.keys() - _NEVER_STATE}
        self._rewound = {n: v for n, v in self._attributes.items() if isinstance(v, Tensor)}
        self._rewound["training"] = module.training

    def parameters(self) -> list[tuple[str, Tensor]]:
        return [(name, p) for name, p in self._parameters.items() if p is not None]

    def buffers(self) -> list[tuple[str, Tensor]]:
        """Tensors in plain attributes count as buffers."""
        held = (*self._buffers.items(), *self._rewound.items())
        return [(name, value) for name, value in held if isinstance(value, Tensor)]

    def generators(self) -> list[Any]:
        return [value for value in self._attributes.values() if isinstance(value, GENERATOR_TYPES)]

    def finish(self, was_written: Callable[[Tensor], bool]) -> None:
        """Settles what to rewind, once the forward is over."""
        attributes, (_, buffers, _) = vars(self.module), module_tables(self.module)
        replaced = [
            name
            for name in attributes.keys() - _NEVER_STATE
            if attributes[name] is not self._attributes.get(name, _MISSING)
        ]
        if replaced and (
            any(isinstance(attributes[name], Tensor) for name in replaced)
            or any(value is not self._buffers.get(name) for name, value in buffers.items())
            or any(was_written(tensor) for _, tensor in (*self.parameters(), *self.buffers()))
        ):
            for name in replaced:
                earlier = self._attributes.get(name, _MISSING)
                if isinstance(earlier, Tensor) and earlier.grad_fn is not None:
                    # Its graph may hold the last step's region, and so on back to the first step.
                    earlier = earlier.detach().requires_grad_()
                self._rewound[name] = earlier
        self._attributes = {}

    def rewind(self) -> Callable[[], None]:
        """Returns the function that undoes this, and whatever a replay changes meanwhile."""
        attributes, (parameters, buffers, _) = vars(self.module), module_tables(self.module)
        current = {name: attributes.get(name, _MISSING) for name in self._rewound}
        current_buffers = dict(buffers)
        # `functional_call` swaps in plain tensors. FSDP swaps Parameters, and must be left to.
        current_parameters = {
            name: parameters[name]
            for name, earlier in self._parameters.items()
            if parameters.get(name, earlier) is not earlier
            and not all(isinstance(p, nn.Parameter) for p in (earlier, parameters[name]))
        }
        flipped = [(p, frozen) for p, frozen in self._frozen if p.requires_grad == frozen]

        _assign(attributes, self._rewound)
        buffers.clear()
        buffers.update(self._buffers)
        parameters.update({name: self._parameters[name] for name in current_parameters})
        for parameter, frozen in flipped:
            parameter.requires_grad_(not frozen)

        def undo() -> None:
            _assign(attributes, current)
            buffers.clear()
            buffers.update(current_buffers)
            parameters.update(current_parameters)
            for parameter, frozen in flipped:
                parameter.requires_grad_(frozen)

        return undo


def _assign(attributes: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is _MISSING:
            attributes.pop(name, None)
        else:
            attributes[name] = value
