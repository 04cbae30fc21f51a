"""Hands shared arguments, such as a mask, to those blocks and branches that have a use for them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tightfit.core.torch_private.compiler import uncompiled


def _parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    function = uncompiled(function)  # the wrapper claims to take anything
    target: Any = function.forward if isinstance(function, nn.Module) else function
    if isinstance(target, (torch.ScriptMethod, torch.ScriptFunction)):  # these have no signature
        schema: Any = target.schema
        arguments = schema.arguments[isinstance(target, torch.ScriptMethod) :]  # all but `self`
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return [inspect.Parameter(each.name, kinds[each.kwarg_only]) for each in arguments]
    return list(inspect.signature(target).parameters.values())


class Shared(NamedTuple):
    """The arguments that follow the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def call(self, function: Callable[..., Any], *hidden: Any) -> Any:
        return function(*hidden, *self.args, **self.kwargs)

    def taken_by(self, function: Callable[..., Any], count: int) -> Shared:
        """Those that `function` has a place for, after `count` hidden states."""
        if not self.args and not self.kwargs:
            return self
        try:
            parameters = _parameters_of(function)
        except (TypeError, ValueError):  # a built-in, such as torch.tanh
            return Shared((), {})
        kinds = [parameter.kind for parameter in parameters]
        places = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        names = {p.name for index, p in enumerate(parameters) if index >= min(count, places)}
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        return Shared(
            self.args if places > count or inspect.Parameter.VAR_POSITIONAL in kinds else (),
            {name: value for name, value in self.kwargs.items() if takes_any or name in names},
        )

    def check_used(self, taken: Sequence[Shared], takers: str) -> None:
        for name in self.kwargs:
            if not any(name in each.kwargs for each in taken):
                raise TypeError(f"no {takers} takes the keyword argument {name!r}")
        if self.args and not any(each.args for each in taken):
            raise TypeError(f"no {takers} takes an argument after its input")
