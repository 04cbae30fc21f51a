"""The table that ends a run, and `ckpt=fit`."""

import pytest
from run_files import assert_same_run, summary_of, weights_of

from tightfit.lab.errors import UsageError

pytestmark = pytest.mark.usefixtures("write_module")
GPT = (
    "model=gpt model.depth=4 model.width=32 model.heads=2 model.dropout=0.1 data=text "
    "data.path=text.txt data.context=16 train.batch_size=8"
)


def test_the_total_and_the_plain_step_are_those_of_a_plain_run(start, capsys):
    plain = summary_of(folder := start(GPT, "plain"))
    saving = summary_of(start(f"{GPT} ckpt=block precision=bf8"))
    assert saving["memory/plain_step_peak_bytes"] == plain["memory/step_peak_bytes"]
    assert saving["memory/plain_total_bytes"] == plain["memory/total_bytes"]
    assert saving["memory/total_bytes"] < plain["memory/total_bytes"]
    weights = sum({w.data_ptr(): w.nbytes for w in weights_of(folder).values()}.values())
    held = plain["memory/total_bytes"] - plain["memory/step_peak_bytes"]
    assert held == pytest.approx(4 * weights, rel=0.01)  # with gradients, and AdamW's two moments
    assert "saved only" not in "".join(capsys.readouterr())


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
