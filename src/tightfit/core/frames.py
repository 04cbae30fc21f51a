"""Keeps the frames that tightfit adds to a model's calls from making those slow.

CPython keeps frames in chunks of 16 KiB. It maps a chunk when a call finds the last one full, and
unmaps it when that call returns. If a model's innermost calls lie at such a boundary, each takes
two system calls and a page fault, which has doubled the time of a step with small kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Words. A chunk's size is a power of two, so this leaves room for some 400 frames.
_JUST_OVER_HALF_A_CHUNK = 2**13 + 64


def with_room_for_frames(function: _Function) -> _Function:
    """Gives the function so large a frame that it gets a new chunk, which its callees then share.

    That takes some 20 µs, so it is for a function that runs once in a step.
    """
    function.__code__ = function.__code__.replace(co_stacksize=_JUST_OVER_HALF_A_CHUNK)
    return function
