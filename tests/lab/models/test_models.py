"""Every model with every saving, and the user's own models."""

import dataclasses
import json
import math
import sys

import pytest
import torch
from bits import same_bits
from hydra.utils import instantiate
from omegaconf import OmegaConf
from plans import whimsical_tape
from torch import nn
from torchvision import models

import tightfit
from tightfit.budget.runtime.values import Dropped
from tightfit.budget.search import search
from tightfit.lab.ckpt.reversible import REVERSIBLE_MODELS
from tightfit.lab.ckpt.strategy import Strategy, Target
from tightfit.lab.data.images import ImageData, Split
from tightfit.lab.data.sources import FashionSample
from tightfit.lab.errors import UsageError
from tightfit.lab.keys import config_folder
from tightfit.lab.models.gpt import GPT
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.train.trainer import Trainer
from tightfit.recompute.blocks import ModelBlocks

STRATEGIES = {
    path.stem: Strategy.options()[path.stem](**OmegaConf.to_container(OmegaConf.load(path)))
    for path in sorted(config_folder().glob("ckpt/*.yaml"))
}
SLOW = pytest.mark.slow
_REVNET = "model.units=2 model.channels=[4,4,8]"
_TRANSFORMER = "model.depth=3 model.width=8 model.heads=2 model.dropout=0.1"
TINY = {
    "convnet": "",
    "resnet20": "model.depth=8",
    "revnet38": _REVNET,
    "revnet164": _REVNET,
    "vit": _TRANSFORMER,
    "rev_vit": _TRANSFORMER,
    "gpt": f"{_TRANSFORMER} data.context=8",
    "rev_gpt": f"{_TRANSFORMER} data.context=8",
    "torchvision": "model.name=squeezenet1_1",
    "custom": "model._target_=own_nets.Net +model.width=4",
}
# At a tiny size, each of these is one of the above.
LARGER = {
    "resnet32": "resnet20",
    "resnet56": "resnet20",
    "resnet110": "resnet20",
    "revnet110": "revnet38",
}
OWN_NETS = """
from torch import nn

class Net(nn.Module):
    def __init__(self, width, num_classes):
        super().__init__()
        self.first = nn.LazyLinear(width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 8, batch_first=True) for _ in range(4)
        )
        self.head = nn.Linear(width, num_classes)

    def forward(self, images):
        x = self.first(images[:, 0])
        for layer in self.layers:
            x = layer(x, src_mask=x.new_zeros(x.shape[1], x.shape[1]))
        return {"logits": self.head(x.mean(1))}
"""


@pytest.fixture
def own_nets(tmp_path, monkeypatch):
    (tmp_path / "own_nets.py").write_text(OWN_NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_no_model_is_left_out():
    names = {path.stem for path in config_folder().glob("model/*.yaml")}
    assert names == {*TINY, *LARGER, "huggingface"}  # test_pretrained.py has that one
    assert {name for name in names if name.startswith("rev")} == set(REVERSIBLE_MODELS)
    for pair in LARGER.items():
        sizes = OmegaConf.from_dotlist(TINY[pair[1]].split()).model
        larger, smaller = (OmegaConf.load(config_folder() / f"model/{name}.yaml") for name in pair)
        assert OmegaConf.merge(larger, sizes) == OmegaConf.merge(smaller, sizes)


@pytest.mark.usefixtures("own_nets")
@pytest.mark.parametrize(
    "precision",
    ["precision=fp32", pytest.param("precision=bf8 precision.loss_scale=8", marks=SLOW)],
)
@pytest.mark.parametrize(
    "model", [m if m == "rev_gpt" else pytest.param(m, marks=SLOW) for m in TINY]
)
def test_every_saving_that_fits_is_bit_equal_to_none(
    settings_of, tmp_path, monkeypatch, model, precision
):
    few = Split(torch.randint(256, (8, 1, 17, 17), dtype=torch.uint8), torch.arange(8))
    monkeypatch.setattr(FashionSample, "read", lambda _: ImageData(few, few, 8))
    monkeypatch.setattr(search, "_MOST_MOVES", 1000)  # a worse plan must be just as exact
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 3)
    overrides = f"model={model} {TINY[model]} {precision} train.batch_size=4 device=cpu".split()
    overrides.append("optim.lr=0.01")
    settings = settings_of(*overrides)
    settings.data.path = str(tmp_path / "text")

    def train(strategy, at_random=False):
        trainer = Trainer(
            dataclasses.replace(settings, ckpt=STRATEGIES[strategy]),
            Ranks(torch.device("cpu")),
            tmp_path,
        )
        before, replays = nn.utils.parameters_to_vector(trainer.model.parameters()), []

        def step(seed, batch):
            if at_random:
                trainer.engine.objective.plan = whimsical_tape(seed)
            loss = trainer.backward(batch)
            trainer.update()
            return loss

        with nn.modules.module.register_module_forward_pre_hook(
            lambda *_: replays.append(tightfit.is_recomputing())
        ):
            losses = list(map(step, range(2), trainer.batches.training(0)))
        if trainer.fit is not None:
            # With room to spare nothing is evicted, and the plain peak leaves out fit's own work.
            assert trainer.fit.total_bytes <= 1.03 * trainer.fit.plain_bytes
        elif trainer.plan is None:
            assert any(replays) == (strategy != "none"), strategy
        elif trainer.plan.state_dict()["operators"]:
            assert trainer.plan.peak_bytes < trainer.plan.frontier[-1].peak_bytes
        assert not torch.equal(before, nn.utils.parameters_to_vector(trainer.model.parameters()))
        state = *losses, *trainer.model.state_dict().values(), torch.get_rng_state()
        return torch.cat([tensor.flatten().double() for tensor in state])

    expected = train("none")
    for strategy in STRATEGIES.keys() - {"none"}:
        if strategy != "reversible" or model in REVERSIBLE_MODELS:
            assert same_bits(train(strategy), expected), strategy

    # At this size one kernel's scratch can be the whole peak, and then the planner has nothing to
    # do. That depends on the CPU, whereas plans drawn at random recompute on any.
    rebuilt, load = [], Dropped.load
    monkeypatch.setattr(Dropped, "load", lambda self: rebuilt.append(None) or load(self))
    assert same_bits(train("none", at_random=True), expected)
    assert rebuilt


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("model=revnet110 model.channels=[8,8,16,32] train.batch_size=24", marks=SLOW),
        "model=rev_gpt model.depth=12 model.width=32 train.batch_size=8",
    ],
)
def test_reversal_leaves_a_small_share_of_the_step_peak(trainer_of, model):
    stored, rebuilt = (trainer_of(model, ckpt) for ckpt in ("ckpt=none", "ckpt=reversible"))
    assert rebuilt.measure_step().peak_bytes <= 0.13 * stored.measure_step().peak_bytes


@pytest.mark.parametrize(
    ("name", "kinds", "count"),
    [
        ("resnet50", {"Bottleneck"}, 16),
        ("vgg11_bn", {"Conv2d", "Linear"}, 11),
        ("mobilenet_v2", {"InvertedResidual", "Conv2dNormActivation", "Dropout", "Linear"}, 21),
        ("vit_b_32", {"EncoderBlock", "Linear"}, 13),
    ],
)
@SLOW
def test_the_blocks_of_torchvisions_models_are_found(name, kinds, count):
    with torch.device("meta"):
        model, images = models.get_model(name), torch.empty(2, 3, 224, 224)
    blocks = ModelBlocks(model, lambda: model(images))
    assert ({type(block[0]).__name__ for block in blocks}, len(blocks)) == (kinds, count)


class Looping(nn.Module):
    """Its `blocks` is a Sequential that is never called."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(*layers(2)) for _ in range(16)))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def layers(count):
    return [
        layer
        for _ in range(count)
        for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.SiLU(inplace=True))
    ]


@pytest.mark.parametrize("make", [Looping, lambda: nn.Sequential(*layers(16))])
@pytest.mark.parametrize(
    ("strategy", "share"), [("block", 0.5), ("sequential", 0.4), ("binomial", 0.3)]
)
def test_blocks_that_were_found_save_memory_exactly(tmp_path, make, strategy, share):
    model, x = make(), torch.randn(1024, 16)

    def peak():
        return tightfit.measure(lambda: model(x).square().sum().backward()).peak_bytes

    before = peak()
    STRATEGIES[strategy].apply(Target(model, lambda: model(x), x.device, tmp_path))
    assert peak() < share * before
    assert tightfit.verify(model, lambda: model(x).square().sum())


def test_a_model_without_blocks_is_one_line(tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(4)
    with pytest.raises(UsageError, match="found no blocks in Linear"):
        STRATEGIES["block"].apply(Target(model, lambda: model(x), x.device, tmp_path))


@pytest.mark.parametrize("model", ["gpt", "rev_gpt"])
def test_a_gpt_has_nanogpts_size_and_does_not_see_ahead(settings_of, model):
    settings = settings_of("experiment=nanogpt", f"model={model}")
    gpt = instantiate(settings.model, vocabulary=65, context=settings.data.context)
    assert sum(weight.numel() for weight in gpt.parameters()) == 804_096
    tokens = torch.randint(64, (2, 9))
    changed = tokens + (torch.arange(9) == 5)
    assert (gpt(tokens) != gpt(changed)).any(2).tolist() == [[False] * 5 + [True] * 4] * 2


def test_a_gpts_blocks_compute_what_torchs_encoder_layer_does():
    (block,) = GPT(5, 6, depth=1, width=8, heads=2).blocks
    layer = nn.TransformerEncoderLayer(
        8, 2, 32, 0, "gelu", batch_first=True, norm_first=True, bias=False
    )
    ours = [
        block.attention.qkv,
        block.attention.out,
        block.feed_forward.hidden,
        block.feed_forward.out,
    ]
    for mine, theirs in zip(ours, [w for w in layer.parameters() if w.dim() == 2], strict=True):
        mine.weight = theirs
    x = torch.randn(3, 6, 8)
    torch.testing.assert_close(block(x), layer(x, torch.ones(6, 6, dtype=torch.bool).triu(1)))


def test_a_gpt_learns_a_text_and_writes_on(run, tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text("añb " * 400, encoding="utf-8")
    folder, rows = run(
        *["model=rev_gpt", "model.depth=1", "model.width=16", "ckpt=reversible", "data.context=4"],
        *f"data.path={path} train.epochs=3 train.max_steps=null optim.lr=0.02".split(),
    )
    summary, snapshot = json.loads((folder / "summary.json").read_text()), folder / "snapshot.pt"
    assert rows[-1]["val/perplexity"] == pytest.approx(math.exp(rows[-1]["val/loss"]))
    assert rows[-1]["val/perplexity"] < 1.1
    assert "añb añb añb" in summary["sample"]
    assert summary["sample"] in capsys.readouterr().out
    assert summary["memory/weight_bytes"] == 4 * summary["parameters"]
    assert torch.load(snapshot)["labels"] == [" ", "a", "b", "ñ"]


def test_the_transformers_optimiser(settings_of, trainer_of):
    tiny = ["model=vit", *_TRANSFORMER.split(), "optim.clip=0.01", "precision.loss_scale=64"]
    settings = settings_of(*tiny)
    rates = [settings.optim.learning_rate(step, 2000) for step in (50, 100, 1050, 2000)]
    assert rates == pytest.approx([5e-4, 1e-3, 5.5e-4, 1e-4], rel=0.011)

    trainer = trainer_of(*tiny)
    trainer.backward(next(trainer.batches.training(0)))
    trainer.update()
    gradients = [weight.grad for weight in trainer.model.parameters()]
    assert nn.utils.get_total_norm(gradients).item() == pytest.approx(0.01, rel=1e-3)
    for group in trainer.optimizer.param_groups:
        assert {w.dim() > 1 for w in group["params"]} == {group["weight_decay"] == 0.1}
    assert settings_of("model=vit optim=sgd").optim.clip is None
