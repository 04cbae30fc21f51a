"""Applies `device=`. An accelerator is tried before use, since being present does not make it work.

The installed torch may have no kernels for a card, and a back end such as MPS lacks operators.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tightfit.lab.errors import UsageError, first_line, say_once

# Operators that a plain run does not need, but some saving does. Each is tried on a few floats.
_NEEDED_BY_SAVINGS: dict[str, Callable[[Tensor], object]] = {
    "frexp": torch.frexp,
    "take": lambda x: x.take(x.long()),
    "integer sums": lambda x: (x.view(torch.int32) >> 1).sum(dtype=torch.int64),
    "float64": lambda x: x.double().sum(),
    "record_stream": lambda x: x.record_stream(torch.accelerator.current_stream(x.device)),
}


def choose_device(name: str, make_current: bool = True) -> torch.device:
    """`auto` falls back to the CPU, with a notice, unless the accelerator runs every operator."""
    device = find_device(name)
    if device.type == "cpu":
        return device
    if (error := _failure_of(lambda x: (x + 1).sum().item(), device)) is not None:
        cause = f"cannot run torch {torch.__version__} ({error})"
        if name != "auto":
            raise UsageError(f"device {name!r} {cause}; use device=cpu, or another build of torch")
        return _cpu_instead(device, cause)
    if lacks := [need for need, use in _NEEDED_BY_SAVINGS.items() if _failure_of(use, device)]:
        cause = f"lacks {', '.join(lacks)}"
        if name == "auto":
            return _cpu_instead(device, f"{cause}; device={device} uses it all the same")
        say_once(f"warning: {device} {cause}, so some choices of ckpt and precision will fail")
    if make_current and name != "auto":
        torch.accelerator.set_device_index(device.index or 0)
    return device


def find_device(name: str) -> torch.device:
    """The device that a name stands for. It is not tried, so nothing is allocated on it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type != "cpu":
        present = accelerator is not None and accelerator.type == device.type
        if not present or (device.index or 0) >= torch.accelerator.device_count():
            raise UsageError(f"device {name!r} is not available here; use device=auto")
    return device


def _failure_of(use: Callable[[Tensor], object], device: torch.device) -> str | None:
    """The first line of the error that `use` raises on the device, or None if it works."""
    try:
        use(_few_floats(device))
    except Exception as error:  # each back end has its own way to say that it cannot
        line = first_line(error)
        if "out of memory" in line:  # no reason for a fallback, which might take weeks
            raise UsageError(f"{device} is out of memory; free it, or set device=") from None
        return line
    return None


def _few_floats(device: torch.device) -> Tensor:
    return torch.arange(4, dtype=torch.float32, device=device)


def _cpu_instead(device: torch.device, cause: str) -> torch.device:
    say_once(f"device=auto: using the CPU, because {device} {cause}")
    return torch.device("cpu")
