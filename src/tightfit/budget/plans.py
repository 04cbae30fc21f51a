"""A plan as its user holds it: a context manager that can be printed, saved and loaded."""

from __future__ import annotations

import functools
import os
import textwrap
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tightfit.budget.guard.ledger import GuardedLedger
from tightfit.budget.guard.step import Planned, guard_for
from tightfit.budget.report import Shares, Tradeoff, plot_frontier, table
from tightfit.budget.runtime.follower import Follower
from tightfit.budget.runtime.instructions import (
    OUTERMOST,
    Instruction,
    ModuleCall,
    Program,
    Treatment,
)
from tightfit.budget.runtime.packing import storage_format
from tightfit.budget.runtime.tape import Tape
from tightfit.core.collector import postpone_older_collections
from tightfit.core.devices import refuse_graph_capture
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.modes import dispatch_modes, inside_functorch
from tightfit.logits.sites import LogitsPlan
from tightfit.logits.tiling import Tiling
from tightfit.recompute.region import is_first_forward, is_recomputing
from tightfit.replay.kernel_settings import share_cudnns_choices_with_the_backward
from tightfit.storage.meter import format_bytes
from tightfit.storage.saved import savings_are_on, storing

FORMAT_VERSION = 2  # version 1 had no module calls, no floor and no logits
_COLUMNS = 100


class _OpenSteps(threading.local):
    def __init__(self) -> None:
        self.steps: list[Restoring | None] = []  # None where a plan stands aside


_open = _OpenSteps()


def _close_steps(steps: list[Restoring | None], depth: int) -> None:
    while len(steps) > depth:
        if (step := steps[-1]) is not None:
            step.__exit__(None, None, None)
        steps.pop()


class _AlwaysClosing:
    """Makes an `__exit__` whose tape is closed even if Ctrl-C arrives just as it is called.

    A `with` statement holds the bound method until it is left, by whatever way.
    """

    def __init__(self, method: Callable[..., None]):
        self._method = method

    def __get__(self, plan: Plan | None, _: type) -> Callable[..., None]:
        if plan is None:
            return self._method
        bound = functools.partial(self._method, plan)
        weakref.finalize(bound, _close_steps, _open.steps, len(_open.steps))
        return bound


@dataclass(eq=False, repr=False, kw_only=True)
class Plan:
    """What `plan` returns. Wrap the forward and the loss in it, and call `backward` outside.

    Get one from `plan` or `Plan.from_state_dict`. Printing it shows what each module keeps, packs
    and recomputes, and what sets the least budget.

    Args:
        budget_bytes: The budget that it was made for.
        peak_bytes: The step peak, as measured under this plan.
        seconds: The predicted time of forward and backward.
        lossy: The format in which it may store activations, or None if it is exact.
        frontier: The `peak_bytes` and `seconds` of the fastest plan for each budget, from the
            least budget up to the plain step.

    Example:
        >>> import torch, tightfit
        >>> from torch import nn
        >>> model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(8)])
        >>> x = torch.randn(512, 32)
        >>> plan = tightfit.plan(lambda: model(x).sum(), "60%")
        >>> with plan:
        ...     loss = model(x).sum()
        >>> loss.backward()
        >>> plan.peak_bytes < plan.frontier[-1].peak_bytes
        True
    """

    budget_bytes: int
    peak_bytes: int
    seconds: float
    lossy: str | None
    frontier: list[Tradeoff]
    _program: Program  # empty if the plain step fits
    _by_module: dict[str, Shares]
    _floor: str = ""  # in words
    _logits: LogitsPlan = LogitsPlan()  # noqa: RUF009, since it is immutable
    _largest_saved: int = 0  # the bytes of one tensor
    _steps: int = field(default=0, init=False)

    def __enter__(self) -> Plan:
        if not self._applies():
            _open.steps.append(None)
            return self
        _open.steps.append(step := Restoring())
        step.__enter__()  # each context that follows is closed along with it
        guard = guard_for(self, Planned(self.budget_bytes, self.peak_bytes, self._largest_saved))
        step.defer(setattr, guard, "is_in_forward", False)
        guard.is_in_forward = True
        share_cudnns_choices_with_the_backward(guard)
        postpone_older_collections(self, until=step)
        step.enter(storing(guard.save))
        if self._program.instructions:
            lossy = self.lossy and storage_format(self.lossy)
            # A first step shows whether the calls in which all is kept are as they were planned.
            tape = Tape(self._program, lossy, may_pause=self._steps > 0, guard=guard)
            guard.cursor = tape.cursor
            self._steps += 1
            step.enter(tape)
        if self._logits.sites:
            step.enter(Tiling(self._logits, GuardedLedger(guard)))
        return self

    def _applies(self) -> bool:
        if not (torch.is_grad_enabled() and savings_are_on()):
            return False
        if is_first_forward() or is_recomputing():  # within a checkpoint nothing is kept anyway
            return False
        if any(_open.steps):
            raise RuntimeError("plans cannot be nested; make one plan for the whole step")
        if inside_functorch():
            if self.peak_bytes >= self.frontier[-1].peak_bytes:  # it is the plain step
                return False
            raise RuntimeError(
                "a plan cannot keep its budget within torch.func transforms, which allow no "
                "saved-tensor hooks. Use torch.autograd.grad, or leave the plan out"
            )
        refuse_graph_capture("A plan", "the host rewinds and checks each recomputation")
        return True

    @_AlwaysClosing
    def __exit__(self, *error: Any) -> None:
        _close_steps(_open.steps, len(_open.steps) - 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in {"_entries", "_instructions"} & state.keys():  # as in older pickles
            state["_program"] = Program(state.pop(name))
        vars(self).update({name: state[name] for name in state.keys() & self.__annotations__})

    def __repr__(self) -> str:
        return f"<Plan {self._headline()}>"

    def __str__(self) -> str:
        least = format_bytes(self.frontier[0].peak_bytes)
        grade = grade_of(self._logits.is_reordered, self.lossy)
        lines = [f"plan for {format_bytes(self.budget_bytes)} ({grade}): {self._headline()}"]
        lines += [f"  {line}" for line in table(self._by_module, Shares())]
        lines += self._logits.report
        lines.append(f"the least feasible budget is {least}")
        return "\n".join(lines + textwrap.wrap(self._floor, _COLUMNS, break_long_words=False))

    def _headline(self) -> str:
        plain = self.frontier[-1]
        share, ratio = self.peak_bytes / max(plain.peak_bytes, 1), self.seconds / plain.seconds
        return (
            f"step peak {format_bytes(self.peak_bytes)}, {share:.0%} of the plain step's; "
            f"predicted time {self.seconds * 1000:.0f} ms, {ratio:.2f}x"
        )

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the frontier, with this plan marked on it, and returns the matplotlib Figure.

        Args:
            path: A file to save the figure to.

        Example:
            >>> import torch, tightfit
            >>> from torch import nn
            >>> model, x = nn.Linear(8, 8), torch.randn(4, 8)
            >>> figure = tightfit.plan(lambda: model(x).sum(), "100%").plot()
            >>> figure.axes[0].get_xlabel()
            'step peak (MiB)'
        """
        return plot_frontier(self.frontier, Tradeoff(self.peak_bytes, self.seconds), path)

    def state_dict(self) -> dict[str, Any]:
        """The plan as plain data, which JSON and `torch.load(weights_only=True)` accept.

        Example:
            >>> import torch, tightfit
            >>> from torch import nn
            >>> model, x = nn.Linear(8, 8), torch.randn(4, 8)
            >>> tightfit.plan(lambda: model(x).sum(), "1MiB").state_dict()["budget_bytes"]
            1048576
        """
        instructions, calls = self._program.instructions, self._program.calls
        return {
            "format_version": FORMAT_VERSION,
            "budget_bytes": self.budget_bytes,
            "peak_bytes": self.peak_bytes,
            "seconds": self.seconds,
            "lossy": self.lossy,
            "frontier": list(map(list, self.frontier)),
            "operators": [
                [name, elements, is_minor, list(map(list, treatments))]
                for name, elements, is_minor, treatments in instructions
            ],
            "calls": list(map(list, calls[:OUTERMOST])),
            "footprint": [0, 0],  # the format has it, but nothing reads it
            "modules": {name: list(shares) for name, shares in self._by_module.items()},
            "floor": self._floor,
            "largest_saved": self._largest_saved,
            "logits": self._logits.state(),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Plan:
        """Restores a saved plan, without planning again.

        Args:
            state: What `state_dict` returned.

        Example:
            >>> import torch, tightfit
            >>> from torch import nn
            >>> model, x = nn.Linear(8, 8), torch.randn(4, 8)
            >>> plan = tightfit.plan(lambda: model(x).sum(), "1MiB")
            >>> tightfit.Plan.from_state_dict(plan.state_dict()).peak_bytes == plan.peak_bytes
            True
        """
        version = state.get("format_version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(f"this plan has format version {version}; upgrade tightfit to load it")
        try:
            if state["lossy"] is not None:
                storage_format(state["lossy"])
            if version not in (1, FORMAT_VERSION):
                raise KeyError("format_version")
            if not state["frontier"]:
                raise KeyError("frontier")
            instructions = [_instruction(*row) for row in state["operators"]]
            calls = [] if version == 1 else [_module_call(*row) for row in state["calls"]]
            return cls(
                budget_bytes=int(state["budget_bytes"]),
                peak_bytes=int(state["peak_bytes"]),
                seconds=float(state["seconds"]),
                lossy=state["lossy"],
                frontier=[Tradeoff(int(peak), float(time)) for peak, time in state["frontier"]],
                _program=Program(instructions, calls),
                _by_module={name: Shares(*map(int, row)) for name, row in state["modules"].items()},
                _largest_saved=int(state.get("largest_saved", 0)),
                _floor="" if version == 1 else str(state["floor"]),
                _logits=LogitsPlan() if version == 1 else LogitsPlan.from_state(state["logits"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"this is not the state_dict of a plan: {error!r}") from None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces this plan by a saved one.

        Args:
            state: What `state_dict` returned.

        Example:
            >>> import torch, tightfit
            >>> from torch import nn
            >>> model, x = nn.Linear(8, 8), torch.randn(4, 8)
            >>> plan = tightfit.plan(lambda: model(x).sum(), "1MiB")
            >>> plan.load_state_dict(tightfit.plan(lambda: model(x).sum(), "2MiB").state_dict())
            >>> plan.budget_bytes
            2097152
        """
        vars(self).update(vars(self.from_state_dict(state)), _steps=0)


def grade_of(is_reordered: bool, lossy: str | None) -> str:
    grades = []
    if is_reordered:
        grades.append("reordered")
    if lossy is not None:
        grades.append(f"lossy, {lossy}")
    return " and ".join(grades) or "exact"


def is_under_a_plan() -> bool:
    """Whether a plan is open in this thread, or the planner is running a step."""
    return bool(_open.steps) or any(isinstance(mode, Follower) for mode in dispatch_modes())


def _instruction(name: str, elements: int, is_minor: bool, rows: list[list[int]]) -> Instruction:
    treatments = (
        Treatment(int(position), int(builds), bool(is_packed), bool(as_mask))
        for position, builds, is_packed, as_mask in rows
    )
    return Instruction(str(name), int(elements), bool(is_minor), tuple(treatments))


def _module_call(
    kind: str, start: int, stop: int, after: int, saved: int, keeps: bool
) -> ModuleCall:
    return ModuleCall(str(kind), int(start), int(stop), int(after), int(saved), bool(keeps))
