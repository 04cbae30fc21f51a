"""Tells which containers other threads are working on. Rewinding one would lose their changes."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Collection

from tightfit.core.object_kinds import is_a_library
from tightfit.core.objects import Walk

# A thread that is within one of these runs a step too, and takes turns with this one.
_STEPPING = ("tightfit.recompute.", "torch.autograd")


def has_other_threads() -> bool:
    return threading.active_count() > 1


def held_by_other_threads(besides: Collection[int]) -> set[int]:
    """The ids of what the running functions of other threads name, directly or by attributes.

    The main thread does not count: it holds everything, and waits while another runs the step.
    """
    ignored = {*besides, threading.get_ident(), threading.main_thread().ident}
    held: set[int] = set()
    innermost_frames = sys._current_frames()
    for thread in ignored:  # a frame that holds itself would keep its callers' tensors alive
        innermost_frames.pop(thread or 0, None)
    for innermost in innermost_frames.values():
        frames = [frame for frame, _ in traceback.walk_stack(innermost)]
        homes = [str(frame.f_globals.get("__name__")) for frame in frames]
        if any(home.startswith(_STEPPING) for home in homes):
            continue
        for frame, home in zip(frames, homes, strict=True):
            if not is_a_library(home):
                names = frame.f_code.co_names
                values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
                walk = Walk(names, most_items=0)
                held.update(id(value) for _, value in walk.from_values(values))
    return held
