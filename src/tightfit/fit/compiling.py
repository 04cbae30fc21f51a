"""Compiles block by block a model that was compiled whole, since one graph could evict nothing."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from tightfit.core.torch_private.compiler import compiler_of, uncompiled
from tightfit.core.torch_private.modules import CALL_OVERRIDE, own_call
from tightfit.fit.interceptors import Interceptor, Interceptors, runs_compiled_code
from tightfit.wrapping import Forward

Compiler = Callable[[Forward], Forward]  # `torch.compile`, with the user's options


class BlockCompiler:
    """The result is that of `block.compile(...)` on each block, with the user's own options."""

    def __init__(self) -> None:
        self.blocks: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # that it has compiled
        self._compiler: Compiler | None = None
        # What `torch.compile` has made of the model, each with its own forward.
        self._wrappers: weakref.WeakKeyDictionary[nn.Module, Forward] = weakref.WeakKeyDictionary()

    @property
    def has_taken_over(self) -> bool:
        return self._compiler is not None

    @property
    def wrappers(self) -> list[nn.Module]:
        return list(self._wrappers)

    def take_over(
        self, model: nn.Module, interceptors: Interceptors, wrappers: Iterable[nn.Module]
    ) -> bool:
        """Makes the `wrappers` that `torch.compile` made call the model itself, and compiles its
        blocks. Returns whether it has compiled any. The interceptors must then be installed again.
        """
        had_taken_over = self.has_taken_over
        for wrapper in wrappers:
            compiler = compiler_of(vars(wrapper).get("forward"))
            if compiler is not None:
                self._wrappers[wrapper] = vars(wrapper)["forward"]
                vars(wrapper)["forward"] = uncompiled(wrapper)
                self._compiler = compiler
        self._compiler = _own_compiler(model, interceptors) or self._compiler
        all_blocks = _blocks_of(model, interceptors)
        if self.has_taken_over and not had_taken_over and not all_blocks:
            warnings.warn(
                f"{type(model).__name__} runs eagerly under fit, which compiles a model block by "
                "block, and it has no submodules. To keep it compiled, put it in an nn.Sequential, "
                "and compile and fit that.",
                stacklevel=2,
            )
        blocks = [block for block in all_blocks if not runs_compiled_code(block)]
        if self._compiler is None or not blocks:
            return False
        interceptors.remove()
        for block in blocks:
            vars(block)[CALL_OVERRIDE] = self._compiler(own_call(block))
            self.blocks.add(block)
        return True

    def undo(self) -> None:
        """Once the interceptors have been removed."""
        for block in self.blocks:
            vars(block).pop(CALL_OVERRIDE, None)
        for wrapper, forward in self._wrappers.items():
            vars(wrapper)["forward"] = forward
        self.blocks.clear()
        self._wrappers.clear()
        self._compiler = None


def _own_compiler(model: nn.Module, interceptors: Interceptors) -> Compiler | None:
    """After `model.compile()`, or `model.forward = torch.compile(model.forward)`."""
    root = next((interceptor for interceptor in interceptors if interceptor.is_root), None)
    return compiler_of(root and root.replaced_call) or compiler_of(vars(model).get("forward"))


def _blocks_of(model: nn.Module, interceptors: Iterable[Interceptor]) -> list[Any]:
    """A model with no repeated blocks has its children for blocks."""
    return [interceptor.module() for interceptor in interceptors if interceptor.is_block] or list(
        model.children()
    )
