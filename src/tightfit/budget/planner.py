"""`plan`: probes a step, searches for plans, and checks its choice with the meter."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from tightfit.budget.amounts import BudgetError, parse_budget
from tightfit.budget.plans import Plan
from tightfit.budget.probe.costs import measured_costs
from tightfit.budget.probe.probe import Probe
from tightfit.budget.probe.records import Work
from tightfit.budget.probe.tiled_trial import TiledTrial
from tightfit.budget.progress import Progress
from tightfit.budget.report import Tradeoff
from tightfit.budget.runtime.instructions import Program
from tightfit.budget.runtime.packing import storage_format
from tightfit.budget.runtime.tape import Tape
from tightfit.budget.search import prices, search
from tightfit.budget.search.floor import describe_floor
from tightfit.budget.search.problem import Problem
from tightfit.budget.search.simulate import keeping_all
from tightfit.budget.search.solution import program_of, shares_of
from tightfit.core.collector import postpone_older_collections
from tightfit.core.denormals import THREADS_DIFFER, parts_keep_the_bits
from tightfit.core.devices import refuse_graph_capture
from tightfit.core.restoring import Restoring, interruptible
from tightfit.core.torch_private.modes import inside_functorch
from tightfit.core.torch_private.profiler import profiler_is_running
from tightfit.logits.sites import LogitsPlan
from tightfit.replay.kernel_settings import share_cudnns_choices_with_the_backward
from tightfit.storage.meter import format_bytes, measurement_of, traced

# Ranks that communicate within the step must all run it equally often, whatever each one finds.
# Up to five runs come before the first measurement of a choice.
_RUNS_WITH_OTHER_RANKS = 7
_NEAR_THE_LEAST = 1.25  # times its peak; a larger budget gains nothing from a better least plan


@interruptible
def plan(
    forward: Callable[[], Tensor],
    budget: int | float | str,
    lossy: str | None = None,
    *,
    reorder: bool = False,
    repeatable: bool = False,
    progress: bool | None = None,
) -> Plan:
    """Finds the fastest way to run a step within `budget`: what to keep, pack or recompute.

    Planning needs little more memory than the budget. It leaves weights, gradients, buffers and
    random generators as they were.

    Args:
        forward: Runs the model and returns the loss. Planning calls it a few times.
        budget: The limit on the step peak: a number of bytes, a size such as "2GiB", a share of
            the plain step's peak such as "40%", or "min" for the least budget that works.
        lossy: A format such as "int8", in which the plan may store activations. Without one, the
            plan is exact.
        reorder: Let the plan run a language model's head and loss in tiles, so that the logits are
            never whole. Sums are then taken in another order, so results are not bit-equal.
        repeatable: Estimate costs from sizes instead of timing them, so that every process makes
            the same plan. A lossy run needs this to be reproducible from its seed.
        progress: Whether to draw a progress bar on stderr once planning has taken two seconds. By
            default there is one in a terminal or a notebook.

    Raises:
        BudgetError: If no plan fits. Its `minimum` is the least budget that works.

    Example:
        >>> import torch, tightfit
        >>> from torch import nn
        >>> model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(8)])
        >>> x = torch.randn(512, 32)
        >>> plan = tightfit.plan(lambda: model(x).sum(), "60%")
        >>> with plan:
        ...     loss = model(x).sum()
        >>> loss.backward()
        >>> plan.peak_bytes <= plan.budget_bytes
        True
    """
    if not callable(forward):
        raise TypeError(
            f"plan takes a function that returns the loss, not {type(forward).__name__}"
        )
    if not isinstance(reorder, bool):
        raise TypeError(f"reorder must be True or False, not {reorder!r}")
    amount = parse_budget(budget)
    if profiler_is_running() or inside_functorch() or torch.is_inference_mode_enabled():
        raise RuntimeError(
            "plan cannot run within measure, a profiler, torch.func or inference mode"
        )
    refuse_graph_capture("Planning", "it times the step")
    share_cudnns_choices_with_the_backward()
    format = None if lossy is None else storage_format(lossy)

    with Restoring() as planning, Progress(progress) as bar, TiledTrial(forward, reorder) as trial:
        problem, plain = _study(trial, format, bar, planning)

        def peak_of(candidate: search.Candidate) -> int:
            bar.stage("measuring a plan", 0.7)
            tape = Tape(program_of(problem, candidate.state), format)
            return measurement_of(traced(trial.step(tape)), problem.device).peak_bytes

        candidates = _candidates(problem, amount.in_bytes(plain.peak_bytes), repeatable, bar)
        room = max(amount.in_bytes(plain.peak_bytes), candidates[0].peak)
        if room >= plain.peak_bytes:
            # The plain step may be chosen, and its peak was only worked out. That misses tiles'
            # effects, and what a compiled backward holds once it has cleared its saved tensors.
            plain = plain._replace(peak_bytes=trial.plain_peak(problem.device))
        candidates = [candidate for candidate in candidates if candidate.peak < plain.peak_bytes]
        if candidates and problem.device.type != "cpu":
            # On an accelerator the checks of rebuilt values take memory that the search does not
            # predict. The least budget is promised to work, so it is measured.
            candidates[0] = candidates[0]._replace(peak=peak_of(candidates[0]))
            candidates[1:] = [c for c in candidates[1:] if c.peak > candidates[0].peak]
        tradeoffs = [Tradeoff(c.peak, plain.seconds + c.seconds) for c in candidates]
        limit = amount.in_bytes(plain.peak_bytes)
        chosen, peak = None, plain.peak_bytes
        communicates = problem.timeline.communicates
        if limit < plain.peak_bytes and candidates:
            tries = _RUNS_WITH_OTHER_RANKS - trial.runs if communicates else len(candidates)
            chosen, peak = _choose(candidates, limit, peak_of, tries)
        if communicates:
            trial.run_until(_RUNS_WITH_OTHER_RANKS)
    if amount.takes_the_least:
        if peak >= plain.peak_bytes:
            chosen, peak = None, plain.peak_bytes
        limit = peak
    least = candidates[0].state if candidates else None
    floor = describe_floor(problem, least, bool(lossy), trial.logits)
    if peak > limit:
        minimum = min(peak, plain.peak_bytes)
        denormals = "" if parts_keep_the_bits(problem.device) else f" {THREADS_DIFFER}"
        refusal = _refusal(limit, minimum, plain.peak_bytes)
        raise BudgetError(f"{refusal} {floor}{denormals}", minimum)

    state = None if chosen is None else candidates[chosen].state
    return Plan(
        budget_bytes=limit,
        peak_bytes=peak,
        seconds=plain.seconds if chosen is None else tradeoffs[chosen].seconds,
        lossy=lossy,
        frontier=[*tradeoffs, plain],
        _program=Program([]) if state is None else program_of(problem, state),
        _by_module=shares_of(problem, state),
        _floor=floor,
        _largest_saved=max((save.nbytes for save in problem.saves), default=0),
        _logits=LogitsPlan() if state is None and trial.logits.sites else trial.logits,
    )


def _candidates(
    problem: Problem, limit: int, repeatable: bool, bar: Progress
) -> list[search.Candidate]:
    if not problem.values:  # tiles alone may save memory
        return [search.Candidate(problem.plain_peak, 0, keeping_all(0))]
    advance = bar.stage("searching for the least budget", 0.3)
    priced = prices.estimated(problem)
    without_products = prices.estimated(problem, counts_products=False)
    least = search.LeastSearch(without_products, priced, problem.plain_peak)
    first = least.first(advance)
    if not repeatable:
        priced = prices.timed(problem, _seconds_of)
    advance = bar.stage("searching for the fastest plans", 0.5)
    found = search.frontier(priced, problem.plain_peak, first, advance)
    if limit > _NEAR_THE_LEAST * found[0].peak or not least.is_worth_repeating:
        return found
    improved = least.improved(bar.stage("improving the least plan", 0.8))
    states = [*(candidate.state for candidate in found), *least.runners_up]
    better = search.with_least(states, priced, problem.plain_peak, improved)
    # It may be a little higher, and much faster. What a roomy plan calls the least must still work.
    return found if found[0].peak <= limit < better[0].peak else better


def _choose(
    candidates: list[search.Candidate],
    limit: int,
    peak_of: Callable[[search.Candidate], int],
    tries: int,
) -> tuple[int, int]:
    """The index and measured peak of the fastest candidate that fits, or else of the smallest."""
    margin = 0  # by which a prediction has fallen short
    for _ in range(tries - 1):
        number = max((n for n, c in enumerate(candidates) if c.peak + margin <= limit), default=0)
        if number == 0:
            break
        if (peak := peak_of(candidates[number])) <= limit:
            return number, peak
        margin = max(peak - candidates[number].peak, 2 * margin)
    return 0, peak_of(candidates[0])


def _refusal(limit: int, minimum: int, plain_peak: int) -> str:
    share = math.ceil(1000 * minimum / plain_peak) / 10  # rounded up, so that it works too
    return (
        f"no plan fits a budget of {format_bytes(limit)}. The least that works is {minimum:,} "
        f"bytes ({format_bytes(minimum)}, or {share}% of the plain step's "
        f"{format_bytes(plain_peak)})."
    )


# Work keeps the time that it first took, so that plans made in one process agree with each other.
_seconds: dict[Hashable, float] = {}


def _seconds_of(work: Work) -> float:
    return _seconds[torch.get_num_threads(), work.kind]


def _study(
    trial: TiledTrial, format: str | None, bar: Progress, planning: Restoring
) -> tuple[Problem, Tradeoff]:
    """Returns the problem, and the plain step's peak and time.

    It probes twice, because a first run also fills caches, which takes other time and memory.
    """
    # The first of these two calls only looks for cycles. The second postpones, if it found none.
    with Restoring() as surveying:
        postpone_older_collections(trial, until=surveying)
        first = trial.survey(lambda: Probe(format, bar.stage("running the step", 0.25)))
    postpone_older_collections(trial, until=planning)
    second = Probe(format, bar.stage("timing the step", 0.33), first.timeline.now)
    problem, plain_peak = trial.problem(second)

    threads, latency = torch.get_num_threads(), measured_costs(problem.device).latency
    earlier, later = _median_seconds(first), _median_seconds(second)
    for kind, seconds in later.items():
        least = min(seconds, earlier.get(kind, seconds))
        _seconds.setdefault((threads, kind), max(least - latency, 0))
    whole_step = threads, hash(tuple(later)), len(second.operators)
    fastest = min((first, second), key=lambda p: p.forward_seconds + p.backward_seconds)
    forward = max(fastest.forward_seconds - latency * len(second.operators), 0)
    _seconds.setdefault(whole_step, forward + fastest.backward_seconds)
    return problem, Tradeoff(plain_peak, _seconds[whole_step])


def _median_seconds(probe: Probe) -> dict[Hashable, float]:
    works = [operator.work for operator in probe.operators]
    works += probe.packings.works()
    samples = defaultdict(list)
    for work in works:
        samples[work.kind].append(work.seconds)
    return {kind: statistics.median(seconds) for kind, seconds in samples.items()}
