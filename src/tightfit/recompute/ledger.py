"""The shapes and checksums of what a first forward saved. `audit.py` holds a replay to them.

Kernels also save workspaces (LSTM, CTC), whose unused bytes differ from run to run. A tensor that
may be such *scratch* is allowed to differ, if a result that was computed from it is the same.
"""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import Node

from tightfit.core.nested import tensors_in
from tightfit.core.torch_private.graph import next_node_number, node_number
from tightfit.core.views import is_plain, is_weight
from tightfit.recompute.device_ledger import DeviceLedger, is_on_accelerator
from tightfit.recompute.entries import LedgerEntry
from tightfit.recompute.escapes import Escape, checksum_unless_freed
from tightfit.recompute.tail import MOST_STATISTICS, Tail
from tightfit.recompute.tips import Tips
from tightfit.replay import watch
from tightfit.replay.device_checksums import ROW_BYTES
from tightfit.replay.fingerprint import NEAR_ZERO, WHOLE_UP_TO, Fingerprint, fingerprint, form_of
from tightfit.replay.state import ReplayState

# A saved result's position, its memory, the tensor that owns that, and whether it is an operand of
# the operator that saved it.
_SavedResult = tuple[int, weakref.ref[UntypedStorage], weakref.ref[Tensor], bool]


class Ledger:
    def __init__(self, check: str, output_is_used: bool):
        """`output_is_used` if a replay's output will be computed with, or differentiated."""
        self.check, self._output_is_used = check, output_is_used
        self._whole_outputs = output_is_used or check == "all"
        self._reads_all = check == "all"
        self.checks_values = check in ("sample", "all")
        self.entries: list[LedgerEntry] = []
        self.is_closed = False
        self.outputs: list[Fingerprint] = []
        self.on_device = DeviceLedger(self._reads_all)
        self.escapes: list[Escape] = []
        self.tail: Tail | None = None
        # The rest is held until the forward ends.
        self._tips = Tips()
        self._whole_tips: set[int] = set()  # the positions of those that are read whole
        self._constants: list[weakref.ref[Tensor]] = []
        self._results: list[_SavedResult] = []
        self._latest_statistics: deque[tuple[int, Tensor]] = deque(maxlen=MOST_STATISTICS)
        self._has_large_activation = False
        # Unchecked writes so far when the last large activation was saved, or else the last tensor.
        self._writes_at_last = 0
        self._writes_at_last_but_one = 0

    def add_result(self, tensor: Tensor, base: Tensor, history: Node, state: ReplayState) -> None:
        """Autograd is saving `tensor`, which is `base` or its view. `history` is the base's."""
        position = len(self.entries)
        form = self._add(tensor, state, self._reads_all, is_activation=True).form
        number = node_number(history)
        if self.checks_values and number >= state.start and (form.whole_at or is_plain(base)):
            is_an_operand = base is tensor and number != next_node_number() - 1
            memory = weakref.ref(base.untyped_storage())
            self._results.append((position, memory, weakref.ref(base), is_an_operand))

    def add_leaf(self, tensor: Tensor, base: Tensor, is_written: bool, state: ReplayState) -> None:
        """The same, for a `base` with no history. The region may have made it even so."""
        if is_written and state.writes.is_copied_buffer(tensor) and not tensor.requires_grad:
            self._add(tensor, state, whole=None, is_activation=False)  # it is sure to be rewound
            return
        # What the running kernel is about to update cannot be read when the forward ends.
        whole = self._reads_all or is_written
        is_activation = type(base) is Tensor or not isinstance(base, nn.Parameter)
        entry = self._add(tensor, state, whole, is_activation)
        if is_activation and self.checks_values:
            self._constants.append(weakref.ref(base))
            if entry.may_be_scratch and watch.is_in_a_norm():
                self._add_statistic(len(self.entries) - 1, tensor)

    def _add(
        self, tensor: Tensor, state: ReplayState, whole: bool | None, is_activation: bool
    ) -> LedgerEntry:
        """Reads its values `whole`, or a sample of them. With None it reads none."""
        form, requires_grad = form_of(tensor), tensor.requires_grad
        may_be_scratch = not (requires_grad or watch.is_argument(tensor))
        entry = LedgerEntry(form, watch.running.module, may_be_scratch, bool(whole))
        self.entries.append(entry)
        if self.checks_values and whole is not None:
            if form.is_cpu or not is_on_accelerator(tensor):
                entry.values = values = form.fingerprint(tensor, whole)
                is_large = values is not None and form.nbytes > WHOLE_UP_TO
                if requires_grad and type(values) is int and values >= NEAR_ZERO:
                    self._add_near_zero(tensor)
                if may_be_scratch and is_large:
                    self._whole_outputs = True  # they may have to vouch for it
            else:
                entry.may_be_scratch &= not is_weight(tensor)
                self.on_device.add(len(self.entries) - 1, tensor, entry, is_activation)
                is_large = form.nbytes > ROW_BYTES
            if is_activation and is_large and (self._reads_all or not whole):
                self._tips.add(len(self.entries) - 1, tensor)
                self._has_large_activation = True
                self._writes_at_last_but_one = self._writes_at_last
                self._writes_at_last = state.unchecked_writes
        if not self._has_large_activation:
            self._writes_at_last = state.unchecked_writes
        return entry

    def _add_near_zero(self, tensor: Tensor) -> None:
        """A difference in what it multiplies would change its gradient, and nothing else."""
        if not watch.is_a_bias(tensor):
            self._tips.add_barrier()

    def _add_statistic(self, position: int, tensor: Tensor) -> None:
        """A norm's mean or variance. A scale of zero would hide a difference in it from outputs."""
        entry = self.entries[position]
        if entry.form.is_cpu:  # on an accelerator, each would take a launch to compare
            entry.may_be_scratch = False
        if entry.form.nbytes <= WHOLE_UP_TO:
            self._latest_statistics.append((position, tensor))

    def is_current(self, writes: int) -> bool:
        """Whether no unchecked write has followed the last tensors."""
        return writes == self._writes_at_last

    def close(self, output: Any, may_have_changed: bool, start: int, wants_a_tail: bool) -> None:
        """`start` is the number of the region's first autograd node.

        Saved tensors `may_have_changed` since they were saved, and then the outputs stand in.
        """
        outputs = self.checked_outputs(output)
        if may_have_changed:
            self._whole_outputs = True
        else:
            self._read_whole(self._tips.intact())
            self.tail = self._find_tail(outputs, start) if wants_a_tail else None
        self.outputs = self.fingerprints_of(outputs)
        self.on_device.close(outputs, self._whole_outputs, start, self._whole_tips)
        self.let_go()  # or what only the ledger holds would seem to have escaped
        self._find_escapes(outputs)
        self.is_closed = True

    def let_go(self) -> None:
        """These hold the graph, which holds the region."""
        self._tips.clear()
        self._latest_statistics.clear()

    def _read_whole(self, tips: dict[int, Tensor]) -> None:
        """That catches what the samples missed. Those on an accelerator are read later."""
        for position, tensor in tips.items():
            entry = self.entries[position]
            if entry.values is not None and not entry.whole:
                entry.values, entry.whole = fingerprint(tensor, whole=True), True
        self._whole_tips.update(tips)

    def _find_escapes(self, outputs: list[Tensor]) -> None:
        alive = [result for result in self._results if result[1]() is not None]
        escaped: dict[UntypedStorage, Escape] = {}
        for position, memory, owner, _ in reversed(alive):
            if (storage := memory()) is not None and storage not in escaped:
                entry = self.entries[position]
                is_all_of_it = entry.form.whole_at and entry.form.nbytes == storage.nbytes()
                is_known = is_all_of_it and position in self._whole_tips
                checksum = entry.values if is_known else checksum_unless_freed(storage)
                is_an_operand = any(other is owner and is_one for _, _, other, is_one in alive)
                escaped[storage] = Escape(storage, owner(), checksum, is_an_operand)
        for output in outputs:
            is_saved = output.grad_fn is None and any(each() is output for each in self._constants)
            if is_saved and is_plain(output) and not is_weight(output):
                storage = output.untyped_storage()
                checksum = checksum_unless_freed(storage)
                escaped[storage] = Escape(storage, output, checksum, is_an_operand=True)
        self._constants, self._results = [], []
        self.escapes = list(escaped.values())

    def _find_tail(self, outputs: list[Tensor], start: int) -> Tail | None:
        last, earlier_tips = len(self.entries) - 1, self._tips.intact_before_last_result()
        if earlier_tips is None or self._writes_at_last_but_one != self._writes_at_last:
            return None  # an earlier stop could miss a change
        result = self._tips.intact().get(last)
        if result is None or id(result) not in map(id, outputs) or not is_plain(result):
            return None
        tail = Tail(last, result, dict(self._latest_statistics))
        if not self.on_device.can_stop_at(tail.start, earlier_tips, outputs, start):
            return None
        self._read_whole(earlier_tips)  # they are the tips of a replay that stops at the tail
        return tail

    def checked_outputs(self, output: Any) -> list[Tensor]:
        is_checked = self.checks_values and (self.entries or self._output_is_used)
        return tensors_in(output) if is_checked else []

    def fingerprints_of(self, outputs: list[Tensor]) -> list[Fingerprint]:
        return [fingerprint(t, self._whole_outputs) if t.is_cpu else None for t in outputs]
