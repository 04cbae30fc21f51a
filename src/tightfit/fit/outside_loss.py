"""Estimates the memory of a loss outside the model, from the sizes and kinds of its nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch.autograd.graph import Node

from tightfit.core.torch_private import (
    node_number,
    result_bytes_of,
    saved_tensor_names,
)
from tightfit.fit.habits import Habits

Edge = tuple[int, int]  # a node's number, and which of its results
_SMALL = 8  # a tensor under an eighth of the output's size takes no memory to speak of
_VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Alias", "Slice", "Select"}
# The nodes of a cross-entropy, with the usual shift and cast, whose backward is one kernel each.
_CROSS_ENTROPY = _VIEWS | {"LogSoftmax", "NllLoss", "Gather", "Clone", "ToCopy"}
_ONE_KERNEL = _CROSS_ENTROPY | {"NllLoss2D"}


class _Operation(NamedTuple):
    node: Node
    result: Edge
    inputs: list[Edge]  # only those that come from the model's output


def _follow(nodes: Sequence[Node], sizes: dict[Edge, int]) -> list[_Operation]:
    """The nodes that depend on the edges in `sizes`. It adds the bytes of their results to that."""
    operations: list[_Operation] = []
    passed_on: dict[Edge, Edge] = {}
    for node in nodes:
        edges = [(node_number(each), nr) for each, nr in node.next_functions if each]
        inputs = [passed_on.get(edge, edge) for edge in edges]
        if not (inputs := [edge for edge in inputs if edge in sizes]):
            continue
        number = node_number(node)
        results = {(number, nr): size for nr, size in enumerate(result_bytes_of(node))}
        if node.name().startswith("_DDPSink"):  # it hands on all outputs, read or not
            passed_on |= {
                new: old for old in inputs for new in results if results[new] == sizes[old]
            }
        else:
            sizes |= results
            operations.append(_Operation(node, (number, 0), inputs))
    return operations


def habits_of_loss(
    nodes: Sequence[Node], outputs: dict[Edge, int], output_bytes: list[int], first_reached: int
) -> Habits:
    """`nodes` are those after the model, in order. `outputs` gives the place of each output.

    If no node reads an output, the backward started at the place `first_reached`.
    """
    sizes = {edge: output_bytes[at] for edge, at in outputs.items()}
    loss = _follow(nodes, sizes)
    uses = Counter(edge for _, _, inputs in loss for edge in inputs)
    places = [at for edge, at in outputs.items() if edge in uses] or [first_reached]
    if not (read := sum(output_bytes[at] for at in places)):
        return Habits()

    saved: set[Edge] = set()
    bases: dict[Edge, Edge] = {}
    scratch, targets, names = read, 0, set[str]()
    for node, result, inputs in loss:
        operands, kept = sum(sizes[edge] for edge in inputs), saved_tensor_names(node)
        if (size := max(sizes[result], operands)) * _SMALL < read:
            continue
        names.add(name := node.name().partition("Backward")[0])
        if name in ("Mul", "Div") and len(inputs) == 1:  # it saves only the constant factor
            kept = set()
        saved |= {result} if "result" in kept else set()
        if name in _VIEWS:
            bases[result] = bases.get(inputs[0], inputs[0])
        if kept - {"result", "index", "indices", "mask"}:
            saved |= {bases.get(edge, edge) for edge in inputs}
        # A loss is one kernel. Other formulas are several, each with a result of its own.
        temporaries = 0 if name in _ONE_KERNEL or not kept else 1 if "Loss" in name else 2
        temporaries += any(uses[edge] > 1 for edge in inputs)  # their gradients are added
        scratch = max(scratch, sizes[result] + operands + temporaries * size)
        targets += operands * ("target" in kept and name not in _ONE_KERNEL)
    own = sum(sizes[edge] for edge in saved - outputs.keys()) + targets
    reads = frozenset(at for at in places if output_bytes[at])
    return Habits(
        reads,
        is_cross_entropy=len(reads) == 1 and {"LogSoftmax"} <= names <= _CROSS_ENTROPY,
        upcasts=max(sizes.values()) > max(output_bytes),
        saved=own / read,
        scratch=scratch / read,
        holds=bool(saved & outputs.keys()),
    )
