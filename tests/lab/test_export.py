"""An export has the weights that the run's forward reads, and loads without tightfit."""

import sys

import pytest
import torch
import torch.nn.functional as F
from run_files import files_of, summary_of, weights_of
from safetensors.torch import load_file
from tiny_pretrained import TEXT, save_language_model

import tightfit
from tightfit.lab import load_model, load_packed
from tightfit.lab.export import cli

GPT = "model=gpt model.depth=1 model.width=32 data.path=text.txt data.context=4 train.batch_size=4"
OWN = "model=custom data=text data.path=text.txt data.context=4 train.batch_size=4"
MODELS = """
import torch
from torch import nn

class Normed(nn.Sequential):
    def __init__(self, vocabulary):
        linear = nn.utils.parametrizations.weight_norm(nn.Linear(8, vocabulary))
        super().__init__(nn.Embedding(vocabulary, 8), linear)

class Idle(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.spare = nn.Embedding(vocabulary, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, vocabulary)

    def forward(self, x):
        return self.head(self.spare(self.tokens(x)) if self.training else self.tokens(x))

class TwoWays(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, 32)
        self.square = nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        return self.tokens(x) @ self.square @ self.square.T
"""


@pytest.fixture
def export(write_module, monkeypatch, tmp_path):
    def command(words):
        monkeypatch.setattr(sys, "argv", ["tightfit-export", *words.split()])
        cli.main()
        return tmp_path / words.split()[1]

    return command


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_rounded_master_and_packed_weights(start, export, capsys):
    run = start(f"{GPT} precision=weights_only precision.format=mxfp4 precision.keep_fp32=[]")
    before, master = files_of(run), weights_of(run)
    is_product = {name: x.dim() == 2 and "stem" not in name for name, x in master.items()}
    rounded = {k: tightfit.quantize(x, "mxfp4") if is_product[k] else x for k, x in master.items()}

    same(load_file(export("run rounded") / "model.safetensors"), rounded)
    assert "head.weight is no longer tied" in capsys.readouterr().out
    same(load_file(export("run master --master") / "model.safetensors"), master)
    same(load_packed(packed := export("run packed --packed")), rounded)
    stored = load_file(packed / "packed.safetensors")
    size = sum(x.nbytes for name, x in stored.items() if name.startswith("head."))
    assert size == master["head.weight"].numel() * (16 + 1) // 32
    assert files_of(run) == before
    with pytest.raises(SystemExit, match="rounded is in use"):
        export("run rounded")


def test_an_evaluation_is_exported_in_its_own_precision(start, export, capsys):
    master = weights_of(start(GPT))
    start("evaluate=run precision=bf8", "scored")
    expected = {name: x.to(torch.float8_e5m2).float() for name, x in master.items()}
    same(load_file(export("scored out") / "model.safetensors"), expected)
    assert "also rounds activations" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="rounds no weight"):
        export("run packed --packed")


@pytest.mark.parametrize("layers", ["", "lora.layers=head"])  # the head is tied
def test_merging_adapters_changes_no_other_weight(start, export, layers):
    adapted = load_model(start(f"{GPT} lora.rank=2 optim.lr=0.1 {layers}"))
    expected = {k.replace(".base_layer", ""): x for k, x in adapted.state_dict().items()}
    for name, layer in adapted.named_modules():
        if hasattr(layer, "base_layer"):
            expected[f"{name}.weight"] = layer.weight + layer.get_delta_weight("default")
    expected = {name: x for name, x in expected.items() if ".lora_" not in name}
    for words in "run master --master", "run out":
        torch.testing.assert_close(load_file(export(words) / "model.safetensors"), expected)


@pytest.mark.parametrize(
    "model",
    [
        f"{GPT} lora.layers=[head,positions]",
        "model=convnet train.batch_size=4 train.max_steps=2 lora.layers=blocks.1.0",
    ],
    ids=["linear and embedding", "convolution"],
)
def test_a_packed_export_with_adapters_gives_the_plain_models_weights(start, export, model):
    start(f"{model} lora.rank=2 optim.lr=0.1 precision.weights=int4")
    merged = load_file(export("run out") / "model.safetensors")  # by peft
    torch.testing.assert_close(load_packed(export("run packed --packed")), merged)


@pytest.mark.parametrize(("first", "last"), [("bf8", "fp32"), ("fp32", "bf8")])
def test_a_run_that_switches_is_exported_as_it_ended(start, export, first, last):
    run = start(f"{GPT} precision={first} precision.switch_after=1 precision.switch_to={last}")
    dtype = torch.float8_e5m2 if last == "bf8" else torch.float32
    expected = {name: x.to(dtype).float() for name, x in weights_of(run).items()}
    same(load_file(export("run out") / "model.safetensors"), expected)


def test_autocast_rounds_the_products_weights_and_lora_trains_a_classifiers_head(start, export):
    vit = "model=vit model.depth=1 model.width=8 train.batch_size=4 train.max_steps=1"
    trained = weights_of(start(f"{vit} precision=bf16 lora.rank=2"))
    assert {name for name in trained if ".lora_" not in name} == {"head.weight", "head.bias"}
    exported = load_file(export("run out") / "model.safetensors")
    same(exported["head.weight"], trained["head.weight"].bfloat16().float())
    assert not any("lora" in name or "base_layer" in name for name in exported)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("Normed", "computes from its weights"),
        ("Idle", "runs all of spare.weight"),
        ("TwoWays", "rounds a weight in two ways"),
    ],
)
def test_a_rounding_that_no_weight_can_hold_is_refused(
    start, export, write_module, tmp_path, model, message
):
    write_module("odd", MODELS)
    weights_only = "precision.format=mxfp4 precision.roles=weights"
    start(f"{OWN} model._target_=odd.{model} {weights_only} train.max_steps=0")
    with pytest.raises(SystemExit, match=message):
        export("run out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gpt2", "precision.format=int4 precision.keep_fp32=[]"),  # its head is tied
        ("gpt2", "lora.rank=2"),
        ("llama", "train.max_steps=0"),
    ],
)
def test_transformers_loads_an_export_and_gets_the_runs_loss(
    start, export, tmp_path, family, overrides
):
    import transformers

    save_language_model(family)
    tuning = "data.context=16 train.batch_size=2 optim.lr=0.02 precision=weights_only"
    run = start(f"{TEXT} {tuning} {overrides}")

    def loss_of(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        text = (tmp_path / "text.txt").read_text()
        tokens = torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"][81:])
        return F.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:]).item()

    expected = pytest.approx(summary_of(run)["val/loss"], rel=2e-6)
    assert loss_of(export("run rounded")) == expected
    assert loss_of(export("run master --master")) != expected
