"""Finds the saved tensors that no later one depends on, so that reading those whole covers all.

If a replay differs in a few elements of one saved tensor, the difference flows through the operator
that saved it, and into every result after that. A chain of layers therefore has one *tip*, its last
saved tensor. A side branch has a tip of its own.
"""

from __future__ import annotations

from torch import Tensor
from torch.autograd.graph import Node

from tightfit.core.torch_private.graph import next_node_number, node_number
from tightfit.core.torch_private.tensors import version_of


class Tips:
    def __init__(self) -> None:
        # By key: the number of the node that saved it, the tensor, and its version.
        self._tips: dict[int, tuple[int, Tensor, int]] = {}

    def add(self, key: int, tensor: Tensor) -> None:
        """Call this while autograd saves `tensor`."""
        saver = next_node_number() - 1
        if self._tips and (history := tensor.grad_fn) is not None:
            self._drop_those_behind(history, saver)
        self._tips[key] = saver, tensor, version_of(tensor)

    def _drop_those_behind(self, history: Node, newest: int) -> None:
        unrelated = {saver for saver, _, _ in self._tips.values()}
        oldest, visited, pending = min(unrelated), set(), [history]
        while pending:
            node = pending.pop()
            if oldest <= (number := node_number(node)) <= newest and number not in visited:
                visited.add(number)
                unrelated.discard(number)
                if not unrelated:  # as in a chain of layers
                    self._tips.clear()
                    return
                if number > oldest:
                    pending += [edge for edge, _ in node.next_functions if edge is not None]
        self._tips = {key: tip for key, tip in self._tips.items() if tip[0] in unrelated}

    def take(self) -> dict[int, Tensor]:
        """Lets go of the tips, and returns those that have not been changed in place."""
        tips, self._tips = self._tips, {}
        return {key: x for key, (_, x, version) in tips.items() if version_of(x) == version}
