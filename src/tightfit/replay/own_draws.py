"""Tells whether this thread draws from Python's or NumPy's global generator.

Their states cannot show it, because other threads, such as a data loader's, draw from them too.
So a profile function listens to this thread's calls. It sees Python's generator being called. It
cannot see calls into NumPy's, which is compiled, so it looks at what each function refers to.
"""

from __future__ import annotations

import functools
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from tightfit.core.objects import Walk
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.compiler import left_uncompiled

GLOBAL_GENERATORS = (random, np.random)
_MODULE_OF = {id(random.random.__self__): random, id(np.random.rand.__self__): np.random}  # type: ignore[attr-defined]
_THREAD_STARTERS = ("start_new_thread", "start_joinable_thread")
# A look copies a frame's variables. In contextlib that would keep an interrupted context open.
_NEVER_DRAW = (
    *("torch.", "numba.", "contextlib"),
    *("tightfit.core.", "tightfit.replay.", "tightfit.recompute."),
)
_LOOKS = 32  # at each function. Looking at every call would slow a compiler down fifty times


class Listening(Restoring):
    """Calls `before_draw` once for each of `generators`, before this thread first draws from it.

    If a profiler is running, nothing can be heard, and every generator is announced at once.
    """

    def __init__(self, generators: Collection[Any], before_draw: Callable[[Any], object]):
        self.not_yet_used, self._before_draw = set(generators), before_draw
        self.started_a_thread = False
        self._looks_left: dict[int, int] = {}  # by the id of a function's code

    def start(self) -> None:
        if sys.getprofile() is not None:
            for generator in list(self.not_yet_used):
                self.announce(generator)
        elif self.not_yet_used:
            self.defer(sys.setprofile, None)
            sys.setprofile(self._hear)

    @left_uncompiled
    def _hear(self, frame: types.FrameType, event: str, callee: Any) -> None:
        if event == "c_call":
            self.started_a_thread |= callee.__name__ in _THREAD_STARTERS
            if id(callee.__self__) not in _MODULE_OF or _is_our_own_reading(frame):
                return
            used = {_generator_behind(callee)}
        elif event == "call" and (left := self._looks_left.get(id(frame.f_code), _LOOKS)):
            never_draws = frame.f_globals.get("__name__", "").startswith(_NEVER_DRAW)
            never_draws |= frame.f_code.co_name in ("<module>", "getstate")  # an import, or a read
            self._looks_left[id(frame.f_code)] = 0 if never_draws else left - 1
            used = set() if never_draws else set(_generators_named_by(frame))
        else:
            return
        for generator in used:
            self.announce(generator)
        if not self.not_yet_used:
            sys.setprofile(None)

    def announce(self, generator: Any) -> None:
        if generator in self.not_yet_used:
            self.not_yet_used.remove(generator)
            self._before_draw(generator)


def _is_our_own_reading(frame: types.FrameType) -> bool:
    """Each region and trial reads the states, and that is no use of a generator."""
    caller = frame.f_back if frame.f_code.co_name == "getstate" else None
    return caller is not None and caller.f_globals.get("__name__") == "tightfit.replay.generators"


def _generator_behind(value: Any) -> Any:
    """The module whose global generator `value` is, or is a method of."""
    while type(value) is functools.partial:
        value = value.func
    if type(value) in (types.MethodType, types.BuiltinMethodType):
        value = value.__self__
    return np.random if value is np.random else _MODULE_OF.get(id(value))


def _generators_named_by(frame: types.FrameType) -> Iterator[Any]:
    """Looks at a function's variables, at the attributes of them that it names, and into lists."""
    names = frame.f_code.co_names
    if "numpy.random" in names or ("numpy" in names and "random" in names):  # a local import
        yield np.random
    values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    for _, value in Walk(names, most_items=64).from_values(values):
        yield np.random if value is np and "random" in names else _generator_behind(value)


def is_global(generator: Any) -> bool:
    """Whether it is the object behind the functions of `random` or of `numpy.random`."""
    return id(generator) in _MODULE_OF
