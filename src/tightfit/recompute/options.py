"""The options of a checkpoint: tightfit's own, and the keywords that torch's takes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch.utils.checkpoint

from tightfit.core.names import check_choice
from tightfit.recompute.selective import operator_name
from tightfit.storage.offload import offload_target

CHECKS = ("sample", "all", "shapes", "none")
ContextPair = Callable[[], tuple[AbstractContextManager[Any], AbstractContextManager[Any]]]


class CheckpointError(torch.utils.checkpoint.CheckpointError):
    """A region cannot be recomputed exactly. The message names the cause.

    Example:
        >>> import itertools, torch, tightfit
        >>> factors = map(float, itertools.count(2))  # a replay will get another factor
        >>> x = torch.ones(3, requires_grad=True)
        >>> tightfit.checkpoint(lambda x: (x * next(factors)).sin(), x).sum().backward()
        Traceback (most recent call last):
        tightfit.recompute.options.CheckpointError: Recomputing ... did not repeat its first ...
    """


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """How a region is checkpointed.

    Args:
        reentrant: Makes the region one autograd node, as `use_reentrant=True` does.
        offload: Where the region's inputs wait: "host" for pinned memory, or a directory.
        keep: ATen operators whose outputs are kept instead of recomputed, each given as "addmm"
            or as `torch.ops.aten.addmm`.
        after_backward: Called with the region's module or function once its backward has finished.
        check: How much of each recomputed tensor is compared with the first forward's: "all",
            "sample", "shapes" or "none". With the last two, a replay that differs goes unnoticed.
        preserve_rng_state: If false, a region that draws random numbers is an error.
        early_stop: Stops recomputing once the last saved tensor is back.
        context_fn: Returns a context for the first forward, and one for the recomputation.

    Example:
        >>> import torch, tightfit
        >>> options = tightfit.CheckpointOptions(keep=["addmm"], after_backward=print)
        >>> layer = torch.nn.Linear(8, 2)
        >>> y = tightfit.checkpoint(layer, torch.randn(4, 8), checkpoint_options=options)
        >>> y.sum().backward()
        Linear(in_features=8, out_features=2, bias=True)
    """

    reentrant: bool = False
    offload: str | os.PathLike[str] | None = None
    keep: Collection[Any] = ()
    after_backward: Callable[[Any], object] | None = None
    check: str = "all"
    preserve_rng_state: bool = True
    early_stop: bool = True
    context_fn: ContextPair | None = None

    def __post_init__(self) -> None:
        check_choice("check", self.check, CHECKS)
        keep = [self.keep] if isinstance(self.keep, str) or callable(self.keep) else self.keep
        object.__setattr__(self, "keep", frozenset(map(operator_name, keep)))
        if self.offload is not None:
            object.__setattr__(self, "offload", offload_target(self.offload))
        for name in ("after_backward", "context_fn"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} takes a function, not {getattr(self, name)!r}")


_DEFAULT = CheckpointOptions()


def resolve_options(
    options: CheckpointOptions | None, use_reentrant: bool | None = None, **changes: Any
) -> CheckpointOptions:
    """`options`, with those of `changes` that are not None."""
    if options is not None and not isinstance(options, CheckpointOptions):
        raise TypeError(f"checkpoint_options takes a CheckpointOptions, not {options!r}")
    if use_reentrant is not None and not isinstance(use_reentrant, (int, np.bool_)):
        raise TypeError(f"use_reentrant takes True or False, not a {type(use_reentrant).__name__}")
    options = options or _DEFAULT
    if use_reentrant:
        changes["reentrant"] = True
    elif use_reentrant is not None and options.reentrant:
        warnings.warn(
            "use_reentrant=False is overruled by checkpoint_options, which has reentrant=True",
            stacklevel=3,
        )
    changes = {k: v for k, v in changes.items() if v is not None and v != getattr(options, k)}
    return replace(options, **changes) if changes else options
