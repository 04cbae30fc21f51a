"""Questions about the autograd graph that a region has built."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from tightfit.core.identity import Identity
from tightfit.core.nested import leaves, tensors_in
from tightfit.core.torch_private.graph import (
    function_of,
    next_node_number,
    node_number,
    settings_of,
)
from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.views import storage_id

_ADOPTED_AS = "tightfit.number"
EDGE = "edge"  # in a structure, stands in place of a node's name


def is_made_since(start: int, node: Node) -> bool:
    """Whether this thread made the node, or had it made, since its next number was `start`."""
    number: int = node.metadata.get(_ADOPTED_AS, node_number(node))  # type: ignore[attr-defined]
    return start <= number < next_node_number()


def made_since(start: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose history ends in a node that `is_made_since` the `start`."""
    return [t for t in tensors if t.grad_fn is not None and is_made_since(start, t.grad_fn)]


def adopting_new_nodes(backward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a backward that creates a graph, and counts that graph's nodes as this thread's.

    Each thread numbers its nodes by itself, and a device's backward runs in a thread of its own.
    """
    roots = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_cpu]
    older = nodes_behind(roots, ())
    result = backward(*args, **kwargs)
    gradients = tensors_in(result)
    if result is None:  # they went into the leaves' `.grad`
        gradients = tensors_in([node.variable.grad for node in older if hasattr(node, "variable")])
    if roots:
        with no_dispatch_modes(), torch.enable_grad():  # a spare node takes the number
            number = next_node_number()
            torch.empty(0, device="cpu", requires_grad=True).view(0)
        for node in nodes_behind(gradients, older):
            node.metadata.setdefault(_ADOPTED_AS, number)  # type: ignore[attr-defined]
    return result


def nodes_behind(tensors: Sequence[Tensor], known: Container[Node | None]) -> set[Node]:
    """The nodes that lead to `tensors`, as far back as the `known` ones."""
    found, pending = set[Node](), [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and node not in known:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


def numbers_behind(numbers: Container[int], outputs: Sequence[Tensor], start: int) -> set[int]:
    """Of the nodes that lead to `outputs`: these `numbers`, and all that they depend on."""
    end, seen = next_node_number(), set[tuple[int, bool]]()
    pending = [(output.grad_fn, False) for output in outputs]
    while pending:
        node, is_behind = pending.pop()
        if node is not None and start <= (number := node_number(node)) < end:
            is_behind = is_behind or number in numbers
            if (number, is_behind) not in seen:
                seen.add((number, is_behind))
                pending += [(following, is_behind) for following, _ in node.next_functions]
    return {number for number, is_behind in seen if is_behind}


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
    """Tensors with a history that were made before the walk's `start`."""
    structure: list[tuple[str, str]] = field(default_factory=list)
    """If asked for: each node's name, and a text of its settings and of where its edges lead."""
    held_by_functions: set[int] = field(default_factory=set)
    """With the `structure`: the ids of what the user's custom Functions keep for their backward."""


def _is_a_users_function(node: Node) -> bool:
    function = function_of(node)
    return function is not None and not function.__module__.startswith("tightfit.")


def _kept_on(context: Node) -> list[object]:
    """Its attributes. `storage/saved.py` has put an `Identity` there for each saved tensor."""
    return [leaf.original() if type(leaf) is Identity else leaf for leaf in leaves(vars(context))]


def ancestry(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor] = (),
    start: int | None = None,
    with_structure: bool = False,
) -> Ancestry:
    """Walks back as far as `inputs`, and with a `start` only through nodes made since."""
    with no_function_modes():
        input_edges = {
            (edge.node, edge.output_nr): position
            for position, input in enumerate(inputs)
            if input.requires_grad and (edge := edge_of(input))
        }
        pending = [(output.grad_fn, output.output_nr) for output in outputs]
    found, places = Ancestry(), dict[Node, int]()
    while pending:
        node, number = pending.pop()
        position = input_edges.get((node, number))  # type: ignore[arg-type]
        if with_structure:  # the order of the walk tells whose edge this is
            leads_to = (places.get(node, -1), number) if position is None else position  # type: ignore[arg-type]
            found.structure.append((EDGE, "nowhere" if node is None else repr(leads_to)))
        if node is None:
            continue
        is_leaf = node.name() == "torch::autograd::AccumulateGrad"
        if position is not None:
            found.inputs.add(position)
        if node in places or (position is not None and not is_leaf):
            continue
        if not is_leaf and start is not None and not is_made_since(start, node):
            # By edge and not by node, since each result of one node has a gradient of its own.
            if (older := GradientEdge(node, number)) not in found.older_results:
                found.older_results.append(older)
            continue
        places[node] = len(found.structure)
        if is_leaf:
            found.leaves.append(node.variable)  # type: ignore[attr-defined]
        else:
            pending.extend(node.next_functions)
            if with_structure:
                found.structure += _description(node)
                if _is_a_users_function(node):
                    found.held_by_functions.update(map(id, _kept_on(node)))
    return found


def edge_of(tensor: Tensor) -> GradientEdge:
    """`get_gradient_edge`, also for subclasses, and for layouts that have no views."""
    with no_function_modes(), torch.enable_grad():
        if tensor.layout is torch.strided:
            return get_gradient_edge(tensor)
        copied: Any = tensor.clone().grad_fn
        return GradientEdge(*copied.next_functions[0], ownership_token=copied)  # type: ignore[misc]


def _description(node: Node) -> list[tuple[str, str]]:
    # A reentrant region's node stands for a whole graph, which its backward has noted as `found`.
    backward = getattr(node, "pass_back", None)  # set by `core/nodes.py`
    inner = getattr(backward, "found", None)
    if isinstance(inner, Ancestry):
        return inner.structure
    if function_of(node) is None:
        return [(node.name(), repr(settings_of(node)))]
    settings = []
    if _is_a_users_function(node):  # its context holds whatever its forward has noted
        settings = [(name, value) for name, value in vars(node).items() if _is_setting(value)]
    return [(node.name(), repr(settings))]


def _is_setting(value: object) -> bool:
    return all(isinstance(leaf, (int, float, str, type(None))) for leaf in leaves(value))
