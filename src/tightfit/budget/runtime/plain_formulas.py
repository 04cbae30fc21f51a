"""Keeps the plain bits of the few functions that torch computes otherwise under a dispatch mode.

A tape is such a mode. Under it, `cross_entropy` adds up class weights in another order if it also
smooths labels, and singular values and eigenvalues come from kernels that also give the vectors.

Only a function mode sees those calls whole, and it slows every other call. So it is on in a first
step, and after that only if some step has made such a call.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, linalg, nn
from torch.overrides import TorchFunctionMode

from tightfit.core.function_modes import switch_mode
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.modes import dispatch_modes, no_dispatch_modes
from tightfit.recompute.options import CheckpointError
from tightfit.replay.graph import nodes_behind
from tightfit.replay.operators import Arguments, Operator

_LOSSES = frozenset({F.cross_entropy, getattr(F, "linear_cross_entropy", F.cross_entropy)})
_SPECTRAL = frozenset(
    {linalg.svdvals, linalg.eigvalsh, linalg.cond, linalg.matrix_rank, torch.nuclear_norm}
    | {linalg.norm, linalg.matrix_norm, torch.norm, Tensor.norm}
)
_OTHER_DERIVATIVES = "Prod", "Cumprod", "LinalgDet", "LinalgSlogdet", "MaskedFillBackward1"
# In eval mode these choose other kernels when any function mode is active.
_MODE_SENSITIVE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def without_the_tape(tape: object) -> AbstractContextManager[object]:
    """Beside a dispatch mode of the user's, the plain step takes the other formulas too."""
    return no_dispatch_modes() if dispatch_modes() == [tape] else nullcontext()


def has_another_derivative(roots: Sequence[object]) -> bool:
    nodes = nodes_behind([root for root in roots if isinstance(root, Tensor)], ())
    return any(node.name().startswith(_OTHER_DERIVATIVES) for node in nodes)


def _needs_no_gradient(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and not (tensor.requires_grad and torch.is_grad_enabled())


class _FormulaMode(TorchFunctionMode):
    tape: object = None  # a checkpoint may keep the mode for its replay

    @left_uncompiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        is_smoothed = func in _LOSSES and kwargs.get("label_smoothing")
        is_weighted = is_smoothed and kwargs.get("weight") is not None
        is_spectral = func in _SPECTRAL and "out" not in kwargs
        if not (is_weighted or (is_spectral and _needs_no_gradient([*args, *kwargs.values()][0]))):
            return func(*args, **kwargs)
        PlainFormulas.were_needed = True
        with without_the_tape(self.tape):
            return func(*args, **kwargs)


class PlainFormulas(Restoring):
    """While it `is_on`, its owner must tell it of each module."""

    were_needed = False  # in this process

    def __init__(self, tape: object, is_first_step: bool):
        self.is_on = is_first_step or PlainFormulas.were_needed
        self._mode = _FormulaMode()
        self._mode.tape = tape
        self._off_in: nn.Module | None = None
        self._class_weights: Tensor | None = None

    def start(self) -> None:
        self.defer(setattr, self._mode, "tape", None)
        if self.is_on:
            self.defer(switch_mode, self._mode, False)
            switch_mode(self._mode, True)

    def enter_module(self, module: nn.Module, is_compiled: bool = False) -> None:
        """Compiled code would be compiled again for each stack of modes."""
        is_sensitive = not module.training and isinstance(module, _MODE_SENSITIVE)
        if self._off_in is None and (is_sensitive or is_compiled):
            self._off_in = module
            switch_mode(self._mode, False)

    def leave_module(self, module: nn.Module) -> None:
        if module is self._off_in:
            self._off_in = None
            switch_mode(self._mode, True)

    def note(self, operator: Operator, args: Arguments) -> None:
        """Hears of the operators that those formulas are made of."""
        if operator.short_name.startswith("nll_loss"):
            self._class_weights = args[2]
            return
        is_gather = operator.short_name == "gather"
        if not (args[0] is self._class_weights if is_gather else _needs_no_gradient(args[0])):
            return
        PlainFormulas.were_needed = True
        if not self.is_on:
            raise CheckpointError(
                f"this step runs {operator}, which no earlier step did, and which torch may round "
                "otherwise while tightfit records operators. That is allowed for from now on, so "
                "run the step again. Or make that call in the first step too."
            )
