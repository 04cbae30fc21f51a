"""`ReversibleSequential`: blocks in turn, of which only the last outputs are stored."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tightfit.core.restoring import interruptible
from tightfit.core.torch_private.compiler import is_exporting, left_uncompiled
from tightfit.core.torch_private.modules import module_tables
from tightfit.recompute.checkpoint import can_save_memory
from tightfit.recompute.options import CheckpointOptions, resolve_options
from tightfit.recompute.region import is_recomputing
from tightfit.replay.random_state import RandomState
from tightfit.replay.trial import Trial
from tightfit.reversible.arguments import Shared
from tightfit.reversible.block_region import as_hidden, has_inverse, trailing_arguments
from tightfit.reversible.chain import Chain, chain_for
from tightfit.reversible.coupling import Coupling
from tightfit.reversible.drift import Drift, MeasuredChain
from tightfit.wrapping import wrapper_of


class ReversibleSequential(nn.Sequential):
    """Runs blocks in turn, and in the backward rebuilds each one's inputs from its outputs.

    Each block takes one or more tensors, the hidden states, and returns the next ones. Further
    arguments of a call are shared: each block gets those that its `forward` has a place for.

    With exact couplings, outputs, gradients, buffers and random states are those of a plain loop
    over the blocks. A block with its own inverse gets gradients within 1e-4 of those. Float
    couplings drift, which `drift` measures.

    Args:
        *blocks: `Coupling`s, or any modules with an `inverse`. A block without one is checkpointed.
        preserve_rng_state: If False, a block that draws random numbers is an error.
        checkpoint_options: Of these, `check`, `offload` and `preserve_rng_state` apply.

    Example:
        >>> import torch, tightfit
        >>> blocks = [tightfit.Coupling(torch.nn.Linear(8, 8), torch.tanh) for _ in range(4)]
        >>> stack, x = tightfit.ReversibleSequential(*blocks), torch.randn(2, 8)
        >>> y1, y2 = stack(x, x)
        >>> (y1 + y2).sum().backward()
        >>> print(stack.drift(x, x))
        no drift: the inputs of 4 blocks come back bit for bit
    """

    def __init__(
        self,
        *blocks: Any,
        preserve_rng_state: bool | None = None,
        checkpoint_options: CheckpointOptions | None = None,
    ):
        super().__init__(*blocks)
        options = resolve_options(checkpoint_options, preserve_rng_state=preserve_rng_state)
        for name in ("reentrant", "keep", "after_backward", "context_fn"):
            if getattr(options, name):
                raise ValueError(f"the option {name} does not apply to a ReversibleSequential")
        self._options = options

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            item._options = self._options
        return item

    def __add__(self, other: nn.Sequential) -> ReversibleSequential:
        return ReversibleSequential(*super().__add__(other), checkpoint_options=self._options)

    def __mul__(self, times: int) -> ReversibleSequential:
        return ReversibleSequential(*super().__mul__(times), checkpoint_options=self._options)

    @left_uncompiled
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if is_exporting():
            return self._run(inputs, kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(ReversibleSequential.forward)(self, *inputs, **kwargs)
        if (outer := chain_for(self)) is not None or not can_save_memory():
            return self._run(inputs, kwargs, outer)
        return self._run_chain(Chain(self._options), inputs, kwargs)

    def inverse(self, *outputs: Any, **kwargs: Any) -> Any:
        """The inputs that give `outputs`. With gradients on, this stores its activations."""
        for name, block in self._named_blocks().items():
            if not has_inverse(block):
                raise TypeError(f"{name} has no inverse, so the stack has none")
        random = None if torch.compiler.is_compiling() or is_recomputing() else RandomState()
        inputs = self._run(outputs, kwargs, backwards=True)
        if random is not None and random.advanced(by_this_thread=True):
            raise RuntimeError(
                "the blocks drew new random numbers, so this inverse does not undo an earlier "
                "forward; for dropout, call eval() first"
            )
        return inputs

    @interruptible
    def drift(self, *inputs: Any, **kwargs: Any) -> Drift:
        """Rebuilds each block's inputs as a backward would, and compares them with the true ones.

        It holds the inputs of all blocks at once. Buffers and generators are left as they were.
        """
        chain = MeasuredChain(self._options)
        with Trial(self) as trial:
            with trial.run(), torch.enable_grad():
                self._run_chain(chain, inputs, kwargs)
            return chain.drift()

    def _run_chain(self, chain: Chain, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = self._run(inputs, kwargs, chain)
        chain.finish()
        return output

    def _named_blocks(self) -> dict[str, Any]:
        children = module_tables(self)[2].items()  # `named_children` would skip a repeated block
        return {f"block {key} ({type(block).__name__})": block for key, block in children}

    def _run(
        self, hidden: Any, kwargs: Any, chain: Chain | None = None, backwards: bool = False
    ) -> Any:
        """Runs the blocks as a plain loop, or else as regions of `chain`."""
        within = f"{chain.block}: " if chain and chain.block else ""  # the name of an outer stack
        blocks = list(self._named_blocks().items())[:: -1 if backwards else 1]
        shared, taken = Shared((), kwargs), []
        output = hidden[0] if len(hidden) == 1 else hidden
        if blocks and type(blocks[0][1]).forward is Coupling.forward:
            if len(hidden) < 2:
                raise TypeError(
                    "a stack of Couplings takes two tensors by position, as in stack(x, x) or "
                    f"stack(*x.chunk(2, dim)), not {len(hidden)}"
                )
            hidden, shared = hidden[:2], Shared(hidden[2:], kwargs)
        for index, (name, block) in enumerate(blocks):
            taken.append(_taken_by(block, shared, len(hidden), backwards))
            if chain is None:
                output = taken[-1].call(block.inverse if backwards else block, *hidden)
            else:
                chain.block = within + name
                output = _add_to(chain, block, hidden, taken[-1], is_first=index == 0)
            if index == 0 and not shared.args:
                opposite = block.forward if backwards else getattr(block, "inverse", None)
                shared = Shared(trailing_arguments(opposite, hidden, output), kwargs)
                taken.append(Shared(shared.args, {}))
            hidden = as_hidden(output)
        shared.check_used(taken, "block of this ReversibleSequential")
        return output


def _taken_by(block: Any, shared: Shared, count: int, backwards: bool) -> Shared:
    if not shared.args and not shared.kwargs:
        return shared
    if type(block).forward is Coupling.forward:
        taken = [shared.taken_by(branch, 1) for branch in (block.f, block.g)]
    elif type(block).forward is ReversibleSequential.forward:
        taken = [_taken_by(inner, shared, count, backwards) for inner in block]
    else:
        return shared.taken_by(block.inverse if backwards else block, count)
    return Shared(
        shared.args if any(each.args for each in taken) else (),
        {name: value for each in taken for name, value in each.kwargs.items()},
    )


def _add_to(chain: Chain, block: nn.Module, hidden: Any, shared: Shared, is_first: bool) -> Any:
    adds_own_regions = type(block).forward in (Coupling.forward, ReversibleSequential.forward)
    # A checkpoint around such a block would run it a second time, with no chain.
    if adds_own_regions and wrapper_of(block, "checkpoint") is None:
        return chain.offer_to(block, hidden, shared)
    return chain.run_block(block, hidden, shared, may_trail=is_first)
