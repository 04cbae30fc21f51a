"""Tests values where the host cannot simply read them: in a captured graph, or in `torch.func`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tightfit.core.devices import is_capturing_a_graph
from tightfit.core.torch_private.modes import inside_functorch, is_tracing
from tightfit.core.torch_private.tensors import assert_in_graph


def can_read_values() -> bool:
    if torch.compiler.is_compiling():
        return False
    return not (inside_functorch() or is_tracing() or is_capturing_a_graph())


def require(condition: Tensor, message: str) -> None:
    """Raises unless this boolean is true. A captured graph tests it each time that it runs."""
    if not torch.compiler.is_compiling() and is_tracing():
        _scripted_test()(condition, message)
    elif not torch.compiler.is_compiling() and inside_functorch():
        _test(torch.func.debug_unwrap(condition).all(), message)  # one for each sample of `vmap`
    else:
        assert_in_graph(condition, message)


def _test(condition: Tensor, message: str) -> Tensor:
    if not bool(condition):
        raise ValueError(message)
    return condition  # a trace needs a result


@functools.cache
def _scripted_test() -> Callable[[Tensor, str], Tensor]:
    """A trace keeps a branch only within a scripted function."""
    return torch.jit.script(_test)
