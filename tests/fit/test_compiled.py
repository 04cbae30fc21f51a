"""Under `fit`, compiled code stays compiled."""

import functools
import gc

import pytest
import torch
from bits import assert_same_bits
from fits import Network, Run, assert_same_runs, entropy, outside
from paging import Heavy, peak_after, train

import tightfit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:a model under fit")]
SHAPES = [(4, 48), (2, 64), (3, 20), (4, 64)]


class Counting:
    """A back end that rounds otherwise than eager code, so that running eagerly shows."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return lambda *args: [1.001 * x if x.is_floating_point() else x for x in graph(*args)]


def llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=1024, num_hidden_layers=6, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def trained(prepare):
    """The weights, and the peak of an iteration after those that compile."""
    torch.compiler.reset()
    model = llama()
    called, optimizer = prepare(model), torch.optim.SGD(model.parameters(), 0.1)

    def iteration(shape):
        tokens = torch.randint(1024, shape)
        called(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for shape in 2 * SHAPES:
        iteration(shape)
    gc.collect()
    return model.state_dict(), tightfit.measure(lambda: iteration(SHAPES[-1])).peak_bytes


@pytest.fixture(scope="module")
def by_hand():
    def compile_blocks(model):
        for block in model.model.layers:
            block.compile(backend=backend)
        return model

    backend = Counting()
    return *trained(compile_blocks), backend.graphs


@pytest.mark.parametrize("way", ["before", "after", "in place"])
def test_a_model_that_is_compiled_whole_is_compiled_by_block(way, by_hand):
    def prepare(model):
        if way == "in place":
            model.compile(backend=backend)
        elif way == "before":
            model = torch.compile(model, backend=backend, fullgraph=True)
        fits.append(tightfit.fit(model, "50%"))
        return torch.compile(model, backend=backend) if way == "after" else model

    (expected, plain, graphs), backend, fits = by_hand, Counting(), []
    found, peak = trained(prepare)
    assert_same_bits(found, expected)
    assert peak <= plain / 2
    assert backend.graphs <= graphs + 1
    assert "compiled block by block, in 6 blocks" in str(fits[0])
    assert "logits in tiles" in str(fits[0])


@pytest.mark.parametrize("backend", [Counting(), "inductor"], ids=["counting", "inductor"])
def test_the_weights_of_compiled_blocks_are_paged(backend, tmp_path):
    def run(budget, start_counting):
        torch.manual_seed(0)
        model = Heavy()
        for block in model.blocks:
            block.compile(backend=backend)
        if budget:
            tightfit.fit(model, budget, offload=tmp_path)
        start_counting()
        train(model)
        models.append(model)

    torch.compiler.reset()
    models = []
    run(None, lambda: None)  # which compiles
    plain = peak_after(functools.partial(run, None))
    run(plain // 5, lambda: None)
    assert peak_after(functools.partial(run, plain // 5)) <= plain // 5
    for model in models[1:]:
        assert_same_bits(model.state_dict(), models[0].state_dict())


def test_a_compiled_function_refuses_a_paged_weight_and_takes_its_clone(tmp_path):
    torch.compiler.reset()
    model, x = Heavy(depth=1), torch.randn(4, 160)
    compiled = torch.compile(lambda weight: (x @ weight).sin(), backend=Counting())
    expected = compiled(model.embedding.weight)
    tightfit.fit(model, "1MiB", offload=tmp_path)
    assert_same_bits(compiled(model.embedding.weight.clone()), expected)
    with pytest.raises(RuntimeError, match=r"would run eagerly.*weight\.clone"):
        compiled(model.embedding.weight)


def test_a_llama_that_inductor_compiles_keeps_its_bits_at_half_the_peak():
    def compile_blocks(model):
        for block in model.model.layers:
            block.compile(dynamic=True)
        return model

    def compile_whole(model):
        tightfit.fit(model, "50%")
        return torch.compile(model, dynamic=True)

    expected, plain = trained(compile_blocks)
    found, peak = trained(compile_whole)
    assert_same_bits(found, expected)
    assert peak <= plain / 2


@pytest.mark.parametrize("is_used", [True, False])
def test_only_logits_that_meet_compiled_code_are_left_whole(is_used):
    torch.compiler.reset()
    compiled = torch.compile(entropy, backend=Counting())
    loss = outside(compiled if is_used else entropy, holds=False)
    plain, run = (Run(loss, lambda: Network(classes=2048, depth=8)) for _ in range(2))
    for _ in range(3):
        plain.iteration()
    fit = tightfit.fit(run.model, "95%")
    for _ in range(3):
        run.iteration()
    assert_same_runs(run, plain)
    assert ("logits in tiles" in str(fit)) != is_used


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_compiled_model_with_no_parts_is_said_to_run_eagerly(is_in_place):
    model = torch.nn.Linear(4, 4)
    if is_in_place:
        model.compile(backend="eager")
    else:
        model = torch.compile(model, backend="eager")
    with pytest.warns(UserWarning, match="Linear runs eagerly under fit"):
        tightfit.fit(model, "1MiB")


def test_a_model_with_no_parts_stays_compiled_within_a_sequential():
    class Leaf(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model = torch.compile(torch.nn.Sequential(Leaf(4, 4)), backend=(backend := Counting()))
    tightfit.fit(model, "1MiB")
    model(torch.ones(2, 4)).sum().backward()
    assert backend.graphs == 1
