"""`fit`: wraps a model's forward, and runs each training call under a plan that it makes itself."""

from __future__ import annotations

import os
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tightfit.budget.amounts import parse_budget
from tightfit.budget.plans import Plan, is_under_a_plan, summary_of
from tightfit.budget.runtime.packing import storage_format
from tightfit.core.restoring import interruptible
from tightfit.core.torch_private import (
    inside_functorch,
    is_exporting,
    is_tracing,
    left_uncompiled,
    next_node_number,
    profiler_is_running,
    running_node,
    uncompiled,
)
from tightfit.fit.calls import Call
from tightfit.fit.compiled import (
    refuse_blocks_that_would_compile_otherwise,
    with_checkpoints,
)
from tightfit.fit.habits import Habits
from tightfit.fit.optimizers import Optimizers, check_offload, innermost, trains
from tightfit.fit.planning import Entry, Options
from tightfit.fit.plans import Plans
from tightfit.fit.sighting import Sighting
from tightfit.fit.totals import main_device
from tightfit.fit.wording import table
from tightfit.formats.shards import is_dtensor
from tightfit.recompute.region import is_first_forward, is_recomputing
from tightfit.replay.trial import is_trial
from tightfit.storage.meter import format_bytes
from tightfit.storage.offload import offload_target
from tightfit.storage.saved import savings_are_on
from tightfit.wrapping import Forward, undo, wrap_forward


def fit(
    model: nn.Module,
    budget: int | float | str,
    optimizer: Optimizer | None = None,
    reorder: bool = False,
    lossy: str | None = None,
    offload: str | os.PathLike[str] | None = None,
) -> Fit:
    """Keeps a whole training run within `budget`, in whatever loop or trainer runs the model.

    It works in place, and `undo` removes it. It plans at the first training call, on that batch,
    and again before a larger one. Unless `reorder` or `lossy` says otherwise, the run is bit-equal
    to the plain one.

    Args:
        model: The module that the loop calls. The loss may be within it, or outside.
        budget: The limit on total memory: weights, gradients, optimiser state, and the higher of
            the step peak and the optimiser's scratch. It is a number of bytes, a size such as
            "24GiB", a share of the plain run's total such as "60%", or "min".
        optimizer: By default `fit` finds whichever holds the model's weights, such as the one that
            a trainer makes for itself.
        reorder: As for `plan`: lets the head and the loss run in tiles, with sums in another order.
        lossy: As for `plan`: a format such as "int8", in which activations may be stored.
        offload: "host" or a folder, where the state of one of torch's optimisers may wait between
            updates. That is exact.

    Raises:
        BudgetError: From the training call, before it runs, if the budget cannot be met. Its
            `minimum` is the least budget that can.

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
    options = Options(parse_budget(budget), reorder, lossy, target)
    # A trial must not reach DDP, where it would wait for ranks that are not planning.
    while isinstance(model := uncompiled(model), DistributedDataParallel):  # type: ignore[assignment]
        model = model.module
    _refuse_what_cannot_be_planned(model)
    if optimizer is not None:
        optimizer = innermost(optimizer)
        if not trains(optimizer, model):
            raise ValueError("the optimiser holds none of this model's weights")
        if target is not None:
            check_offload(optimizer)
    if isinstance(target, Path):
        _check_folder(target)
    undo(model, "fit")
    wrap_forward(model, "fit", run := _FittedRun(model, options, optimizer))
    return Fit(run.plans)


def _refuse_what_cannot_be_planned(model: nn.Module) -> None:
    kinds = {type(module) for module in model.modules()}
    if nn.DataParallel in kinds or any("torch.distributed.fsdp" in k.__module__ for k in kinds):
        raise ValueError("fit cannot plan a model under nn.DataParallel or FSDP; use DDP")
    if any(map(is_dtensor, model.parameters())):
        raise ValueError("fit cannot plan a model whose weights are sharded; use DDP")
    refuse_blocks_that_would_compile_otherwise(model)
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    has_peers = is_distributed and torch.distributed.get_world_size() > 1
    if has_peers and any(isinstance(m, nn.SyncBatchNorm) and m.training for m in model.modules()):
        raise ValueError(
            "fit cannot plan a model with SyncBatchNorm, which would wait for ranks that are not "
            "planning. Use BatchNorm, or tightfit.checkpoint_modules in place of fit"
        )


def _check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, f"cannot offload to {folder}: {error.strerror}") from None


class Fit:
    """What `fit` returns. Printing it shows where the bytes go, and what was done about each part.

    Its figures are for the largest batch so far. They are None until the first training call.

    Example:
        >>> import torch, tightfit
        >>> model = torch.nn.Linear(8, 8)
        >>> fit = tightfit.fit(model, "1MiB")
        >>> model(torch.randn(4, 8)).sum().backward()
        >>> print(fit)
        fit to 1.0 MiB (exact), planned once...
    """

    def __init__(self, _plans: Plans):
        self._plans = _plans

    @property
    def budget_bytes(self) -> int | None:
        """A share, or "min", grows with the largest batch."""
        return self._plans.largest and self._plans.budget_bytes  # type: ignore[return-value]

    @property
    def total_bytes(self) -> int | None:
        """The total memory under `fit`."""
        return self._plans.largest and self._plans.largest.fitted.total  # type: ignore[return-value]

    @property
    def plain_bytes(self) -> int | None:
        """The total memory without it."""
        return self._plans.largest and self._plans.largest.plain.total  # type: ignore[return-value]

    @property
    def plan(self) -> Plan | None:
        """The plan for the step. Printing it shows what each module keeps and recomputes."""
        return self._plans.largest and self._plans.largest.plan  # type: ignore[return-value]

    @property
    def plannings(self) -> int:
        """How many times it has planned."""
        return self._plans.count

    def __repr__(self) -> str:
        return f"<Fit {self._headline()}>"

    def __str__(self) -> str:
        largest, fixed = self._plans.largest, self._plans.fixed
        rows = table(largest, fixed, self._plans.options) if largest and fixed else []
        return "\n".join([f"fit {self._headline()}", *rows])

    def _headline(self) -> str:
        if (plan := self.plan) is None:
            return "with no plan yet: it plans at the model's first training call"
        budget, grade = format_bytes(self._plans.budget_bytes), summary_of(plan).grade
        times = "once" if self.plannings == 1 else f"{self.plannings} times"
        return f"to {budget} ({grade}), planned {times}"


class _FittedRun:
    """The wrapper of the model's forward."""

    def __init__(self, model: nn.Module, options: Options, optimizer: Optimizer | None):
        self._model, self._finds_optimizers = weakref.ref(model), optimizer is None
        self._optimizers = Optimizers(options.offload, self._before_update, self._after_update)
        self.plans = Plans(options, self._optimizers)
        self._habits: Habits | None = None
        self._sightings: weakref.WeakSet[Sighting] = weakref.WeakSet()
        self._finished: Sighting | None = None  # the last call whose backward has run
        self._postponed: Call | None = None
        self._is_running = self._has_run = self._trains_in_eval_mode = self._must_study = False
        self._others: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unpredicted_state: int | None = None
        self._warned: set[str] = set()
        if optimizer is not None:
            self._optimizers.adopt([optimizer])
            self._optimizers.keep_state_away(options.offload is not None)

    def remove_from(self, _: nn.Module) -> None:
        self._optimizers.release()

    @left_uncompiled
    def __call__(
        self, model: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        is_training = model.training or self._trains_in_eval_mode
        if not (is_training and torch.is_grad_enabled()) or is_exporting():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run_eagerly)(model, forward, args, kwargs)
        is_replayed = is_first_forward() or is_recomputing() or running_node() is not None
        is_anothers = self._is_running or is_under_a_plan() or is_replayed
        if is_anothers or is_tracing() or not savings_are_on():
            return forward(*args, **kwargs)
        if inside_functorch():
            self._warn("fit saves no memory within torch.func transforms")
            return forward(*args, **kwargs)
        try:
            self._is_running = self._has_run = True
            return self._train(model, forward, args, kwargs)
        finally:
            self._is_running = False

    def _run_eagerly(self, *call: Any) -> Any:
        self._warn(
            "a model under fit trains eagerly, though it was compiled as a whole. Compile each of "
            "its blocks instead"
        )
        return self(*call)

    def _train(
        self, model: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if _has_lazy_weights(model):  # this call makes them, and the next one is planned
            return forward(*args, **kwargs)
        call = Call(model, args, kwargs)
        if (entry := self._entry_for(model, forward, call)) is None:
            return forward(*args, **kwargs)
        start = next_node_number()
        with entry.plan:
            output = with_checkpoints(model, forward, entry.checkpoints)(*args, **kwargs)
        if not is_trial():
            Sighting(output, call.batch(), start, self._learn, self._sightings, self._must_study)
        return output

    def _entry_for(self, model: nn.Module, forward: Forward, call: Call) -> Entry | None:
        finished, self._finished = self._finished, None
        if finished is not None and self._habits is not None:
            self._habits |= Habits(carries=finished.is_held())
            self.plans.keep_those_for(self._habits)
        self._check_unpredicted_state(model)
        # Planning empties autocast's cache. Calls that share it would then add up otherwise.
        shares_casts = call.autocast and any(each.backward is None for each in self._sightings)
        can_plan = not (profiler_is_running() or shares_casts)
        if can_plan and (postponed := self._postponed) is not None:
            self._postponed = None
            if self.plans.serving(postponed) is None and postponed.kind[1:] == call.kind[1:]:
                self._plan(model, forward, postponed)
        if (entry := self.plans.serving(call)) is not None:
            return entry
        if can_plan:
            return self._plan(model, forward, call)
        if shares_casts:
            self._postponed = call
        cause = (
            "between two calls under autocast" if shares_casts else "within a profiler or measure"
        )
        self._warn(f"fit cannot plan {cause}, so this step may exceed the budget. It plans later")
        return self.plans.nearest(call)

    @interruptible
    def _plan(self, model: nn.Module, forward: Forward, call: Call) -> Entry:
        _refuse_what_cannot_be_planned(model)
        if not self.plans.entries:
            self._optimizers.search(model, self._finds_optimizers)
            self._optimizers.keep_state_away(self._optimizers.is_away)
        entry = self.plans.add(model, forward, call, self._habits)
        self._must_study = True
        assert self.plans.fixed is not None
        is_predicted = self.plans.fixed.needs.is_predicted
        self._unpredicted_state = None if is_predicted else self.plans.fixed.needs.state
        return entry

    def _learn(self, sighting: Sighting) -> None:
        self._must_study &= not sighting.studies_the_loss
        self._habits = sighting.habits if self._habits is None else self._habits | sighting.habits
        self._finished = sighting

    def _check_unpredicted_state(self, model: nn.Module) -> None:
        counted = self._unpredicted_state
        if counted is not None and self._optimizers.state_bytes(main_device(model)) > counted:
            self.plans.entries.clear()

    def _before_update(self, optimizer: Optimizer) -> None:
        model = self._model()
        if model is None or optimizer in self._optimizers or optimizer in self._others:
            return
        if not trains(optimizer, model):
            self._others.add(optimizer)
            return
        self._optimizers.adopt([optimizer])
        if self._has_run and not profiler_is_running():
            self.plans.start_over(model)
        self.plans.entries.clear()

    def _after_update(self, optimizer: Optimizer) -> None:
        model = self._model()
        if self._has_run or model is None or optimizer not in self._optimizers:
            return
        if model.training or self._trains_in_eval_mode:
            self._warn(
                f"the optimiser has taken a step, but fit has seen no training call of "
                f"{type(model).__name__}, so the budget does not hold. Give fit the module that "
                "the loop calls"
            )
            return
        self._trains_in_eval_mode = True
        self._warn(
            f"{type(model).__name__} is being trained in eval mode, so fit left its first step "
            "alone. From now on it plans every call that has gradients on"
        )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{message}.", stacklevel=2)


def _has_lazy_weights(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))
