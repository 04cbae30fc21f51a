"""Recognising what `torch.compile` has made, and keeping it away from tightfit's own code."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])
_COMPILERS_FRAMES = "torch._dynamo.eval_frame"


def left_uncompiled(function: _Function) -> _Function:
    """When this function runs as Python, the compiler takes none of the functions that it calls.

    It may still be traced as part of its caller. `torch.compiler.disable` would prevent that too,
    but as a decorator it would import the compiler with tightfit.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also true within `torch.compile`."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)  # gone in 2.16
    return torch.compiler.is_exporting() if flag is None else flag


def only_itself_uncompiled(function: _Function) -> _Function:
    """The compiler leaves this function alone, but stays on for those that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


@only_itself_uncompiled
def inside_a_compiled_function() -> bool:
    """Also in its parts that run eagerly. Within anything `left_uncompiled`, it is false."""
    return bool(_C._dynamo.eval_frame.get_eval_frame_callback())


def anything_was_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and dynamo.counters["stats"]["unique_graphs"] > 0


def autograd_is_compiled() -> bool:
    compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(compiled_autograd, "compiled_autograd_enabled", False))


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The module within what `torch.compile` made of one. Anything else is returned as it is."""
    return getattr(function, "_orig_mod", function)


def compiled_attribute(module: nn.Module) -> str | None:
    """The name under which a module holds its compiled code, however it was compiled."""
    own = vars(module)
    if own.get("_compiled_call_impl") is not None:
        return "_compiled_call_impl"
    is_compiled = hasattr(own.get("forward"), "_torchdynamo_orig_callable")
    return (
        "forward"
        if is_compiled or (uncompiled(module) is not module and "forward" in own)
        else None
    )


def compiler_of(compiled: object) -> Callable[[Callable[..., Any]], Callable[..., Any]] | None:
    """What compiles other functions with the same options, if `torch.compile` has made this one."""
    if type(compiled) is not types.FunctionType or compiled.__code__.co_name != "compile_wrapper":
        return None
    cells = dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True))
    return cells["self"].cell_contents  # type: ignore[no-any-return]


def compiled_module_class() -> type | None:
    """That of what `torch.compile` makes of a module. None if nothing can have been compiled."""
    frames = sys.modules.get(_COMPILERS_FRAMES)
    return getattr(frames, "OptimizedModule", None)


class CompilerListener(Protocol):
    def before_compiled_code(self) -> None: ...


_compiler_listeners: weakref.WeakSet[CompilerListener] = weakref.WeakSet()


def listen_to_compiled_code(listener: CompilerListener) -> None:
    """For as long as it lives. Call it again if the compiler may have been imported since."""
    _compiler_listeners.add(listener)
    if compiled_module_class() is not None:
        _wrap_the_compilers_entry()


@functools.cache
def _wrap_the_compilers_entry() -> None:
    frames: Any = sys.modules[_COMPILERS_FRAMES]
    choose = frames._callback_from_stance

    @left_uncompiled
    def callback_from_stance(callback: object) -> object:
        if callback:  # or else the code is to run as it is
            for listener in list(_compiler_listeners):
                listener.before_compiled_code()
        return choose(callback)

    frames._callback_from_stance = callback_from_stance
