"""Tries the loss before training, for what would make a run learn something else than it says."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.lab.data.batches import IGNORED, Batch
from tightfit.lab.parts.losses import are_classes
from tightfit.lab.parts.model import logits_in
from tightfit.lab.parts.objective import Objective

_TOLERANCE = 1e-3
_FEWEST_CLASSES, _MOST_CLASSES = 4, 128  # that are tried as targets
_MOST_LOGITS = 2**26  # in all those tries together


def dropped_loss(objective: Objective, batch: Batch) -> str | None:
    """Describes a loss that the model returns or keeps, and that gets no gradient."""
    output = objective.model(batch[0])
    logits = logits_in(output)
    trained = _graph_of(objective.mean_loss(logits.float(), batch[1]))
    for name, tensor in _tensors_by_name("output", output):
        # Features and attention maps are no losses, unless a head of their own has made them.
        is_loss = tensor.dim() < 2 or "loss" in name.lower()
        if _is_dropped(tensor, trained) and (is_loss or _has_own_weights(tensor, trained)):
            return (
                f"model: its {name} would be dropped, since the loss gets only the logits; keep "
                "it as an attribute and add it in a loss that takes `model`, or do not return it"
            )
    for name, tensor in _kept_by(objective.model):
        if tensor.numel() == 1 and _is_dropped(tensor, trained):
            return (
                f"model: its attribute {name} looks like a loss, but nothing trains on it; add it "
                "in a loss that takes `model`, or detach it"
            )
    return None


def _tensors_by_name(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _tensors_by_name(f"{name}[{key!r}]", item)
    elif isinstance(value, (list, tuple)):
        for key, item in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from _tensors_by_name(f"{name}[{key!r}]", item)
    elif hasattr(value, "logits") and hasattr(value, "__dict__"):
        yield from _tensors_by_name(name, vars(value))


def _kept_by(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, (Tensor, dict, list, tuple)):
                yield from _tensors_by_name(f"{path}.{name}".lstrip("."), value)


def _graph_of(tensor: Tensor) -> set[Any]:
    nodes, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def _is_dropped(tensor: Tensor, trained: set[Any]) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn not in trained


def _has_own_weights(tensor: Tensor, trained: set[Any]) -> bool:
    leaves = (getattr(node, "variable", None) for node in _graph_of(tensor) - trained)
    return any(isinstance(leaf, nn.Parameter) for leaf in leaves)


def unequal_pieces(
    objective: Objective,
    batch: Batch,
    preserving_loss_state: Callable[[], AbstractContextManager[None]],
) -> str | None:
    """Describes the problem if the pieces of a batch do not add up to the whole batch's loss."""
    logits, count = objective.logits(batch[0]).detach().requires_grad_(), len(batch[1])
    for targets in _targets_to_try(logits, batch[1]):
        with preserving_loss_state():
            whole = _value_and_gradient(objective.mean_loss(logits, targets), logits)
        with preserving_loss_state():
            cut = max(1, count // 3)  # unequal pieces, so that wrong weights show
            pieces = slice(0, cut), slice(cut, count)
            loss = sum(_part_of_loss(objective, logits, targets, piece) for piece in pieces)
            added = _value_and_gradient(loss, logits)
        if whole[0].isfinite() and not all(map(_is_close, added, whole)):
            return (
                "loss: the pieces of a batch do not add up to the whole batch's loss, since it is "
                "no mean over the targets or changes from call to call; run the batch whole, with "
                "train.accumulate=1 in one process"
            )
    return None


def _targets_to_try(logits: Tensor, targets: Tensor) -> Iterator[Tensor]:
    """The real ones may lack the rare class, or the padding, that the loss treats otherwise."""
    yield targets
    if are_classes(logits, targets):
        count = min(max(_MOST_LOGITS // logits.numel(), _FEWEST_CLASSES), _MOST_CLASSES)
        every = range(logits.shape[-1])
        for other in dict.fromkeys([*every[: count // 2], *every[-count // 2 :]]):
            changed = targets.clone()
            changed[0] = targets[0].where(targets[0] == IGNORED, other)
            yield changed


def _part_of_loss(objective: Objective, logits: Tensor, targets: Tensor, piece: slice) -> Any:
    loss = objective.mean_loss(logits[piece], targets[piece])
    if targets.is_floating_point():
        return loss * len(targets[piece]) / len(targets)
    own, of_all = map(objective.denominator.of, (targets[piece], targets))
    return loss * own / of_all if own else 0 * logits.sum()


def _value_and_gradient(loss: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
    # A loss may also read what the model has kept of its forward, so that graph must stay.
    (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True, materialize_grads=True)
    return loss.detach(), gradient


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm() + 1e-12)
