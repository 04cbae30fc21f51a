"""Finds the saved tensors that no later one depends on, so that reading those whole covers all.

If a replay differs in a few elements of one saved tensor, the difference flows through the operator
that saved it, and into every result after that. A chain of layers therefore has one *tip*, its last
saved tensor. A side branch has a tip of its own.
"""

from __future__ import annotations

from torch import Tensor

from tightfit.core.torch_private import next_node_number, node_number, version_of


class Tips:
    def __init__(self) -> None:
        # By key: the number of the node that saved it, the tensor, and its version.
        self._tips: dict[int, tuple[int, Tensor, int]] = {}

    def add(self, key: int, tensor: Tensor) -> None:
        """Call this while autograd saves `tensor`."""
        end = next_node_number()
        if self._tips and (history := tensor.grad_fn) is not None:
            oldest = next(iter(self._tips.values()))[0]
            behind, pending = set(), [history]
            while pending:
                node = pending.pop()
                if oldest <= (number := node_number(node)) < end and number not in behind:
                    behind.add(number)
                    if number > oldest:
                        pending += [edge for edge, _ in node.next_functions if edge is not None]
            self._tips = {key: tip for key, tip in self._tips.items() if tip[0] not in behind}
        self._tips[key] = end - 1, tensor, version_of(tensor)

    def take(self) -> dict[int, Tensor]:
        """Lets go of the tips, and returns those that have not been changed in place."""
        tips, self._tips = self._tips, {}
        return {key: x for key, (_, x, version) in tips.items() if version_of(x) == version}
