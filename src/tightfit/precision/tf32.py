"""Keeps a GPU from rounding an emulated product's operands a second time.

Under TF32, which is cuDNN's default, a product reads only 10 bits of each mantissa. That is
enough for a narrow format, but not for one such as nvfp4, whose scale is not a power of two.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.backward import after_this_backward
from tightfit.formats.names import parse_format
from tightfit.replay.kernel_settings import current_settings, switch_off_tf32, switch_to

_TF32_PRECISION = 11

# The switch is global, and each device's backward runs in its own thread, so holds may overlap.
_lock = threading.RLock()
_holds: weakref.WeakSet[_Hold] = weakref.WeakSet()
_undos: list[Callable[[], None]] = []


def fits_tf32(format: str) -> bool:
    return parse_format(format).precision <= _TF32_PRECISION


class _Hold:
    """Once taken, it keeps TF32 off until it is released or freed."""

    def take(self) -> None:
        with _lock:
            _holds.add(self)
            if undo := switch_off_tf32():
                _undos.append(undo)

    def release(self) -> None:
        with _lock:
            _holds.discard(self)
            while _undos and not _holds:
                _undos[-1]()
                _undos.pop()

    __del__ = release


class WithoutTF32(Restoring):
    """For one call of a layer: a context for its forward, and a start and end for its backward."""

    _backward_hold: weakref.ref[_Hold] | None = None

    def start(self) -> None:
        # Not a hold: a replay runs within a backward's hold, and must get its own setting back.
        self.defer(switch_to, current_settings())
        switch_off_tf32()

    def start_backward(self) -> None:
        hold = _Hold()
        hold.take()
        self._backward_hold = weakref.ref(hold)
        after_this_backward(hold.release)  # a backward that fails frees its callbacks, and the hold

    def end_backward(self) -> None:
        if self._backward_hold and (hold := self._backward_hold()):
            hold.release()
