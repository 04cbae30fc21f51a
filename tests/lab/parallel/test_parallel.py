"""Accumulation and the pipeline, in one process; and what each `parallel=` refuses."""

import pytest
import torch
from bits import assert_same_bits
from hydra.utils import instantiate
from torch import nn

from tightfit.lab.errors import UsageError
from tightfit.lab.parallel.layers import as_layers

VIT = "model=vit model.depth=2 model.width=16 model.heads=2 optim=sgd"


@pytest.fixture
def first_step(trainer_of, few_images):
    """Gives the loss, every gradient and buffer, and the trainer."""

    def step(overrides):
        trainer = trainer_of("train.batch_size=8", overrides)
        loss = trainer.backward(next(trainer.batches_after(0)))
        trainer.update()
        gradients = {name: weight.grad for name, weight in trainer.model.named_parameters()}
        return {"loss": loss, **gradients, **dict(trainer.model.named_buffers())}, trainer

    return step


@pytest.mark.parametrize(
    "pieces",
    [
        "train.accumulate=3",
        "parallel=pipeline parallel.chunks=3",
        "parallel=pipeline parallel.balance=[1,2,1] parallel.chunks=5 train.accumulate=3",
    ],
)
def test_uneven_pieces_give_the_whole_batchs_gradients(first_step, pieces):
    (expected, whole), (found, cut) = first_step(VIT), first_step(f"{VIT} {pieces}")
    torch.testing.assert_close(found, expected)
    assert cut.validate() == pytest.approx(whole.validate(), abs=1e-5)
    assert cut.measure_step().peak_bytes < whole.measure_step().peak_bytes


@pytest.mark.parametrize("precision", ["bf16", pytest.param("bf8", marks=pytest.mark.slow)])
def test_checkpoints_are_exact_in_a_pipeline(first_step, precision):
    common = f"model.depth=8 precision={precision} parallel=pipeline parallel.balance=[2,3]"
    common += " parallel.chunks=2 parallel.deferred_batch_norm=true"
    expected, _ = first_step(f"{common} parallel.checkpoint=never")
    assert expected["stem.1.num_batches_tracked"] == 1
    for ckpt in "none", "block", "selective", "offload":
        assert_same_bits(first_step(f"{common} ckpt={ckpt}")[0], expected)


def test_a_pipelined_run_leaves_the_plain_models_snapshot(run, settings_of, capsys):
    folder, rows = run("model=convnet", "parallel=pipeline", "parallel.balance=time", "device=cpu")
    model = instantiate(settings_of("model=convnet").model, input_shape=(1, 28, 28), classes=10)
    model.load_state_dict(torch.load(folder / "snapshot.pt", weights_only=True)["model"])
    assert len(rows) == 3
    assert "devices=[cpu, cpu], chunks=4" in capsys.readouterr().out


@pytest.mark.parametrize("model", ["revnet38", "rev_vit", "gpt", "rev_gpt"])
def test_models_are_laid_out_as_layers(settings_of, model):
    is_text = "gpt" in model
    facts = {"vocabulary": 5, "context": 4} if is_text else {"input_shape": (1, 8, 8), "classes": 3}
    net = instantiate(settings_of(f"model={model}").model, **facts)
    x = torch.randint(5, (2, 4)) if is_text else torch.randn(2, 1, 8, 8)
    layers = as_layers(net, x)
    assert len(layers) == len(net.blocks) + 2
    assert set(layers.parameters()) == set(net.parameters())
    assert torch.equal(layers(x), net(x))


class Untrue(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(2, 2))
        self.before_blocks = self.after_blocks = torch.tanh

    def forward(self, x):
        return self.blocks(x)


def test_a_model_that_its_layers_would_not_repeat_is_refused():
    model, x = Untrue(), torch.randn(2, 2)
    with pytest.raises(UsageError, match="the forward of Untrue differs"):
        as_layers(model, x)
    model.token = nn.Parameter(torch.zeros(2))
    with pytest.raises(UsageError, match="no stage would hold token"):
        as_layers(model, x)
    with pytest.raises(UsageError, match="Linear cannot be cut into stages"):
        as_layers(model.blocks[0], x)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel=ddp", "needs torchrun, as in"),
        ("parallel=pipeline ckpt=auto", "ckpt=auto does not work under parallel=pipeline"),
        ("parallel=pipeline parallel.balance=[1,1]", "parallel: balance .* add up to 4"),
        ("parallel=pipeline parallel.balance=3", "parallel: balance must list"),
        ("parallel=pipeline parallel.checkpoint=some", "except_last, always, never"),
        ("parallel=pipeline parallel.devices=[cpu,gpu]", "unknown device 'gpu'"),
        ("parallel=pipeline parallel.chunks=0", "parallel.chunks must be above 0"),
        ("+parallel.chunks=2", "needs parallel=pipeline or parallel=stages"),
        ("train.accumulate=9", "too small for train.accumulate=9"),
    ],
)
def test_one_process_refuses(first_step, overrides, message):
    with pytest.raises(UsageError, match=message):
        first_step(f"model=convnet {overrides}")


def test_ranks_do_not_each_train_alone(first_step, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="runs in one process, but 2 were started"):
        first_step("model=convnet")


def check_for_two_ranks(settings):
    settings.parallel.check_batch(settings.train.batch_size, settings.train.accumulate, ranks=2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel=fsdp ckpt=sequential", "no longer gathered"),
        ("parallel=stages ckpt=reversible", "stages run them apart"),
        ("parallel=stages parallel.chunks=3", "a multiple of 3"),
        ("parallel=stages parallel.chunks=1", "at least the 2 stages"),
        ("parallel=stages parallel.schedule=zb", "1f1b, gpipe"),
        ("parallel=stages precision=bf8 precision.diagnostics=true", "one rank's layers"),
        ("parallel=ddp train.batch_size=3 train.accumulate=2", "on each of 2 ranks"),
    ],
)
def test_two_ranks_refuse(settings_of, overrides, message):
    with pytest.raises(UsageError, match=message):
        check_for_two_ranks(settings_of(overrides))
