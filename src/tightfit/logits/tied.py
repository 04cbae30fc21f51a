"""Holds the gradient of a head that is also the embedding twice, and not three times.

Autograd adds the embedding's gradient into the head's in place only if the head's is no view. It is
a transpose, so in the plain step their sum is a third copy.
"""

from __future__ import annotations

from torch import Tensor
from torch.autograd.graph import Node

from tightfit.core.torch_private.tensors import base_of
from tightfit.logits.calls import Head
from tightfit.logits.ledger import TileLedger
from tightfit.replay.graph import nodes_behind

_TRANSPOSES = frozenset({"TBackward0", "TransposeBackward0", "PermuteBackward0"})


def feeds(node: Node, leaf: Tensor) -> bool:
    return any(getattr(following, "variable", None) is leaf for following, _ in node.next_functions)


def other_uses(head: Head) -> list[Node]:
    """The nodes before the head that give its weight a gradient too."""
    leaf = base_of(head.weight)
    return [node for node in nodes_behind([head.hidden], ()) if feeds(node, leaf)]


def add_gradients_in_place(logits: Tensor, head: Head, ledger: TileLedger, is_tiled: bool) -> None:
    leaf = base_of(head.weight)
    if not leaf.is_leaf:
        return
    own = nodes_behind([logits], {head.hidden.grad_fn})
    transposes = [node for node in own if node.name() in _TRANSPOSES and feeds(node, leaf)]
    for node in transposes:
        node.register_hook(_detached)
    if ledger.is_open and (transposes or (is_tiled and head.dtype() == leaf.dtype)):
        sums = [leaf.nbytes]  # only the first sum is a new tensor

        def note_the_sum(_: object, incoming: tuple[Tensor | None, ...]) -> None:
            if sums:
                # Autograd frees the node's incoming gradients after this hook, and before the sum.
                freed = sum(each.nbytes for each in incoming if each is not None)
                ledger.note_plain_scratch(max(sums.pop() - freed, 0), leaf.device)

        for node in other_uses(head):
            node.register_hook(note_the_sum)


def _detached(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor] | None:
    (gradient,) = gradients
    if gradient is None or gradient.requires_grad:
        return None
    # To any other layout, torch adds a sparse gradient with other bits in place than out of place.
    return (gradient.detach(),) if gradient.is_contiguous() else None
