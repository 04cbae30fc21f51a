"""Planning's trial, in which the first run finds the logits and all later ones tile them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from tightfit.budget.probe.probe import Probe
from tightfit.budget.probe.step_trial import StepTrial
from tightfit.budget.search.problem import Problem, build_problem, plain_peak_of
from tightfit.logits.ledger import OpenLedger, TileLedger
from tightfit.logits.sites import LogitsPlan
from tightfit.logits.survey import Survey
from tightfit.logits.tiling import Tiling
from tightfit.storage.meter import measurement_of, traced


@contextmanager
def _nested(outer: AbstractContextManager[object], inner: Tiling) -> Iterator[None]:
    with outer, inner:
        yield


class TiledTrial(StepTrial):
    def __init__(self, forward: Callable[[], Tensor], reorder: bool):
        super().__init__(forward)
        self.logits = LogitsPlan({}, reorder)

    def step(
        self, context: AbstractContextManager[object], ledger: TileLedger | None = None
    ) -> Callable[[], None]:
        return super().step(_nested(context, Tiling(self.logits, ledger)))

    def survey(self, new_probe: Callable[[], Probe]) -> Probe:
        """The first run. A step that cannot take deferred logits is planned without them."""
        probe, survey = new_probe(), Survey(self.logits.reorders)
        try:
            probe.follow(super().step(_nested(probe, survey)))
        except Exception as error:
            if not survey.has_deferred or isinstance(error, (torch.OutOfMemoryError, OSError)):
                raise
            first_line = str(error).partition("\n")[0]
            reason = f"{type(error).__name__}: {first_line}"
        else:
            self.logits = survey.findings()
            return probe
        self.logits = self.logits._replace(report=(f"logits: not tiled, since that gave {reason}",))
        probe = new_probe()
        probe.follow(self.step(probe))  # a fault of the step's own is raised here
        return probe

    def problem(self, probe: Probe) -> tuple[Problem, int]:
        """Runs the probe. Returns the tiled step's problem, and the peak of the plain step."""
        ledger = OpenLedger()
        step = self.step(probe, ledger)
        trace = traced(lambda: probe.follow(step))
        plain_trace = ledger.plain_events(trace)  # which also closes the ledger
        # The timeline keeps the trace that it reads last, and the search needs the tiled step's.
        plain_peak = plain_peak_of(probe, plain_trace) if self.logits.sites else None
        problem = build_problem(probe, trace)
        return problem, problem.plain_peak if plain_peak is None else plain_peak

    def run_until(self, runs: int) -> None:
        """Runs the step in the least memory, until it has run so many times in all."""
        while self.runs < runs:
            probe = Probe(None)
            probe.follow(self.step(probe))

    def plain_peak(self, device: torch.device) -> int:
        """As measured, which takes that much memory."""
        return measurement_of(traced(super().step(nullcontext())), device).peak_bytes
