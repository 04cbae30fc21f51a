"""Moves an accelerator's tensors to host memory and back, while the device goes on computing.

The tensors that are offloaded together, such as one region's inputs, form a *group*. All copies run
on a side stream. A group is copied out while the next region runs, and leaves the device when the
next group starts. The backward goes through the groups in reverse, so when it asks for one, the
group before starts to come back.
"""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor

from tightfit.core.torch_private.backward import after_this_backward
from tightfit.core.torch_private.graph import next_node_number
from tightfit.core.versions import Versioned, changed_in_place, describe
from tightfit.storage.pinned import Extent, PinnedPool


class Transfer:
    """Copies between a device's bytes and pinned ones, on the side stream.

    It keeps the bytes until the compute stream has waited for the copies. `record_stream` would
    instead make the allocator reserve new memory for as long as the host runs ahead.
    """

    def __init__(self, bytes_: Tensor, pinned: list[Tensor], is_upload: bool):
        self.bytes = bytes_
        self._compute = torch.accelerator.current_stream(bytes_.device)
        side = _route_of(bytes_.device).stream
        side.wait_stream(self._compute)
        parts = bytes_.split_with_sizes([memory.numel() for memory in pinned])
        with side:
            for part, memory in zip(parts, pinned, strict=True):
                target, source = (part, memory) if is_upload else (memory, part)
                target.copy_(source, non_blocking=True)
        self._done = side.record_event()
        # At exit there is nothing left to protect, and the device may be gone.
        weakref.finalize(self, self._compute.wait_event, self._done).atexit = False

    def finish(self) -> Tensor:
        if (current := torch.accelerator.current_stream(self.bytes.device)) != self._compute:
            current.wait_event(self._done)
            self.bytes.record_stream(current)
        self._compute.wait_event(self._done)
        return self.bytes

    def wait_on_the_host(self) -> None:
        self._done.synchronize()


def wait_for_transfers(device: torch.device) -> None:
    """After this, the host may read and write pinned memory itself."""
    _route_of(device).stream.synchronize()


class InPinnedMemory:
    def __init__(self, bytes_: Tensor, source: Tensor, extents: list[Extent]):
        """`bytes_` is a view of the memory of `source`."""
        self._device, self._size, self._extents = bytes_.device, bytes_.numel(), extents
        self._pinned = [extent.memory for extent in extents]
        self._transfer: Transfer | None = Transfer(bytes_, self._pinned, is_upload=False)
        self._source: Versioned | None = Versioned(source.detach())
        self._changed: str | None = None

    def leave_device(self) -> None:
        # A write by the compute stream may have overtaken the copy.
        if self._source is not None and self._source.has_changed():
            self._changed = describe(self._source.tensor)
        self._transfer = self._source = None

    def prefetch(self) -> Transfer:
        if self._transfer is None:
            bytes_ = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            self._transfer = Transfer(bytes_, self._pinned, is_upload=True)
        return self._transfer

    def load(self) -> Tensor:
        """The result fills its storage."""
        bytes_ = self.prefetch().finish()
        self.leave_device()
        if self._changed is not None:
            raise changed_in_place(self._changed)
        # What has not left the device yet is still a part of its source's storage.
        return bytes_ if bytes_.untyped_storage().nbytes() == self._size else bytes_.clone()


def pool_of(device: torch.device) -> PinnedPool:
    return _route_of(device).pool


class CopyGroup:
    """Its offloaded tensors keep it alive."""

    def __init__(self, device: torch.device, previous: weakref.ref[CopyGroup] | None):
        self._device, self._previous = device, previous
        self.node_number = next_node_number()
        self.copies: weakref.WeakSet[InPinnedMemory] = weakref.WeakSet()

    def prefetch_previous(self) -> None:
        route, previous = _route_of(self._device), _alive(self._previous)
        if previous is not None and route.coming_back is not self._previous:
            # Only one group waits on the device, should the backward skip some.
            if _alive(route.coming_back) is not self:
                _leave_device(route.coming_back)
            route.coming_back = self._previous
            for copy in previous.copies:
                copy.prefetch()
            after_this_backward(route.end_backward)


def current_group(device: torch.device) -> CopyGroup:
    """A new one, if autograd has recorded an operator since the last tensor was offloaded."""
    route = _route_of(device)
    group = _alive(route.latest)
    if group is None or group.node_number != next_node_number():
        _leave_device(route.latest)
        group = CopyGroup(device, route.latest)
        route.latest = weakref.ref(group)
    return group


def _alive(reference: weakref.ref[CopyGroup] | None) -> CopyGroup | None:
    return None if reference is None else reference()


def _leave_device(reference: weakref.ref[CopyGroup] | None) -> None:
    if (group := _alive(reference)) is not None:
        for copy in group.copies:
            copy.leave_device()


class _Route:
    """One device's way to the host."""

    def __init__(self, device: torch.device):
        self.stream, self.pool = torch.Stream(device), PinnedPool()
        self.latest: weakref.ref[CopyGroup] | None = None
        self.coming_back: weakref.ref[CopyGroup] | None = None

    def end_backward(self) -> None:
        _leave_device(self.coming_back)
        self.coming_back = None


_route_of = functools.cache(_Route)
