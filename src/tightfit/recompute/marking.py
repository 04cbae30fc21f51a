"""`checkpoint_modules`: checkpoints chosen modules of a model whose code stays as it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.recompute.chain import Link
from tightfit.recompute.checkpoint import run_region
from tightfit.recompute.options import CheckpointOptions, resolve_options
from tightfit.recompute.region import Region
from tightfit.recompute.selectors import Selector, Test, as_test, no_match
from tightfit.wrapping import Forward, ModuleT, wrap_forward

_FLAG, _STEP = "grad_checkpointing", "grad_checkpointing_step"
_LISTS = (nn.Sequential, nn.ModuleList)


@dataclass(frozen=True)
class _Checkpointed:
    name: str
    options: CheckpointOptions
    place_in_segment: int | None = None
    spare: int | None = None

    @left_uncompiled
    def __call__(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.place_in_segment is None:
            return run_region(Region(forward, self.options, module, self.name), args, kwargs)
        continues = self.place_in_segment > 0
        link = Link(forward, self.options, module, self.name, continues, self.spare)
        return link.call(args, kwargs)


def mark(
    module: nn.Module,
    path: str,
    options: CheckpointOptions,
    place_in_segment: int | None = None,
    spare: int | None = None,
) -> None:
    """Makes each call of `module` a region, or a `Link` if it has a place in a segment."""
    name = f"{path} ({type(module).__name__})" if path else type(module).__name__
    wrap_forward(module, "checkpoint", _Checkpointed(name, options, place_in_segment, spare))


def checkpoint_modules(
    model: ModuleT,
    select: Selector | Sequence[Selector] | None = None,
    checkpoint_options: CheckpointOptions | None = None,
) -> ModuleT:
    """Checkpoints the outermost modules that `select` matches, in place, and returns `model`.

    Classes, names and `state_dict` stay the same, and `undo` removes the marks. An attribute
    `grad_checkpointing_step` on a list of blocks, or on its first block, makes segments of that
    many blocks.

    Args:
        model: Any module.
        select: A class, a glob on module names, a function of a module, or a list of these. The
            default takes the modules whose `grad_checkpointing` attribute is true.
        checkpoint_options: The options of each region.

    Example:
        >>> import torch, tightfit
        >>> model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16), 3)
        >>> model = tightfit.checkpoint_modules(model, "layers.*")
        >>> model(torch.randn(5, 2, 8)).sum().backward()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"checkpoint_modules takes an nn.Module, not {type(model).__name__}")
    options = resolve_options(checkpoint_options)
    test = _is_flagged if select is None else as_test(select)
    chosen = dict(_choose(model, "", test, by_flag=select is None))
    if not chosen:
        if select is None:
            raise ValueError(f"no module has {_FLAG} = True; set that, or pass select")
        raise no_match(select, model)

    places = {
        block: index % step
        for blocks in model.modules()
        if (step := _step_of(blocks)) > 1
        for index, block in enumerate(blocks.children())
    }
    for module, path in chosen.items():
        mark(module, path, options, places.get(module))
    return model


def _is_flagged(_: str, module: nn.Module) -> bool:
    # Codebases that flag every module mean the lists of blocks, not the model that holds them.
    holds_flagged_list = not isinstance(module, _LISTS) and any(
        isinstance(child, _LISTS) and getattr(child, _FLAG, False) for child in module.modules()
    )
    return bool(getattr(module, _FLAG, False)) and not holds_flagged_list


def _choose(
    module: nn.Module, path: str, test: Test, by_flag: bool
) -> Iterator[tuple[nn.Module, str]]:
    if test(path, module):
        never_called = isinstance(module, (nn.ModuleList, nn.ModuleDict))
        if not (never_called or (isinstance(module, _LISTS) and (by_flag or _step_of(module)))):
            yield module, path
            return
        test = _always  # a list stands for its blocks
    for name, child in module.named_children():
        yield from _choose(
            child, f"{path}.{name}" if path else name, test, by_flag and test is not _always
        )


def _always(*_: object) -> bool:
    return True


def _step_of(module: nn.Module) -> int:
    """The blocks per segment that a list asks for, or 0."""
    if not isinstance(module, _LISTS) or not len(module):
        return 0
    step = getattr(module, _STEP, None)
    step = getattr(module[0], _STEP, None) if step is None else step
    if step is not None and (not isinstance(step, int) or step < 1):
        raise ValueError(f"{_STEP} must be a whole number, 1 or more, not {step!r}")
    return step or 0
