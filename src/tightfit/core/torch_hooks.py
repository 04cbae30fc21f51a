"""Private torch APIs through which a budget follows a loop that it does not run."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from tightfit.core.restoring import interruptible
from tightfit.core.torch_private import inside_functorch, left_uncompiled, running_node

_COMPILERS_FRAMES = "torch._dynamo.eval_frame"
CALL_OVERRIDE = "_compiled_call_impl"
"""An attribute that a module calls in place of its hooks and forward. Copies leave it behind."""


def own_call(module: nn.Module) -> Callable[..., Any]:
    """What a call of the module runs if it has no `CALL_OVERRIDE`."""
    return module._call_impl


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors are views of it."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # the Python object is none


def saved_tensor_hooks_are_allowed() -> bool:
    autograd: Any = torch._C._autograd
    return bool(autograd._saved_tensors_hooks_is_enabled()) and not inside_functorch()


class Backward(NamedTuple):
    roots: Sequence[object]
    creates_a_graph: bool
    returns_gradients_of: Sequence[object]  # empty unless it is `torch.autograd.grad`


class BackwardListener(Protocol):
    def around_backward(self, backward: Backward) -> AbstractContextManager[object]: ...


_listeners: weakref.WeakSet[BackwardListener] = weakref.WeakSet()


def listen_to_backwards(listener: BackwardListener) -> None:
    """For as long as it lives, its context is open around each outermost `backward` or `grad`."""
    _wrap_the_engine()
    _listeners.add(listener)


def stop_listening_to_backwards(listener: BackwardListener) -> None:
    _listeners.discard(listener)


@functools.cache
def _wrap_the_engine() -> None:
    """A node's hook would come too late for the loss's own backward, and would see no error."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    @left_uncompiled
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


_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *("_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)


def hooks_on(owner: object) -> Iterator[Any]:
    """Those of a module, a tensor or an optimiser."""
    for table in _HOOK_TABLES:
        yield from (getattr(owner, table, None) or {}).values()


def remove_gradient_hook(weight: torch.Tensor, hook: object) -> None:
    """One from `register_post_accumulate_grad_hook`. Its handle would have to be kept."""
    hooks = weight._post_accumulate_grad_hooks or {}
    for number in [number for number, each in hooks.items() if each is hook]:
        del hooks[number]


def after_reading_each_storage(
    replace: Callable[[torch.UntypedStorage], torch.UntypedStorage],
) -> None:
    """For `torch.load`. Its public registry is passed over when `map_location` is a function."""
    serialization: Any = torch.serialization
    choose = serialization._get_restore_location

    def restore_location(map_location: object) -> Callable[..., Any]:
        restore = choose(map_location)

        def restore_and_replace(storage: Any, location: str) -> Any:
            restored = restore(storage, location)
            # The format of torch before 1.6 fills a storage only afterwards, which works too.
            return replace(restored) if type(restored) is torch.UntypedStorage else restored

        return restore_and_replace

    serialization._get_restore_location = restore_location


def has_first_buckets(replica: nn.parallel.DistributedDataParallel) -> bool:
    """DDP replaces its buckets once, after its first backward."""
    return not replica._has_rebuilt_buckets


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
