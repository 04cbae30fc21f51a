"""Finds the saved tensors that no later one depends on, so that reading those whole covers all.

If a replay differs in a few elements of one saved tensor, the difference flows through the operator
that saved it, and into every result after that. A chain of layers therefore has one *tip*, its last
saved tensor. A side branch has a tip of its own.
"""

from __future__ import annotations

from torch import Tensor
from torch.autograd.graph import Node

from tightfit.core.torch_private.graph import next_node_number, node_number
from tightfit.core.versions import Versioned

# By its position in the ledger: the number of the node that saved a tensor, and the tensor.
_Tips = dict[int, tuple[int, Versioned]]


class Tips:
    def __init__(self) -> None:
        self._tips: _Tips = {}
        self._before_last_result: _Tips | None = None

    def add(self, position: int, tensor: Tensor) -> None:
        """Call this while autograd saves `tensor`."""
        saver, history, earlier = next_node_number() - 1, tensor.grad_fn, self._tips
        is_its_result = history is not None and node_number(history) == saver
        self._before_last_result = earlier if is_its_result else None
        if earlier and history is not None:
            earlier = _not_behind(history, earlier, newest=saver)
        self._tips = {**earlier, position: (saver, Versioned(tensor))}

    def intact(self) -> dict[int, Tensor]:
        """The tips that have not been changed in place."""
        return _intact(self._tips)

    def intact_before_last_result(self) -> dict[int, Tensor] | None:
        """The tips before the last tensor came, if that is the result of the operator saving it.

        None otherwise, or if one has been changed in place.
        """
        if self._before_last_result is None:
            return None
        intact = _intact(self._before_last_result)
        return intact if len(intact) == len(self._before_last_result) else None

    def clear(self) -> None:
        self._tips, self._before_last_result = {}, None


def _intact(tips: _Tips) -> dict[int, Tensor]:
    return {position: tip.tensor for position, (_, tip) in tips.items() if not tip.has_changed()}


def _not_behind(history: Node, tips: _Tips, newest: int) -> _Tips:
    """The tips whose savers do not lead to the node `history`."""
    unrelated = {saver for saver, _ in tips.values()}
    oldest, visited, pending = min(unrelated), set(), [history]
    while pending:
        node = pending.pop()
        if oldest <= (number := node_number(node)) <= newest and number not in visited:
            visited.add(number)
            unrelated.discard(number)
            if not unrelated:  # as in a chain of layers
                return {}
            if number > oldest:
                pending += [edge for edge, _ in node.next_functions if edge is not None]
    return {position: tip for position, tip in tips.items() if tip[0] in unrelated}
