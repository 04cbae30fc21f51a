"""Fills in the times of a problem: of each kernel, and of the host's work around it."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tightfit.budget.probe.costs import Costs, assumed_costs, measured_costs
from tightfit.budget.probe.records import Work
from tightfit.budget.search.problem import Problem
from tightfit.budget.search.simulate import Arrays

KernelSeconds = Callable[[Work, int, int], float]
"""It takes the work, the bytes that it touches, and its multiplications."""


def estimated(problem: Problem, counts_products: bool = True) -> Arrays:
    """With times guessed from sizes, which are the same in every run."""
    costs = assumed_costs(problem.device)
    rate = costs.multiplications_per_second if counts_products else math.inf

    def kernel_seconds(_: Work, nbytes: int, multiplications: int) -> float:
        return nbytes / costs.bytes_per_second + multiplications / rate

    return _priced(problem, costs, kernel_seconds)


def timed(problem: Problem, seconds_of: Callable[[Work], float]) -> Arrays:
    return _priced(problem, measured_costs(problem.device), lambda work, *_: seconds_of(work))


def _priced(problem: Problem, costs: Costs, kernel_seconds: KernelSeconds) -> Arrays:
    operators = problem.arrays.operators.copy()
    watching = np.zeros(len(operators))  # the tape's time for each operator that it sees
    for number, operator in enumerate(problem.operators):
        kernel = kernel_seconds(operator.work, operator.touched_bytes, operator.multiplications)
        share = costs.share_around(operator.touched_bytes)
        per_call, row = share * costs.per_call, operators[number]
        row["seconds"] = costs.together(kernel, per_call)
        row["record_seconds"] = costs.together(kernel, per_call / 2) - kernel
        watching[number] = costs.together(kernel, share * costs.per_operator) - kernel

    def seconds_of_packing(work: Work, nbytes: int) -> float:
        host = costs.share_around(nbytes) * costs.per_call
        return costs.together(kernel_seconds(work, 2 * nbytes, 0), host)

    values = problem.arrays.values.copy()
    for row, value in zip(values, problem.values, strict=True):
        for name, packing in (("packed", value.packing), ("mask", value.mask)):
            if packing is not None:
                row[f"{name}_seconds"] = seconds_of_packing(packing.pack, row["nbytes"])
                row[f"{name}_load_seconds"] = seconds_of_packing(packing.unpack, row["nbytes"])

    calls = problem.arrays.calls.copy()
    innermost = np.zeros(len(operators), np.int64)
    for number, call in enumerate(calls):  # a call comes before those within it
        innermost[call["start"] : call["stop"]] = number
    per_view = costs.share_around(0) * costs.per_operator  # most of that is the dispatch
    calls["seconds"] = np.bincount(innermost, watching, len(calls)) + calls["views"] * per_view
    return problem.arrays._replace(values=values, operators=operators, calls=calls)
