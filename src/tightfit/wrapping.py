"""Applies a technique to a module from outside, by wrapping its `forward`.

The module keeps its class, names and state. Copies and pickles carry any technique but `fit`, and
run their own weights. Hooks would not do: an interrupt skips those that clean up.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from tightfit.core.torch_private.modules import CALL_OVERRIDE

Forward = Callable[..., Any]
Wrapper = Callable[[nn.Module, Forward, tuple[Any, ...], dict[str, Any]], Any]
ModuleT = TypeVar("ModuleT", bound=nn.Module)

TECHNIQUES = ("checkpoint", "emulate", "fit")


class _WrappedForward:
    __name__ = "forward"

    def __init__(self, module: nn.Module, own: Forward | None, wrappers: dict[str, Wrapper]):
        self._module = weakref.ref(module)  # a cycle would keep a dropped model in memory
        self.own = own  # a `forward` that was set on the instance before ours
        self.wrappers = wrappers

    @property
    def __self__(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("this forward's module is gone; keep the module, not its forward")
        return module

    @property
    def __wrapped__(self) -> Forward:
        """The plain forward, under the name where `inspect.signature` looks for it."""
        module = self.__self__
        return self.own or type(module).forward.__get__(module)

    @property
    def __func__(self) -> Forward:
        """As a method's. accelerate wraps and binds this, so that a copy runs its own weights."""
        if self.own is not None:
            raise AttributeError("__func__")

        @functools.wraps(plain := type(self.__self__).forward)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_copy = module is not self._module()
            run = _WrappedForward(module, None, self._carried_wrappers()) if is_copy else self
            return run(*args, **kwargs)

        vars(forward).update(__wrapped__=self, __signature__=inspect.signature(plain))
        return forward

    @property
    def __code__(self) -> Any:
        """`torch.export` reads this."""
        return self.__wrapped__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        forward = self.own or type(module).forward.__get__(module)
        *inner, outermost = self.wrappers.values() or [_plain_call]
        for wrapper in inner:
            forward = functools.partial(_call_wrapper, wrapper, module, forward)
        return outermost(module, forward, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        carried = self._carried_wrappers()
        if carried or self.own is not None:
            return _WrappedForward, (self.__self__, self.own, carried)
        # The module has no state yet when this is loaded, so it gives its class's forward.
        return getattr, (self.__self__, "forward")

    def __deepcopy__(self, memo: dict[int, Any]) -> _WrappedForward:
        parts = self.__self__, self.own, self._carried_wrappers()
        return _WrappedForward(*copy.deepcopy(parts, memo))

    def _carried_wrappers(self) -> dict[str, Wrapper]:
        """A budget belongs to one run, and not to a copy such as an average of the weights."""
        return {name: wrapper for name, wrapper in self.wrappers.items() if name != "fit"}


def _plain_call(_: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _call_wrapper(
    wrapper: Wrapper, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    return wrapper(module, forward, args, kwargs)


def wrap_forward(module: nn.Module, technique: str, wrapper: Wrapper) -> None:
    """Routes `module.forward` through `wrapper`, in place of any earlier one of this technique."""
    current = vars(module).get("forward")
    if isinstance(current, _WrappedForward):
        own, wrappers = current.own, current.wrappers
        _clean_up(module, wrappers.get(technique))
    else:
        own, wrappers = current, {}
    vars(module)["forward"] = _WrappedForward(module, own, {**wrappers, technique: wrapper})


def wrapper_of(module: nn.Module, technique: str) -> Wrapper | None:
    current = vars(module).get("forward")
    return current.wrappers.get(technique) if isinstance(current, _WrappedForward) else None


def _clean_up(module: nn.Module, wrapper: Wrapper | None) -> None:
    """A wrapper that added something to its module has a method that takes it away."""
    if hasattr(wrapper, "remove_from"):
        wrapper.remove_from(module)  # type: ignore[union-attr]


def undo(model: ModuleT, technique: str | None = None) -> ModuleT:
    """Removes what `fit`, `checkpoint_modules` and `emulate` applied in place. Returns `model`.

    Args:
        model: Any module. Its parts are searched too.
        technique: "fit", "checkpoint" or "emulate", to remove that one alone.

    Example:
        >>> import torch, tightfit
        >>> model, x = tightfit.emulate(torch.nn.Linear(8, 8), "bf8"), torch.randn(4, 8)
        >>> torch.equal(tightfit.undo(model)(x), torch.nn.functional.linear(x, *model.parameters()))
        True
    """
    if technique is not None and technique not in TECHNIQUES:
        raise ValueError(f"unknown technique {technique!r}; use one of {', '.join(TECHNIQUES)}")
    for module in model.modules():
        if technique in (None, "fit"):  # a trainer may have replaced the `forward`
            _clean_up(module, vars(module).get(CALL_OVERRIDE))
        outermost = current = vars(module).get("forward")
        while current is not None:  # another library may have wrapped ours, as accelerate does
            if isinstance(current, _WrappedForward):
                for removed in TECHNIQUES if technique is None else [technique]:
                    _clean_up(module, current.wrappers.pop(removed, None))
            current = getattr(current, "__wrapped__", None)
        if isinstance(outermost, _WrappedForward) and not outermost.wrappers:
            del vars(module)["forward"]
            if outermost.own is not None:
                vars(module)["forward"] = outermost.own
    return model
