"""The part of a ledger that is on accelerators.

A launch for each saved tensor would be slow. So this holds the tensors until the forward ends, as
a replay will, and reads them all at once.
"""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor

from tightfit.core.torch_private.graph import next_node_number, node_number
from tightfit.core.views import parts_of
from tightfit.recompute.entries import LedgerEntry
from tightfit.replay.device_checksums import ROW_BYTES, DeviceChecksums
from tightfit.replay.fingerprint import WHOLE_UP_TO
from tightfit.replay.graph import numbers_behind

Taken = list[tuple[list[int], Tensor]]
"""For each device, keys and their checksums. A key is an entry's position, or an `output_key`."""


def output_key(number: int) -> int:
    """Negative, unlike any position."""
    return -1 - number


def is_on_accelerator(tensor: Tensor) -> bool:
    return not tensor.is_cpu and bool(parts_of(tensor))


class DeviceLedger:
    def __init__(self, reads_all: bool):
        self.reads_all = reads_all
        self.taken: Taken = []
        self.whole: set[int] = set()
        self.needs_outputs = False
        """Whether there may be scratch that only the outputs can vouch for."""
        self._held = DeviceChecksums(reads_all)
        self._sizes: dict[int, int] = {}  # of the activations that are not scratch
        self._makers: dict[int, int] = {}  # the numbers of the nodes that made those
        self._savers: dict[int, int] = {}  # and of the nodes that saved what may be scratch

    def add(self, key: int, tensor: Tensor, entry: LedgerEntry, is_activation: bool) -> None:
        self._held.hold(key, tensor)
        size, may_be_scratch = entry.form.nbytes, entry.may_be_scratch
        # Masks and indices often feed a side branch, which the last activation does not depend on.
        is_constant = is_activation and not (tensor.requires_grad or may_be_scratch)
        if self.reads_all or size <= (WHOLE_UP_TO if is_constant else ROW_BYTES):
            self.whole.add(key)
        if may_be_scratch:
            self._savers[key] = next_node_number() - 1
        elif is_activation:
            self._sizes[key] = size
            if tensor.grad_fn is not None:
                self._makers[key] = node_number(tensor.grad_fn)

    def so_far(self) -> Taken:
        """For a backward within the first forward."""
        keys = [key for key in self._held.intact() if key not in self._savers]
        return self._held.take(keys, self.whole)

    def can_stop_at(
        self, stop: int, tips: Collection[int], outputs: list[Tensor], start: int
    ) -> bool:
        """Whether these `tips` vouch for all scratch before position `stop`."""
        savers = {saver for key, saver in self._savers.items() if key < stop}
        return not savers or savers <= self._vouched_for_by(tips, outputs, start)

    def _vouched_for_by(self, keys: Collection[int], outputs: list[Tensor], start: int) -> set[int]:
        """The numbers of the nodes whose results flow into these tensors."""
        makers = {self._makers[key] for key in keys if key in self._makers}
        return numbers_behind(makers, outputs, start)

    def close(
        self, outputs: list[Tensor], whole_outputs: bool, start: int, tips: Collection[int]
    ) -> None:
        """`start` is the number of the region's first autograd node."""
        if not self._held and all(output.is_cpu for output in outputs):
            return
        held, self._held = self._held, DeviceChecksums(self.reads_all)
        keys = held.intact()
        for least in (ROW_BYTES, WHOLE_UP_TO):  # as a rule these find the same last activation
            larger = [key for key in keys if self._sizes.get(key, 0) > least]
            self.whole.update(larger[-1:])
        self.whole.update(self._sizes.keys() & tips)
        if self._savers:
            vouched = self._vouched_for_by(self.whole.intersection(keys), outputs, start)
            keys = [key for key in keys if self._savers.get(key) not in vouched]
            self.needs_outputs = not self._savers.keys().isdisjoint(keys)
        for number, output in enumerate(outputs):
            if is_on_accelerator(output):
                keys.append(key := output_key(number))
                held.hold(key, output)
                if whole_outputs or self.needs_outputs:
                    self.whole.add(key)
        self.taken = held.take(keys, self.whole)
        self._sizes, self._makers, self._savers = {}, {}, {}
