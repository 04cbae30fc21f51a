"""Defers the logits during one forward, at the sites that a plan names.

Only a function mode can see a head's call. A mode slows every call, so it is on only while the
innermost running module is one that has a site.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tightfit.core.denormals import parts_keep_the_bits
from tightfit.core.function_modes import switch_mode
from tightfit.core.module_calls import listen
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.backward import running_node
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.graph import inside_a_custom_function, inside_torchs_checkpoint
from tightfit.core.torch_private.modes import inside_functorch
from tightfit.core.torch_private.modules import module_tables
from tightfit.logits.calls import LOSSES, PRODUCTS, Head, has_rows, head_of
from tightfit.logits.heads import NoCopy, OneCopy
from tightfit.logits.ledger import TileLedger
from tightfit.logits.origin import LogitsOrigin, Outcome
from tightfit.logits.sites import Handling, LogitsPlan, Site
from tightfit.logits.tied import add_gradients_in_place
from tightfit.recompute.region import is_first_forward, is_recomputing


class _HeadMode(TorchFunctionMode):
    tiling: Tiling | None = None  # a checkpoint may keep the mode for its replay

    @left_uncompiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (tiling := self.tiling) is None:
            return func(*args, **kwargs)
        if func in PRODUCTS and (head := head_of(func, args, kwargs)):
            return tiling.run_head(head, functools.partial(func, *args, **kwargs))
        if func in LOSSES and args and has_rows(args[0]):
            args = tiling.for_a_loss(args[0]), *args[1:]
        return func(*args, **kwargs)


def _may_defer() -> bool:
    """A replay must save what its first forward saved, and may run when no plan is open."""
    is_replayed = is_first_forward() or is_recomputing() or inside_torchs_checkpoint()
    is_transformed = inside_functorch() or torch.is_inference_mode_enabled()
    return not (is_replayed or is_transformed or inside_a_custom_function() or running_node())


class Tiling(Restoring):
    """Open it within the tape."""

    def __init__(self, plan: LogitsPlan, ledger: TileLedger | None = None):
        self._plan, self._ledger = plan, ledger or TileLedger()
        self._owners = {site[:2] for site in plan.sites}
        self._kinds = {site.module for site in plan.sites}
        self._running: list[nn.Module] = []
        self._mode, self.is_on = _HeadMode(), False

    def start(self) -> None:
        if self._plan.sites or self._looks_here():
            self.defer(self._stop)
            self._mode.tiling = self
            listen(self, until=self)
            self._switch(self._looks_here())

    def _stop(self) -> None:
        self._mode.tiling, self.is_on = None, True
        self._running.clear()
        self._switch(False)

    def enter_module(self, module: nn.Module) -> None:
        self._running.append(module)
        self._switch(self._looks_here())

    def leave_module(self, module: nn.Module) -> None:
        running = self._running
        if running and running[-1] is module:
            running.pop()
        else:  # compiled code can hide an end
            while id(module) in map(id, running) and running.pop() is not module:
                pass
        self._switch(self._looks_here())

    def _switch(self, is_on: bool) -> None:
        if is_on != self.is_on:
            self.is_on = is_on
            switch_mode(self._mode, is_on)

    def _kind(self) -> str:
        return type(self._running[-1]).__name__ if self._running else ""

    def _attribute(self) -> str:
        children = module_tables(self._running[-2])[2] if len(self._running) > 1 else {}
        return next((name for name, child in children.items() if child is self._running[-1]), "")

    def _looks_here(self) -> bool:
        if (kind := self._kind()) not in self._kinds:
            return False
        return (kind, "") in self._owners or (kind, self._attribute()) in self._owners

    def _site(self, width: int, features: int, tensors: list[Tensor]) -> Site:
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        return Site(self._kind(), self._attribute(), width, features, needs_gradient)

    def _handling(self, site: Site, head: Head | None, rows: int) -> Handling | None:
        # A model that was planned by itself gets a name once it is wrapped, as by DDP.
        for each in (site, site._replace(attribute="")):
            if each in self._plan.sites:
                return self._plan.sites[each]
        return None

    def _outcome(self, site: Site, handling: Handling, nbytes: int) -> Outcome:
        return Outcome()

    def _origin(self, site: Site, how: Handling, rows: Tensor, dtype: torch.dtype) -> LogitsOrigin:
        count = rows.shape[:-1].numel()
        outcome = self._outcome(site, how, count * site.width * dtype.itemsize)
        keeps_bits = not (self._plan.reorders and site.features)
        return LogitsOrigin(count, rows.device, outcome, self._ledger, keeps_bits, how.anticipates)

    def run_head(self, head: Head, run: Callable[[], Tensor]) -> Tensor:
        site = self._site(head.width, head.hidden.shape[-1], head.tensors)
        rows = head.hidden.shape[:-1].numel()
        may_defer = _may_defer() and (
            self._plan.reorders or parts_keep_the_bits(head.hidden.device)
        )
        if not may_defer or (handling := self._handling(site, head, rows)) is None:
            return run()
        hidden, weight, bias, is_transposed = head
        if handling.defers and self._plan.reorders:
            dtype = head.dtype()
            assert dtype is not None
            origin = self._origin(site, handling, hidden, dtype)
            operands = hidden, weight.t() if is_transposed else weight, bias
            needs = [site.needs_gradient and x is not None and x.requires_grad for x in operands]
            logits: Tensor = NoCopy.apply(*operands, dtype, origin, needs)
        else:
            logits = run()
            if handling.defers and logits.is_contiguous():
                origin = self._origin(site, handling, logits, logits.dtype)
                logits = OneCopy.apply(logits, origin, True)
        if handling.is_tied:
            is_stood_in = handling.defers and self._plan.reorders
            add_gradients_in_place(logits, head, self._ledger, is_stood_in)
        return logits

    def for_a_loss(self, logits: Tensor) -> Tensor:
        """Logits that no head has deferred, as after compiled code, are deferred by their loss."""
        site = self._site(logits.shape[-1], 0, [logits])
        rows = logits.shape[:-1].numel()
        is_usual = logits.is_contiguous() and not logits.storage_offset() and _may_defer()
        if not (is_usual and parts_keep_the_bits(logits.device)):
            return logits
        if (handling := self._handling(site, None, rows)) is None:
            return logits
        origin = self._origin(site, handling, logits, logits.dtype)
        return OneCopy.apply(logits, origin, False)  # type: ignore[no-any-return]
