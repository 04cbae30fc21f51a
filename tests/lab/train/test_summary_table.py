"""The table that ends a run, its `memory/` metrics, and `ckpt=fit`."""

import pytest
import torch
from run_files import assert_same_run, summary_of

from tightfit.lab.errors import UsageError
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.train import memory
from tightfit.lab.train.memory import StepMemory
from tightfit.lab.train.memory_report import MemoryReport
from tightfit.lab.train.summary_table import warnings_about
from tightfit.precision.sites import HISTORY
from tightfit.storage.gauge import gauge_for

pytestmark = pytest.mark.usefixtures("write_module")
GPT = (
    "model=gpt model.depth=4 model.width=32 model.heads=2 model.dropout=0.1 data=text "
    "data.path=text.txt data.context=16 train.batch_size=8"
)
SMALL = f"{GPT} model.depth=1"


def test_the_total_and_the_plain_step_are_those_of_a_plain_run(start, capsys):
    plain = summary_of(start(GPT, "plain"))
    saving = summary_of(start(f"{GPT} ckpt=block precision=bf8"))
    assert saving["memory/plain_step_peak_bytes"] == plain["memory/step_peak_bytes"]
    assert saving["memory/plain_total_bytes"] == plain["memory/total_bytes"]
    assert saving["memory/total_bytes"] < plain["memory/total_bytes"]
    assert "saved only" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "overrides",
    [
        GPT,
        f"{GPT} ckpt=block",
        f"{GPT} train.accumulate=2",
        f"{GPT} model.width=128 train.batch_size=1",  # whose peak is in the update
    ],
)
def test_the_total_is_the_real_peak_of_an_iteration(trainer_of, overrides):
    trainer = trainer_of(*overrides.split())
    report = MemoryReport(trainer)
    gauge = gauge_for(trainer.device)  # which the report does not read
    gauge.include(weight.untyped_storage() for weight in trainer.model.parameters())
    for _ in range(3):
        batch = trainer.batches.first()
        trainer.backward(batch)
        trainer.update()
    assert report.total_bytes() == pytest.approx(gauge.take_peak(), rel=0.01)


def test_it_warns_of_skipped_updates_and_of_checkpoints_that_save_little(start, capsys):
    overrides = f"ckpt=sequential ckpt.segments=1 precision=fp16 precision.loss_scale={2**60}"
    assert summary_of(start(f"{GPT} {overrides}"))["train/skipped_updates"] == 8
    said = " ".join("".join(capsys.readouterr()).split())
    assert "8 of 8 updates were skipped" in said
    assert "try ckpt=auto" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "pieces"), [("ckpt.budget=70%", 1), ("ckpt.offload=state ckpt.budget=min", 2)]
)
def test_a_total_budget_holds_and_the_run_resumes_bit_equal_to_the_plain_one(
    start, options, pieces
):
    plain = start(f"{GPT} train.accumulate={pieces}", "plain")
    folder = start(f"{GPT} ckpt=fit {options} train.accumulate={pieces}", stop_in=3)
    start("resume=run")
    assert_same_run(folder, plain, but=("time/", "memory/"))
    found = summary_of(folder)
    assert found["memory/total_bytes"] <= found["memory/total_budget_bytes"]
    assert found["memory/total_bytes"] <= 0.7 * summary_of(plain)["memory/total_bytes"]


def test_fit_with_no_budget_takes_what_the_device_has(start, capsys):
    found = summary_of(start(f"{GPT} ckpt=fit"))
    assert found["memory/total_budget_bytes"] > 100 * found["memory/total_bytes"]
    assert "which is what cpu has" in "".join(capsys.readouterr())


def test_a_total_budget_that_cannot_be_met_names_its_key(start):
    with pytest.raises(UsageError, match=r"ckpt\.budget: a budget of 1.0 KiB is too small"):
        start(f"{GPT} model.depth=1 ckpt=fit ckpt.budget=1KiB")


def test_the_advice_names_only_what_is_left_to_try(settings_of):
    def advice(overrides, ranks=1):
        summary = {"steps": 1, "memory/step_peak_bytes": 9, "memory/no_ckpt_step_peak_bytes": 9}
        settings = settings_of(*f"ckpt=auto train.batch_size=8 {overrides}".split())
        (warning,) = warnings_about(summary, settings, ranks)
        return warning

    assert "ckpt.lossy=int8, or train.accumulate=8" in advice("train.accumulate=4")
    assert "ckpt.lossy" not in advice("ckpt.lossy=int4")
    assert "train.accumulate" not in advice("train.accumulate=5")
    assert "train.accumulate" not in advice("train.accumulate=4", ranks=2)


def test_a_switch_of_precision_drops_the_figure_without_checkpoints(start):
    overrides = f"{SMALL} ckpt=block precision=fp16 precision.switch_to=fp32"
    overrides += " precision.switch_after=1 train.max_steps=3"
    unbroken, stopped = start(overrides, "unbroken"), start(overrides, stop_in=2)
    start("resume=run")
    assert "memory/no_ckpt_step_peak_bytes" not in summary_of(unbroken)
    assert_same_run(stopped, unbroken)


def test_each_baseline_says_for_itself_whether_it_is_estimated(trainer_of):
    trainer = trainer_of(*SMALL.split())
    trainer.plain = StepMemory(1, 1, is_estimated=False)
    trainer.without_ckpt = StepMemory(2, 2, is_estimated=True)
    found = MemoryReport(trainer).summary()
    assert [key for key in found if "estimated" in key] == ["memory/no_ckpt_is_estimated"]


def test_the_weights_include_every_buffer_and_those_of_the_loss(trainer_of):
    trainer = trainer_of(*SMALL.split())
    report = MemoryReport(trainer)
    before = report.summary()
    trainer.model.register_buffer("table", torch.zeros(100), persistent=False)
    trainer.model.register_buffer(HISTORY, torch.zeros(4), persistent=False)
    trainer.objective.own_loss = torch.nn.Linear(10, 1, bias=False).requires_grad_(False)
    added = {key: value - before[key] for key, value in report.summary().items()}
    assert added["memory/weight_bytes"] == added["memory/total_bytes"] == 4 * 114
    assert added["memory/plain_total_bytes"] == 4 * 110  # a plain run has no scale history


def test_a_profiler_changes_neither_the_calls_between_ranks_nor_the_states_bytes(
    trainer_of, monkeypatch
):
    trainer = trainer_of(*SMALL.split())
    report = MemoryReport(trainer)
    before, calls = report.total_bytes(), []
    monkeypatch.setattr(memory, "profiler_is_running", lambda: True)
    monkeypatch.setattr(Ranks, "highest", lambda _, number: calls.append(number) or number)
    trainer.backward(trainer.batches.first())
    trainer.update()
    assert report.total_bytes() == before + trainer.optimizer_bytes() > before
    assert len(calls) == 1


def test_a_count_of_skipped_updates_is_copied_in_and_out(trainer_of):
    trainer = trainer_of(*f"{SMALL} precision=fp16 precision.loss_scale={2**60}".split())
    trainer.precision.restore_skipped_updates(stored := torch.tensor(5))
    taken = trainer.precision.skipped_updates()
    trainer.backward(trainer.batches.first())
    trainer.update()
    assert (stored, taken, trainer.precision.skipped_updates()) == (5, 5, 6)


def test_diagnostics_are_suggested_only_where_they_would_run(start, capsys):
    diverging = f"{SMALL} optim.lr=1e30 precision.loss_scale=null"
    for name, precision in enumerate(
        ["fp32 precision.autocast=bf16 precision.master_weights=false", "bf8"]
    ):
        folder = start(f"{diverging} precision={precision}", str(name))
        assert summary_of(folder)["status"] == "diverged"
        assert ("diagnose_every" in capsys.readouterr().out) == (precision == "bf8")
