"""Diagnostics are those of the real step, also of the last one before a run diverges."""

import json
import math

import pytest
from run_files import assert_same_run, rows_of, summary_of, weights_of
from wandb_log import wandb_records

from tightfit.lab.diagnoses import first_break
from tightfit.lab.errors import UsageError
from tightfit.lab.runs.folder import RunFolder

OWN = "model=custom model._target_=probed.Net train.batch_size=16"
PROBED = """
from pathlib import Path
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.late, self.early = nn.Linear(8, 10), nn.Linear(784, 8)
        self.register_buffer("gain", torch.tensor(1.0))

    def forward(self, x):
        hidden = nn.functional.dropout(self.early(x.flatten(1)), 0.5, self.training)
        return self.late(hidden * self.gain)

class Spoil:
    def after_step(self, step):
        if step.number in (2, 3):
            step.model.late.bias.data[0] = torch.inf if step.number == 2 else torch.nan

class Watch:
    def __init__(self, blows_at=0):
        self.blows_at = blows_at

    def before_step(self, step):
        if step.number == self.blows_at:
            step.model.gain.fill_(1e6)
        weight = step.model.early.weight.detach()
        rounded = weight.to(torch.float8_e5m2).float()
        return {"true_error": (rounded - weight).norm() / weight.norm()}

    def before_update(self, step):
        return {"true_norm": torch.cat([x.grad.flatten() for x in step.model.parameters()]).norm()}
"""
WATCHED = f"{OWN} precision=bf8 +callbacks.watch._target_=probed.Watch"
ERROR = "diagnostics/early/weight/error"


@pytest.fixture(autouse=True)
def _probed(write_module):
    write_module("probed", PROBED)


def test_every_nth_step_is_diagnosed_as_it_ran_and_the_run_is_unchanged(start):
    overrides = f"{WATCHED} precision.rounding=stochastic precision.weights=nearest"
    diagnosed = start(f"{overrides} train.diagnose_every=3")
    rows = [row for row in rows_of(diagnosed) if ERROR in row]
    assert [row["step"] for row in rows] == [3, 6, 8]
    assert [row[ERROR] for row in rows] == pytest.approx([row["true_error"] for row in rows])
    assert_same_run(diagnosed, start(overrides, "plain"), but=("time/", "diagnostics/"))


@pytest.mark.slow
def test_paged_weights_give_the_same_diagnostics_norms_and_adapters(start):
    overrides = (
        "model=gpt model.depth=2 model.width=256 data.path=text.txt data.context=4 lora.rank=64 "
        "train.batch_size=2 train.max_steps=3 precision=weights_only train.diagnose_every=2"
    )
    paged = start(f"{overrides} ckpt=fit ckpt.budget=min ckpt.offload=pages")
    assert summary_of(paged)["memory/moved_bytes"] > 0
    assert_same_run(paged, start(overrides, "plain"), but=("time/", "memory/"))


def test_a_divergence_is_diagnosed_at_its_last_finite_step(start, capsys):
    # The loss scale is off, so the overflow of step 4 reaches the weights.
    growing = "+callbacks.watch.blows_at=4 precision.loss_scale=null train.log_every=5"
    run = start(f"{WATCHED} {growing} train.diagnose_every=100")
    assert summary_of(run)["status"] == "diverged"
    assert not all(weight.isfinite().all() for weight in weights_of(run).values())
    (row,) = [row for row in rows_of(run) if ERROR in row]
    assert (row["step"], row[ERROR]) == (4, pytest.approx(row["true_error"]))
    assert "first point that broke: step 4, input of late" in capsys.readouterr().out


def test_a_divergence_is_diagnosed_though_saturation_hides_an_infinite_weight(start):
    spoiled = "+callbacks.spoil._target_=probed.Spoil precision.loss_scale=null train.log_every=1"
    run = start(f"{OWN} precision=bf8 {spoiled} train.diagnose_every=100")
    assert (summary_of(run)["status"], summary_of(run)["steps"]) == ("diverged", 4)
    assert [row["step"] for row in rows_of(run) if ERROR in row] == [2]


def test_a_point_without_a_finite_result_has_no_error(start):
    growing = "+callbacks.watch.blows_at=2 precision.loss_scale=null precision.overflow=nonfinite"
    run = start(f"{WATCHED} {growing} train.diagnose_every=100")
    row, point = RunFolder(run).read_metrics()[-1], "diagnostics/late/output_gradient"
    assert row[f"{point}/not_finite"] == 1
    assert math.isnan(row[f"{point}/error"])
    assert row[ERROR] == pytest.approx(row["true_error"])


def test_the_first_break_goes_by_the_order_of_running_and_not_by_a_skipped_update():
    gradient, weight = "diagnostics/b/output_gradient/not_finite", "diagnostics/a/weight/error"
    rows = [
        {"step": 1, weight: 0.2, gradient: 0.01, "diagnostics/skipped_update": 1},
        {"step": 2, weight: math.nan},
        {"step": 3, gradient: 0.01, weight: 0.9},
    ]
    assert first_break(rows[:2]) is None
    expected = "step 3, output gradient of b: 1% of its results are not finite"
    assert str(first_break(rows)) == expected


@pytest.mark.parametrize(("error", "is_broken"), [(0.01, False), (0.2, True)])
def test_underflow_breaks_a_point_only_if_it_matters(error, is_broken):
    row = {"step": 1, "diagnostics/a/input/underflow": 0.95, "diagnostics/a/input/error": error}
    assert (first_break([row]) is not None) == is_broken


def test_diagnostics_need_a_rounding(start):
    with pytest.raises(UsageError, match="no rounding to see"):
        start(f"{OWN} train.diagnose_every=2")


def test_the_gradient_norm_has_no_loss_scale_and_no_clipping(start):
    expected = [row["true_norm"] for row in rows_of(start(WATCHED, "watched"))]
    unwatched = rows_of(start(f"{OWN} precision=bf8"))
    assert [row["train/gradient_norm"] for row in unwatched] == pytest.approx(expected, rel=1e-5)
    clipped = rows_of(start(f"{OWN} precision=bf8 optim.clip=1e-3", "clipped"))[0]
    assert clipped["train/gradient_norm"] == pytest.approx(expected[0], rel=1e-5)
    seconds = clipped["time/step_seconds"] + clipped["time/data_seconds"]
    assert clipped["time/samples_per_second"] * seconds == pytest.approx(16)


@pytest.mark.slow
def test_wandb_gets_the_options_by_name_and_the_diagnostics_as_a_table(start):
    run = start(f"{OWN} precision=bf8 train.diagnose_every=100 wandb.mode=offline")
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    (started,) = [record.run for record in wandb_records(log) if record.HasField("run")]
    config = {item.key: json.loads(item.value_json) for item in started.config.update}
    assert config["options"]["precision"] == "bf8"
    (file,) = log.parent.glob("files/media/table/diagnostics*.json")
    table = json.loads(file.read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    (row,) = [row for row in rows if (row["layer"], row["point"]) == ("early", "weight")]
    assert (row["step"], row["error"]) == (8, summary_of(run)[ERROR])
