"""`checkpoint`: the call that torch's namesake takes, in either form."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tightfit.core.names import check_choice
from tightfit.core.nested import tensors_in
from tightfit.core.torch_private.compiler import is_exporting, left_uncompiled
from tightfit.core.torch_private.modes import inside_functorch
from tightfit.recompute.callback import with_callback
from tightfit.recompute.options import CheckpointOptions, ContextPair, resolve_options
from tightfit.recompute.reentrant import run_reentrant
from tightfit.recompute.region import Region
from tightfit.storage.saved import savings_are_on


def checkpoint(
    function: Callable[..., Any] | None = None,
    *args: Any,
    use_reentrant: bool | None = None,
    checkpoint_options: CheckpointOptions | None = None,
    preserve_rng_state: bool | None = None,
    context_fn: ContextPair | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool | None = None,
    respect_saved_tensors_hooks: bool | None = None,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, storing only its inputs and running it again in the backward.

    Outputs, gradients, buffers and random states are those of the plain call, or the backward
    raises an error that says why not. Without a function, this returns a decorator.

    Args:
        function: A module or any other callable.
        *args: Its arguments. Tensors are found in lists, tuples, dicts and dataclasses too.
        use_reentrant: If true, the whole call becomes one autograd node. The default is false,
            unless `checkpoint_options` says otherwise.
        checkpoint_options: tightfit's own options, such as offload.
        preserve_rng_state: If false, a region that draws random numbers is an error.
        context_fn: Returns a context for the first forward, and one for the recomputation.
        determinism_check: "none" turns off the comparison with the first forward.
        debug: If true, that comparison reads every value.
        early_stop: If false, the recomputation runs to the function's end.
        respect_saved_tensors_hooks: Accepted as in torch. Outputs that a `context_fn` keeps bypass
            the hooks in any case.
        **kwargs: The function's keyword arguments.

    Example:
        >>> import torch, tightfit
        >>> block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
        >>> tightfit.checkpoint(block, torch.randn(4, 8)).sum().backward()
        >>> int(block[1].num_batches_tracked)
        1
    """
    check_choice("determinism_check", determinism_check, ("default", "none"))
    check = None
    if debug:
        check = "all"
    elif determinism_check == "none":
        check = "none"
    options = resolve_options(
        checkpoint_options,
        use_reentrant,
        preserve_rng_state=preserve_rng_state,
        context_fn=context_fn,
        early_stop=early_stop,
        check=check,
    )
    if function is None and not args:
        if kwargs:
            raise ValueError(f"Unexpected keyword arguments: {', '.join(kwargs)}")
        return functools.partial(_decorate, options)
    if not callable(function):
        raise TypeError(f"checkpoint takes a function or module first, not {function!r}")
    return run_region(region_for(function, options), args, kwargs)


def _decorate(options: CheckpointOptions, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return run_region(region_for(function, options), args, kwargs)

    return checkpointed


def region_for(function: Callable[..., Any], options: CheckpointOptions) -> Region:
    owner = function
    if getattr(function, "__name__", None) == "forward":
        owner = getattr(function, "__self__", function)
    return Region(function, options, owner, name_of(owner))


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, nn.Module):
        return type(function).__name__
    return getattr(function, "__qualname__", type(function).__name__)


def can_save_memory() -> bool:
    if not torch.is_grad_enabled() or not savings_are_on():
        return False
    if inside_functorch():
        warnings.warn(
            "tightfit cannot checkpoint within torch.func transforms such as grad and vmap: "
            "the gradients are right, but no memory is saved",
            stacklevel=2,
        )
        return False
    return True


@left_uncompiled
def run_region(region: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_exporting():
        return region.function(*args, **kwargs)
    if torch.compiler.is_compiling():
        return torch.compiler.disable(run_region)(region, args, kwargs)
    if not can_save_memory():
        return region.function(*args, **kwargs)
    run = functools.partial(run_reentrant, region) if region.options.reentrant else region.run
    callback = region.options.after_backward
    if callback is None:
        return run(args, kwargs)
    inputs = tensors_in((args, kwargs))
    output = with_callback(lambda: run(args, kwargs), inputs, callback, region.owner)
    region.replace_outputs(tensors_in(output))
    return output
