"""Switches a function mode on and off in the middle of a forward."""

from __future__ import annotations

from torch.overrides import TorchFunctionMode

from tightfit.core.torch_private.modes import (
    function_modes,
    is_default_device_mode,
    set_function_modes,
    switch_the_only_function_mode,
)


def switch_mode(mode: TorchFunctionMode, is_on: bool) -> None:
    """It goes beneath the user's modes, so that those still see each call as it was made."""
    if switch_the_only_function_mode(mode, is_on):
        return
    modes = [each for each in function_modes() if each is not mode]
    if is_on:
        has_default_device = bool(modes) and is_default_device_mode(modes[0])
        modes.insert(1 if has_default_device else 0, mode)
    set_function_modes(modes)
