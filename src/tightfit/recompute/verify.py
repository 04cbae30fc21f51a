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
from torch.nn.parameter import is_lazy

from tightfit.core.module_calls import observe
from tightfit.core.nested import tensors_in
from tightfit.core.torch_private.hooks import without_gradient_hooks
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.recompute.differences import MARGIN, Drawn, Output, PlainRuns, Results
from tightfit.recompute.region import is_recomputing
from tightfit.replay.fingerprint import fingerprint
from tightfit.replay.graph import ancestry
from tightfit.replay.trial import Trial, open_trials
from tightfit.storage.saved import savings_off

_MORE_PLAIN_RUNS = 3  # before a difference is blamed on the savings, where kernels may be noisy


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if the savings changed nothing, beyond any `noise`.

    Attributes:
        first_difference: The first result that the savings changed, in words, or None.
        compared: How many outputs, gradients, buffers and random states were compared.
        noise: How two plain steps differ, if they do. Later results then only have to agree to
            within that noise.

    Example:
        >>> import torch, tightfit
        >>> model = torch.nn.Linear(8, 8)
        >>> found = tightfit.verify(model, lambda: model(torch.ones(8)).sum())
        >>> bool(found), found.first_difference, found.noise
        (True, None, None)
    """

    first_difference: str | None
    compared: int
    noise: str | None = None

    def __bool__(self) -> bool:
        return self.first_difference is None

    def __str__(self) -> str:
        compared = f"{self.compared} outputs, gradients, buffers and random states are equal"
        if self.noise is None:
            return f"exact: {compared}" if self else f"not exact: {self.first_difference}"
        verdict = f"{compared} within the kernels' own noise" if self else self.first_difference
        return (
            f"{verdict}. Between two plain steps, {self.noise}. Differences up to {MARGIN} times "
            "the noise pass. To compare bit for bit, call "
            "torch.use_deterministic_algorithms(True) first"
        )


def verify(
    model: nn.Module,
    loss_fn: Callable[..., Tensor],
    plan: AbstractContextManager[Any] | None = None,
) -> Verification:
    """Names the first output, gradient, buffer or random state that the savings change.

    The step runs twice with all of tightfit's exact savings off, and once with them on. If the two
    plain steps differ, as is usual on a GPU, the result says so, and blames the savings only for a
    much larger difference. Weights, gradients, buffers and random generators are left as they were.

    Args:
        model: The module whose outputs, gradients and buffers are compared.
        loss_fn: Runs the forward and returns the loss. It takes `model`, or nothing.
        plan: A plan under which the step with savings runs.

    Example:
        >>> import torch, tightfit
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())
        >>> x = torch.randn(4, 8)
        >>> print(tightfit.verify(model, lambda: tightfit.checkpoint(model, x).sum()))
        exact: ... outputs, gradients, buffers and random states are equal
    """
    required = [p for p in inspect.signature(loss_fn).parameters.values() if p.default is p.empty]
    forward = (lambda: loss_fn(model)) if required else loss_fn
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy modules; run one forward before verify")
    trial = Trial(model, loss_fn)

    def run(context: AbstractContextManager[Any]) -> Results:
        try:
            return _run(model, forward, context, trial)
        finally:
            trial.state.rewind()

    def add_plain_run() -> None:
        with savings_off():
            comparison.add_plain_run(run(nullcontext()))

    with trial:
        with savings_off():
            comparison = PlainRuns(run(nullcontext()))
        add_plain_run()
        found = run(plan or nullcontext())
        difference = comparison.first_difference(found)
        # Two runs of a noisy kernel may agree by chance.
        may_be_noisy = comparison.noise is not None or not found["loss"].is_cpu
        for _ in range(_MORE_PLAIN_RUNS if may_be_noisy else 0):
            if difference is not None:
                add_plain_run()
                difference = comparison.first_difference(found)

    if comparison.noise_is_gross:
        difference = "nothing can be compared, since the plain step does not repeat itself"
    elif difference is not None and comparison.noise is not None:
        difference += ", which is more than the kernels' own noise"
    return Verification(difference, len(found), comparison.noise)


def _run(
    model: nn.Module,
    forward: Callable[[], Tensor],
    plan: AbstractContextManager[Any],
    trial: Trial,
) -> Results:
    results: Results = {}
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    calls, trials = Counter[nn.Module](), open_trials()

    def note_output(module: nn.Module, output: Any) -> None:
        if open_trials() > trials:  # `fit` may be planning
            return
        if module in names and not is_recomputing():
            calls[module] += 1
            call = f" (call {calls[module]})" if calls[module] > 1 else ""
            for position, tensor in enumerate(tensors_in(output)):
                name = f"output{f' {position}' if position else ''} of {names[module]}{call}"
                with no_function_modes():  # or a region would take this read for the user's
                    results[name] = Output(fingerprint(tensor, whole=True))

    with trial.run(), observe(after=note_output), plan, torch.enable_grad():
        loss = forward()
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise ValueError("loss_fn must return a loss: one number that needs a gradient")
    results["loss"] = loss.detach()
    for name, gradient in _gradients(model, loss).items():
        results[f"gradient of {name}"] = gradient
    for name, buffer in model.named_buffers():
        results[f"buffer {name}"] = buffer.clone()
    for name, random_state in trial.state.random.current().items():
        results[f"state of {name}"] = Drawn(random_state)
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
        with without_gradient_hooks(list(leaves.values()), after_accumulation=True):
            loss.backward()  # such a hook may step the optimiser
        return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    finally:
        for leaf, gradient in zip(leaves.values(), before, strict=True):
            leaf.grad = gradient
