"""A plan as its user holds it: a context manager that can be printed, saved and loaded."""

from __future__ import annotations

import functools
import os
import textwrap
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tightfit.budget.report import Shares, Tradeoff, plot_frontier, table
from tightfit.budget.runtime.follower import Follower
from tightfit.budget.runtime.instructions import (
    Footprint,
    Instruction,
    ModuleCall,
    Program,
    Treatment,
)
from tightfit.budget.runtime.packing import storage_format
from tightfit.budget.runtime.tape import Tape
from tightfit.core.devices import refuse_graph_capture
from tightfit.core.torch_private import dispatch_modes, inside_functorch
from tightfit.logits.sites import LogitsPlan
from tightfit.logits.tiling import Tiling
from tightfit.recompute.region import is_first_forward, is_recomputing
from tightfit.replay.kernel_settings import share_cudnns_choices_with_the_backward
from tightfit.storage.meter import format_bytes
from tightfit.storage.saved import savings_are_on

FORMAT_VERSION = 2  # version 1 had no module calls, no floor and no logits
# The tape pauses where all is kept. On one step in so many it does not, to see if that has grown.
_STEPS_PER_CHECK = 32
_COLUMNS = 100
_ADVICE = (
    "Plan on the largest step, with padding if any has it, or make a plan for each kind of step."
)


class _Open(threading.local):
    def __init__(self) -> None:
        self.tapes: list[Tape | None] = []
        self.tiling: Tiling | None = None  # that of the one open tape


_open = _Open()


def _close_tapes(tapes: list[Tape | None], depth: int) -> None:
    while len(tapes) > depth:
        if (tape := tapes[-1]) is not None:
            tape.__exit__(None, None, None)
            _open.tiling = None
        tapes.pop()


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
        weakref.finalize(bound, _close_tapes, _open.tapes, len(_open.tapes))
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
    _footprint: Footprint
    _by_module: dict[str, Shares]
    _floor: str = ""  # in words
    _logits: LogitsPlan = LogitsPlan()  # noqa: RUF009, since it is immutable
    _advice: str = field(default=_ADVICE, init=False)
    _has_warned: bool = field(default=False, init=False)
    _steps: int = field(default=0, init=False)

    def __enter__(self) -> Plan:
        tape = self._new_tape() if self._program.instructions and torch.is_grad_enabled() else None
        _open.tapes.append(tape)
        if tape is not None:
            tape.__enter__()
            if self._logits.sites:  # it is closed along with the tape
                _open.tiling = Tiling(self._logits, on_difference=self._logits_differ).__enter__()
        return self

    def _new_tape(self) -> Tape | None:
        if not savings_are_on() or is_first_forward() or is_recomputing():
            return None  # within a checkpoint nothing is kept anyway
        if any(_open.tapes):
            raise RuntimeError("plans cannot be nested; make one plan for the whole step")
        if inside_functorch():
            warnings.warn("a plan saves no memory within torch.func transforms", stacklevel=3)
            return None
        refuse_graph_capture("A plan", "the host rewinds and checks each recomputation")
        share_cudnns_choices_with_the_backward()
        may_pause = self._steps % _STEPS_PER_CHECK > 0
        self._steps += 1
        return Tape(self._program, self.lossy and storage_format(self.lossy), may_pause)

    @_AlwaysClosing
    def __exit__(self, *error: Any) -> None:
        tape, tiling = _open.tapes[-1], _open.tiling
        _close_tapes(_open.tapes, len(_open.tapes) - 1)
        if tape and not (error[0] or self._has_warned) and (difference := self._difference(tape)):
            self._warn(difference)
        if tape and tiling and not error[0] and tape.footprint.saved_bytes:
            tiling.note_missed_sites()

    def _logits_differ(self, difference: str, extra_bytes: float) -> None:
        if extra_bytes > self.budget_bytes - self.peak_bytes:
            self._warn(difference)

    def _warn(self, difference: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"This step differs from the planned one: {difference}. Its results are not "
                f"affected, but it may exceed the budget of {format_bytes(self.budget_bytes)}. "
                f"{self._advice}",
                stacklevel=3,
            )

    def _difference(self, tape: Tape) -> str | None:
        saved, held = (a - b for a, b in zip(tape.footprint, self._footprint, strict=True))
        slack = max(self.budget_bytes - self.peak_bytes, self.budget_bytes // 100)
        if tape.cursor.difference is not None:
            return tape.cursor.difference
        if saved > slack:
            return f"it saves {format_bytes(saved)} more for the backward"
        extra, unused = tape.cursor.most_extra_bytes, (1 - tape.cursor.fill) * self.budget_bytes
        if extra - unused > max(slack, self.budget_bytes // 10):
            return f"a layer needs {format_bytes(extra)} more, as for a padding mask"
        if held > slack:
            return f"{format_bytes(held)} more of its results, such as logits, are still held"
        return None

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in {"_entries", "_instructions"} & state.keys():  # as in older pickles
            state["_program"] = Program(state.pop(name))
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"<Plan {self._headline()}>"

    def __str__(self) -> str:
        least = format_bytes(self.frontier[0].peak_bytes)
        grade = summary_of(self).grade
        lines = [f"plan for {format_bytes(self.budget_bytes)} ({grade}): {self._headline()}"]
        lines += [f"  {line}" for line in table(self._by_module)]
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
            "operators": [[*i[:3], list(map(list, i.treatments))] for i in instructions],
            "calls": list(map(list, calls[:-1])),
            "footprint": list(self._footprint),
            "modules": {name: list(shares) for name, shares in self._by_module.items()},
            "floor": self._floor,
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
                _footprint=Footprint(*map(int, state["footprint"])),
                _by_module={name: Shares(*map(int, row)) for name, row in state["modules"].items()},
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
        vars(self).update(vars(self.from_state_dict(state)), _has_warned=False, _steps=0)


class Summary(NamedTuple):
    grade: str
    shares: Shares  # of all modules together
    tiles_logits: bool
    floor: str


def summary_of(plan: Plan) -> Summary:
    grades = ["reordered"] * plan._logits.is_reordered + [f"lossy, {plan.lossy}"] * bool(plan.lossy)
    shares = Shares(*map(sum, zip(*plan._by_module.values(), strict=True)))
    tiles = any(handling.defers for handling in plan._logits.sites.values())
    return Summary(" and ".join(grades) or "exact", shares, tiles, plan._floor)


def set_advice(plan: Plan, advice: str) -> None:
    """Replaces the end of the warning about a step that differs from the planned one."""
    plan._advice = advice


def allow_for_results(plan: Plan, nbytes: int) -> None:
    """For a plan that is closed while its forward's results are alive, unlike the planned step."""
    plan._footprint = plan._footprint._replace(held_bytes=plan._footprint.held_bytes + nbytes)


def is_under_a_plan() -> bool:
    """Whether a plan is open in this thread, or the planner is running a step."""
    return bool(_open.tapes) or any(isinstance(mode, Follower) for mode in dispatch_modes())


def _instruction(name: str, elements: int, is_minor: bool, rows: list[list[int]]) -> Instruction:
    treatments = (Treatment(int(at), int(n), bool(p), bool(m)) for at, n, p, m in rows)
    return Instruction(str(name), int(elements), bool(is_minor), tuple(treatments))


def _module_call(
    kind: str, start: int, stop: int, after: int, saved: int, keeps: bool
) -> ModuleCall:
    return ModuleCall(str(kind), int(start), int(stop), int(after), int(saved), bool(keeps))
