"""The settings under which a forward ran: autocast, function modes, and the choice of kernels."""

from __future__ import annotations

import functools
from contextlib import ExitStack

import torch

from tightfit.core.devices import accelerator_type
from tightfit.core.restoring import Restoring, Undos
from tightfit.core.torch_private.modes import (
    consulting_subclasses,
    is_default_device_mode,
    subclasses_are_consulted,
)
from tightfit.replay import watch
from tightfit.replay.kernel_settings import current_settings, switch_to

_Autocast = tuple[str, torch.dtype, bool]  # a type of device, and whether it is on there


def _autocast_settings() -> list[_Autocast]:
    devices = filter(None, ("cpu", accelerator_type()))
    return [(d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in devices]


class Settings:
    """Those that hold when this is made."""

    def __init__(self) -> None:
        self.modes = watch.unwatched_modes()
        self._autocast = _autocast_settings()
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._kernels = current_settings()
        self._consults_subclasses = subclasses_are_consulted()

    @property
    def has_modes(self) -> bool:
        """Whether there is a function mode that may call functions of its own."""
        return not all(map(is_default_device_mode, self.modes))

    def switch_kernels(self, undos: Undos) -> None:
        """These switches are the whole process's."""
        if (present := current_settings()) != self._kernels:
            undos.append(functools.partial(switch_to, present))
            switch_to(self._kernels)

    def enter(self, until: Restoring) -> None:
        """Enters the settings that belong to a thread, but for the `modes`."""
        contexts = [
            torch.autocast(device, dtype, enabled, self._autocast_cache)
            for device, dtype, enabled in self._autocast
            if enabled or torch.is_autocast_enabled(device)
        ]
        has_other_subclasses = subclasses_are_consulted() != self._consults_subclasses
        if contexts or has_other_subclasses:
            stack = ExitStack()
            until.defer(stack.close)
            if has_other_subclasses:
                stack.enter_context(consulting_subclasses(self._consults_subclasses))
            for context in contexts:
                stack.enter_context(context)
