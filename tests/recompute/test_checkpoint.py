import contextlib
import functools
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from hazards import Lambda
from torch import nn
from torch.fx.immutable_collections import immutable_list
from torch.utils import checkpoint as torchs
from twin import (
    Log,
    assert_exact,
    batch,
    call,
    checkpointer,
    held_after,
    mlp,
    needs_torchscript,
    unwritten_memory_is_nan,
)

import tightfit
from tightfit import CheckpointError, CheckpointOptions
from tightfit.core.torch_private.modes import TorchDispatchMode
from tightfit.replay.fingerprint import fingerprint


def noisy_step(run):
    model, x = nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.Dropout(), mlp()), batch()
    y = run(model, x)
    y.square().sum().backward()
    return y, model, x


def count_products(step):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
            return func(*args, **(kwargs or {}))

    with Counting() as mode:
        step()
    return mode.count


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"use_reentrant": None},
        {"use_reentrant": True, "preserve_rng_state": True},
        {"determinism_check": "none", "early_stop": False},
        {"debug": True, "respect_saved_tensors_hooks": None},
        {"context_fn": torchs.noop_context_fn},
        {
            "context_fn": functools.partial(
                torchs.create_selective_checkpoint_contexts,
                [torch.ops.aten.addmm.default, torch.ops.aten.clone.default],
            )
        },
    ],
)
def test_takes_torchs_keywords(keywords):
    assert_exact(noisy_step, functools.partial(tightfit.checkpoint, **keywords))
    assert_exact(noisy_step, lambda model, x: tightfit.checkpoint(**keywords)(model)(x))


def test_decorates_methods(reentrant):
    class Block(nn.Linear):
        @tightfit.checkpoint(use_reentrant=reentrant)
        def forward(self, x, debug):
            debug.add((tightfit.is_first_forward(), tightfit.is_recomputing()))
            return super().forward(x).tanh()

    Block(8, 8)(batch(), debug=(phases := set())).sum().backward()
    assert phases == {(True, False), (False, True)}
    assert not tightfit.is_first_forward()
    assert not tightfit.is_recomputing()


def test_each_context_wraps_its_own_pass():
    entered = []

    @contextlib.contextmanager
    def note(name):
        entered.append((name, tightfit.is_recomputing()))
        yield

    tightfit.checkpoint(
        mlp(), batch(), context_fn=lambda: (note("first"), note("again"))
    ).sum().backward()
    assert entered == [("first", False), ("again", True)]


def test_a_context_cannot_swallow_an_error():
    def contexts():
        return contextlib.suppress(ZeroDivisionError), contextlib.nullcontext()

    with pytest.raises(CheckpointError, match="swallowed"):
        tightfit.checkpoint(lambda x: 1 / 0, batch(), context_fn=contexts)


@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({}, 7),
        ({"early_stop": False}, 8),
        ({"reentrant": True}, 8),
        ({"keep": ["addmm"]}, 6),
        ({"keep": torch.ops.aten.addmm.default, "reentrant": True}, 6),
    ],
)
def test_recomputes_no_more_than_it_must(options, products):
    model, x = mlp(), batch()  # two products forward and four back
    assert count_products(lambda: checkpointer(**options)(model, x).sum().backward()) == products


def test_a_kept_random_operator_still_advances_the_generator(reentrant):
    def step(run):
        x = batch()
        run(lambda x: (x * torch.rand(4, 8)).sin() * torch.randn(4, 8), x).sum().backward()
        return x

    assert_exact(step, checkpointer(reentrant, keep=["rand"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["adddmm"]}, "did you mean .*addmm"),
        ({"keep": ["linear"]}, "runs it as other operators"),
        ({"keep": ["relu_"]}, "in place"),
        ({"check": "some"}, "unknown check"),
        ({"offload": "cpu"}, "offload='host'"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        CheckpointOptions(**options)


@pytest.mark.parametrize("training", [True, False])
def test_holds_nothing_but_its_input(reentrant, training):
    model, x = nn.Sequential(mlp(64), mlp(64), nn.Dropout()).train(training), batch(512, 64)
    assert held_after(lambda: model(x).sum()) >= 3 * x.nbytes
    random_state = torch.get_rng_state().nbytes
    assert held_after(lambda: checkpointer(reentrant)(model, x).sum()) <= random_state + 4


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("options", [{}, {"keep": ["addmm"]}, {"after_backward": id}])
def test_forwards_with_no_backward_leave_nothing(reentrant, options):
    model = tightfit.emulate(
        nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout()), "bf8"
    )
    run, x = checkpointer(reentrant, **options), batch()
    assert held_after(lambda: all(run(model, run(model, x)).requires_grad for _ in range(5))) == 0


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_backward_frees_what_it_recomputed(reentrant, retain_graph):
    model, x = nn.Sequential(mlp(64), mlp(64)), batch(512, 64)
    model(x).sum().backward()

    def step():
        loss = checkpointer(reentrant)(model, x * 2).sum()
        loss.backward(inputs=[model[1][2].weight], retain_graph=retain_graph)
        return loss

    assert held_after(step) // x.nbytes <= 1  # the input, for the nodes that did not run
    assert held_after(lambda: (y := checkpointer(reentrant)(model, x * 2).sum(), y.backward())) == 4


@pytest.mark.usefixtures("no_collector")
def test_an_attribute_with_a_history_does_not_chain_the_steps(reentrant):
    class Spy(nn.Linear):
        def forward(self, x):
            self.unused = x.sin().mean()
            return super().forward(x)

    model, inputs = Spy(8, 8), []
    for _ in range(5):
        x = batch() * 2
        inputs.append(weakref.ref(x.untyped_storage()))
        checkpointer(reentrant)(model, x).sum().backward()
    assert [reference() is not None for reference in inputs] == [False] * 4 + [True]


@pytest.mark.usefixtures("no_collector")
def test_an_output_kept_on_the_module_does_not_chain_the_steps(reentrant):
    model, inputs = mlp(), []
    for _ in range(5):
        x = batch() * 2
        inputs.append(weakref.ref(x.untyped_storage()))
        y, model.kept = checkpointer(reentrant)(lambda x: (model(x), x.sin()), x)
        y.sum().backward()
    assert [reference() is not None for reference in inputs[:4]] == [False] * 4


def test_vmap_and_immutable_containers_within_a_region(reentrant):
    def step(run):
        model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)), batch()
        run(lambda xs: torch.vmap(model)(xs[0]), immutable_list([x])).sum().backward()
        return model, x

    assert_exact(step, checkpointer(reentrant))


@pytest.mark.filterwarnings("error")
def test_without_gradients_it_is_a_plain_call(reentrant):
    model, x = nn.Sequential(mlp(), nn.BatchNorm1d(8)), batch()
    with torch.no_grad():
        assert not checkpointer(reentrant)(tightfit.is_first_forward)
        peaks = [
            tightfit.measure(f).peak_bytes
            for f in (lambda: checkpointer(reentrant)(model, x), lambda: model(x))
        ]
    assert peaks[0] == peaks[1]


@pytest.mark.parametrize("changed", ["weight", "input", "captured"])
def test_a_change_in_place_is_an_error_as_in_the_twin(reentrant, changed):
    model, x, captured = mlp(), batch() * 2, torch.randn(9000, 1, 8)
    y = checkpointer(reentrant)(lambda x: model(x * x * captured), x)
    with torch.no_grad():
        {"weight": model[2].weight, "input": x, "captured": captured}[changed].view(-1)[-1] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_change_in_place_within_the_region_is_an_error_as_in_the_twin(reentrant):
    y = checkpointer(reentrant)(lambda x: x.sigmoid().mul_(2).sin(), batch())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.usefixtures("no_other_threads")
def test_the_error_names_the_module_and_the_way_out(reentrant):
    class Counting(nn.Module):
        def forward(self, x):
            calls.append(None)
            return (x + len(calls)).sin()

    calls = Log()
    model = nn.Sequential(mlp(), nn.Sequential(Counting()), mlp())
    with pytest.raises(
        CheckpointError, match=r"Sequential\.1\.0 \(Counting\).*register it as a buffer"
    ):
        checkpointer(reentrant)(model, batch()).sum().backward()
    checkpointer(reentrant, check="shapes")(model, batch()).sum().backward()
    assert len(calls) == 4


def test_a_swapped_parameter_does_not_lose_its_gradient():
    model = mlp()
    y = checkpointer(reentrant=True)(model, batch())
    model[0].weight = nn.Parameter(model[0].weight.detach().clone())
    with pytest.raises(CheckpointError, match="depends on other parameters"):
        y.sum().backward()


def test_drawing_without_replay_is_an_error(reentrant):
    run = checkpointer(reentrant, preserve_rng_state=False)
    run(mlp(), batch()).sum().backward()
    with pytest.raises(CheckpointError, match="preserve_rng_state"):
        run(nn.Dropout(), batch())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("when", [tightfit.is_first_forward, tightfit.is_recomputing])
def test_everything_is_restored_when_the_region_raises(reentrant, when, error):
    class Failing(nn.BatchNorm1d):
        def forward(self, x):
            x = nn.functional.dropout(super().forward(x))
            if when():
                raise error
            return x.sin()

    model, states = tightfit.emulate(Failing(8), "bf8"), []

    def step():
        with torch.autocast("cpu"):
            y = checkpointer(reentrant)(model, batch())
        model.eval()
        states.append(torch.get_rng_state())
        y.sum().backward()

    with pytest.raises(error):
        step()
    assert all(torch.equal(state, torch.get_rng_state()) for state in states)
    assert (model.training, model.num_batches_tracked) == (not states, 1)
    assert not tightfit.is_recomputing()
    assert not tightfit.is_first_forward()
    assert not torch.is_autocast_enabled("cpu")
    assert not torch.overrides.has_torch_function([batch()])
    assert not nn.modules.module._global_forward_pre_hooks
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def test_torch_func_gets_right_gradients_and_a_warning(reentrant):
    model, x = mlp(), torch.randn(3, 8)

    def per_sample(run):
        return torch.vmap(torch.func.grad(lambda x: run(x).sum()))(x)

    with pytest.warns(UserWarning, match="no memory is saved"):
        found = per_sample(functools.partial(checkpointer(reentrant), model))
    assert torch.equal(found, per_sample(model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled", ["within", "around"])
@pytest.mark.slow
def test_works_with_torch_compile(reentrant, compiled):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compile, run = functools.partial(torch.compile, backend=backend), checkpointer(reentrant)
    torch.compiler.reset()
    assert_exact(
        noisy_step, compile(run) if compiled == "around" else lambda f, x: run(compile(f), x)
    )
    assert len(graphs) == (compiled == "within")  # and not again for the recomputation


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_works_with_torchscript(reentrant):
    def step(run):
        model, x = torch.jit.script(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8))), batch()
        with torch.jit.optimized_execution(False):
            run(model, x).square().sum().backward()
        return model, x

    assert_exact(step, checkpointer(reentrant))


def test_a_kept_output_that_is_changed_in_place_is_computed_again(reentrant):
    def step(run):
        model, x = nn.Sequential(nn.Linear(8, 8), nn.SiLU(inplace=True), nn.Linear(8, 8)), batch()
        run(lambda x: model(x * torch.rand(4, 8).mul_(3)), x).mul_(2).square().sum().backward()
        return model, x

    assert_exact(step, checkpointer(reentrant, keep=["addmm", "rand"]))


@pytest.mark.parametrize("where", ["within", "after"])
def test_so_is_one_that_is_changed_through_an_undeclared_view(reentrant, where):
    def step(run):
        weight, x = batch(8, 8), batch(2, 4, 8)

        def region(x):
            y = x.sin() @ weight  # torch folds this into `mm`, and unfolds it by `_unsafe_view`
            return y.mul_(2).sin() if where == "within" else y

        run(region, x).mul_(2).square().sum().backward()
        return weight, x

    assert_exact(step, checkpointer(reentrant, keep=["mm"]))


def test_a_shared_weight_under_ddp_with_unused_parameters(reentrant, tmp_path, monkeypatch):
    class Model(nn.Module):
        def __init__(self, run):
            super().__init__()
            self.run, self.shared, self.unused = run, mlp(), mlp()

        def forward(self, x):
            return self.run(self.shared, self.run(self.shared, x))

    def step(run):
        model = nn.parallel.DistributedDataParallel(Model(run), find_unused_parameters=True)
        for _ in range(2):
            model(torch.randn(4, 8)).square().sum().backward()
        return model

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_exact(step, checkpointer(reentrant))
    finally:
        dist.destroy_process_group()


def test_named_streams_are_replayed(reentrant):
    def step(run):
        streams, model, x = tightfit.RandomStreams(), mlp(), batch()
        streams.add("rank", seed=7)

        def block(x):
            with streams.fork("rank"):
                x = nn.functional.dropout(model(x))
            return nn.functional.dropout(x)

        y = run(block, run(block, x))
        with streams.fork("rank"):
            y = run(nn.Dropout(), y)
        y.sum().backward()
        with streams.fork("rank"):
            return y, x, torch.rand(3)

    assert_exact(step, checkpointer(reentrant))


def test_a_stream_is_its_own_sequence():
    streams = tightfit.RandomStreams()
    streams.add("a", seed=7)
    main, drawn = torch.get_rng_state(), []
    for _ in range(2):
        with streams.fork("a"):
            drawn.append(torch.rand(2))
    assert torch.equal(torch.cat(drawn), torch.rand(4, generator=torch.Generator().manual_seed(7)))
    assert torch.equal(torch.get_rng_state(), main)
    with pytest.raises(ValueError, match="known: 'a'"), streams.fork("b"):
        pass
    with pytest.raises(ValueError, match="already"):
        streams.add("a", seed=1)


def test_the_callback_follows_a_modules_last_backward(reentrant):
    first, shared, last, events = mlp(), mlp(), mlp(), []
    modules = {first: "first", shared: "shared", last: "last"}

    def note(module):
        done = [
            name
            for each, name in modules.items()
            if all(p.grad is not None for p in each.parameters())
        ]
        events.append((modules[module], done))

    run = checkpointer(reentrant, after_backward=note)
    run(shared, batch())  # a forward whose result is dropped
    run(last, run(shared, run(shared, run(first, torch.randn(4, 8))))).sum().backward()
    assert events == [
        ("last", ["last"]),
        ("shared", ["shared", "last"]),
        ("first", ["first", "shared", "last"]),
    ]


def test_the_callback_runs_once_in_each_backward_that_reaches_it(reentrant):
    model, x, calls = mlp(), batch(), []
    loss = checkpointer(reentrant, after_backward=calls.append)(model, x).sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    assert calls == [model]
    loss.backward()
    assert calls == [model, model]


@pytest.mark.parametrize("shape", [(3,), (16, 16), (300, 301)])
def test_a_checksum_sees_small_changes(shape):
    checksum, x = functools.partial(fingerprint, whole=True), torch.randn(shape)
    nudged = x.clone()
    nudged.view(-1)[-1] = nudged.view(-1)[-1].nextafter(torch.tensor(9.0))
    assert checksum(x) == checksum(x.clone())
    assert all(checksum(x) != checksum(other) for other in (nudged, -x, x.flip(0), x.flip(-1)))


@pytest.mark.slow
def test_importing_the_library_leaves_the_lab_alone():
    heavy = ["hydra", "omegaconf", "wandb", "torchvision", "rich", "torch._dynamo"]
    code = f"import sys, tightfit; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse CSR)")
def test_a_fingerprint_covers_any_tensor_whose_memory_can_be_read():
    def readable(x):
        negative = torch.complex(x, x).conj().imag
        return x.to_sparse(), x.to_sparse_csr(), negative, torch.nested.nested_tensor([x])

    x = torch.ones(2, 2)
    for first, same, other in zip(readable(x), readable(x + 0), readable(x + 1), strict=True):
        assert fingerprint(first, True) == fingerprint(same, True) != fingerprint(other, True)
    opaque = x.to_mkldnn(), x.to("meta"), torch._efficientzerotensor(2)
    found = [fingerprint(tensor, whole=True) for tensor in opaque]
    for transform in (torch.vmap, torch.func.functionalize):
        transform(lambda x: found.append(fingerprint(x, whole=True)) or x)(x)
    assert found == [None] * 5


@pytest.mark.parametrize("outer_is_reentrant", [False, True])
def test_a_buffer_changed_before_the_backward_is_read_as_it_was(reentrant, outer_is_reentrant):
    """The plain step raises here, so the twin is one in which the buffer stays."""

    def step(run):
        model, x = Lambda(lambda m, y: y * m.scale, scale=torch.rand(8)), batch()
        y = run(model, x)
        if run is not call:
            model.scale.add_(1)
        y.sum().backward()
        return model.linear, x

    inner, outer = checkpointer(reentrant), checkpointer(outer_is_reentrant)
    assert_exact(step, lambda model, x: outer(inner, model, x))


@pytest.mark.parametrize("check", ["sample", "shapes"])
def test_a_backward_within_the_region_gets_the_slopes_of_a_last_rrelu(check):
    def step(run):
        model, x = nn.Sequential(mlp(), nn.RReLU()), batch()
        y = run(lambda x: torch.autograd.grad(model(x).sum(), x)[0] * x, x)
        y.sum().backward()
        return y, x

    with unwritten_memory_is_nan():
        assert_exact(step, checkpointer(check=check))


def test_new_data_for_an_activation_leaves_no_cycle(reentrant, no_collector):
    def binarise(self, y):
        y = y.tanh()
        shortcut = y.sin()
        y.data = y.data.sign()
        return shortcut + self.linear(y)

    model, x = Lambda(binarise), batch(4096, 8)

    def step():
        checkpointer(reentrant)(model, x).sum().backward()

    step()
    assert held_after(step) < x.nbytes


def test_a_sample_of_a_tensor_with_gaps_reads_its_own_elements_alone():
    whole = torch.randn(300, 3, 100)
    part = whole[:, 1]
    expected = fingerprint(part, whole=False)
    whole[:, [0, 2]] = 0
    assert fingerprint(part, whole=False) == expected
    part[150:].neg_()
    assert fingerprint(part, whole=False) != expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [mlp, lambda: nn.TransformerEncoderLayer(8, 2, 16)])
def test_a_block_that_is_compiled_in_place_is_compiled_as_in_the_plain_step(make):
    """Torch 2.11 compiles nothing of such a block, and 2.14 all of it."""

    def graphs_of(run):
        torch.compiler.reset()
        block, sizes = make(), Log()
        block.compile(backend=lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph)
        run(block, batch()).sum().backward()
        return sizes

    assert graphs_of(tightfit.checkpoint) == graphs_of(call)


def test_an_input_keeps_the_slots_of_its_class(reentrant):
    class Scaled(torch.Tensor):
        __slots__ = ("scale",)

    def step(run):
        given = (x := batch()).as_subclass(Scaled)
        given.scale = 3.0
        run(lambda y: (y * y.scale).sin(), given).sum().backward()
        return x

    assert_exact(step, checkpointer(reentrant))
