"""The reentrant form: the whole region is one node of the graph, which runs a backward of its own.

Parameters are inputs of that node, so `autograd.grad` finds them and their hooks fire once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from tightfit.memory.views import storage_id
from tightfit.recompute.nested import substitute, tensors_in
from tightfit.recompute.options import CheckpointError
from tightfit.recompute.region import Region
from tightfit.torch_private import (
    backward_keeps_graph,
    next_node_number,
    node_number,
    without_gradient_hooks,
)


def made_since(start: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose history ends in a node numbered from `start` on."""
    return [t for t in tensors if t.grad_fn is not None and node_number(t.grad_fn) >= start]


def stand_alone(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """Those of `tensors` that share memory with no other tensor of either list.

    Only these may be given a new history: a later in-place change would not reach their aliases'.
    """
    users = Counter(map(storage_id, (*tensors, *others)))
    return [tensor for tensor in tensors if users[storage_id(tensor)] == 1]


def _sources(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], start: int
) -> tuple[list[int], list[Tensor]] | None:
    """The positions of the inputs that `outputs` depend on, and the leaves that they depend on.

    None if they depend on an older intermediate result as well.
    """
    input_edges = {
        (edge.node, edge.output_nr): position
        for position, input in enumerate(inputs)
        if input.requires_grad and (edge := get_gradient_edge(input))
    }
    used: set[int] = set()
    leaves: list[Tensor] = []
    seen: set[Node] = set()
    pending = [(output.grad_fn, output.output_nr) for output in outputs]
    while pending:
        node, number = pending.pop()
        if node is None:
            continue
        position = input_edges.get((node, number))
        if position is not None:
            used.add(position)
        if hasattr(node, "variable"):
            if node not in seen:
                leaves.append(node.variable)
        elif position is not None:
            continue
        elif node_number(node) < start:
            return None
        elif node not in seen:
            pending.extend(node.next_functions)
        seen.add(node)
    return sorted(used), leaves


class _Reentrant(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, region: Region, outputs: dict[int, Tensor], used: list[int], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.region, ctx.outputs, ctx.used = region, list(outputs), used
        ctx.leaves = sources[len(used) :]
        return tuple(output.detach() for output in outputs.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        region: Region | None = ctx.region
        if region is None:
            raise RuntimeError(
                "Trying to backward through a checkpoint a second time. "
                "Pass retain_graph=True to the first backward."
            )
        if torch.is_grad_enabled():
            raise CheckpointError(
                f"{region.name} is checkpointed in the reentrant form, which cannot be "
                "differentiated twice (create_graph=True). Pass use_reentrant=False."
            )
        if not backward_keeps_graph():
            ctx.region = None
        given = {p: g for p, g in zip(ctx.outputs, gradients, strict=True) if g is not None}
        if not given:
            return (None,) * len(ctx.needs_input_grad)

        roots, output = region.replay(region.load_inputs(), fill_slots=False, whole=True)
        outputs = [tensors_in(output)[position] for position in given]
        del output
        _check_leaves(region, outputs, [*roots, *ctx.leaves])
        edges = [get_gradient_edge(tensor) for tensor in outputs]
        del outputs  # so that their memory is free during the backward

        sources = [*(roots[position] for position in ctx.used), *ctx.leaves]
        wanted = [source for source in sources if source.requires_grad]
        with without_gradient_hooks(ctx.leaves):  # they fire when the outer backward gets there
            found = torch.autograd.grad(edges, wanted, list(given.values()), allow_unused=True)
        by_source = dict(zip(map(id, wanted), found, strict=True))
        return None, None, None, *(by_source.get(id(source)) for source in sources)


def _check_leaves(region: Region, outputs: list[Tensor], known: list[Tensor]) -> None:
    """A weight swapped for an equal one passes the value check, yet would lose its gradient."""
    _, leaves = _sources(outputs, [], start=0) or ([], [])
    if not {id(leaf) for leaf in leaves} <= {id(tensor) for tensor in known}:
        raise CheckpointError(
            f"Recomputing {region.name} used other parameters than its first forward. "
            "Pass them as arguments, or pass use_reentrant=False."
        )


def run_reentrant(region: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the first forward, and puts one node in place of its graph.

    Where one node could not give the right gradients, the region keeps its graph, and so runs in
    the non-reentrant form. So does any result that leaves the region other than by being returned.
    """
    inputs, start = tensors_in((args, kwargs)), next_node_number()
    output = region.run(args, kwargs)
    returned = tensors_in(output)
    made = made_since(start, returned)
    if not made or not region.saved_anything or region.changed_an_input:
        return output
    sources = _sources(made, inputs, start)
    if sources is None or len(stand_alone(made, [*inputs, *sources[1]])) < len(made):
        return output
    used, leaves = sources
    positions = {id(tensor): position for position, tensor in enumerate(returned)}
    outputs = {positions[id(tensor)]: tensor for tensor in made}
    replaced = _Reentrant.apply(region, outputs, used, *(inputs[p] for p in used), *leaves)
    return substitute(output, made, replaced)
