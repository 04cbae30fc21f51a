"""Autograd's engine: which backward is running, and hearing when one starts or ends."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch.autograd.graph import Node

from tightfit.core.frames import with_room_for_frames
from tightfit.core.restoring import Restoring, interruptible
from tightfit.core.torch_private.binding import bind
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.profiler import profiler_is_running

_C: Any = torch._C
_T = TypeVar("_T")
backward_keeps_graph: Callable[[], bool] = bind("_C._autograd._get_current_graph_task_keep_graph")
running_node: Callable[[], Node | None] = bind("_C._current_autograd_node")
backward_number: Callable[[], int] = bind("_C._current_graph_task_id")
"""Tells the running backward from every other. It is -1 if none is running."""


def will_accumulate(accumulator: Node) -> bool:
    """Whether the running backward adds to the `.grad` of this node's leaf."""
    try:
        return bool(_C._will_engine_execute_node(accumulator))
    except RuntimeError:  # it is `autograd.grad`
        return False


def after_this_backward(callback: Callable[[], object]) -> None:
    """Runs `callback` when the running backward ends, or now if none is running."""
    if backward_number() == -1:
        callback()
    else:
        # On a device's thread, the profiler loses what is freed outside any range.
        queued = functools.partial(_in_a_range, callback) if profiler_is_running() else callback
        torch.autograd.Variable._execution_engine.queue_callback(queued)  # type: ignore[arg-type]


def _in_a_range(callback: Callable[[], object]) -> None:
    with torch.profiler.record_function("tightfit.after_backward"):
        callback()


class BackwardLocal(Generic[_T]):
    """A value of this thread's, which a backward takes along to the threads of the devices."""

    def __init__(self, name: str, default: _T):
        self._key, self._default = f"tightfit.{name}", default

    def get(self) -> _T:
        return _C._get_obj_in_tls(self._key)[0] if _C._is_key_in_tls(self._key) else self._default

    def _stash(self, value: _T) -> None:
        box = [value]
        references = sys.getrefcount(box)
        _C._stash_obj_in_tls(self._key, box)
        if sys.getrefcount(box) == references:  # torch 2.11 releases a reference that it never took
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))

    @contextmanager
    def set(self, value: _T) -> Iterator[None]:
        with Restoring() as restoring:
            restoring.defer(self._stash, self.get())
            self._stash(value)
            yield


class Backward(NamedTuple):
    roots: Sequence[object]
    creates_a_graph: bool
    returns_gradients_of: Sequence[object]  # empty unless it is `torch.autograd.grad`


class BackwardListener(Protocol):
    def around_backward(self, backward: Backward) -> AbstractContextManager[object]: ...


_listeners: weakref.WeakSet[BackwardListener] = weakref.WeakSet()


def listen_to_backwards(listener: BackwardListener) -> None:
    """For as long as it lives, its context is open around each outermost `backward` or `grad`."""
    wrap_the_engine()
    _listeners.add(listener)


def stop_listening_to_backwards(listener: BackwardListener) -> None:
    _listeners.discard(listener)


@functools.cache
def wrap_the_engine() -> None:
    """From now on each backward tells the listeners, and has room for its frames.

    A node's hook would come too late for the loss's own backward, and would see no error.
    """
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    @left_uncompiled
    @with_room_for_frames
    def run_backward(
        roots: Any, gradients: Any, keeps: bool, creates: bool, inputs: Any, *rest: Any, **kw: Any
    ) -> Any:
        with ExitStack() as contexts:
            if _listeners and running_node() is None:
                backward = Backward(roots, creates, () if kw.get("accumulate_grad") else inputs)
                for listener in list(_listeners):
                    contexts.enter_context(listener.around_backward(backward))
            return run(roots, gradients, keeps, creates, inputs, *rest, **kw)

    autograd._engine_run_backward = interruptible(run_backward)
