"""Says what sets the least budget: where that plan peaks, what it holds, and what may help."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from tightfit.budget.probe.records import OperatorRecord, StorageRecord
from tightfit.budget.runtime.follower import Use
from tightfit.budget.search.problem import Problem, can_repeat
from tightfit.budget.search.simulate import State, keeping_all, simulate
from tightfit.logits.sites import LogitsPlan
from tightfit.storage.meter import format_bytes
from tightfit.storage.traced_timeline import MemoryBlock

_MOST_PARTS = 4
_WORTH_NAMING, _WORTH_ADVICE = 0.05, 0.2  # shares of the peak

_SMALLER_BATCH = "a smaller batch, with gradient accumulation"
_LOSSY = 'lossy="int8" if inexact gradients will do'
_REORDER = "reorder=True, which need not hold the logits whole"
_FREEZING = "freezing the weights in question, whose gradients do not shrink with the batch"


class _Holder(NamedTuple):
    """What holds some of the memory at the peak."""

    name: str
    remedy: str = _SMALLER_BATCH


def describe_floor(
    problem: Problem, least: State | None, is_lossy: bool, logits: LogitsPlan
) -> str:
    """Three sentences on the peak of the `least` plan, or with none, of the plain step."""
    moment = _Moment(problem, least, logits)
    parts: Counter[_Holder] = Counter()
    for block in moment.blocks:
        parts[moment.part_of(block)] += block.size
    unnamed = moment.peak - parts.total()
    for storage, part in moment.saved_storages().items():
        nbytes = min(storage.nbytes, unnamed)
        parts[part] += nbytes
        unnamed -= nbytes
    remedy = _SMALLER_BATCH if is_lossy else _LOSSY
    parts[_Holder("activations that are stored or being recomputed", remedy)] += unnamed

    largest = parts.most_common(_MOST_PARTS)
    largest[1:] = [(part, n) for part, n in largest[1:] if n >= _WORTH_NAMING * moment.peak]
    remedies: Counter[str] = Counter()
    for part, nbytes in parts.items():
        remedies[part.remedy] += nbytes
    advice = [text for text, n in remedies.most_common() if n >= _WORTH_ADVICE * moment.peak]
    held = "; ".join(f"{format_bytes(nbytes)} for {part.name}" for part, nbytes in largest)
    return (
        f"The floor is set {moment.place()}. There the step holds {held}. "
        f"To lower it, try {'; or '.join(advice or [_SMALLER_BATCH])}."
    )


class _Moment:
    """The moment at which a plan peaks, by the simulator."""

    def __init__(self, problem: Problem, state: State | None, logits: LogitsPlan):
        self._problem, arrays, timeline = problem, problem.arrays, problem.timeline
        if problem.values:
            state = keeping_all(len(problem.values)) if state is None else state
            simulate(state, 0, math.inf, tuple(arrays))  # notes in each row how high it gets
        rows = [*arrays.operators, *arrays.events]
        number = max(range(len(rows)), key=lambda n: max(rows[n]["highest"], rows[n]["base"]))
        row = rows[number]
        self.peak = int(max(row["highest"], row["base"]))
        self._operator = problem.operators[number] if number < len(arrays.operators) else None
        self._is_rebuilding = self._operator is None and bool(row["peaks_in_rebuild"])
        self._mark = int(row["mark" if self._is_rebuilding else "base_mark"])
        if self._is_rebuilding:
            self._event = timeline.starts[self._mark]
        else:
            self._event = timeline.peak_event(self._mark)
        self.blocks = timeline.blocks_at(self._event)

        self._makers = {operator.start: operator for operator in problem.operators}
        self._modules_of_nodes = {
            timeline.node_at(timeline.starts[save.loaded]): save.module
            for save in problem.saves
            if save.loaded is not None
        }
        values = {
            v for operator in problem.operators for v in (*operator.inputs, *operator.outputs)
        }
        weights = {v.storage.nbytes for v in values if v.storage.is_outside and v.needs_gradient}
        self._weight_sizes = weights - {
            v.storage.nbytes for v in values if not v.storage.is_outside
        }
        self._logits_sizes = set() if logits.reorders else _sizes_of_logits(problem, logits)

    def place(self) -> str:
        if self._operator is not None:
            return f"by {_name_of(self._operator)}"
        node = self._node_at(self._event) or "the start of the backward"
        return f"by recomputing for {node}" if self._is_rebuilding else f"by {node}"

    def _node_at(self, event: int) -> str | None:
        if (node := self._problem.timeline.node_at(event)) is None:
            return None
        module = self._modules_of_nodes.get(node)
        return f"{node.name} in {module}" if module else node.name

    def part_of(self, block: MemoryBlock) -> _Holder:
        if (maker := self._makers.get(self._problem.timeline.moment_of(block.made))) is not None:
            if any(value.storage.nbytes <= block.size for value in maker.outputs):
                return self._output_of(maker, block.size)
            return _Holder(f"the scratch memory of {_name_of(maker)}")
        if (node := self._node_at(block.made)) is None:
            return _Holder("tensors that no operator of torch made")
        if block.size in self._logits_sizes:
            return _Holder(f"the logits' gradient from {node}", _REORDER)
        if block.size in self._weight_sizes:
            return _Holder(f"a weight's gradient from {node}", _FREEZING)
        return _Holder(f"gradients and scratch memory of {node}")

    def _output_of(self, maker: OperatorRecord, nbytes: int) -> _Holder:
        if nbytes in self._logits_sizes:
            return _Holder(f"logits from {_name_of(maker)}", _REORDER)
        return _Holder(f"the output of {_name_of(maker)}")

    def saved_storages(self) -> dict[StorageRecord, _Holder]:
        """Those held for the backward alone: all that no plan can drop, and those now in use."""
        found = {}
        for save in self._problem.saves:
            value, storage, maker = save.value, save.value.storage, save.value.maker
            is_alive = save.released is None or save.released > self._mark
            is_forwards = storage.freed is None or storage.freed >= self._mark  # among the blocks
            if maker is None or is_forwards or not is_alive or save.use is Use.SHAPE:
                continue
            if storage.must_stay or not (can_repeat(value) or value.packing):
                name = f"outputs of {maker.operator} that a plan cannot recompute"
                found[storage] = _Holder(name, "tightfit.checkpoint around the layers in question")
            elif save.loaded is not None and save.loaded <= self._mark:
                found[storage] = self._output_of(maker, storage.nbytes)
        return found


def _sizes_of_logits(problem: Problem, logits: LogitsPlan) -> set[int]:
    """The bytes of each head's product, in its own dtype and in float32."""
    products = [
        record
        for site in logits.sites
        for record in problem.operators
        if record.multiplications == record.elements * site.features > 0
        and record.elements % site.width == 0
    ]
    own = {value.storage.nbytes for record in products for value in record.outputs}
    return own | {4 * record.elements for record in products}


def _name_of(record: OperatorRecord) -> str:
    return f"{record.operator} in {record.module}" if record.module else str(record.operator)
