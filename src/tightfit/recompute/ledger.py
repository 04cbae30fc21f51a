"""What a first forward saved, and whether a recomputation saved the same.

This check is what turns everything that `ReplayState` cannot rewind into an error.

Values on the CPU are compared as the replay goes. Those on an accelerator are compared when the
backward has ended, so the replay must know beforehand how far to run.

Kernels also save workspaces (LSTM, CTC), whose unused bytes differ from run to run. A tensor that
may be such *scratch* is allowed to differ, if a result that was computed from it is the same.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import Node

from tightfit.core.nested import tensors_in
from tightfit.core.torch_private.graph import next_node_number, node_number
from tightfit.core.views import is_plain, is_weight, parts_of
from tightfit.recompute.escapes import Escape
from tightfit.recompute.tips import Tips
from tightfit.replay import watch
from tightfit.replay.device_checksums import ROW_BYTES, DeviceChecksums
from tightfit.replay.fingerprint import (
    WHOLE_UP_TO,
    Fingerprint,
    Form,
    differing,
    fingerprint,
    form_of,
)
from tightfit.replay.graph import numbers_behind
from tightfit.replay.readings import read_later
from tightfit.replay.state import ReplayState

# For each device, keys and their checksums. A key is an entry's position, or ~n for output n.
_Taken = list[tuple[list[int], Tensor]]
# A saved result's position, its memory, the tensor that owns that, and whether it is an operand of
# the operator that saved it.
_Result = tuple[int, weakref.ref[UntypedStorage], weakref.ref[Tensor], bool]


class Mismatch(Exception):
    def __init__(self, what: str, module: nn.Module | None, of_values: bool = False):
        self.what, self.module, self.of_values = what, module, of_values


@dataclass(slots=True)
class _Entry:
    form: Form
    module: nn.Module | None
    values: Fingerprint  # None on an accelerator
    whole: bool
    may_be_scratch: bool

    def mismatch(self) -> Mismatch:
        return Mismatch(f"{self.form} has other values", self.module, of_values=True)


def other_output() -> Mismatch:
    return Mismatch("its output has other values", None, of_values=True)


def _is_on_accelerator(tensor: Tensor) -> bool:
    return not tensor.is_cpu and bool(parts_of(tensor))


class Ledger:
    def __init__(self, check: str, output_is_used: bool):
        """`output_is_used` if a replay's output will be computed with, or differentiated."""
        self.check, self._output_is_used = check, output_is_used
        self._whole_outputs = output_is_used or check == "all"
        self._reads_all = check == "all"
        self.checks_values = check in ("sample", "all")
        self.entries: list[_Entry] = []
        self.outputs: list[Fingerprint] | None = None  # until the forward ends
        self.on_device = _DeviceLedger(reads_all=check == "all")
        self.tips = Tips()
        self.escapes: list[Escape] = []
        self._constants: list[weakref.ref[Tensor]] = []
        self._results: list[_Result] = []
        self._has_large_activation = False
        # Quiet writes so far when the last large activation was saved, or else the last tensor.
        self._writes_at_last = 0

    def add(
        self,
        tensor: Tensor,
        base: Tensor,
        history: Node | None,
        is_rewound: bool,
        state: ReplayState,
    ) -> None:
        """Autograd is saving `tensor`, which is `base` or its view. `history` is the base's."""
        form, position = form_of(tensor), len(self.entries)
        may_be_scratch = not tensor.requires_grad and not watch.is_argument(tensor)
        entry = _Entry(form, watch.running_module(), None, self._reads_all, may_be_scratch)
        self.entries.append(entry)
        if self.checks_values and not is_rewound:
            if form.is_small_on_cpu:
                entry.values = form.fingerprint(tensor, False)
            elif self._add_other(tensor, not isinstance(base, nn.Parameter), entry):
                self.tips.add(position, tensor)
                self._has_large_activation, self._writes_at_last = True, state.quiet_writes
            if history is None:  # the region may have made it even so
                self._constants.append(weakref.ref(base))
            elif (number := node_number(history)) >= state.start and (
                form.whole_at is not None or is_plain(base)
            ):
                is_an_operand = base is tensor and number != next_node_number() - 1
                memory = weakref.ref(base.untyped_storage())
                self._results.append((position, memory, weakref.ref(base), is_an_operand))
        if not self._has_large_activation:
            self._writes_at_last = state.quiet_writes

    def _add_other(self, tensor: Tensor, is_activation: bool, entry: _Entry) -> bool:
        """Returns whether it is an activation of which only a sample has been taken."""
        form = entry.form
        if not form.is_cpu and _is_on_accelerator(tensor):
            entry.may_be_scratch &= not is_weight(tensor)
            self.on_device.add(len(self.entries) - 1, tensor, entry, is_activation)
        else:
            entry.values = form.fingerprint(tensor, entry.whole)
            if entry.values is None:
                return False
            if form.nbytes > WHOLE_UP_TO:
                self._whole_outputs |= entry.may_be_scratch  # they may have to vouch for it
        return is_activation and not entry.whole and form.nbytes > WHOLE_UP_TO

    def is_current(self, writes: int) -> bool:
        """Whether no quiet write has followed the last tensors."""
        return writes == self._writes_at_last

    def close(self, output: Any, may_have_changed: bool, start: int) -> None:
        """`start` is the number of the region's first autograd node."""
        whole_tips = self._read_tips(may_have_changed)
        outputs = self.checked_outputs(output)
        self.outputs = self.fingerprints_of(outputs)
        self.on_device.close(outputs, self._whole_outputs, start, whole_tips)
        self._find_escapes(whole_tips, outputs)

    def _read_tips(self, may_have_changed: bool) -> list[int]:
        """Reading them whole catches what the samples missed. Returns their positions."""
        tips = self.tips.take()
        if may_have_changed:  # they may not be as they were saved, so the outputs stand in
            self._whole_outputs = True
            return []
        for position, tensor in tips.items():
            if (entry := self.entries[position]).values is not None:
                entry.values, entry.whole = fingerprint(tensor, whole=True), True
        return list(tips)

    def _find_escapes(self, whole_tips: list[int], outputs: list[Tensor]) -> None:
        alive = [result for result in self._results if result[1]() is not None]
        escaped: dict[UntypedStorage, Escape] = {}
        for position, memory, owner, _ in reversed(alive):
            if (storage := memory()) is not None and storage not in escaped:
                entry = self.entries[position]
                is_all_of_it = entry.form.whole_at and entry.form.nbytes == storage.nbytes()
                known = entry.values if is_all_of_it and position in whole_tips else None
                is_an_operand = any(other is owner and is_one for _, _, other, is_one in alive)
                escaped[storage] = Escape(storage, owner(), known, is_an_operand)
        for output in outputs:
            is_saved = output.grad_fn is None and any(each() is output for each in self._constants)
            if is_saved and is_plain(output) and not is_weight(output):
                storage = output.untyped_storage()
                escaped[storage] = Escape(storage, output, None, is_an_operand=True)
        self._constants, self._results = [], []
        self.escapes = list(escaped.values())

    def checked_outputs(self, output: Any) -> list[Tensor]:
        is_checked = self.checks_values and (self.entries or self._output_is_used)
        return tensors_in(output) if is_checked else []

    def fingerprints_of(self, outputs: list[Tensor]) -> list[Fingerprint]:
        return [fingerprint(t, self._whole_outputs) if t.is_cpu else None for t in outputs]


class _DeviceLedger:
    """The part of a ledger that is on accelerators.

    It holds the saved tensors until the forward ends, as a replay will, to read them all at once.
    """

    def __init__(self, reads_all: bool):
        self.taken: _Taken = []
        self.whole: set[int] = set()
        self.needs_outputs = False
        """Whether there may be scratch that only the outputs can vouch for."""
        self.reads_all = reads_all
        self._held = DeviceChecksums(reads_all)
        self._sizes: dict[int, int] = {}  # of the activations that are not scratch
        self._makers: dict[int, int] = {}  # the numbers of the nodes that made those
        self._savers: dict[int, int] = {}  # and of the nodes that saved what may be scratch

    def add(self, key: int, tensor: Tensor, entry: _Entry, is_activation: bool) -> None:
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

    def so_far(self) -> _Taken:
        """For a backward within the first forward."""
        keys = [key for key in self._held.intact() if key not in self._savers]
        return self._held.take(keys, self.whole)

    def close(
        self, outputs: list[Tensor], whole_outputs: bool, start: int, tips: list[int]
    ) -> None:
        held, self._held = self._held, DeviceChecksums(self.reads_all)
        keys = held.intact()
        for least in (ROW_BYTES, WHOLE_UP_TO):  # as a rule these find the same last activation
            self.whole.update([key for key in keys if self._sizes.get(key, 0) > least][-1:])
        self.whole.update(self._sizes.keys() & tips)
        if self._savers:
            makers = {self._makers[key] for key in self.whole.intersection(keys, self._makers)}
            vouched = numbers_behind(makers, outputs, start)
            keys = [key for key in keys if self._savers.get(key) not in vouched]
            self.needs_outputs = not self._savers.keys().isdisjoint(keys)
        for number, output in enumerate(outputs):
            if _is_on_accelerator(output):
                held.hold(~number, output)
                keys.append(~number)
                if whole_outputs or self.needs_outputs:
                    self.whole.add(~number)
        self.taken = held.take(keys, self.whole)
        self._sizes, self._makers, self._savers = {}, {}, {}


class Audit:
    """Follows one recomputation, and raises `Mismatch` where it departs from the ledger."""

    def __init__(self, ledger: Ledger):
        self._ledger = ledger
        self._values: list[Fingerprint] = []
        self._doubted: _Entry | None = None
        on_device = ledger.on_device
        self._expected = on_device.so_far() if ledger.outputs is None else on_device.taken
        self._device_keys = {key for keys, _ in self._expected for key in keys}
        self._held = DeviceChecksums(on_device.reads_all)
        self.count = 0
        self.is_settled = not ledger.entries
        """Whether all saved tensors are back and right, so that the rest need not run."""

    def add(self, tensor: Tensor) -> None:
        entries = self._ledger.entries
        self.count += 1
        if self.count > len(entries):
            raise Mismatch(f"it saved more than the first forward's {len(entries)} tensors", None)
        entry, form = entries[self.count - 1], form_of(tensor)
        if form is not entry.form and form != entry.form and self._ledger.check != "none":
            self._compare_values()  # an earlier difference is nearer to the cause
            raise Mismatch(f"it saved {form} in place of {entry.form}", entry.module)
        self._values.append(None if entry.values is None else form.fingerprint(tensor, entry.whole))
        if self._device_keys:
            self._hold(self.count - 1, tensor)
        if self.count == len(entries):
            self._compare_values()
            needs_outputs = self._doubted is not None or self._ledger.on_device.needs_outputs
            self.is_settled = not needs_outputs or self._ledger.outputs is None

    def _hold(self, key: int, tensor: Tensor) -> None:
        if key in self._device_keys and _is_on_accelerator(tensor):
            self._held.hold(key, tensor)

    def _compare_values(self) -> None:
        entries = self._ledger.entries[: len(self._values)]
        for position in differing([entry.values for entry in entries], self._values):
            self._doubted = self._doubted or entries[position]
            if not entries[position].may_be_scratch:
                raise entries[position].mismatch()

    def close(self, output: Any) -> None:
        """A difference in what may be scratch memory is forgiven if the outputs are the same."""
        entries, expected = self._ledger.entries, self._ledger.outputs or []
        if self.count < len(entries):
            self._compare_values()
            what = f"it saved {self.count} tensors, and the first forward {len(entries)}"
            raise Mismatch(what, entries[self.count].module)
        outputs = self._ledger.checked_outputs(output)
        found = self._ledger.fingerprints_of(outputs)
        if len(found) != len(expected) or differing(expected, found):
            raise other_output() if self._doubted is None else self._doubted.mismatch()
        for number, tensor in enumerate(outputs):
            self._hold(~number, tensor)

    @property
    def has_device_values(self) -> bool:
        return bool(self._held)

    def compare_later(self, outputs_count: bool, refuse: Callable[[Mismatch], Exception]) -> None:
        """Has the values on accelerators compared when the backward ends.

        Unless `outputs_count`, the outputs serve only to vouch for scratch.
        """
        held, self._held = self._held, DeviceChecksums(self._ledger.on_device.reads_all)
        taken = [*self._expected, *held.take(held.intact(), self._ledger.on_device.whole)]
        keys = [keys for keys, _ in taken]
        judge = functools.partial(
            _judge, self._ledger.entries, self._doubted, outputs_count, refuse, keys
        )
        read_later([checksums for _, checksums in taken], judge)


def _judge(
    entries: list[_Entry],
    doubted: _Entry | None,
    outputs_count: bool,
    refuse: Callable[[Mismatch], Exception],
    keys: list[list[int]],
    checksums: list[list[int]],
) -> None:
    """A key occurs once for the first forward, and again if the replay got as far."""
    first: dict[int, int] = {}
    different = sorted(
        key
        for its_keys, values in zip(keys, checksums, strict=True)
        for key, value in zip(its_keys, values, strict=True)
        if first.setdefault(key, value) != value
    )
    for entry in (entries[key] for key in different if key >= 0):
        if not entry.may_be_scratch:
            raise refuse(entry.mismatch())
        doubted = doubted or entry
    if different and different[0] < 0 and (outputs_count or doubted is not None):
        raise refuse(other_output() if doubted is None else doubted.mismatch())
