"""Writes docs/hazards.md: the cases of tests/hazards.py, on tightfit's checkpoint and torch's."""

import functools
import runpy
import sys
import warnings
from pathlib import Path

import torch
import torch.utils.checkpoint

import tightfit

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))  # the cases are the tests' own

INTRODUCTION = f"""\
# Hazards

Ordinary code on which a checkpoint can go wrong, run with tightfit's and with torch's, in both
forms. `python scripts/hazards.py` writes this page from `tests/hazards.py`, here with torch
{torch.__version__.partition("+")[0]} on a CPU.

- **exact**: outputs, gradients, buffers and random states are bit-equal to the plain step's.
- **order**: equal but for the order in which a gradient is summed.
- **error**: it raises. tightfit's errors name the cause and the way out.
- **WRONG**: something differs, and nothing is raised.

| Case | tightfit | tightfit, reentrant | torch | torch, reentrant |
|---|---|---|---|---|
"""


def outcome(step, run) -> str:
    from twin import assert_exact, observe

    try:
        observe(step, run)
    except Exception:
        return "error"
    for label, up_to_order in (("exact", False), ("order", True)):
        try:
            assert_exact(step, run, up_to_order)
        except (AssertionError, TypeError):
            continue
        return label
    return "**WRONG**"


def main() -> None:
    warnings.simplefilter("ignore")
    runs = [
        functools.partial(checkpoint, use_reentrant=reentrant)
        for checkpoint in (tightfit.checkpoint, torch.utils.checkpoint.checkpoint)
        for reentrant in (False, True)
    ]
    rows = [
        f"| {hazard.step.__doc__} | {' | '.join(outcome(hazard.step, run) for run in runs)} |\n"
        for hazard in runpy.run_path(str(ROOT / "tests" / "hazards.py"))["HAZARDS"].values()
    ]
    (ROOT / "docs" / "hazards.md").write_text(INTRODUCTION + "".join(rows))


if __name__ == "__main__":
    main()
