"""Calls back when a region's backward has finished.

A backward runs ready nodes from the newest to the oldest. So a node made just before the region,
and made ready by the region's outputs, runs right after the region's last node and the accumulation
of its gradients. Several calls of one module share that node, which then waits for them all.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightfit.core.nested import substitute, tensors_in
from tightfit.core.nodes import attach
from tightfit.core.torch_private.backward import after_this_backward, backward_keeps_graph
from tightfit.core.torch_private.graph import next_node_number
from tightfit.replay.graph import made_since, stand_alone
from tightfit.replay.trial import is_trial


class _Pending:
    def __init__(self, callback: Callable[[Any], object], owner: Any):
        self._call: Callable[[], object] | None = functools.partial(callback, owner)
        self._armed = self._may_fire_again = False
        self.has_fired = False

    def arm(self, _: object) -> None:
        # `autograd.grad` skips nodes that lead to none of its inputs, so the end is the fallback.
        self._armed, self._may_fire_again = True, backward_keeps_graph()
        after_this_backward(self.fire)

    def fire(self, *_: object) -> None:
        if self._armed:
            self._armed, self.has_fired = False, True
            call = self._call
            # The graph would hold the callback for ever if the callback's owner holds the output.
            self._call = call if self._may_fire_again else None
            if call is not None:
                call()


# By callback and owner: the output of the node that calls back. It has its `pending` attached.
_tokens: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


def with_callback(
    run: Callable[[], Any], inputs: list[Tensor], callback: Callable[[Any], object], owner: Any
) -> Any:
    """The result of `run`, arranged so that `callback(owner)` follows its backward."""
    if is_trial():  # the callback may step the optimiser
        return run()
    key = _identity(callback), _identity(owner)
    token: Any = _tokens.get(key)
    if token is None or token.pending.has_fired:
        # On the inputs' device, so that the region's own autograd thread runs it.
        anchor = torch.empty(0, device=inputs[0].device if inputs else "cpu", requires_grad=True)
        pending = _Pending(callback, owner)
        token = _tokens[key] = attach([anchor], [anchor], pending.fire)[0]
        vars(token)["pending"] = pending

    start = next_node_number()
    output = run()
    made = made_since(start, tensors_in(output))
    for tensor in made:
        tensor.register_hook(token.pending.arm)
    tied = stand_alone(made, inputs)
    if not tied:
        return output
    # The node holds the token, so that the module's next call finds it.
    replaced = attach([*tied, token], tied, lambda *gradients, _=token: gradients)
    return substitute(output, tied, replaced, in_place=True)


def _identity(value: Any) -> Any:
    """The same for each copy of a segment or of a bound method."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    if hasattr(value, "__self__") and hasattr(value, "__name__"):
        return id(value.__self__), value.__name__
    return id(value)
