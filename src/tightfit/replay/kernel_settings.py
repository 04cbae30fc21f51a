"""Torch's global switches that choose among kernels, whose results differ in their last bits.

These are `sdpa_kernel`, cuDNN's and oneDNN's flags, TF32, deterministic algorithms, the number of
threads, and `set_flush_denormal`.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tightfit.core.denormals import keeps_denormals
from tightfit.core.devices import accelerator_in_use
from tightfit.core.torch_private.backward import listen_to_backwards
from tightfit.core.torch_private.switches import KERNEL_SWITCHES

KernelSettings = tuple[Any, ...]

_GETTERS = [switch.get for switch in KERNEL_SWITCHES.values()]
_UNKNOWN = (None,) * (len(_GETTERS) - 2)  # all but "threads" and "denormals", which come first


def current_settings() -> KernelSettings:
    return tuple(map(operator.call, _GETTERS))


def thread_settings() -> KernelSettings:
    """Only the number of threads and their handling of denormals, which any kernel depends on."""
    return torch.get_num_threads(), keeps_denormals(), *_UNKNOWN


def switch_to(settings: KernelSettings) -> Callable[[], None] | None:
    """Returns the function that switches back, or None if nothing had to change."""
    before = current_settings()
    if before == settings:
        return None
    _apply(settings)
    return functools.partial(_apply, before)


def switch_off_tf32() -> Callable[[], None] | None:
    """As `switch_to` does."""
    settings = dict(zip(KERNEL_SWITCHES, current_settings(), strict=True))
    if settings["cuda conv"] == "tf32":
        settings |= {"cudnn_allow_tf32": False, "cuda conv": "ieee", "cuda rnn": "ieee"}
    if settings["cuda matmul"] == "tf32":
        settings |= {"cuda matmul": "ieee", "mkldnn matmul": "ieee"}
        settings["float32_matmul_precision"] = "highest"
    return switch_to(tuple(settings.values()))


def _apply(settings: KernelSettings) -> None:
    for switch, value in zip(KERNEL_SWITCHES.values(), settings, strict=True):
        if value is not None and switch.get() != value:  # an earlier switch may have set it too
            switch.set(value)


class _OnThisThread(threading.local):
    """Switches autograd's threads off for the length of each backward, while it has users."""

    def __init__(self) -> None:
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.while_benchmarking = False

    def around_backward(self, backward: object) -> AbstractContextManager[object]:
        # No `Restoring`: one that an interrupt left open here would later close another step's.
        if self.users or (self.while_benchmarking and torch.backends.cudnn.benchmark):
            return torch.autograd.set_multithreading_enabled(False)
        return nullcontext()


_on_this_thread = _OnThisThread()


def share_cudnns_choices_with_the_backward(user: object = None) -> None:
    """With `cudnn.benchmark`, has this thread run its own backwards while `user` is alive.

    Each thread times cuDNN's kernels for itself and keeps its own winners. On autograd's thread a
    replay could therefore take another kernel than the forward, and get other bits. With no `user`,
    it holds for every later backward under that flag.
    """
    if accelerator_in_use() is not None and torch.backends.cudnn.benchmark:
        if user is None:
            listen_to_backwards(_on_this_thread)
            _on_this_thread.while_benchmarking = True
        else:
            keep_backwards_on_this_thread(user)


def keep_backwards_on_this_thread(user: object) -> None:
    """While `user` is alive, autograd's threads are off during each backward that starts here."""
    listen_to_backwards(_on_this_thread)
    _on_this_thread.users.add(user)
