"""Finds the saved tensors that no later one depends on, so that reading those whole covers all.

If a replay differs in a few elements of one saved tensor, the difference flows through the operator
that saved it, and into every result after that. A chain of layers therefore has one *tip*, its last
saved tensor. A side branch has a tip of its own. So has whatever is multiplied by a scale that
starts at zero, since no difference gets past that.
"""

from __future__ import annotations

from operator import itemgetter

from torch import Tensor
from torch.autograd.graph import Node

from tightfit.core.torch_private.graph import next_node_number, node_number
from tightfit.core.versions import Versioned

# By the number of the node that saved them: each tensor, after its position in the ledger.
_Tips = dict[int, tuple[tuple[int, Versioned], ...]]
_node_of_edge = itemgetter(0)


class Tips:
    def __init__(self) -> None:
        self._tips: _Tips = {}
        self._before_last_result: _Tips | None = None
        self._barriers: set[int] = set()

    def add(self, position: int, tensor: Tensor) -> None:
        """Call this while autograd saves `tensor`."""
        saver, history, tips = next_node_number() - 1, tensor.grad_fn, self._tips.copy()
        is_its_result = history is not None and node_number(history) == saver
        self._before_last_result = self._tips if is_its_result else None
        if tips and history is not None:
            self._drop_those_behind(history, tips, newest=saver)
        tips[saver] = *tips.get(saver, ()), (position, Versioned(tensor))
        self._tips = tips

    def add_barrier(self) -> None:
        """The operator that is saving lets no difference through to its result."""
        self._barriers.add(next_node_number() - 1)

    def _drop_those_behind(self, history: Node, tips: _Tips, newest: int) -> None:
        oldest, passed, nodes = min(tips), self._barriers.copy(), [history]
        for node in nodes:  # grows as parents are found
            if oldest <= (number := node_number(node)) <= newest and number not in passed:
                tips.pop(number, None)
                if not tips:  # as in a chain of layers
                    return
                passed.add(number)
                if number > oldest:
                    nodes += filter(None, map(_node_of_edge, node.next_functions))

    def intact(self) -> dict[int, Tensor]:
        """The tips that have not been changed in place, by position."""
        return _intact(self._tips)

    def intact_before_last_result(self) -> dict[int, Tensor] | None:
        """The tips before the last tensor came, if that is the result of the operator saving it.

        None otherwise, or if one has been changed in place.
        """
        if self._before_last_result is None:
            return None
        intact = _intact(self._before_last_result)
        return intact if len(intact) == sum(map(len, self._before_last_result.values())) else None

    def clear(self) -> None:
        self._tips, self._before_last_result = {}, None


def _intact(tips: _Tips) -> dict[int, Tensor]:
    return {at: tip.tensor for saved in tips.values() for at, tip in saved if not tip.has_changed()}
