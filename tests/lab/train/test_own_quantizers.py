"""The quantisers in examples/, from the config."""

import pytest
import torch
from own_examples import FOLDER
from run_files import assert_same_run, rows_of, summary_of, weights_of
from safetensors.torch import load_file

from tightfit.lab import load_model
from tightfit.lab.errors import UsageError
from tightfit.lab.export.exporting import export

GPT = (
    "model=gpt model.depth=1 model.width=32 model.heads=2 data=text data.path=text.txt "
    "data.context=8 train.batch_size=8 train.max_steps=4"
)
LSQ = "+precision.formats.own.module=lsq.LearnedStep"
EXAMPLES = {
    "lsq": f"{LSQ} precision.format=own",
    "lsq, later": f"{LSQ} precision.format=bf16 precision.switch_after=3 precision.switch_to=own",
    "quest": "+precision.formats.own=quest.QuEST precision.weights=own",
    "fours": "+precision.formats.own.like=nvfp4 precision.format=own "
    "+precision.formats.own.scale=four_over_six.four_or_six",
}


@pytest.fixture(autouse=True)
def _examples(write_module):
    for name in ("lsq", "quest", "four_over_six"):
        write_module(name, (FOLDER / f"{name}.py").read_text())


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_run_resumes_bit_for_bit(start, name):
    setting = f"{GPT} {EXAMPLES[name]} precision.diagnostics=true"
    unbroken, folder = start(setting, "unbroken"), start(setting, stop_in=2)
    assert len(rows_of(folder)) < len(rows_of(unbroken))
    start("resume=run")
    assert_same_run(folder, unbroken)
    learned = [x for key, x in weights_of(folder).items() if key.endswith(".learned")]
    assert len(learned) == (10 if "lsq" in name else 0)  # two for each Linear
    assert all(learned)


def test_the_estimator_changes_what_is_learned(start, write_module):
    source = "from quest import QuEST\ndef forward_only(x):\n    return QuEST.apply(x.detach())\n"
    write_module("straight", source)
    own = start(f"{GPT} {EXAMPLES['quest']}")
    straight = start(f"{GPT} {EXAMPLES['quest']} precision.formats.own=straight.forward_only", "b")
    assert rows_of(own)[0]["train/loss"] == rows_of(straight)[0]["train/loss"]
    assert not torch.equal(weights_of(own)["head.weight"], weights_of(straight)["head.weight"])


def test_further_keys_go_to_the_users_code(trainer_of):
    model = trainer_of(f"{GPT} {EXAMPLES['lsq']} +precision.formats.own.bits=3").model
    assert model.head.tightfit_quantizers.own_weight.highest == 3
    with pytest.raises(UsageError, match=r"formats\.own: unknown key 'bit'.*did you mean bits"):
        trainer_of(f"{GPT} {EXAMPLES['lsq']} +precision.formats.own.bit=3")


def test_a_later_job_gets_what_the_quantisers_learned_if_it_has_them(start):
    folder = start(f"{GPT} {EXAMPLES['lsq']}")
    scored = summary_of(start("evaluate=run", "scored"))["val/loss"]
    assert scored == summary_of(folder)["val/loss"]
    assert summary_of(start("evaluate=run precision.format=null", "plain"))["val/loss"] != scored
    key = "head.tightfit_quantizers.own_input.first"
    later = start(f"{GPT} {EXAMPLES['lsq']} init=run", "later")
    assert torch.equal(weights_of(later)[key], weights_of(folder)[key])
    assert key not in load_model(folder).state_dict()


@pytest.mark.parametrize("name", EXAMPLES)
def test_diagnostics_and_the_export_see_your_own_rounding(start, tmp_path, name):
    overrides = f"{GPT} {EXAMPLES[name]} precision.roles=weights"
    run = start(f"{overrides} train.diagnose_every=3")
    assert_same_run(run, start(overrides, "plain"), but=("time/", "diagnostics/"))
    assert 0 < summary_of(run)["diagnostics/head/weight/error"] < 1

    export(str(run), tmp_path / "out")  # which checks its outputs against the run's
    exported, master = (
        load_file(tmp_path / "out" / "model.safetensors"),
        load_model(run).state_dict(),
    )
    assert exported.keys() == master.keys()
    assert not torch.equal(exported["head.weight"], master["head.weight"])
