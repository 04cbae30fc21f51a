"""`verify`: runs a step with and without its savings, and compares the two bit for bit."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parameter import is_lazy

from tightfit.memory.saved import savings_off
from tightfit.recompute.fingerprint import Fingerprint, differing, fingerprint
from tightfit.recompute.graph import ancestry
from tightfit.recompute.nested import tensors_in
from tightfit.recompute.randomness import same_state
from tightfit.recompute.region import is_recomputing
from tightfit.recompute.replay import ReplayState


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if the savings were exact."""

    first_difference: str | None
    compared: int

    def __bool__(self) -> bool:
        return self.first_difference is None

    def __str__(self) -> str:
        if self.first_difference is None:
            return f"exact: {self.compared} outputs, gradients, buffers and random states are equal"
        return f"not exact: {self.first_difference}"


def verify(
    model: nn.Module,
    loss_fn: Callable[..., Tensor],
    plan: AbstractContextManager[Any] | None = None,
) -> Verification:
    """Names the first output, gradient, buffer or random state that the savings change.

    `loss_fn` runs the forward and returns the loss; it takes `model`, or nothing. It runs once
    with all of tightfit's exact savings off, and once with them on, within `plan` if there is one.
    Gradients, buffers and random generators are left as they were.
    """
    required = [p for p in inspect.signature(loss_fn).parameters.values() if p.default is p.empty]
    forward = (lambda: loss_fn(model)) if required else loss_fn
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy modules; run one forward before verify")
    state = ReplayState()
    try:
        with state.recording([], [loss_fn], model), savings_off():
            expected = _run(model, forward, nullcontext(), state)
        with state.rewound():
            found = _run(model, forward, plan or nullcontext(), state)
    finally:
        state.rewind()

    # A generator that the first run left alone has been forgotten since.
    expected = {k: v for k, v in expected.items() if k in found or not isinstance(v, tuple)}
    for name in {**expected, **found}:
        if name not in expected or name not in found:
            side = "with" if name in found else "without"
            return Verification(f"there is a {name} only {side} the savings", len(expected))
        if (how := _difference(expected[name], found[name])) is not None:
            return Verification(f"the {name} differs{how}", len(expected))
    return Verification(None, len(expected))


@dataclass
class _Output:
    """Outputs are compared by checksum, since keeping them all might not fit."""

    checksum: Fingerprint


def _run(
    model: nn.Module,
    forward: Callable[[], Tensor],
    plan: AbstractContextManager[Any],
    state: ReplayState,
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    calls: Counter[nn.Module] = Counter()

    def note_output(module: nn.Module, _: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and module in names and not is_recomputing():
            calls[module] += 1
            call = f" (call {calls[module]})" if calls[module] > 1 else ""
            for position, tensor in enumerate(tensors_in(output)):
                name = f"output{f' {position}' if position else ''} of {names[module]}{call}"
                results[name] = _Output(fingerprint(tensor, whole=True))

    with register_module_forward_hook(note_output), plan, torch.enable_grad():
        loss = forward()
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise ValueError("loss_fn must return a loss: one number that needs a gradient")
    results["loss"] = loss.detach()
    for name, gradient in _gradients(model, loss).items():
        results[f"gradient of {name}"] = gradient
    for name, buffer in model.named_buffers():
        results[f"buffer {name}"] = buffer.clone()
    for name, random_state in state.random.current().items():
        results[f"state of {name}"] = (random_state,)
    return results


def _gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """Of every leaf, in the model or not, from the last layer back. No `.grad` is changed."""
    leaves = dict[str, Tensor](reversed(list(model.named_parameters())))
    own = set(map(id, leaves.values()))
    others = [leaf for leaf in ancestry([loss]).leaves if id(leaf) not in own and leaf.numel()]
    for number, leaf in enumerate(
        sorted(others, key=lambda leaf: (leaf.shape, float(leaf.detach().abs().sum()))), start=1
    ):
        leaves[f"outside tensor {number}, of shape {tuple(leaf.shape)},"] = leaf
    before = [leaf.grad for leaf in leaves.values()]
    try:
        for leaf in leaves.values():
            leaf.grad = None
        loss.backward()
        return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    finally:
        for leaf, gradient in zip(leaves.values(), before, strict=True):
            leaf.grad = gradient


def _difference(expected: Any, found: Any) -> str | None:
    """None if the two are the same; otherwise the end of a sentence on how they differ."""
    if isinstance(expected, _Output):
        return "" if differing([expected.checksum], [found.checksum]) else None
    if isinstance(expected, tuple):
        return None if same_state(expected[0], found[0]) else ""
    if expected.shape != found.shape:
        return f" in shape: {tuple(found.shape)} for {tuple(expected.shape)}"
    expected, found = expected.to_dense(), found.to_dense()
    unequal = (expected != found) & ~(expected.isnan() & found.isnan())
    if not unequal.any():
        return None
    largest = (expected[unequal].cdouble() - found[unequal].cdouble()).abs().max()
    return f" in {int(unequal.sum())} of {unequal.numel()} elements, by up to {float(largest):.3g}"
