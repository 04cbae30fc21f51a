import itertools
import json
import re

import pytest
import torch
from bits import assert_same_bits
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from run_files import summary_of, weights_of

import tightfit
from tightfit.lab.errors import UsageError
from tightfit.lab.keys import config_folder, known_keys
from tightfit.lab.train.trainer import Trainer
from tightfit.recompute.balance import _TEMPORARIES, BlockBytes, balanced_lengths

OPTIONS = [f"{path.parent.name}={path.stem}" for path in sorted(config_folder().glob("*/*.yaml"))]
STRATEGIES = [option for option in OPTIONS if option.startswith("ckpt=") and option != "ckpt=none"]
STRATEGIES.remove("ckpt=reversible")  # it fits no ResNet
STRATEGIES.remove("ckpt=auto")  # it gets a budget of its own
PRECISIONS = [
    option for option in OPTIONS if option.startswith("precision=") and "custom" not in option
]


def test_every_option_of_the_other_groups_composes(settings_of):
    """test_models.py has `model` and `ckpt`. Some groups go side by side, to save time."""
    sets = [[o for o in OPTIONS if o.startswith(f"{g}=")] for g in ("data", "optim", "precision")]
    alone = [option for option in OPTIONS if option.startswith(("experiment=", "parallel="))]
    for options in (*itertools.zip_longest(*sets, fillvalue=""), *zip(alone)):
        assert settings_of(*options).train.epochs > 0


@pytest.mark.parametrize(
    "overrides",
    [
        "ckpt=none +ckpt.reentrant=true",
        "ckpt=auto +ckpt.reentrant=false",
        "+data.root=elsewhere +data.download=false",
        "model=gpt +data.shift=0 +data.flip=false +data.root=elsewhere",
    ],
)
def test_a_sweep_may_set_for_all_jobs_a_key_that_cannot_matter_to_some(settings_of, overrides):
    choices = [word for word in overrides.split() if not word.startswith("+")]
    assert settings_of(overrides) == settings_of(*choices)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("resnet20", 269_722),
        ("resnet32", 464_154),
        ("resnet56", 853_018),
        ("resnet110", 1_727_962),
        ("revnet38", 464_890),
        ("revnet110", 1_729_194),
        ("revnet164", 1_748_778),
        # Patches, positions, blocks, then a norm and the head's weights for each stream.
        ("vit", 148 * 128 + 25 * 128 + 6 * (12 * 128 + 13) * 128 + 12 * 128 + 10),
        ("rev_vit", 148 * 128 + 25 * 128 + 6 * (12 * 128 + 13) * 128 + 24 * 128 + 10),
        ("convnet", 28 * 16 + 32 + 145 * 32 + 64 + (32 * 8 * 8 + 1) * 10),
    ],
)
def test_models_have_their_published_size_and_follow_the_data(settings_of, model, parameters):
    settings = settings_of(f"model={model}").model
    cifar = instantiate(settings, input_shape=(3, 32, 32), classes=10)
    assert sum(weight.numel() for weight in cifar.parameters()) == parameters
    other = instantiate(settings, input_shape=(1, 13, 9), classes=7)
    assert other(torch.randn(2, 1, 13, 9)).shape == (2, 7)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.slow
def test_every_way_to_checkpoint_trains_bit_for_bit_alike(run, precision):
    def outcome(*overrides):
        folder, rows = run("model.depth=14", precision, *overrides)
        figures = [
            {k: v for k, v in row.items() if k.startswith(("train/", "val/"))} for row in rows
        ]
        return figures, weights_of(folder), rows[0]["memory/step_peak_bytes"]

    figures, weights, peak = outcome()
    forms = ["false", "true"] if precision.endswith(("fp32", "bf8")) else ["false"]
    strategies = STRATEGIES if len(forms) == 2 else ["ckpt=sequential", "ckpt=selective"]
    for strategy, reentrant in itertools.product(strategies, forms):
        if reentrant == "true" and strategy not in known_keys()["ckpt.reentrant"]:
            continue
        budget = ["ckpt.budget=min"] if strategy == "ckpt=fit" else []
        found = outcome(strategy, f"ckpt.reentrant={reentrant}", *budget)
        assert found[0] == figures, strategy
        assert_same_bits(found[1], weights)
        # Beside so few narrow codes, the floats that a checkpoint keeps may outweigh what it drops.
        assert found[2] < peak or not precision.endswith(("fp32", "bf16")), strategy
    planned = outcome("ckpt=auto", "ckpt.budget=90%")
    assert planned[0] == figures
    assert_same_bits(planned[1], weights)
    assert planned[2] <= 0.9 * peak


@pytest.mark.slow
def test_a_lossy_plan_is_logged_and_stored(run):
    folder, rows = run("ckpt=auto ckpt.budget=30% ckpt.lossy=int8")
    plan = tightfit.Plan.from_state_dict(json.loads((folder / "plan.json").read_text()))
    measured, planned, budget = (
        rows[-1][f"memory/{key}_bytes"] for key in ("step_peak", "planned_peak", "budget")
    )
    assert measured <= planned == plan.peak_bytes <= budget == plan.budget_bytes
    assert plan.lossy == "int8"


@pytest.mark.slow
def test_the_least_budget(run):
    row = run("model=convnet ckpt=auto ckpt.budget=min")[1][-1]
    least = row["memory/budget_bytes"]
    assert row["memory/step_peak_bytes"] <= row["memory/planned_peak_bytes"] == least
    with pytest.raises(UsageError, match=f"The least that works is {least:,} bytes"):
        run(f"model=convnet ckpt=auto ckpt.budget={least - 1}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ckpt.budget=lots", "ckpt.budget: cannot read 'lots'"),
        ("ckpt.budget=0.4", "ckpt.budget: .* has no unit"),
        ("ckpt.budget=1KB", "ckpt.budget: no plan fits .* The least that works is"),
        ("ckpt.lossy=itn8", "ckpt.lossy: unknown number format"),
    ],
)
def test_a_bad_budget_is_one_line(run, override, message):
    with pytest.raises(UsageError, match=message):
        run("model=convnet", "ckpt=auto", override)


@pytest.mark.slow
def test_the_step_peak_of_resnet56(trainer_of):
    def peak(*more):
        return trainer_of("model=resnet56 train.batch_size=128", *more).measure_step().peak_bytes

    plain = peak()
    assert peak("ckpt=sequential") <= 0.32 * plain
    assert peak("precision=bf8") <= 0.35 * plain
    assert peak("ckpt=sequential", "precision=bf8") <= 0.23 * plain


@pytest.mark.parametrize(
    "overrides",
    [["precision=bf8"], pytest.param(["precision=bf16", "optim=adamw"], marks=pytest.mark.slow)],
)
def test_it_learns(run, overrides):
    _, rows = run("model=convnet", "train.max_steps=null", "train.epochs=3", *overrides)
    assert [row["epoch"] for row in rows if "val/accuracy" in row] == [1, 2, 3]
    assert rows[-1]["val/accuracy"] > 0.6


def test_the_run_folder(run):
    folder, rows = run("model=convnet", "train.max_steps=5", "train.log_every=2", "seed=3")
    summary = summary_of(folder)
    assert [row["step"] for row in rows] == [2, 4, 5]
    assert {key: summary[key] for key in ("format_version", "status", "steps", "parameters")} == {
        "format_version": 2, "status": "finished", "steps": 5, "parameters": 20_586,
    }  # fmt: skip
    for key in ("train/loss", "val/loss", "val/accuracy", "memory/step_peak_bytes"):
        assert summary[key] == rows[-1][key] > 0
    assert summary["time/step_seconds"] == sorted(row["time/step_seconds"] for row in rows)[1]
    assert summary["memory/optimizer_bytes"] == 4 * 20_586

    saved = OmegaConf.load(folder / "config.yaml")
    assert saved.seed == 3
    model = instantiate(saved.model, input_shape=(1, 28, 28), classes=10)
    model.load_state_dict(weights_of(folder))
    assert model.blocks[0][1].num_batches_tracked == 5  # the trial steps left no trace


def test_an_earlier_run_in_the_folder_is_kept(run):
    folder, _ = run("model=convnet")
    earlier = summary_of(folder)
    _, rows = run("model=convnet", "train.max_steps=1", folder=folder)
    assert len(rows) == 1
    assert summary_of(folder / "earlier-1") == earlier


def test_a_loss_that_is_not_finite_ends_the_run(run):
    folder, rows = run("model=convnet", "optim.lr=1e30", "train.max_steps=20")
    assert (summary_of(folder)["status"], rows[-1]["train/loss"]) == ("diverged", None)
    assert len(rows) < 20


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, "interrupted"), (MemoryError, "failed")]
)
def test_a_run_that_stops_says_so(run, tmp_path, monkeypatch, error, status):
    def fail(_):
        raise error

    monkeypatch.setattr(Trainer, "validate", fail)
    with pytest.raises(error):
        run("model=convnet", folder=tmp_path)
    assert (summary_of(tmp_path)["status"], summary_of(tmp_path)["steps"]) == (status, 2)


@pytest.mark.parametrize(
    ("precision", "master_weights"), [("bf8", True), ("bf8", False), ("bf16", False)]
)
def test_without_master_weights_the_weights_are_in_the_format(run, precision, master_weights):
    folder, _ = run(
        "model=convnet", f"precision={precision}", f"precision.master_weights={master_weights}"
    )
    weight = weights_of(folder)["head.weight"]
    dtype = torch.float8_e5m2 if precision == "bf8" else torch.bfloat16
    assert torch.equal(weight.to(dtype).float(), weight) != master_weights


def test_a_custom_precision_with_diagnostics(run, capsys):
    custom = "precision=custom precision.format=e4m2 precision.rounding=truncate"
    custom += " precision.activation_gradients=e2m1 precision.loss_scale=1"
    custom += " precision.keep_fp32=[first]"
    _, plain = run("model=convnet", *custom.split())
    _, rows = run("model=convnet", *custom.split(), "precision.diagnostics=true")
    assert [row["train/loss"] for row in rows] == [row["train/loss"] for row in plain]
    assert rows[-1]["diagnostics/head/output_gradient/underflow"] == 1  # all below E2M1's 0.5
    assert 0.05 < rows[-1]["diagnostics/head/weight/error"] < 0.5
    assert not any(key.startswith("diagnostics/blocks.0.0") for key in rows[-1])
    assert re.search(r"head +output gradient +e2m1", capsys.readouterr().out)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_packed_optimiser_state_is_counted(run, optimizer):
    options = "precision.accumulator=e6m9 precision.state_format=bf16 precision.update=stochastic"
    folder, _ = run("model=convnet", f"optim={optimizer}", *options.split())
    assert (
        summary_of(folder)["memory/optimizer_bytes"] == 20_586 * {"sgd": 2, "adamw": 4}[optimizer]
    )


@pytest.mark.parametrize("precision", ["bf8", "bf8_truncate"])
def test_too_high_a_loss_scale_comes_down_and_changes_no_weight(run, precision):
    folder, rows = run("model=convnet", f"precision={precision}", f"precision.loss_scale={2**40}")
    assert [row["train/loss_scale"] for row in rows] == [2**39, 2**38, 2**37]
    assert weights_of(folder)["blocks.0.1.weight"].eq(1).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("precision=bf8 precision.format=e9m9", "precision.format: .* out of range"),
        ("precision=bf8 precision.rounding=round", "unknown rounding"),
        ("precision.rounding=truncate", "nothing to round"),
        ("precision=custom precision.weights=e4m", "precision.weights: unknown number format"),
        ("precision=bf8 precision.history=4", "e4m3_scaled"),
        ("precision=bf8 precision.update=kahan", "needs master_weights=false"),
        ("precision=bf8 precision.keep_fp32=[heed]", "did you mean head"),
        ("precision.state_format=bf9", "did you mean bf8"),
        ("precision.diagnostics=true", "nothing to round"),
        ("train.epochs=99999999999 train.max_steps=null", "at most 1,000,000,000 unless"),
        ("model.depth=99999999998", "from 1 to 10,000, not"),
        ("model=vit model.width=99999999996", "from 1 to 65,536, not"),
        ("model=vit model.width=65536 model.depth=9999", "would take .* this machine has"),
        ("model=vit model.patch=99999", "from 1 to 256, not"),
        ("model=revnet38 model.units=99999999999", "from 1 to 1,000, not"),
        ("model=revnet38 model.channels=[8,99999998]", "would take .* this machine has"),
        ("data=image_folder data.size=99999", "data.size must be at most 4,096"),
        ("parallel=pipeline parallel.chunks=99999999999", "at most 1,000,000, not"),
        pytest.param(f"optim.lr={10**400}", "must be below 1e", id="400 digits"),
        ("ckpt.name=blok", "did you mean block"),
        ("optim.lr=1e39", "must be below"),
        ("precision.autocast=bf8", "use one of bf16"),
        ("train.batch_size=-1", "train.batch_size must be above 0, not -1"),
        ("train.batch_size=many", "train.batch_size: .*'many'"),
        ("train.batch_size=501", "at most the 500 training images"),
        ("train.epochs=null", "train.epochs"),
        ("train.max_steps=-1", "0 or more"),
        ("optim.lr=.nan", "above 0"),
        ("optim.schedule=cosin", "unknown schedule"),
        ("seed=-1", "0 or more"),
        ("ckpt=sequential ckpt.segments=10", "from 1 to 9"),
        ("ckpt=sequential ckpt.segments=2 ckpt.blocks_per_segment=2", "not both"),
        ("ckpt=block +ckpt.segments=2", "needs ckpt=sequential"),
        ("ckpt=binomial ckpt.snapshots=0", "above 0"),
        ("ckpt=selective ckpt.keep=[conv]", "no such operator"),
        ("+ckp=block", "did you mean ckpt"),
        ("+train.epoch=1", "did you mean train.epochs"),
        ("model.depth=21", r"6n \+ 2"),
        ("device=gpu", "unknown device"),
        ("device=cuda:99", "not available"),
        ("data.shift=28", "less than"),
        ("ckpt=reversible", "needs a reversible model: revnet38, revnet110, revnet164, rev_vit"),
        ("model=revnet38 ckpt=reversible +ckpt.reentrant=true", "reentrant needs ckpt=binomial"),
        ("model=revnet38 model.channels=[8,7]", "even numbers"),
        ("model=vit model.width=30", "multiple of the 4 heads"),
        ("model=vit model.depth=0", "depth must be a whole number"),
        ("model=rev_vit model.exact=maybe", "true or false"),
        ("model=gpt data=fashion_sample", "reads text, but the data is images"),
        ("data=text", "reads images, but the data is text"),
        ("model=gpt +data.flip=true", "data.flip needs data=cifar10"),
        ("+data.path=photos", "needs data=huggingface or data=image_folder or "),
        ("+optim.beta2=0.9", "needs optim=adamw"),
        ("model=torchvision model.name=resnet5", "did you mean resnet50"),
        ("model=custom", "_target_ must name"),
        ("model=custom model._target_=no_such.Net", "no_such"),
        ("model=custom model._target_=torch.nn.Linear", "missing 2 required"),
        ("model=custom model._target_=torch.nn.ReLU", "no parameters"),
        ("model=custom model._target_=torch.nn.LazyLinear +model.out_features=4", r"needs \(8, 10"),
        ("model=custom model._target_=torch.nn.LayerNorm +model.normalized_shape=3", "on a batch"),
    ],
)
def test_a_bad_value_is_one_line_before_training(run, tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message) as caught:
        run(overrides)
    assert "\n" not in str(caught.value)
    assert not list(tmp_path.rglob("*.json*"))


@given(
    st.lists(st.builds(BlockBytes, st.integers(1, 9), st.integers(0, 60)), min_size=1, max_size=8),
    st.data(),
)
def test_no_other_cut_has_a_lower_peak(blocks, data):
    def peak(cuts):
        held = highest = 0
        for start, stop in itertools.pairwise(cuts):
            held += blocks[start].input
            for end in range(start, stop):
                saved = sum(block.saved for block in blocks[start : end + 1])
                highest = max(highest, held + saved + _TEMPORARIES * blocks[end].input)
        return highest

    count = data.draw(st.integers(1, len(blocks)))
    lengths = balanced_lengths(blocks, count)
    assert (len(lengths), sum(lengths)) == (count, len(blocks))
    others = itertools.combinations(range(1, len(blocks)), count - 1)
    best = min(peak([0, *cuts, len(blocks)]) for cuts in others)
    assert peak([0, *itertools.accumulate(lengths)]) == best


def test_verify_finds_the_labs_savings_exact(trainer_of):
    trainer = trainer_of("model.depth=14 train.batch_size=4 ckpt=sequential precision=bf8")
    images = torch.randn(4, 1, 28, 28)
    assert tightfit.verify(trainer.model, lambda model: model(images).square().sum())
