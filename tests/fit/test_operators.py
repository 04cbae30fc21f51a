"""Operators whose kernels call others: a library's own, and a few of torch's."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from loops import WIDTH, Block, Encoder, MixingBlock, cube, rows, size_of, train
from torch import nn

import tightfit

_library = torch.library.Library("tightfit_tests", "FRAGMENT")
_own_generator = torch.Generator()


def operator(schema, key="CompositeExplicitAutograd"):
    def define(function):
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, key)
        return getattr(torch.ops.tightfit_tests, function.__name__)

    return define


@operator("(Tensor x, Tensor weight) -> Tensor", "CompositeImplicitAutograd")
def mix_in_float32(x, weight):
    with torch.autocast("cpu", enabled=False):
        return torch.ops.tightfit_tests.mix(x.float(), weight, 0.0)


def block_with(function):
    """`function` takes the block and its input, and gives something to add."""

    class Adding(MixingBlock):
        def __init__(self):
            super().__init__()
            self.bilinear = nn.Bilinear(WIDTH, 16, 16)
            self.square = nn.Parameter(torch.eye(32) + torch.randn(32, 32) / 32)

        def forward(self, x):
            return Block.forward(self, x + function(self, x.tanh()).float().sin().mean())

    return Adding


CALLS = {
    "a library's": lambda self, x: torch.ops.tightfit_tests.mix(x, self.frozen, 0.0),
    "a library's, within another": lambda self, x: mix_in_float32(x, self.frozen),
    "bilinear": lambda self, x: self.bilinear(x, x[:, :16]),
    "pinv": lambda self, x: torch.linalg.pinv(self.square.detach()),
    "affine_grid": lambda self, x: F.affine_grid(self.square[None, :2, :3], (1, 1, 9, 9), False),
    # Autocast's rules for these switch it off for the operators within them.
    "pinverse": lambda self, x: torch.pinverse(self.square),
    "cdist": lambda self, x: torch.cdist(x[:40], x[40:80]),
}


@pytest.mark.parametrize("saving", ["fit", "offload", "plan", "keep"])
@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_gets_the_autocast_of_the_plain_run(name, saving, tmp_path):
    def weights_after(saving):
        torch.manual_seed(0)
        model, x, context = Encoder(3, block_with(CALLS[name])), rows(128), contextlib.nullcontext()

        def forward():
            with torch.autocast("cpu"):
                return size_of(model(x))

        def loss_of(_):
            with context:
                return forward()

        if saving == "plan":
            context = tightfit.plan(forward, "min")
        elif saving == "keep":
            options = tightfit.CheckpointOptions(keep=["addmm"])
            tightfit.checkpoint_modules(model, type(model.blocks[0]), options)
        elif saving is not None:
            tightfit.fit(model, "min", offload=tmp_path if saving == "offload" else None)
        return {key: x.clone() for key, x in train(model, loss_of).state_dict().items()}

    assert_same_bits(weights_after(saving), weights_after(None))


def test_a_librarys_operator_is_repeated_without_its_block():
    model = Encoder(24, MixingBlock)
    fit = tightfit.fit(model, "25%")
    with torch.profiler.profile() as trace:
        train(model, lambda _: size_of(model(rows(1024))), steps=4)
    callers = [
        e.cpu_parent.name
        for e in trace.events()
        if e.name == "tightfit_tests::mix" and e.cpu_parent
    ]
    assert any("Backward" in name for name in callers)
    assert "checkpointed" not in str(fit)


counted = []


@torch.library.custom_op("tightfit_tests::counting", mutates_args=())
def counting(x: torch.Tensor) -> torch.Tensor:
    counted.append(len(counted))
    return x + len(counted) / 100


counting.register_autograd(lambda _, gradient: gradient)


class CountingBlock(Block):
    def forward(self, x):
        return x + self.down(cube(counting(self.up(self.norm(x))).tanh()))


def test_a_custom_op_with_state_of_its_own_is_left_to_a_checkpoint():
    def weights_after(budget):
        torch.manual_seed(0)
        counted.clear()
        model = Encoder(8, CountingBlock)
        if budget:
            tightfit.fit(model, budget)
        return train(model, lambda _: size_of(model(rows()))).state_dict(), len(counted)

    assert_same_bits(weights_after("45%"), weights_after(None))


@operator("(Tensor x, Tensor sums) -> Tensor")
def tally(x, sums):
    sums.add_(x.mean())
    return x * 2


@operator("(Tensor x, Tensor sums) -> Tensor")
def jitter(x, sums):
    """It changes one element, by a generator that nothing else can see."""
    result = x * 2
    result[301, 7] += torch.rand((), generator=_own_generator)
    return result


@operator("(Tensor x) -> (Tensor, Tensor)")
def with_a_workspace(x):
    return x * 2, torch.rand(x.shape, generator=_own_generator)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, *args):
        result = function(*args)
        if isinstance(result, tuple):
            result, workspace = result
            ctx.save_for_backward(workspace)
        ctx.count = len(args)
        return result

    @staticmethod
    def backward(ctx, gradient):
        assert all(workspace.shape == gradient.shape for workspace in ctx.saved_tensors)
        return None, 2 * gradient, *[None] * (ctx.count - 1)


def state_after(call, budget):
    class Calling(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("sums", torch.zeros(2048))

        def forward(self, x):
            return x + self.down(call(self, self.up(self.norm(x))).sin())

    torch.manual_seed(0)
    model = Encoder(16, Calling)
    if budget:
        tightfit.fit(model, budget)
    return train(model, lambda _: size_of(model(rows(512)))).state_dict()


@pytest.mark.parametrize(
    "call",
    [
        lambda self, x: Doubling.apply(tally, x, self.sums),
        lambda self, x: Doubling.apply(with_a_workspace, x),
    ],
    ids=["an undeclared write", "a workspace"],
)
def test_what_a_schema_leaves_out_changes_nothing(call):
    assert_same_bits(state_after(call, "35%"), state_after(call, None))


def test_an_operator_that_does_not_repeat_itself_is_named():
    with pytest.raises(tightfit.CheckpointError, match="tightfit_tests::jitter"):
        state_after(lambda self, x: Doubling.apply(jitter, x, self.sums), "35%")


def test_a_watched_operator_can_still_be_compiled_under_autocast():
    state_after(lambda self, x: x, "50%")
    layer, x = nn.Bilinear(8, 8, 4), torch.randn(3, 8)
    with torch.autocast("cpu"):
        assert torch.compile(layer, backend="eager", fullgraph=True)(x, x).shape == (3, 4)


def test_forwards_with_no_backward_do_not_pile_up():
    model, x = Encoder(8), rows(16)
    fit = tightfit.fit(model, "1GiB")
    train(model, lambda _: size_of(model(x)))
    for _ in range(100):
        output = model(x)
    assert output.grad_fn is not None
    assert len(fit._run.tracker.guard.timeline.spans) < 1500


def test_half_made_operators_and_those_with_a_kernel_for_modes_are_left_alone():
    _library.impl("never_defined", torch.neg, "CPU")
    operator("(Tensor x) -> Tensor", "Python")(torch.neg)
    unchanged = lambda self, x: x  # noqa: E731
    assert_same_bits(state_after(unchanged, "50%"), state_after(unchanged, None))
