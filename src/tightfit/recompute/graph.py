"""Questions about the autograd graph that a region has built."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from tightfit.memory.views import storage_id
from tightfit.torch_private import function_of, node_number


def made_since(start: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose history ends in a node numbered from `start` on."""
    return [t for t in tensors if t.grad_fn is not None and node_number(t.grad_fn) >= start]


def stand_alone(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """Those of `tensors` that share memory with no other tensor of either list.

    Only these may be given a new history: a later in-place change would not reach their aliases'.
    """
    users = Counter(map(storage_id, (*tensors, *others)))
    return [tensor for tensor in tensors if users[storage_id(tensor)] == 1]


@dataclass
class Ancestry:
    """What some outputs depend on."""

    inputs: set[int] = field(default_factory=set)  # by position
    leaves: list[Tensor] = field(default_factory=list)
    older_results: list[GradientEdge] = field(default_factory=list)
    functions: Counter[tuple[object, ...]] = field(default_factory=Counter)
    """Each custom Function's name, with the numbers that it noted for its backward."""


def _is_a_users_function(node: Node) -> bool:
    function = function_of(node)
    return function is not None and not function.__module__.startswith("tightfit.")


def ancestry(outputs: Sequence[Tensor], inputs: Sequence[Tensor] = (), start: int = 0) -> Ancestry:
    """Walks back as far as `inputs`, and as nodes numbered from `start` on."""
    input_edges = {
        (edge.node, edge.output_nr): position
        for position, input in enumerate(inputs)
        if input.requires_grad and (edge := get_gradient_edge(input))
    }
    found, seen = Ancestry(), set[Node]()
    pending = [(output.grad_fn, output.output_nr) for output in outputs]
    while pending:
        node, number = pending.pop()
        if node is None:
            continue
        is_leaf = node.name() == "torch::autograd::AccumulateGrad"
        if (position := input_edges.get((node, number))) is not None:
            found.inputs.add(position)
        if node in seen or (position is not None and not is_leaf):
            continue
        seen.add(node)
        if is_leaf:
            found.leaves.append(node.variable)  # type: ignore[attr-defined]
        elif node_number(node) < start:
            found.older_results.append(GradientEdge(node, number))
        else:
            pending.extend(node.next_functions)
            if isinstance(inner := getattr(node, "found", None), Ancestry):  # a reentrant region
                found.functions += inner.functions
            elif _is_a_users_function(node):
                noted = [
                    item for item in vars(node).items() if isinstance(item[1], (int, float, str))
                ]
                found.functions[node.name(), repr(noted)] += 1
    return found
