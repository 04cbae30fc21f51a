"""Hears each call of a fitted model or of any of its parts, whatever their `forward` is by then.

Hooks would be copied and pickled with the model, and would turn some of torch's fast kernels off.
So each module gets an `Interceptor`, where `Module.compile` would put its compiled call.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tightfit.core.torch_private.compiler import compiled_attribute, compiler_of
from tightfit.core.torch_private.modules import CALL_OVERRIDE, own_call
from tightfit.fit.sharding import is_fsdp_unit
from tightfit.wrapping import Forward

_LISTS = nn.Sequential, nn.ModuleList, nn.ModuleDict


class CallListener(Protocol):
    def __call__(
        self, model: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """For the root's `forward`, while the compiler traces it."""

    def intercept(
        self, interceptor: Interceptor, function: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """For each eager call of a module."""

    def remove_from(self, module: nn.Module) -> None: ...


class Interceptor:
    """Hands one module's calls to the listener.

    A *block* is one of the model's repeated parts, such as a transformer's layer, or a compiled
    part. Blocks are what `fit` checkpoints or compiles.
    """

    __slots__ = (
        "__weakref__",
        "is_block",
        "is_compiled",
        "is_fsdp_unit",
        "listener",
        "may_call_a_head",
        "module",
        "name",
        "replaced_call",
    )

    def __init__(self, module: nn.Module, name: str, listener: CallListener):
        self.module, self.name, self.listener = weakref.ref(module), name, listener
        # What `Module.compile` had put in its place, if anything.
        self.replaced_call: Forward | None = vars(module).get(CALL_OVERRIDE)
        self.is_compiled = compiled_attribute(module) is not None  # in any way, when it was made
        self.is_block, self.is_fsdp_unit = False, is_fsdp_unit(module)
        self.may_call_a_head = True  # until the model's heads have been looked for

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiled = self.replaced_call if self.is_compiled else None
        function = compiled or own_call(self.module())  # type: ignore[arg-type]
        if not torch.compiler.is_compiling():
            return self.listener.intercept(self, function, args, kwargs)
        if self.is_root:  # a trainer may have replaced the `forward` that would leave the graph
            return self.listener(self.module(), function, args, kwargs)  # type: ignore[arg-type]
        return function(*args, **kwargs)

    @property
    def is_root(self) -> bool:
        return "." not in self.name

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        """For a class that copies all its attributes. A copy has no budget."""
        return type(None), ()

    def remove_from(self, module: nn.Module) -> None:
        """For `undo`."""
        self.listener.remove_from(module)

    def leave(self) -> None:
        module = self.module()
        if module is not None and vars(module).get(CALL_OVERRIDE) is self:
            del vars(module)[CALL_OVERRIDE]
            if self.replaced_call is not None:
                vars(module)[CALL_OVERRIDE] = self.replaced_call


def _interceptor_of(module: nn.Module) -> Interceptor | None:
    found = vars(module).get(CALL_OVERRIDE)
    return found if isinstance(found, Interceptor) else None


def runs_compiled_code(module: nn.Module) -> bool:
    """Also if it was compiled after its interceptor was made, or has none."""
    if (interceptor := _interceptor_of(module)) is None:
        return compiled_attribute(module) is not None
    return interceptor.is_compiled or (not interceptor.is_root and _compiles_forward(module))


def listener_of(module: nn.Module) -> CallListener | None:
    interceptor = _interceptor_of(module)
    return None if interceptor is None else interceptor.listener


class Interceptors:
    """Those of one model. Only their modules hold them, so that the model can be freed."""

    def __init__(self) -> None:
        self._interceptors: list[weakref.ref[Interceptor]] = []
        self.is_stale = True  # the model may have gained a module
        _watch_registrations()

    def __iter__(self) -> Iterator[Interceptor]:
        return filter(None, (reference() for reference in self._interceptors))

    def are_in_place(self) -> bool:
        """`block.compile()` replaces an interceptor, and `torch.compile` may wrap a forward."""
        if self.is_stale:
            return False
        for reference in self._interceptors:  # generating asks this for each token
            if (interceptor := reference()) is None or (module := interceptor.module()) is None:
                return False
            attributes: dict[str, object] = vars(module)
            if attributes.get(CALL_OVERRIDE) is not interceptor:
                return False
            is_replaced = "forward" in attributes and _compiles_forward(module)
            if is_replaced and not (interceptor.is_compiled or interceptor.is_root):
                return False
        return True

    def block_of(self) -> dict[str, str]:
        """By the name of each module in a block that may be checkpointed: that block's."""
        found: dict[str, str] = {}
        for part in self:  # a parent comes before its children
            # A region around one of FSDP's units would run its hooks again.
            if part.is_block and not part.is_fsdp_unit:
                found[part.name] = part.name
            elif (parent := part.name.rpartition(".")[0]) in found:
                found[part.name] = found[parent]
        return found

    def install(self, model: nn.Module, listener: CallListener) -> None:
        self.remove()
        self._interceptors = list(map(weakref.ref, _intercept(model, listener)))
        self.is_stale = False
        _all_interceptors.add(self)

    def remove(self) -> None:
        for interceptor in self:
            interceptor.leave()
        self._interceptors = []
        _all_interceptors.discard(self)


def _compiles_forward(module: nn.Module) -> bool:
    return hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


class _Visit(NamedTuple):
    module: nn.Module
    name: str
    is_repeated: bool = False  # it is one of several like modules in a list, and has parts
    is_in_a_block: bool = False


def _intercept(model: nn.Module, listener: CallListener) -> Iterator[Interceptor]:
    """Gives each module its interceptor, outermost first."""
    pending = [_Visit(model, type(model).__name__)]
    while pending:
        module, name, is_repeated, is_in_a_block = pending.pop()
        if _interceptor_of(module) is not None:
            continue  # a shared part, of this model or of another fitted one
        vars(module)[CALL_OVERRIDE] = interceptor = Interceptor(module, name, listener)
        if module is model and compiler_of(
            interceptor.replaced_call or vars(module).get("forward")
        ):
            interceptor.is_compiled = False  # its blocks are compiled in its place
        is_compiled_part = interceptor.is_compiled and module is not model
        interceptor.is_block = not is_in_a_block and (is_repeated or is_compiled_part)
        yield interceptor
        # The compiler would take an interceptor for code of the user's, and compile otherwise.
        if not (is_compiled_part or isinstance(module, torch.jit.ScriptModule)):
            children = _children(module, name, is_in_a_block or interceptor.is_block)
            pending += reversed(list(children))


def _children(module: nn.Module, name: str, is_in_a_block: bool) -> Iterator[_Visit]:
    kinds = Counter(map(type, module.children()))
    for child_name, child in module.named_children():
        has_twins = isinstance(module, _LISTS) and kinds[type(child)] > 1
        has_parts = next(child.children(), None) is not None
        yield _Visit(
            child,
            f"{name}.{child_name}",
            is_repeated=has_twins and has_parts,
            is_in_a_block=is_in_a_block,
        )


_all_interceptors: weakref.WeakSet[Interceptors] = weakref.WeakSet()


def data_parallel_error() -> ValueError:
    return ValueError(
        "fit cannot keep a budget under nn.DataParallel, whose copies of the model run in other "
        "threads. Start the script with torchrun and use DDP, or make one card visible"
    )


def _on_registration(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """Torch calls this whenever any module gets a child."""
    if not _all_interceptors or child is None:
        return
    if isinstance(parent, nn.DataParallel) and any(map(_interceptor_of, child.modules())):
        raise data_parallel_error()
    has_gained_a_part = _interceptor_of(parent) is not None
    # A slice of a Sequential is a new list, which a forward may make each time.
    is_wrapped = _interceptor_of(child) is not None and not isinstance(parent, _LISTS)
    if has_gained_a_part or is_wrapped:
        for interceptors in _all_interceptors:
            interceptors.is_stale = True


@functools.cache
def _watch_registrations() -> None:
    register_module_module_registration_hook(_on_registration)
