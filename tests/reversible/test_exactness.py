"""A stack of exact couplings against a plain loop over the same blocks."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from bits import same_bits
from hazards import HAZARDS, finish
from hypothesis import given
from hypothesis import strategies as st
from stacks import Loop, assert_hazard_within_a_branch, couplings, noisy, reversing
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from twin import Log, Unseen, assert_exact, batch, call, mlp, needs_torchscript

import tightfit
from tightfit import CheckpointError, CheckpointOptions, Coupling, ReversibleSequential


def on_grid(x):
    return (x.double() * 2**14).round().div(2**14).float()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf8"])
@pytest.mark.parametrize("depth", [12, pytest.param(256, marks=pytest.mark.slow)])
def test_couplings_are_bit_equal_to_a_loop_and_give_their_input_back(depth, precision):
    seen = Log()

    def step(run):
        model, x1, x2 = couplings(depth), batch(32, 8), batch(32, 8)
        if precision == "bf8":
            tightfit.emulate(model, "bf8")
        # In the backward, this block reads what the others have rebuilt.
        model.blocks.insert(0, Coupling(lambda x: seen.append(x) or x.sin() * 0, torch.zeros_like))
        with torch.autocast("cpu", enabled=precision == "bf16"):
            y1, y2 = run(model, x1, x2)
        assert y1.dtype == y2.dtype == torch.float32
        (y1 * y2).mean().backward()
        assert same_bits(seen[-1], on_grid(x2))
        gradients = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        assert gradients.isfinite().all()
        assert gradients.count_nonzero() > 0.9 * len(gradients)
        return y1, y2, x1, x2, gradients, torch.cat([b.flatten() for b in model.buffers()])

    assert_exact(step, reversing)
    assert len(seen) == 3  # the plain loop's call, the first forward's and the replay's


def test_each_branch_runs_once_in_the_backward_on_the_very_same_input():
    model, inputs = couplings(5), {}
    for block in model.blocks:
        for branch in (block.f, block.g):
            inputs[branch] = Log()
            branch.register_forward_pre_hook(lambda m, x: inputs[m].append(x[0]))
    finish(sum(reversing(model, batch(), batch())))
    assert len(inputs) == 10
    assert all(same_bits(first, again) for first, again in inputs.values())


def test_a_coupling_is_the_papers_formula_on_the_grid():
    f, g, x1, x2 = mlp(), mlp(), batch(), batch()
    y1, y2 = Coupling(f, g)(x1, x2)
    assert same_bits(y1, on_grid(x1) + on_grid(f(on_grid(x2))))
    assert same_bits(y2, on_grid(x2) + on_grid(g(y1)))
    z1, z2 = Coupling(f, g, exact=False)(x1, x2)
    assert same_bits(z1, x1 + f(x2))
    assert same_bits(z2, x2 + g(z1))
    sources = [x1, x2, *f.parameters(), *g.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad((y1 * y2).sum(), sources),
        torch.autograd.grad((z1 * z2).sum(), sources),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HAZARDS)
def test_the_hazards_of_checkpoints_within_a_branch(name):
    assert_hazard_within_a_branch(name)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.1)

    def forward(self, x, context, mask=None):
        return self.attention(x, x + context, x * context, attn_mask=mask)[0] + x


def conditioning_and_a_mask(run):
    model = Loop(Coupling(Conditioned(), noisy()) for _ in range(4))
    encoder, source, x = mlp(), batch(), batch()
    context, mask = encoder(source), torch.ones(4, 4, dtype=torch.bool).triu(1)
    y1, y2 = run(model, x, x, context=context, mask=mask)
    return finish(y1 * y2 + context, model, encoder, source, x)


def one_block_many_times_with_hooks(run):
    block, calls = Coupling(noisy(), noisy()), []
    for name, weight in block.named_parameters():
        weight.register_hook(lambda gradient, name=name: calls.append(name) or gradient * 2)
        weight.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(f"{name}!"))
    block.register_forward_hook(lambda *_: calls.append("forward"))
    results = finish(sum(run(Loop([block] * 3), batch(), batch())), block, calls)
    assert len(calls) == 3 + len(set(calls) - {"forward"}) == 3 + 2 * 8
    return results


def tied_weights_under_autocast(run):
    """Autocast shares one cast, so the plain loop sums these gradients in 16 bits."""
    block, x = Coupling(mlp(), mlp()), batch()
    block.f[2].weight = block.f[0].weight
    with torch.autocast("cpu"):
        y1, y2 = run(Loop([block] * 3), x, x)
    return finish(y1 * y2, block, x)


def a_mode_in_the_forward_alone(run):
    model, x = couplings(2), batch()
    with FlopCounterMode(display=False):
        y1, y2 = run(model, x, x)
    return finish(y1 * y2, model, x)


def two_backwards(run):
    model, x = couplings(3), batch()
    y1, y2 = run(model, x, x)
    y1.sum().backward(retain_graph=True)
    y2.sum().backward(retain_graph=True, inputs=[model.blocks[2].f[3].weight])
    return finish(y1 * y2, model, x)


def two_forwards_and_eval(run):
    model, x = couplings(3), batch()
    y1, y2 = run(model, *run(model, x, x * 2))
    return finish(y1 * y2, model.eval(), x)


def gradient_penalty(run):
    model, x = couplings(3), batch()
    (gradient,) = torch.autograd.grad(run(model, x, x)[1].square().sum(), x, create_graph=True)
    return finish(gradient, model, x)


def one_output_unused_and_the_first_blocks_frozen(run):
    model = couplings(4)
    model.blocks[:2].requires_grad_(False)
    return finish(run(model, torch.randn(4, 8), torch.randn(4, 8))[0], model)


def loss_on_an_inner_block_alone(run):
    model, x, found = couplings(4), batch(), []
    model.blocks[1].register_forward_hook(lambda _, __, output: found.extend(output))
    run(model, x, x)
    return finish(found[0] * found[1], model, x)


def hooks_that_replace_hidden_states(run):
    model, x = couplings(4), batch()
    model.blocks[0].register_forward_hook(lambda _, __, y: (y[0] / 3, y[1]))
    model.blocks[2].register_forward_pre_hook(lambda _, y: (y[1], y[0]))
    return finish(sum(run(model, x, x)), model, x)


def the_input_is_untouched_and_may_change(run):
    model, x = couplings(2), torch.randn(4, 16)
    y1, y2 = run(model, *x.chunk(2, 1))
    before = x.clone()
    x.zero_()
    return finish(y1 * y2, model, before)


def channels_last_and_a_broadcast_branch(run):
    def convolution():
        return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))

    model = Loop(
        Coupling(convolution(), nn.Sequential(convolution(), nn.AdaptiveAvgPool2d(1)))
        for _ in range(3)
    )
    x = batch(2, 4, 5, 5)
    return finish(sum(run(model, x.to(memory_format=torch.channels_last), x)), model, x)


def lazy_and_spectral_branches(run):
    spectral = nn.utils.parametrizations.spectral_norm
    model, x = couplings(3, lambda: spectral(nn.Linear(8, 8))), batch()
    model.blocks[1].g = nn.LazyLinear(8)
    return finish(sum(run(model, x, x)), model, x)


def whole_models_in_other_types(run):
    results = []
    for dtype in (torch.bfloat16, torch.float64):
        model, x = couplings(3).to(dtype), batch()
        results.append(finish(sum(run(model, x.to(dtype), x.to(dtype))), model, x))
    return results


def stochastic_rounding_and_delayed_scaling(run):
    gradients = tightfit.Quantizer("e5m2_scaled", history=2)
    recipe = tightfit.Recipe(
        activations=tightfit.Quantizer("e4m3_scaled", "stochastic", history=2),
        activation_gradients=gradients,
    )
    model, x = tightfit.emulate(couplings(3), recipe), batch()
    return [finish(sum(run(model, x, x)), model, x) for _ in range(2)]


def within_and_around_checkpoints(run):
    model, x = couplings(4), batch()
    if run is call:
        return finish(sum(model(x, x)), model, x)
    tightfit.checkpoint_modules(model, [model.blocks[1], model.blocks[2].f])
    return finish(sum(tightfit.checkpoint(run, model, x, x)), model, x)


def no_samples(run):
    model, x = couplings(2, mlp), batch(0, 8)
    return finish(sum(run(model, x, x)), model, x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "step",
    [
        conditioning_and_a_mask,
        one_block_many_times_with_hooks,
        tied_weights_under_autocast,
        a_mode_in_the_forward_alone,
        two_backwards,
        two_forwards_and_eval,
        gradient_penalty,
        one_output_unused_and_the_first_blocks_frozen,
        loss_on_an_inner_block_alone,
        hooks_that_replace_hidden_states,
        the_input_is_untouched_and_may_change,
        channels_last_and_a_broadcast_branch,
        lazy_and_spectral_branches,
        whole_models_in_other_types,
        stochastic_rounding_and_delayed_scaling,
        within_and_around_checkpoints,
        no_samples,
    ],
)
def test_is_exact(step):
    assert_exact(step, reversing)


@given(
    st.lists(
        st.sampled_from([0.0, -0.0, 1e-5, 1023.9999, 1024.0, 3e4, 1e30, torch.inf, torch.nan]),
        min_size=1,
        max_size=24,
    ),
    st.sampled_from([1.0, 700.0, 1e6]),
)
def test_hidden_states_beyond_the_exact_range_still_come_back(values, gain):
    def step(run):
        model = Loop(
            Coupling(lambda x: x.sin() * gain, lambda x: F.dropout(x.cos(), 0.5) * gain)
            for _ in range(3)
        )
        x = torch.randn(32)
        x[: len(values)] = torch.tensor(values)
        x = x.view(4, 8).requires_grad_()
        return finish(sum(run(model, x.T, -x.flip(0).T)), x)

    assert_exact(step, reversing)


@pytest.mark.parametrize("run", [call, reversing])
@pytest.mark.parametrize("place", [0, 1])
def test_hidden_states_that_the_grid_would_round_away_are_refused(run, place):
    model, hidden = couplings(2, mlp), [batch(64, 8), batch(64, 8)]
    for harmless in (0, 0.01):
        run(model, *(x * harmless if at == place else x for at, x in enumerate(hidden)))
    for small in (1e-3, 1e-5, 1e-30):
        with pytest.raises(ValueError, match=r"too small for its grid.*exact=False"):
            run(model, *(x * small if at == place else x for at, x in enumerate(hidden)))


CAPTURES = [
    pytest.param(lambda f, _: torch.compile(f, backend="aot_eager", fullgraph=True), id="compile"),
    pytest.param(lambda f, x: torch.export.export(f, (x, x + 1)).module(), id="export"),
    pytest.param(lambda f, x: torch.jit.trace(f, (x, x + 1)), id="trace", marks=needs_torchscript),
    pytest.param(lambda f, _: torch.vmap(f), id="vmap"),
    pytest.param(lambda f, _: lambda *hidden: torch.func.vjp(f, *hidden)[0], id="vjp"),
]


class _Inverse(nn.Module):
    def __init__(self, coupling):
        super().__init__()
        self.coupling = coupling

    def forward(self, y1, y2):
        return self.coupling.inverse(y1, y2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(deprecated|trace to be incorrect)")
@pytest.mark.parametrize("capture", CAPTURES)
@torch.no_grad()
def test_captured_couplings_refuse_the_same_hidden_states(capture):
    coupling, x = tightfit.Coupling(mlp(), mlp()), torch.randn(4, 8)
    for module, factor, message in (
        (coupling, 1e-4, "too small for its grid"),
        (_Inverse(coupling), 1e4, "beyond the exact range"),
    ):
        captured = capture(module, x)
        torch.testing.assert_close(captured(x, -x), module(x, -x), rtol=0, atol=1e-3)
        with pytest.raises(Exception, match=message):
            captured(x, x * factor)


def test_verify_compares_a_stack_with_its_loop():
    stack, x = ReversibleSequential(*couplings(3).blocks), batch()
    calls = Log()
    stack[0].f.register_forward_pre_hook(lambda *_: calls.append(tightfit.is_recomputing()))
    assert tightfit.verify(stack, lambda: sum(stack(x, x)).square().sum())
    assert calls == [False, False, False, True]  # two plain steps, and one with a replay


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_weights_under_a_sequentials_names(clone):
    blocks = couplings(2, mlp).blocks
    stack, x = ReversibleSequential(*blocks), batch()
    other = clone(stack)
    assert list(other.state_dict()) == list(nn.Sequential(*blocks).state_dict())
    finish(sum(other(x, x)))
    assert all(p.grad is None for p in stack.parameters())
    assert all(p.grad is not None for p in other.parameters())


def test_shared_arguments_reach_the_blocks_that_take_them_by_name_or_position():
    blocks = [Coupling(f(), mlp()) for f in (mlp, Conditioned, Conditioned, mlp)]
    stack = ReversibleSequential(*blocks[:2], ReversibleSequential(*blocks[2:])).eval()
    x, context = batch(), batch()
    outputs = stack(x, x, context)
    torch.testing.assert_close(outputs, stack(x, x, context=context), rtol=0, atol=0)
    assert all(same_bits(back, on_grid(x)) for back in stack.inverse(*outputs, context))


class Scaled(nn.Module):
    def forward(self, x, scale: float = 1.0):
        return x.sin() * scale


def saved_and_loaded(module):
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore:.*(torch.jit|global hooks)")
@pytest.mark.parametrize(
    "wrap",
    [
        partial(torch.compile, backend="eager"),
        pytest.param(saved_and_loaded, marks=needs_torchscript),
    ],
)
def test_a_compiled_branch_gets_the_arguments_that_its_module_would(wrap):
    f, g, x = Scaled(), nn.Tanh(), batch()
    plain = ReversibleSequential(Coupling(f, g), Coupling(f, g))
    mixed = ReversibleSequential(Coupling(f, g), Coupling(wrap(f), wrap(g)))
    for outputs in (mixed(x, x, scale=3.0), mixed(x, x, 3.0)):
        torch.testing.assert_close(outputs, plain(x, x, scale=3.0), rtol=0, atol=0)


@pytest.mark.parametrize("join", [lambda s: s + s, lambda s: s * 2, lambda s: 2 * s])
def test_joined_stacks_are_a_stack_with_the_same_options(join):
    stack = join(ReversibleSequential(*couplings(1).blocks, preserve_rng_state=False))
    assert len(stack) == 2
    with pytest.raises(CheckpointError, match="drew random numbers"):
        stack(batch(), batch())


def test_function_transforms_give_right_gradients_and_a_warning():
    model, x = couplings(2, mlp), batch()
    (expected,) = torch.autograd.grad(model(x, x)[1].sum(), x)
    with pytest.warns(UserWarning, match="no memory is saved"):
        found = torch.vmap(torch.func.grad(lambda x: reversing(model, x, x)[1].sum()))(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_within_compiled_code():
    def step(run):
        model, x = couplings(2), batch()
        if run is reversing:
            model = torch.compile(ReversibleSequential(*model.blocks), backend="eager")
        return finish(sum(model(x, x)), x)

    assert_exact(step, reversing)


@pytest.mark.filterwarnings("ignore:.*(deprecated|trace to be incorrect)")
@pytest.mark.parametrize(
    "capture",
    [
        lambda stack, inputs: torch.export.export(stack, inputs).module(),
        pytest.param(
            torch.no_grad()(lambda *args: torch.jit.trace(*args)), marks=needs_torchscript
        ),
    ],
    ids=["export", "trace"],
)
def test_a_captured_stack_computes_as_a_plain_loop_on_other_inputs(capture):
    model = couplings(2, mlp)
    captured = capture(ReversibleSequential(*model.blocks), (batch().detach(), batch().detach()))
    x1, x2 = torch.randn(2, *batch().shape)
    assert all(map(torch.equal, captured(x1, x2), model(x1, x2)))


def test_without_rng_replay_a_draw_is_an_error_also_in_a_slice():
    x, quiet = batch(), couplings(2, mlp)
    stack = ReversibleSequential(*quiet.blocks, *couplings(1).blocks, preserve_rng_state=False)
    assert tightfit.verify(stack, lambda: sum(stack[:2](x, x)).sum())
    with pytest.raises(CheckpointError, match=r"branch f of block 2 .* drew random numbers"):
        stack[1:](x, x)


def test_a_branch_that_saves_nothing_is_still_compared():
    shifts = Unseen(range(9))
    stack = ReversibleSequential(Coupling(mlp(), lambda x: x + next(shifts)))
    with pytest.raises(CheckpointError, match=r"branch g of block 0 .* other values"):
        finish(sum(stack(batch(), batch())))


@pytest.mark.parametrize("where", ["output", "last activation"])
def test_one_element_that_differs_in_a_large_replay_is_an_error_each_time(where):
    """With weights of zero, as a branch's last often start, the output shows no difference."""
    nudge, weight = torch.zeros(2**15), torch.zeros(2**15, requires_grad=True)

    def branch(x):
        return x * weight + nudge if where == "output" else (x + nudge) * weight

    stack, x = ReversibleSequential(Coupling(torch.sin, branch)), batch(2**15)
    loss = sum(stack(x, x)).sum()
    nudge[20] = 1  # between the lines that a sample reads
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"branch g of block 0 .* other values"):
            torch.autograd.grad(loss, weight, retain_graph=True)


@pytest.mark.parametrize("changed", ["output", "weight", "context"])
def test_a_change_in_place_before_the_backward_is_an_error(changed):
    stack, context = ReversibleSequential(Coupling(Conditioned(), mlp())), torch.randn(4, 8)
    y1, y2 = stack(batch(), batch(), context=context)
    with torch.no_grad():
        {"output": y2, "weight": stack[0].g[0].bias, "context": context}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        finish(y1 + y2)


def test_a_second_backward_needs_retain_graph():
    y1, y2 = reversing(couplings(2), batch(), batch())
    finish(y1 + y2)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        finish(y1 + y2)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: Coupling(nn.ReLU(inplace=True), mlp())(x, x), "branch f .* inplace=False"),
        (lambda x: Coupling(mlp(), nn.Linear(8, 3))(x, x), r"branch g .* shape \(4, 3\)"),
        (lambda x: Coupling(nn.GRU(8, 8), mlp())(x, x), "must return a tensor, not tuple"),
        (lambda x: Coupling(mlp(), mlp())(x, x.long()), "floating-point tensors, not torch.int64"),
        (lambda x: Coupling(mlp(), None), "module or function as g"),
        (lambda x: Coupling(mlp(), mlp(), mlp()), "two branches, then exact=True or False"),
        (lambda x: reversing(couplings(1), (x, x)), r"two tensors .* stack\(x, x\)"),
        (lambda x: Coupling(mlp(), mlp())(x, x, x), "takes an argument after its input"),
        (lambda x: reversing(couplings(1), x, x, maks=x), "keyword argument 'maks'"),
        (lambda x: ReversibleSequential(mlp())(x, maks=x), "keyword argument 'maks'"),
        (lambda x: ReversibleSequential(mlp()).inverse(x), r"block 0 \(Sequential\) has no inv"),
        (
            lambda x: ReversibleSequential(checkpoint_options=CheckpointOptions(reentrant=True)),
            "reentrant does not apply",
        ),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        use(batch())
