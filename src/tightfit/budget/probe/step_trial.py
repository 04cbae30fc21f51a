"""A trial of a whole step, for planning: the forward, and a backward that keeps no gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from tightfit.core.torch_private.graph import next_node_number
from tightfit.core.torch_private.hooks import without_gradient_hooks
from tightfit.replay.graph import ancestry
from tightfit.replay.trial import Trial


class StepTrial(Trial):
    """Within this context the step may run any number of times, from the same random state."""

    def __init__(self, forward: Callable[[], Tensor]):
        super().__init__(forward)
        self._forward = forward
        # Made in the first run, so that later ones do not count them.
        self._zeros: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._replicated: set[nn.Module] = set()
        self.runs = 0

    def step(self, context: AbstractContextManager[object]) -> Callable[[], None]:
        """Returns a function that runs the forward within `context`, and then the backward.

        Rewinding happens now, so that it is no part of what the caller measures.
        """
        self.state.random.rewind()
        torch.clear_autocast_cache()
        return functools.partial(self._run, context)

    @torch.enable_grad()
    def _run(self, context: AbstractContextManager[object]) -> None:
        self.runs += 1
        start = next_node_number()
        with self.run(), context:
            loss = self._forward()
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(
                "plan takes a function that runs the forward and returns the loss: "
                f"one number that needs a gradient, not {_in_words(loss)}"
            )
        self._backward_to_nowhere(loss, start)

    def _backward_to_nowhere(self, loss: Tensor, start: int) -> None:
        """A backward with a real one's use of memory, which leaves `.grad` alone and fires no hook.

        A real backward frees each gradient once it is added to `.grad`, whereas `autograd.grad`
        would collect them all. So each is replaced by an expanded zero.
        """
        found = ancestry([loss], start=start)
        leaves = [loss] if loss.grad_fn is None else found.leaves
        with without_gradient_hooks(leaves) as hooks:
            for leaf in leaves:
                hooks.defer(leaf.register_hook(self._discard).remove)
            torch.autograd.grad(loss, [*leaves, *found.older_results], allow_unused=True)  # type: ignore[arg-type]

    def _discard(self, gradient: Tensor | None) -> Tensor | None:
        if type(gradient) is not Tensor or gradient.layout is not torch.strided:
            return None
        key = gradient.dtype, gradient.device
        if key not in self._zeros:
            self._zeros[key] = gradient.new_zeros(())
        return self._zeros[key].expand(gradient.shape)

    def before_module(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel) and module not in self._replicated:
            # Ranks may need different numbers of runs, so none may wait for another.
            self._replicated.add(module)
            self.exits.enter_context(module.no_sync())
            syncs = module.require_forward_param_sync
            self.exits.callback(setattr, module, "require_forward_param_sync", syncs)
            module.require_forward_param_sync = False
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise ValueError("the model has lazy modules; run one forward before plan")
        super().before_module(module)


def _in_words(loss: object) -> str:
    if not isinstance(loss, Tensor):
        return type(loss).__name__
    return f"a tensor of shape {tuple(loss.shape)}" if loss.numel() != 1 else "one that needs none"
