"""The reentrant form: the whole region is one node of the graph, which runs a backward of its own.

Parameters are inputs of that node, so `autograd.grad` finds them and their hooks fire once.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from tightfit.core.nested import substitute, tensors_in
from tightfit.core.nodes import attach
from tightfit.core.restoring import interruptible
from tightfit.core.torch_private.backward import backward_keeps_graph
from tightfit.core.torch_private.graph import next_node_number
from tightfit.core.torch_private.hooks import next_hook_number, without_gradient_hooks
from tightfit.recompute.options import CheckpointError
from tightfit.recompute.region import Region
from tightfit.replay.graph import EDGE, Ancestry, ancestry, edge_of, made_since, stand_alone
from tightfit.replay.readings import reading_with_this_backward


class _Backward:
    """The node's backward. `positions` tell which of the returned tensors are its outputs."""

    def __init__(self, region: Region, positions: list[int], found: Ancestry):
        self._region: Region | None = region
        self._positions, self.found = positions, found

    @interruptible
    def __call__(self, *gradients: Tensor | None) -> list[Tensor | None]:
        region = self._region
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
            self._region = None
        given = {p: g for p, g in zip(self._positions, gradients, strict=True) if g is not None}
        if not given:
            return []

        first_hook = next_hook_number()
        roots, output = region.replay(region.load_inputs(), fill_slots=False, whole=True)
        returned, first = tensors_in(output), self.found
        outputs = [returned[position] for position in self._positions if position < len(returned)]
        _check_graph(region, first, outputs, roots, next_hook_number() != first_hook)
        edges = [edge_of(returned[position]) for position in given]
        del output, returned, outputs  # so that their memory is free during the backward

        sources = [*(roots[position] for position in sorted(first.inputs)), *first.leaves]
        wanted = [source for source in sources if source.requires_grad]
        # The leaves' hooks fire when the outer backward gets there.
        with without_gradient_hooks(first.leaves), reading_with_this_backward():
            found = torch.autograd.grad(edges, wanted, list(given.values()), allow_unused=True)
        by_source = dict(zip(map(id, wanted), found, strict=True))
        return [by_source.get(id(source)) for source in sources]


def _check_graph(
    region: Region, first: Ancestry, outputs: list[Tensor], roots: list[Tensor], added_hooks: bool
) -> None:
    """The recomputed graph is the one that runs, and equal values do not make it the same."""
    again = ancestry(outputs, roots, with_structure=True)
    weights = {id(leaf) for leaf in again.leaves} - set(map(id, roots))
    known = {id(leaf) for leaf in first.leaves}
    # An input that is a leaf was among the first forward's leaves, and now has a stand-in.
    stand_ins = sum(region.input_is_leaf(position) for position in first.inputs)
    if again.inputs != first.inputs or not weights <= known or len(known - weights) > stand_ins:
        difference = "depends on other parameters or inputs"
    elif added_hooks:
        difference = "has more hooks"
    elif first.structure != again.structure:
        pairs = itertools.zip_longest(first.structure, again.structure, fillvalue=("", ""))
        then, now = next((then[0], now[0]) for then, now in pairs if then != now)
        is_setting = then == now != EDGE
        difference = f"has other settings in {then}" if is_setting else "has other operations"
    else:
        return
    raise CheckpointError(
        f"Recomputing {region.name} gave a graph that {difference} than its first forward's. "
        "It reads something that has changed since, such as a Python attribute, a cache, a hook "
        "or a loop variable in a lambda. Pass that as an argument, or pass use_reentrant=False."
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
    if not made or not region.saved_anything or region.needs_its_first_graph:
        return output
    found = ancestry(made, inputs, start, with_structure=True)
    has_module_hooks = any(name == "BackwardHookFunctionBackward" for name, _ in found.structure)
    is_aliased = len(stand_alone(made, [*inputs, *found.leaves])) < len(made)
    # Such a Function may read or set the input's attributes, and a replay gives it a stand-in.
    keeps_an_input = not found.held_by_functions.isdisjoint(map(id, inputs))
    if found.older_results or has_module_hooks or is_aliased or keeps_an_input:
        return output
    positions = {id(tensor): position for position, tensor in enumerate(returned)}
    backward = _Backward(region, [positions[id(tensor)] for tensor in made], found)
    sources = *(inputs[position] for position in sorted(found.inputs)), *found.leaves
    replaced = attach(sources, made, backward)
    region.replace_outputs(replaced)
    return substitute(output, made, replaced, in_place=True)
