"""`fit`, and the object that it returns."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from tightfit.budget.amounts import parse_budget
from tightfit.budget.plans import grade_of
from tightfit.budget.report import table
from tightfit.budget.runtime.packing import storage_format
from tightfit.core.torch_private.compiler import uncompiled
from tightfit.fit.figures import Fates
from tightfit.fit.interceptors import listener_of
from tightfit.fit.optimizers import innermost, trains
from tightfit.fit.options import Options
from tightfit.fit.report import memory_table, remarks
from tightfit.fit.run import FittedRun, refuse_what_cannot_be_fitted
from tightfit.fit.steps import StepTracker
from tightfit.fit.surroundings import unwrapped
from tightfit.storage.meter import format_bytes
from tightfit.storage.paging.pager import Pager
from tightfit.storage.places import offload_target, place_for
from tightfit.wrapping import undo


def fit(
    model: nn.Module,
    budget: int | float | str | None = None,
    optimizer: Optimizer | None = None,
    reorder: bool = False,
    lossy: str | None = None,
    offload: str | os.PathLike[str] | None = None,
) -> Fit:
    """Keeps a whole training run within `budget`, in whatever loop or trainer runs the model.

    It works in place, and `undo` removes it. It counts the run's real bytes, and recomputes or
    parks saved tensors as they near the budget. It never runs the model itself. Unless `reorder` or
    `lossy` says otherwise, the run is bit-equal to the plain one. A model that is compiled whole is
    compiled block by block instead, and gives the bits of a run with those blocks compiled.

    Args:
        model: The module that the loop calls, or calls parts of. The loss may be outside it.
        budget: The limit on all that the run holds on its device: a number of bytes, a size such as
            "24GiB", a share of the plain run's peak such as "60%", or "min". By default it is what
            the device has.
        optimizer: By default `fit` finds whichever holds the model's weights, such as the one that
            a trainer makes for itself.
        reorder: Lets a language model's head and loss run a few rows at a time, so that the logits
            are never whole. Some sums then come in another order, which changes the last bits.
        lossy: A format such as "int8", in which activations are stored for the backward. The
            gradients are then inexact.
        offload: "host" or a folder, where weights, gradients, optimiser state and saved tensors
            wait when the budget has no room for them. That is exact.

    Raises:
        BudgetError: If even the least way to run a step does not fit. It comes later, from the
            loop: from that step's backward, from a call of the model, or from `optimizer.step()`
            before it updates. Its `minimum` is the least budget that works.

    Example:
        >>> import torch, tightfit
        >>> from torch import nn
        >>> model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(16)])
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> fit = tightfit.fit(model, "70%")
        >>> model(torch.randn(512, 32)).sum().backward()
        >>> optimizer.step()
        >>> fit.total_bytes <= fit.budget_bytes
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fit takes an nn.Module, not {type(model).__name__}")
    if not isinstance(reorder, bool):
        raise TypeError(f"reorder must be True or False, not {reorder!r}")
    if lossy is not None:
        storage_format(lossy)
    target = None if offload is None else offload_target(offload)
    amount = None if budget is None else parse_budget(budget)
    options = Options(budget=amount, reorder=reorder, lossy=lossy, offload=target)
    given, model = model, unwrapped(model)
    refuse_what_cannot_be_fitted(model, options)
    if optimizer is not None:
        optimizer = innermost(optimizer)
        if not trains(optimizer, model):
            raise ValueError("the optimiser holds none of this model's weights")
    if isinstance(target, Path):
        _check_folder(target)
    pager = None if target is None else _pager_for(model, target)
    is_compiled_whole = uncompiled(given) is not given
    with _replacing_earlier_runs(model, pager):
        run = FittedRun(model, options, optimizer, pager)
        run.attach(model, compiled_wrappers=[given] if is_compiled_whole else [])
        run.start_paging(model)
    return Fit(run)


def _pager_for(model: nn.Module, target: str | Path) -> Pager:
    """A second `fit` takes the pages over, since the model may not fit on its device whole."""
    for earlier in _runs_within(model):
        if earlier.model is model and earlier.pager and earlier.options.offload == target:
            return earlier.pager
    return Pager(place_for(target))


def _runs_within(model: nn.Module) -> set[FittedRun]:
    return {run for run in map(listener_of, model.modules()) if isinstance(run, FittedRun)}


@contextmanager
def _replacing_earlier_runs(model: nn.Module, pager: Pager | None) -> Iterator[None]:
    """Removes any earlier `fit` of the model or its parts, and puts it back if the body fails."""
    earlier = [(run, run.model, run.compiler.wrappers) for run in _runs_within(model)]
    is_pager_shared = pager is not None and any(run.pager is pager for run, *_ in earlier)

    def remove_runs() -> None:
        for run in _runs_within(model):
            run.keeps_pages = is_pager_shared and run.pager is pager
        undo(model, "fit")

    remove_runs()
    try:
        yield
    except BaseException:
        remove_runs()
        for run, its_model, wrappers in earlier:
            if its_model is not None:
                run.attach(its_model, wrappers)
        raise


def _check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, f"cannot offload to {folder}: {error.strerror}") from None


class Fit:
    """What `fit` returns. Printing it shows where the bytes go, and what was done about each part.

    Its figures are for the run so far. They are None until the first backward has ended.

    Example:
        >>> import torch, tightfit
        >>> model = torch.nn.Linear(8, 8)
        >>> fit = tightfit.fit(model, "1MiB")
        >>> model(torch.randn(4, 8)).sum().backward()
        >>> print(fit)
        fit to 1.0 MiB (exact)...
    """

    def __init__(self, _run: FittedRun):
        self._run = _run

    @property
    def _tracker(self) -> StepTracker | None:
        tracker = self._run.tracker
        return tracker if tracker is not None and tracker.figures.training_steps else None

    @property
    def budget_bytes(self) -> int | None:
        """A share, or "min", grows with the largest step."""
        return None if self._tracker is None else self._tracker.guard.budget_bytes()

    @property
    def total_bytes(self) -> int | None:
        """The run's real peak."""
        return None if self._tracker is None else self._tracker.figures.real_peak

    @property
    def plain_bytes(self) -> int | None:
        """The peak that it would have without `fit`."""
        return None if self._tracker is None else self._tracker.figures.plain_peak

    @property
    def plan(self) -> str | None:
        """A table of what each module kept, recomputed and parked in the largest step."""
        if self._tracker is None:
            return None
        return "\n".join(table(self._tracker.figures.fates, Fates()))

    @property
    def read_bytes(self) -> int | None:
        """What the latest iteration has read from host memory or from files."""
        return None if self._tracker is None else self._tracker.figures.traffic.read

    @property
    def written_bytes(self) -> int | None:
        """What it has written there."""
        return None if self._tracker is None else self._tracker.figures.traffic.written

    def __repr__(self) -> str:
        return f"<Fit {self._headline()}>"

    def __str__(self) -> str:
        lines = [f"fit {self._headline()}"]
        if (tracker := self._tracker) is not None:
            run, figures, heads = self._run, tracker.figures, tracker.heads
            lines += memory_table(figures, run.options, run.optimizers, heads)
            budget, compiled = tracker.guard.budget_bytes(), len(run.compiler.blocks)
            lines += remarks(figures, run.options, heads, budget, compiled_blocks=compiled)
        return "\n  ".join(lines)

    def _headline(self) -> str:
        if (tracker := self._tracker) is None:
            return "with no figures yet: they come with the first backward"
        options = self._run.options
        grade = grade_of(options.reorder and tracker.heads.were_tiled, options.lossy)
        whose = f", which is what {tracker.device} has" if options.budget is None else ""
        return f"to {format_bytes(tracker.guard.budget_bytes())}{whose} ({grade})"
