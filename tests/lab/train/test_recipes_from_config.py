"""Recipes by role, layer and step, and users' own formats, from the config."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from bits import assert_same_bits
from omegaconf import OmegaConf
from run_files import assert_same_run, rows_of, snapshot_of, summary_of, weights_of

import tightfit
from tightfit.lab.errors import UsageError
from tightfit.precision.recipe import NOTHING, ROLES
from tightfit.precision.sites import recipe_of

LAYERS = "model=custom model._target_=mine.Net data=text data.path=text.txt data.context=8"
NET = f"{LAYERS} train.batch_size=8"
E2M1 = "[-6,-4,-3,-2,-1.5,-1,-0.5,0,0.5,1,1.5,2,3,4,6]"
MINE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.head, self.middle = nn.Linear(32, vocabulary), nn.Linear(32, 32)  # the last to run
        self.embedding = nn.Embedding(vocabulary, 32)

    def forward(self, tokens):
        return self.head(self.middle(self.embedding(tokens)).tanh())

class Recurrent(Net):
    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self.middle = nn.GRU(32, 32, batch_first=True)

    def forward(self, tokens):
        return self.head(self.middle(self.embedding(tokens))[0])

class Opaque(nn.Linear):
    def forward(self, x):
        return x + x.new_tensor(x.detach().numpy() @ self.weight.detach().numpy())

class WithOpaque(Net):
    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self.middle = Opaque(32, 32)

def as_bfloat16(x):
    return x.bfloat16().to(x.dtype)
"""


@pytest.fixture(autouse=True)
def _mine(write_module):
    write_module("mine", MINE)


def losses_of(folder):
    return [row["train/loss"] for row in rows_of(folder)]


def test_each_role_and_layer_gets_its_own_format_and_rounding(trainer_of):
    model = trainer_of(
        f"{NET} precision=mxfp4 precision.weights=nf4 precision.activation_gradients=nearest",
        "precision.layers.last=fp32 precision.layers.middle.activations=mxfp8_up",
    ).model
    assert recipe_of(model.head) == NOTHING
    recipe = recipe_of(model.middle)
    roles = recipe.weights, recipe.activations, recipe.activation_gradients
    expected = [("nf4", "nearest"), ("mxfp8", "up"), ("mxfp4_fit", "nearest")]
    assert [(role.format, role.rounding) for role in roles] == expected


@pytest.mark.parametrize("format", ["nf4", "e4m3"])
def test_weights_only_is_a_plain_model_whose_inner_matrices_are_rounded(trainer_of, format):
    model = trainer_of(f"{NET} precision=weights_only precision.format={format}").model
    plain = tightfit.undo(copy.deepcopy(model))
    plain.middle.weight.data = tightfit.quantize(plain.middle.weight.data, format)
    tokens = torch.arange(16).view(2, 8)

    def output_and_gradients(model):
        output = model(tokens)
        return [output, *torch.autograd.grad(output.square().sum(), [*model.parameters()])]

    torch.testing.assert_close(output_and_gradients(model), output_and_gradients(plain))


@pytest.mark.parametrize(
    ("settings", "roles"),
    [
        ("precision=nvfp4", "weights+activation_gradients"),
        ("precision=bf8 precision.products_only=true", "weight_gradients"),
        ("precision=bf8 precision.products_only=false", "activation_gradients"),
    ],
)
def test_a_run_rounds_only_the_roles_that_it_names(trainer_of, settings, roles):
    recipe = recipe_of(trainer_of(f"{NET} {settings} precision.roles={roles}").model.middle)
    assert [role for role in ROLES if getattr(recipe, role)] == roles.split("+")


@pytest.mark.parametrize(("rule", "largest"), [("null", torch.inf), ("saturate", 6)])
def test_a_run_chooses_what_an_overflowing_gradient_becomes(trainer_of, rule, largest):
    layer = trainer_of(f"{NET} precision.format=e2m1 precision.overflow={rule}").model.middle
    layer(torch.full((100, 32), 4.0)).sum().backward()
    assert layer.weight.grad.max() == largest


@pytest.mark.parametrize("update", ["nearest", "kahan"])
def test_a_kept_layer_keeps_its_bits_without_master_weights(start, update):
    overrides = "precision=bf8 precision.master_weights=false precision.keep_fp32=[last]"
    weights = weights_of(start(f"{NET} {overrides} precision.update={update}"))
    middle = weights["middle.weight"]
    assert torch.equal(middle, middle.to(torch.float8_e5m2).float())
    assert len(weights["head.weight"].unique()) > 0.99 * weights["head.weight"].numel()


@pytest.mark.parametrize("stop_in", [2, 4, 6])
def test_a_run_changes_its_recipe_after_a_step_also_when_resumed(start, stop_in):
    narrow = f"{NET} precision=bf8 precision.master_weights=false"
    switching = f"{narrow} precision.switch_after=4 precision.switch_to=bf16"
    unbroken, never = start(switching, "unbroken"), losses_of(start(narrow, "never"))
    assert losses_of(unbroken)[:4] == never[:4]
    assert losses_of(unbroken)[4] != never[4]
    weight = weights_of(unbroken)["middle.weight"]
    assert torch.equal(weight, weight.bfloat16().float())
    assert not torch.equal(weight, weight.to(torch.float8_e5m2).float())

    folder = start(switching, stop_in=stop_in)
    start("resume=run")
    assert_same_run(folder, unbroken)


def test_a_run_says_what_it_rounded(start):
    def rounded(setting):
        return summary_of(start(f"{NET} precision.{setting}", setting))["rounded"]

    assert rounded("format=e2m1") == "every point"
    assert rounded("format=mxfp4") == "products, six operands"
    assert rounded("weights=mxfp4") == "every point (weights), six operands"


@pytest.mark.parametrize("format", ["bf8", "e4m3", "e2m1", "mxfp4", "fp8"])
@pytest.mark.parametrize("products_only", [False, True])
def test_products_only_rounds_the_same_roles_in_every_format(trainer_of, format, products_only):
    setting = f"{NET} precision.format={format} precision.products_only={products_only}"
    recipe = recipe_of(trainer_of(setting).model.middle)
    assert recipe.weight_gradients == (None if products_only else recipe.activation_gradients)
    chosen = recipe_of(trainer_of(f"{setting} precision.weight_gradients=bf16").model.middle)
    assert chosen.weight_gradients.format == "bf16"


def test_a_run_names_an_unusual_layer_that_it_rounds_and_refuses_one_that_it_cannot(start):
    recurrent = f"{NET} model._target_=mine.Recurrent precision=bf8"
    assert summary_of(start(recurrent))["rounded"] == "every point; including GRU"
    spared = start(f"{recurrent} precision.keep_fp32=[middle]", "spared")
    assert summary_of(spared)["rounded"] == "every point; middle: nothing"
    with pytest.raises(UsageError, match=r"cannot round middle \(Opaque\).*precision.keep_fp32"):
        start(f"{NET} model._target_=mine.WithOpaque precision=bf8", "refused")


def test_a_run_that_began_with_a_layer_unrounded_goes_on_so_and_says_it(start):
    recurrent = f"{NET} model._target_=mine.Recurrent precision=bf8"
    expected = losses_of(start(f"{recurrent} precision.keep_fp32=[middle]", "spared"))
    folder = start(f"{recurrent} precision.keep_fp32=[middle]", stop_in=3)
    snapshot, config = snapshot_of(folder), folder / "config.yaml"
    snapshot["recipes_version"], snapshot["config"]["precision"]["keep_fp32"] = 2, []
    torch.save(snapshot, folder / "snapshot.pt")
    OmegaConf.save(
        OmegaConf.merge(OmegaConf.load(config), {"precision": {"keep_fp32": []}}), config
    )
    with warnings.catch_warnings(action="ignore"):
        start("resume=run")
    assert losses_of(folder) == expected
    assert summary_of(folder)["rounded"] == "every point; except in GRU"


def test_a_switch_to_fp32_ends_autocast(trainer_of):
    trainer = trainer_of(f"{NET} precision=bf16 precision.switch_after=1 precision.switch_to=fp32")

    def dtype():
        with trainer.precision.autocast():
            return trainer.model(torch.zeros(1, 8, dtype=torch.long)).dtype

    assert dtype() is torch.bfloat16
    trainer.switch_precision()
    assert dtype() is torch.float32


@pytest.mark.parametrize(
    ("own", "suffix", "built_in"), [(E2M1, "_g16", "e2m1"), ("mine.as_bfloat16", "", "bf16")]
)
def test_an_own_format_trains_and_resumes_as_its_built_in_twin(start, own, suffix, built_in):
    twin = start(f"{NET} precision.weights={built_in}{suffix}", "twin")
    folder = start(f"{NET} precision.formats.own={own} precision.weights=own{suffix}", stop_in=3)
    start(NET, "between")  # which unregisters it
    start("resume=run")
    assert_same_bits(weights_of(folder), weights_of(twin))


@pytest.mark.slow
def test_own_formats_reach_the_workers_of_a_sweep(tmp_path):
    sweep = (
        "-m hydra/launcher=joblib hydra.launcher.n_jobs=2 hydra.sweep.dir=sweep train.max_steps=2 "
        "wandb.mode=disabled precision.master_weights=false precision.weights=own "
        "+precision.formats.own=[-1,0,1],[-0.5,0.25]"
    )
    command = [sys.executable, Path(__file__).parents[3] / "train.py", *f"{sweep} {NET}".split()]
    done = subprocess.run(command, cwd=tmp_path, timeout=300, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = [weights_of(tmp_path / "sweep" / job)["embedding.weight"].unique() for job in "01"]
    assert [values.tolist() for values in found] == [[-1, 0, 1], [-0.5, 0.25]]


@pytest.mark.parametrize(("version", "name"), [(None, "nvfp4"), (2, "nvfp4_v1")])
def test_a_snapshot_keeps_the_first_releases_recipe(start, version, name):
    as_then = f"{NET} precision=nvfp4 precision.six_operands=false precision.weights=nvfp4"
    unbroken, folder = start(as_then, "unbroken"), start(as_then, stop_in=3)
    snapshot = snapshot_of(folder)
    snapshot["config"]["precision"] |= {"format": name, "six_operands": None, "weights": None}
    snapshot["recipes_version"] = version
    if version is None:
        del snapshot["recipes_version"]
    torch.save(snapshot, folder / "snapshot.pt")
    OmegaConf.save(snapshot["config"], folder / "config.yaml")
    start("resume=run", stop_in=2)
    start("resume=run")
    assert losses_of(folder) == losses_of(unbroken)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("precision.switch_after=3", "need each other"),
        ("optim=adamw precision.state_format=fp16", "steps of the wrong size"),
        ("precision=bf8 precision.layers.head.weigths=nf4", "did you mean weights"),
        ("precision=bf8 precision.layers.tail=fp32", "tail"),
        ("precision.formats.own=[1,1]", "twice"),
        ("precision.formats.bf16=[1,2]", "taken"),
        ("precision=bf8 precision.roles=weight", "did you mean weights"),
        ("precision=fp8 precision.roles=weight_gradients", "does not round weight_gradients"),
        ("precision=weights_only precision.hadamard=16", "needs precision.six_operands=true"),
        ("precision.attention=true", "nothing to round"),
        ("precision.hadamard=16", "nothing to round"),
        ("precision=bf16 precision.layers.last=fp32", "nothing to round"),
    ],
)
def test_a_bad_setting_is_explained(start, overrides, message):
    with pytest.raises(UsageError, match=message):
        start(f"{NET} {overrides}")
