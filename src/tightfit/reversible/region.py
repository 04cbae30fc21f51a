"""A reversible region stores no hidden state, because it can rebuild its inputs from its outputs.

The first forward builds the plain step's graph, with empty slots for saved tensors. So gradients
are summed in the plain order, and reach each parameter as soon as they are complete. (An autograd
Function would sum those of shared tensors in another order.) When the backward asks for a slot,
the region takes its outputs from the joint after it, fills its slots, and leaves its inputs at the
joint before it.

References lead only towards the outputs, so only the graph's slots keep regions and joints alive.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.backward import after_this_backward, backward_keeps_graph
from tightfit.core.views import is_plain
from tightfit.formats.layout import is_dense, with_strides
from tightfit.recompute.options import CheckpointError, CheckpointOptions
from tightfit.recompute.region import Region
from tightfit.storage.saved import Kept, Stored
from tightfit.wrapping import wrapper_of

Hidden = Sequence[Tensor]


@functools.lru_cache(maxsize=16)
def for_reversal(options: CheckpointOptions, may_drift: bool) -> CheckpointOptions:
    """Reversal uses a replay's output, so the replay runs to its end. Drift rules out checksums."""
    check = "shapes" if may_drift and options.check != "none" else options.check
    return dataclasses.replace(options, early_stop=False, check=check)


class Joint:
    """The hidden states between two regions: either stored, or rebuilt by undoing the next."""

    def __init__(self, hidden: Hidden):
        self.stored: list[Stored] | None = list(map(Kept, hidden))
        self.is_rebuilt = False
        self.next: ReversibleRegion | None = None
        self._strides = [s.stride() if is_plain(s) and is_dense(s) else None for s in hidden]

    def laid_out(self, hidden: Hidden) -> list[Tensor]:
        """Restores the first forward's strides, which decide a kernel's order of summation."""
        return [
            x if strides is None else with_strides(x, strides)
            for x, strides in zip(hidden, self._strides, strict=True)
        ]

    def leave(self, hidden: Hidden) -> None:
        """Holds rebuilt hidden states until the region before takes them, or the backward ends."""
        self.stored, self.is_rebuilt = list(map(Kept, self.laid_out(hidden))), True
        after_this_backward(functools.partial(_forget, weakref.ref(self)))


def _forget(reference: weakref.ref[Joint]) -> None:
    if (joint := reference()) is not None:
        joint.stored = None


class ReversibleRegion(Region):
    keeps_a_tail = False
    after: Joint
    before: weakref.ref[Joint] | None = None
    is_reversed = False  # or else it is an ordinary checkpoint
    exact = False  # whether `undo` gives the inputs back bit for bit
    magnitude: Tensor | None = None  # the largest in its sum, until a `RangeCheck` takes it
    _given: Hidden = ()  # these two are held from the first forward until `settle`
    _at_start: Hidden = ()
    _sources: Sequence[Stored | int] = ()  # each input: stored, or its place among hidden states

    def undo(self, outputs: list[Tensor], fill_slots: bool) -> list[Tensor]:
        """Rebuilds the hidden states that went in from those that came out."""
        raise NotImplementedError

    def redo(self, inputs: list[Tensor]) -> list[Tensor]:
        """Computes the hidden states that came out again, from those that went in."""
        raise NotImplementedError

    def fill_slots(self, outputs: list[Tensor]) -> None:
        """Replaces `undo` where no earlier region needs this one's inputs."""
        self.undo(outputs, fill_slots=True)

    @property
    def can_replay(self) -> bool:
        if not self._state.can_be_rewound:
            return False
        return self.options.preserve_rng_state or not self._state.random.advanced(
            by_this_thread=True
        )

    def rounds(self, hidden: Hidden) -> bool:
        """Whether it computes in fewer than 32 bits, where the least drift may flip a rounding."""
        dtypes = {entry.form.dtype for entry in self._ledger.entries} | {x.dtype for x in hidden}
        is_narrow = any(dtype.itemsize < 4 for dtype in dtypes - {torch.bool})
        is_emulated = any(wrapper_of(module, "emulate") for module in self._state.modules())
        return is_narrow or is_emulated or self._state.settings.has_modes

    def _store_inputs(self, at_start: list[Tensor], given: list[Tensor], output: Any) -> None:
        self._given, self._at_start = given, at_start

    def at_start(self, tensors: Hidden) -> list[Tensor]:
        """Inputs as they were before the region changed any in place."""
        earlier = dict(zip(map(id, self._given), self._at_start, strict=True))
        return [earlier.get(id(tensor), tensor) for tensor in tensors]

    def settle(self, rebuilt: dict[int, int] | None) -> None:
        """Stores the inputs that will not be rebuilt.

        `rebuilt` maps the `id` of each other input to its place among the hidden states. With
        None, the region is an ordinary checkpoint.
        """
        self.is_reversed = rebuilt is not None
        if rebuilt is not None or self.saved_anything:
            self._sources = [
                rebuilt[id(given)] if rebuilt and id(given) in rebuilt else self._store(at_start)
                for given, at_start in zip(self._given, self._at_start, strict=True)
            ]
        self._given, self._at_start = [], []

    def store(self, tensors: Hidden) -> list[Stored]:
        return list(map(self._store, tensors))

    def inputs_with(self, hidden: Hidden) -> list[Tensor]:
        return [hidden[s] if isinstance(s, int) else s.load() for s in self._sources]

    def load_inputs(self) -> list[Tensor]:
        return self.inputs_with([]) if self._running_inputs is None else super().load_inputs()

    def recompute(self) -> None:
        if not self.is_reversed:
            super().recompute()
            return
        path = [self]
        # `stored` is read once, since a backward in another thread may take it at any time.
        while (stored := (joint := path[-1].after).stored) is None:
            if joint.next is None:
                raise CheckpointError(
                    f"The outputs from which {self.name} is rebuilt were freed by an earlier "
                    "backward. Pass retain_graph=True to that one."
                )
            path.append(joint.next)
        hidden = [each.load() for each in stored]
        if backward_keeps_graph():
            joint.stored = None if joint.is_rebuilt else joint.stored
        elif not any(region.saved_anything for region in path[1:]):  # else those may need it
            joint.stored = joint.next = None

        for region in path[:0:-1]:
            hidden = region.undo(region.after.laid_out(hidden), fill_slots=False)
        hidden = self.after.laid_out(hidden)
        if self.before is None or (before := self.before()) is None:
            self.fill_slots(hidden)
        else:
            before.leave(self.undo(hidden, fill_slots=True))
