"""What differs on an accelerator, whose work is queued: telling the time, and graph capture."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from typing import Any

import torch


@functools.cache
def accelerator_type() -> str | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return None if accelerator is None else accelerator.type


def accelerator_in_use() -> Any:
    """The accelerator's module, such as `torch.cuda`, once the process has started to use it."""
    if (kind := accelerator_type()) is None:
        return None
    module = torch.get_device_module(kind)
    return module if not hasattr(module, "is_initialized") or module.is_initialized() else None


def clock(devices: Iterable[torch.device]) -> float:
    """The time in seconds, once these devices have finished all the work that is queued on them."""
    for device in devices:
        if device.type == accelerator_type():
            torch.accelerator.synchronize(device)
    return time.perf_counter()


def is_capturing_a_graph() -> bool:
    is_capturing = getattr(accelerator_in_use(), "is_current_stream_capturing", None)
    return is_capturing is not None and bool(is_capturing())


def refuse_graph_capture(what: str, reason: str) -> None:
    """A captured graph repeats the kernels, and nothing of what the host did between them."""
    if is_capturing_a_graph():
        raise RuntimeError(
            f"{what} cannot be captured in a CUDA graph, because {reason}. "
            "Run this part of the step outside the graph."
        )
