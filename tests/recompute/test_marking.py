import copy
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
from twin import assert_exact, batch, held_after, mlp

import tightfit
from tightfit import CheckpointOptions


class Block(nn.Linear):
    recomputed = 0

    def forward(self, x, scale=1.0):
        self.recomputed += tightfit.is_recomputing()
        return super().forward(x * scale).sin()


class Model(nn.Module):
    def __init__(self, width=8, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(Block(width, width) for _ in range(depth))
        self.head = Block(width, 1)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, scale=2.0)
        return self.head(x).sum()


def recomputed(model):
    model(batch()).backward()
    return [block.recomputed for block in (*model.layers, model.head)]


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (Block, [1, 1, 1, 1, 1]),
        ("layers.*", [1, 1, 1, 1, 0]),
        ("layers", [1, 1, 1, 1, 0]),
        ("*", [1, 1, 1, 1, 1]),
        (["layers.[02]", "head"], [1, 0, 1, 0, 1]),
        (lambda module: getattr(module, "out_features", 0) == 1, [0, 0, 0, 0, 1]),
    ],
)
def test_selects_by_class_glob_or_predicate(select, expected, reentrant):
    model = Model()
    for _ in range(2):  # marking again replaces the mark
        tightfit.checkpoint_modules(model, select, CheckpointOptions(reentrant=reentrant))
    assert recomputed(model) == expected


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("layer", "did you mean layers"),
        (nn.Conv2d, "matches no module"),
        (None, "grad_checkpointing"),
    ],
)
def test_selecting_nothing_is_an_error(select, message):
    with pytest.raises(ValueError, match=message):
        tightfit.checkpoint_modules(Model(), select)


@pytest.mark.parametrize("flagged", ["list", "blocks", "everything"])
@pytest.mark.parametrize("step_on", ["list", "first block"])
def test_honours_flags_and_steps(flagged, step_on):
    model, x = Model(64, depth=9), batch(512, 64)
    model(x).backward()
    expected = x.grad.clone()
    for module in {"list": [model.layers], "blocks": model.layers, "everything": model.modules()}[
        flagged
    ]:
        module.grad_checkpointing = True
    (model.layers if step_on == "list" else model.layers[0]).grad_checkpointing_step = 3
    tightfit.checkpoint_modules(model)
    assert held_after(lambda: model(x)) // x.nbytes == 2 + 1  # two segments' inputs and the head's
    assert torch.equal(torch.autograd.grad(model(x), x)[0], expected)
    assert [block.recomputed for block in model.layers] == [1] * 9


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_runs_its_own_weights_and_stays_marked(duplicate):
    plain, x = Model(), batch()
    original = tightfit.checkpoint_modules(copy.deepcopy(plain), Block)
    twin = duplicate(original)
    nn.init.zeros_(original.head.weight)
    assert twin(x) == plain(x) != original(x)
    assert recomputed(twin) == [1] * 5
    assert all(weight.grad is None for weight in original.parameters())


def test_the_model_looks_as_it_did_and_can_be_restored():
    model = Model()

    def looks():
        return (
            repr(model),
            list(model.state_dict()),
            type(model.head),
            inspect.signature(model.head.forward),
        )

    before, attributes = looks(), set(vars(model.head))
    tightfit.emulate(tightfit.checkpoint_modules(model, Block), "bf8")
    assert looks() == before
    assert recomputed(tightfit.undo(model, "checkpoint")) == [0] * 5
    assert "forward" in vars(model.head)
    assert set(vars(tightfit.undo(model).head)) - {"recomputed"} == attributes


@pytest.mark.usefixtures("no_collector")
def test_a_dropped_model_is_freed_at_once():
    model = tightfit.checkpoint_modules(Model(), Block)
    model(batch()).backward()
    weight = weakref.ref(model.head.weight)
    del model
    assert weight() is None


def test_a_hook_that_computes_the_weight_is_exact_over_two_forwards(reentrant):
    def step(run):
        model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8)), nn.Tanh())
        x = batch()
        (run(model, x) * model(x)).sum().backward()
        return model, x

    options = CheckpointOptions(reentrant=reentrant)
    assert_exact(step, lambda model, x: tightfit.checkpoint_modules(model, "0", options)(x))


def gpt2_step(use_cache):
    def step(run):
        config = GPT2Config(
            n_layer=2,
            n_embd=16,
            n_head=2,
            vocab_size=32,
            bos_token_id=0,
            eos_token_id=0,
            attn_implementation="eager",
        )
        model, tokens = GPT2LMHeadModel(config).train(), torch.randint(32, (2, 9))
        loss = run(model, tokens, labels=tokens, use_cache=use_cache).loss
        loss.backward()
        return loss, model

    return step


def test_a_transformers_model_is_exact_with_or_without_its_cache(reentrant):
    def run(model, *args, **kwargs):
        tightfit.checkpoint_modules(
            model, "transformer.h.*", CheckpointOptions(reentrant=reentrant)
        )
        return model(*args, **kwargs)

    assert_exact(gpt2_step(use_cache=False), run)
    assert_exact(gpt2_step(use_cache=True), run)


def test_transformers_own_switch_can_use_our_checkpoint():
    def run(model, *args, **kwargs):
        model._set_gradient_checkpointing(True, tightfit.checkpoint)
        return model(*args, **kwargs)

    assert_exact(gpt2_step(use_cache=False), run)


@pytest.mark.parametrize("takes_model", [True, False])
def test_verify_passes_an_exact_model_and_leaves_it_as_it_was(takes_model):
    model, x = (
        nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), mlp()),
        batch().detach(),
    )
    tightfit.checkpoint_modules(tightfit.emulate(model, "bf8"), "*")
    model[0][0].weight.grad = gradient = torch.ones(8, 8)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    result = tightfit.verify(
        model, (lambda m: m(x).sum()) if takes_model else lambda: model(x).sum()
    )
    assert result
    assert str(result).startswith("exact")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [p.grad is gradient for p in model.parameters() if p.grad is not None] == [True]
    assert gradient.eq(1).all()


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda self, x: x + tightfit.is_recomputing(), "the gradient of 1.bias differs in 8 of 8"),
        (lambda self, x: x + tightfit.is_first_forward(), "the output of 1 differs"),
        (
            lambda self, x: x + 0 * self.count.add_(tightfit.is_first_forward()),
            "the buffer 1.count differs",
        ),
    ],
)
def test_verify_names_the_first_difference(fault, named):
    class Faulty(nn.Linear):
        def forward(self, x):
            return super().forward(fault(self, x)).sin()

    model, x = nn.Sequential(mlp(), Faulty(8, 8)), batch()
    model[1].register_buffer("count", torch.zeros(()))
    tightfit.checkpoint_modules(model, Faulty, CheckpointOptions(check="none"))
    result = tightfit.verify(model, lambda: model(x).sum())
    assert not result
    assert named in str(result)


def test_verify_leaves_outside_gradients_alone():
    model, head, x = tightfit.checkpoint_modules(mlp(), "0"), mlp(), batch()
    assert tightfit.verify(model, lambda: head(model(x)).sum()).compared > 9
    assert (x.grad, head[0].bias.grad) == (None, None)


def test_a_marked_model_can_be_exported():
    model, x = tightfit.checkpoint_modules(Model(), Block), batch().detach()
    assert torch.export.export(model, (x,)).module()(x) == model(x)


def test_verify_runs_the_savings_within_the_plan():
    model, x = mlp(), batch()
    result = tightfit.verify(model, lambda: model(x).sum(), plan=torch.autocast("cpu"))
    assert result.first_difference == "the output of 0 differs"
