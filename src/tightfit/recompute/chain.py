"""Regions that store no input, because replaying the regions before them gives it back.

This makes segments of blocks that their parent calls one by one, and binomial checkpointing.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tightfit.core.nested import tensors_in
from tightfit.core.torch_private.tensors import version_of
from tightfit.core.views import exact_copy, storage_id
from tightfit.recompute.checkpoint import run_region
from tightfit.recompute.options import CheckpointOptions
from tightfit.recompute.region import Region
from tightfit.recompute.revolve import snapshot_offsets
from tightfit.storage.saved import Stored


class _Latest(threading.local):
    link: weakref.ref[Link] | None = None


_latest = _Latest()


class Link(Region):
    """A region in a chain. If it `continues` one, it follows the last link that this thread ran.

    With `spare=None` the chain is a segment: getting to a link fills the slots of all before it.
    Otherwise it fills none, and may leave up to `spare` more snapshots on the way.
    """

    keeps_a_tail = False

    def __init__(
        self,
        function: Callable[..., Any],
        options: CheckpointOptions,
        owner: Any,
        name: str,
        continues: bool,
        spare: int | None = None,
    ):
        super().__init__(function, options, owner, name)
        self._previous = _latest.link() if continues and _latest.link else None
        self._spare = spare
        self._outputs: list[tuple[weakref.ref[Tensor], int]] = []
        # For each input: how it is stored, or its position among the previous link's outputs.
        self._sources: list[Stored | int] = []
        self._carried: dict[int, int] = {}
        self._can_replay = False
        self._snapshot: list[Stored] | None = None  # one that a backward left here

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the link. Inputs that are the previous link's outputs are not stored."""
        outputs = [] if self._previous is None else self._previous._outputs
        self._carried = {
            id(tensor): position
            for position, (reference, version) in enumerate(outputs)
            if (tensor := reference()) is not None and version_of(tensor) == version
        }
        output = run_region(self, args, kwargs)
        _latest.link = weakref.ref(self)
        if self._can_replay:
            self._outputs = [(weakref.ref(t), version_of(t)) for t in tensors_in(output)]
        return output

    def _store_inputs(self, at_start: list[Tensor], given: list[Tensor], output: Any) -> None:
        self._can_replay = self._state.can_be_rewound
        # A block such as Flatten hands its input on, and the next may change that in place.
        handed_on = set() if self.saved_anything else set(map(storage_id, tensors_in(output)))
        for tensor, original in zip(at_start, given, strict=True):
            position = self._carried.get(id(original))
            if position is None and storage_id(tensor) in handed_on:
                tensor = exact_copy(tensor)
            self._sources.append(self._store(tensor) if position is None else position)
        if not any(isinstance(source, int) for source in self._sources):
            self._previous = None

    def _inputs_from(self, previous_outputs: list[Tensor]) -> list[Tensor]:
        return [previous_outputs[s] if isinstance(s, int) else s.load() for s in self._sources]

    def load_inputs(self) -> list[Tensor]:
        if self._running_inputs is not None:
            return super().load_inputs()
        path = [self]
        # Read once, since another thread's backward may drop it.
        while (snapshot := path[-1]._snapshot) is None and path[-1]._previous is not None:
            path.append(path[-1]._previous)
        path.reverse()

        spare = path[0]._spare
        if spare is None and self.options.reentrant:
            spare = len(path)  # such links have no slots to fill, so each gets its input instead
        offsets = [] if spare is None else snapshot_offsets(len(path), spare)
        inputs = path[0]._inputs_from([]) if snapshot is None else [s.load() for s in snapshot]
        for offset, (link, following) in enumerate(itertools.pairwise(path), start=1):
            output = link.replay(inputs, fill_slots=spare is None, whole=True)[1]
            inputs = following._inputs_from([tensor.detach() for tensor in tensors_in(output)])
            del output
            if spare is not None and offset in offsets:
                following._snapshot = [following._store(tensor) for tensor in inputs]
                following._spare = spare - 1 - offsets.index(offset)
        self._snapshot = None  # the backward has come this far, and goes on to earlier links
        return inputs
