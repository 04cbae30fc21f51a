"""Learns the loop's habits from the backward of one call of the model."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from tightfit.core.torch_private import (
    after_this_backward,
    backward_number,
    next_node_number,
    node_number,
    roots_of_this_backward,
)
from tightfit.fit.habits import Habits, differentiable, memories_of, nbytes_of
from tightfit.fit.outside_loss import Edge, habits_of_loss
from tightfit.logits.deferred import Deferred
from tightfit.logits.heads import STILL_HELD
from tightfit.logits.origin import Cell, Outcome


class Sighting:
    """Watches what becomes of one call's output. It holds none of it."""

    def __init__(
        self,
        output: object,
        batch: Sequence[Tensor],
        start: int,
        report: Callable[[Sighting], None],
        others: weakref.WeakSet[Sighting],
        studies_the_loss: bool,
    ):
        """`start` is the number of the call's first node. `report` hears when a backward ends."""
        self.habits, self.nodes = Habits(), range(start, next_node_number())
        self.backward: int | None = None
        self.studies_the_loss, self._report, self._others = studies_the_loss, report, others
        self._thread = threading.get_ident()
        memories = memories_of(output, batch)
        self._memories = [weakref.ref(each) for each in memories if not isinstance(each, Cell)]
        # A cast of deferred logits, as accelerate makes, holds what they hold.
        self._cells = [each.origin.cells for each in memories if isinstance(each, Cell)]
        self._outcomes: dict[int, Outcome] = {}
        self._wholes: dict[int, int] = {}  # how often the model itself needed them whole
        self._places: dict[Edge, int] = {}
        self._sizes: list[int] = []
        for place, tensor in enumerate(differentiable(output)):
            assert tensor.grad_fn is not None
            if type(tensor) is Deferred:
                self._outcomes[place] = outcome = tensor.cell.origin.outcome
                self._wholes[place] = len(outcome.wholes)
            self._sizes.append(nbytes_of(tensor) if tensor.numel() > 1 else 0)
            self._places[node_number(tensor.grad_fn), tensor.output_nr] = place
            tensor.grad_fn.register_prehook(lambda _, place=place: self._reached(place))
        others.add(self)

    def is_held(self) -> bool:
        return any(self._cells) or any(memory() is not None for memory in self._memories)

    def _reached(self, place: int) -> None:
        if self.backward is None and not torch.is_grad_enabled():  # as it is for a penalty
            self.backward = backward_number()
            if self.studies_the_loss:
                nodes = self._nodes_after_the_model()
                self.habits = habits_of_loss(nodes, self._places, self._sizes, place)
            # Held until now, since the graph lets go of the others while the backward runs.
            peers = list(self._others)
            after_this_backward(lambda: self._end(peers))

    def _end(self, peers: list[Sighting]) -> None:
        calls = sum(each.backward == self.backward for each in peers)
        self.habits = self.habits._replace(holds=self.habits.holds or self.is_held(), calls=calls)
        for place, outcome in self._outcomes.items():
            later = outcome.wholes[self._wholes[place] :]
            is_whole = any(cause != STILL_HELD for cause, _ in later)
            if self.habits.reads == {place}:
                self.habits = self.habits._replace(
                    runs_in_tiles=outcome.reached_a_loss and not is_whole
                )
            elif self.studies_the_loss and place not in self.habits.reads:
                self.habits |= Habits(copies=is_whole)
        self._report(self)

    def _nodes_after_the_model(self) -> list[Node]:
        """In the order in which they were made."""
        calls, found = [each.nodes for each in self._others], set[Node]()
        pending: list[Node | None] = [*roots_of_this_backward(self._thread)]
        while pending:
            node = pending.pop()
            if node and node not in found and not any(node_number(node) in c for c in calls):
                found.add(node)
                pending += [following for following, _ in node.next_functions]
        return sorted(found, key=node_number)
