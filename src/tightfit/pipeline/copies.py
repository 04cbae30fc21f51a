"""Copies between devices, on CUDA streams of their own, so that they overlap with computing.

A copy has three moments: its source is ready, it is sent, and it is received. Only receiving holds
up a device's compute stream, so what is queued before that runs beside the copy.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightfit.core.identity import Identity
from tightfit.core.nested import substitute, tensors_in
from tightfit.core.nodes import attach
from tightfit.core.torch_private.backward import backward_number


def is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device == device


def resolve_device(name: torch.device | str | int) -> torch.device:
    """The device as its tensors report it: "cuda" gets an index, and "cpu:0" loses its own."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot use the device {name!r}: {reason}") from None


@functools.cache
def _copy_stream(device: torch.device, peer: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Parcel(NamedTuple):
    """A tensor, and on CUDA the event after which its values may be read."""

    tensor: Tensor
    ready: torch.cuda.Event | None

    @classmethod
    def of(cls, tensor: Tensor) -> Parcel:
        return cls(tensor, _record(tensor))

    def send(self, target: torch.device) -> Parcel:
        source = self.tensor.device
        with ExitStack() as streams:
            for device, peer in (source, target), (target, source):
                if device.type == "cuda":
                    streams.enter_context(torch.cuda.stream(_copy_stream(device, peer)))
            # The host cannot wait for an event before it reads the copy, or reuses the source.
            has_events = source.type == target.type == "cuda"
            copy = self.receive().to(target, non_blocking=has_events, copy=True)
            return Parcel.of(Identity(self.tensor).give_to(copy))

    def receive(self) -> Tensor:
        """The tensor, safe to use on the current stream of its device."""
        return _wait(self.tensor, self.ready)


def _record(tensor: Tensor) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None


def _wait(tensor: Tensor, event: torch.cuda.Event | None) -> Tensor:
    if event is not None:
        stream = torch.cuda.current_stream(tensor.device)
        stream.wait_event(event)
        tensor.record_stream(stream)  # or its own stream might reuse the memory too soon
    return tensor


class _Copy:
    """The two nodes of one tensor's copy. They hold this object, so it holds no tensor."""

    def __init__(self, tensor: Tensor):
        self._source, self._ready = tensor.device, _record(tensor)
        self._gradient_ready: dict[int, torch.cuda.Event | None] = {}  # for each running backward

    def depart(self, tensor: Tensor) -> Tensor:
        return attach([tensor], [tensor], self._receive_gradient)[0]

    def arrive(self, tensor: Tensor, target: torch.device) -> Tensor:
        with torch.no_grad():
            copy = Parcel(tensor, self._ready).send(target).receive()
        return attach([tensor], [copy], self._send_gradient)[0]

    def _send_gradient(self, gradient: Tensor | None) -> list[Tensor]:
        if gradient is None:
            return []
        parcel = Parcel.of(gradient).send(self._source)
        self._gradient_ready[backward_number()] = parcel.ready
        return [parcel.tensor]

    def _receive_gradient(self, gradient: Tensor | None) -> list[Tensor]:
        ready = self._gradient_ready.pop(backward_number(), None)
        return [] if gradient is None else [_wait(gradient, ready)]


class Crossing:
    """Takes one micro-batch to the next stage's device, and its gradients back.

    The node of arrival sends the gradients, and the node of departure waits for them. Nodes between
    the two run beside that copy, and so may pass the gradients on but not read them.
    """

    def __init__(self, target: torch.device):
        self._target = target
        self._copies: list[_Copy] = []

    def depart(self, value: Any) -> Any:
        tensors = self._elsewhere(value)
        self._copies = list(map(_Copy, tensors))
        return substitute(value, tensors, map(_Copy.depart, self._copies, tensors))

    def arrive(self, value: Any) -> Any:
        tensors = self._elsewhere(value)
        pairs = zip(self._copies, tensors, strict=True)
        return substitute(value, tensors, [copy.arrive(x, self._target) for copy, x in pairs])

    def _elsewhere(self, value: Any) -> list[Tensor]:
        return [tensor for tensor in tensors_in(value) if not is_on(tensor, self._target)]
