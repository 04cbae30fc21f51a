"""The `rounding` and `fp8` tables: how to round, how to add up, and today's formats."""

from __future__ import annotations

import functools

import torch

import tightfit
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.tables import ABSENT, ACCURACY, LOSS, PEAK, cell, gap_in
from tightfit.lab.reproduce.workspace import TINY_GPT, Workspace, describe

_SMOKE = "model=convnet data=fashion_sample train.max_steps=1"
_HELD = "precision.master_weights=false"
_SUMS = "precision=bf8 precision.accumulator=e6m9"


def _fixed_point() -> dict[str, str]:
    rows = {"fp32": ""}
    for format in ("q6.10", "q8.8"):
        for mode in ("nearest", "stochastic"):
            overrides = f"precision.format={format} precision.rounding={mode} {_HELD}"
            rows[f"{format}, {mode}"] = overrides
    return rows


def _narrow_sums() -> dict[str, str]:
    return {
        "fp32": "",
        "e5m2, exact sums": "precision=bf8",
        "e5m2, e6m9 sums": f"{_SUMS} precision.chunk=null",
        "e5m2, e6m9 sums in chunks of 64": _SUMS,
        "e5m2, first and last layer in fp32": "precision=bf8 precision.keep_fp32=[first,last]",
    }


def _bf16_updates() -> dict[str, str]:
    rows = {"fp32": ""}
    for update in ("nearest", "stochastic", "kahan"):
        rows[f"bf16, {update}"] = f"precision.format=bf16 {_HELD} precision.update={update}"
    for name, overrides in list(rows.items()):
        rows[f"{name}, at a hundredth of the rate"] = f"{overrides} optim.lr=0.001"
    return rows


_FINDINGS = {  # each with the overrides of its rows, by their names
    "Gupta et al. 2015: 16-bit fixed point trains with stochastic rounding, at little or no "
    "loss": _fixed_point(),
    "Wang et al. 2018: (1,5,2) data trains with (1,6,9) sums in chunks; end layers are "
    "sensitive": _narrow_sums(),
    "Zamirai et al. 2020: with bf16 weights, stochastic or Kahan updates end within -0.1 to "
    "+0.2": _bf16_updates(),
}
_NVFP4 = "precision=nvfp4"
_RECIPES = {
    "fp32": "precision=fp32",
    "e5m2 both ways": "precision=bf8 precision.products_only=true",
    **{name: f"precision={name}" for name in ("hfp8", "fp8", "fp8_blocks", "mxfp8", "mxfp4")},
    "nvfp4": _NVFP4,
    "nvfp4, no Hadamard transform": f"{_NVFP4} precision.hadamard=0",
    "nvfp4, no two-dimensional blocks": f"{_NVFP4} precision.weights=nvfp4",
    "nvfp4, no stochastic rounding": f"{_NVFP4} precision.activation_gradients=nearest",
}
_SUM_LENGTHS = (256, 1024, 4096, 16_384, 65_536)


def rounding(workspace: Workspace) -> list[Sheet]:
    setting = "experiment=rounding " + workspace.by_scale(
        smoke=_SMOKE, cpu="", paper="train.max_steps=null"
    )
    seeds = workspace.by_scale(smoke=1, cpu=3, paper=5)
    findings = {
        claim: dict(workspace.shortened(rows.items(), smoke=2)) for claim, rows in _FINDINGS.items()
    }
    variants = {overrides: overrides for rows in findings.values() for overrides in rows.values()}
    trained = workspace.trained(setting, variants, seeds)
    sheets = []
    for claim, rows in findings.items():
        groups = {name: trained[overrides] for name, overrides in rows.items()}
        cells = [[name, cell(group, ACCURACY), cell(group, LOSS)] for name, group in groups.items()]
        sheets.append(Sheet(["Arithmetic", ACCURACY.name, LOSS.name], cells, title=claim))
    sheets[-1].notes = [
        "These papers' claims are tested as findings, on another model and other data; their "
        "tables are not quoted. Fixed point and bf16 round every point, and have no master "
        "weights and no loss scale. The e5m2 rows have both, and only the Linear layer, whose "
        "forward adds 1,568 terms, has the narrow sums.",
        describe(setting, seeds),
    ]
    return [*sheets, _long_sums(workspace)]


def _long_sums(workspace: Workspace) -> Sheet:
    accumulators = {
        "Nearest": tightfit.Accumulator("e6m9", chunk=None),
        "Stochastic": tightfit.Accumulator("e6m9", "stochastic", chunk=None),
        "Nearest, chunks of 64": tightfit.Accumulator("e6m9", chunk=64),
    }

    def errors(count: int) -> list[float]:
        terms = 2 * torch.rand(32, count, device=workspace.device)
        exact = terms.double().sum(1)
        sums = [accumulator.sum(terms, 1) for accumulator in accumulators.values()]
        return [(each / exact - 1).abs().mean().item() for each in sums]

    rows = []
    for count in workspace.shortened(_SUM_LENGTHS, smoke=1):
        found = workspace.measured(f"sums of {count}", functools.partial(errors, count))
        rows.append([f"{count:,}", *(f"{error:.2%}" for error in found)])
    note = (
        "The mean relative error of 32 sums of terms drawn evenly from 0 to 2, against float64. "
        "Wang et al. 2018 find that chunks and stochastic rounding make such sums work."
    )
    return Sheet(["Terms", *accumulators], rows, "A long sum in (1,6,9)", [note], labels=0)


def fp8(workspace: Workspace) -> list[Sheet]:
    setting = workspace.by_scale(
        smoke=f"experiment=nanogpt {TINY_GPT} train.max_steps=1",
        cpu="experiment=nanogpt train.max_steps=600",
        paper="experiment=nanogpt_gpu",
    )
    seeds = workspace.by_scale(smoke=1, cpu=3, paper=3)
    names = ["fp32", "nvfp4"] if workspace.is_smoke else list(_RECIPES)
    trained = workspace.trained(setting, {name: _RECIPES[name] for name in names}, seeds)
    rows = []
    for name, group in trained.items():
        base = "nvfp4" if name.startswith("nvfp4,") else "fp32"
        paired = cell(group.against(trained[base]), gap_in(LOSS))
        gap = ABSENT if name == base else f"{paired} from {base}"
        rows.append([name, cell(group, LOSS), gap, cell(group, PEAK)])
    notes = [
        "No paper has these figures for this model. Every recipe rounds only what products read, "
        "the head's too. A gap is the mean over the seeds of the difference between two runs with "
        "the same seed, ± its standard error.",
        describe(f"{setting} precision=PRECISION", seeds),
    ]
    columns = ["Recipe", LOSS.name, "Gap", PEAK.name]
    return [Sheet(columns, rows, "Training in 8 and 4 bits", notes)]
