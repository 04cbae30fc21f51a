import contextlib
import copy
import functools
import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from bits import assert_same_bits, same_bits
from plans import assert_fits_exactly, gradients_of, least_budget, peak_of, step_of, whimsical_tape
from torch import nn

import tightfit
from tightfit.budget import planner
from tightfit.budget.amounts import parse_budget
from tightfit.budget.probe import costs
from tightfit.budget.search import prices, search

STORED = Path(__file__).with_name("plan_version_1.json")


class FixedTimings(dict):
    def __getitem__(self, key):
        is_product = any(name in str(key) for name in ("convolution", "mm"))
        return 0.1 if isinstance(key[1], int) else 5e-3 if is_product else 1e-4


@pytest.fixture(autouse=True)
def _plans_that_do_not_vary(monkeypatch):
    monkeypatch.setattr(planner, "_seconds", FixedTimings())
    monkeypatch.setattr(prices, "measured_costs", costs.assumed_costs)


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        layers = nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(), nn.Linear(2 * width, width)
        self.norm, self.layers = nn.BatchNorm1d(width), nn.Sequential(*layers)

    def forward(self, x):
        return (x + self.layers(self.norm(x))).relu()


def network(rows=512, depth=6):
    model, x = nn.Sequential(*[Block() for _ in range(depth)]), torch.randn(rows, 32)

    def forward(x=x):
        return model(x).square().mean()

    step_of(forward)()
    return model, forward


@functools.cache
def _state_of_a_plan():
    return tightfit.plan(network()[1], "30%").state_dict()


def shared_plan():
    """A plan for 30% of the peak of `network()`, which is searched for only once."""
    return tightfit.Plan.from_state_dict(_state_of_a_plan())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 GB", 2 * 10**9),
        ("2gib", 2 * 2**30),
        ("512M", 512 * 10**6),
        (" 1.5 KiB ", 1536),
        ("40 %", 400),
        ("4096", 4096),
        (4096, 4096),
        (np.int64(4096), 4096),
        (2e20, 2 * 10**20),
    ],
)
def test_budgets(text, expected):
    assert parse_budget(text).in_bytes(plain_peak=1000) == expected


@pytest.mark.parametrize(
    "nonsense",
    [
        "",
        "lots",
        "2 GX",
        "2ib",
        "-1GB",
        "0%",
        "1,5GB",
        "%",
        0,
        -5,
        0.4,
        1,
        True,
        None,
        float("nan"),
    ],
)
def test_nonsense_is_refused_before_the_step_runs(nonsense):
    with pytest.raises((TypeError, ValueError), match="such as '40%'"):
        tightfit.plan(lambda: 1 / 0, nonsense)


def test_other_bad_arguments():
    model, forward = network()
    before = gradients_of(model, forward)
    with pytest.raises(ValueError, match="did you mean int8"):
        tightfit.plan(forward, "50%", lossy="itn8")
    with pytest.raises(TypeError, match="not Tensor"):
        tightfit.plan(forward(), "50%")
    with pytest.raises(ValueError, match=r"not a tensor of shape \(4, 32\)"):
        tightfit.plan(lambda: model(torch.randn(4, 32)), "50%")
    with pytest.raises(ValueError, match="runs the backward itself"):
        tightfit.plan(lambda: forward().backward(), "50%")
    assert same_bits(torch.cat([p.grad.flatten() for p in model.parameters()]), before)
    lazy = nn.LazyLinear(2)
    with pytest.raises(ValueError, match="lazy"):
        tightfit.plan(lambda: lazy(torch.ones(3)).sum(), "50%")


def test_a_larger_budget_is_never_slower_and_each_holds():
    model, forward = network()
    plain = peak_of(forward)
    plans = [assert_fits_exactly(model, forward, f"{share}%") for share in (30, 50, 70, 99, 100)]
    assert [plan.budget_bytes for plan in plans] == [
        plain * s // 100 for s in (30, 50, 70, 99, 100)
    ]
    times = [plan.seconds for plan in plans]
    assert times == sorted(times, reverse=True)
    peaks, seconds = zip(*plans[0].frontier, strict=True)
    assert (list(peaks), list(seconds)) == (sorted(peaks), sorted(seconds, reverse=True))
    assert peaks[-1] == plain


def test_a_budget_that_the_plain_step_fits_needs_no_tape():
    _, forward = network()
    with tightfit.plan(forward, peak_of(forward)):
        assert torch._C._len_torch_dispatch_stack() == 0


def test_the_minimum_is_the_least_budget_that_works(monkeypatch):
    model, forward = network()
    with pytest.raises(tightfit.BudgetError, match="The least that works is") as caught:
        tightfit.plan(forward, "1%")
    minimum = pickle.loads(pickle.dumps(caught.value)).minimum
    assert minimum < 0.25 * peak_of(forward)
    monkeypatch.setattr(planner, "_seconds", {})  # as in another process, with other timings
    assert assert_fits_exactly(model, forward, minimum).frontier[0].peak_bytes == minimum
    with pytest.raises(tightfit.BudgetError):
        tightfit.plan(forward, minimum - 1)


def test_min_is_the_least_budget():
    model, forward = network(depth=3)
    plan = assert_fits_exactly(model, forward, " Min")
    assert plan.budget_bytes == plan.peak_bytes == least_budget(forward)
    weight = torch.ones(1000, requires_grad=True)
    step_of(weight.sum)()
    assert tightfit.plan(weight.sum, "min").budget_bytes == peak_of(weight.sum)


@pytest.mark.parametrize("lossy", [None, "int8"])
def test_only_a_budget_near_the_least_pays_for_more_attempts_at_it(monkeypatch, lossy):
    attempts, descend = [], search._descend
    monkeypatch.setattr(search, "_LONG_FORWARD", 0)
    monkeypatch.setattr(search, "_descend", lambda *given: attempts.append(1) or descend(*given))
    _, forward = network(depth=3)
    roomy = tightfit.plan(forward, "80%", lossy)
    first_attempts = len(attempts)
    least = tightfit.plan(forward, "min", lossy)
    assert len(attempts) - first_attempts == 3 * first_attempts
    for budget in (roomy.frontier[0].peak_bytes, least.budget_bytes):
        assert peak_of(forward, tightfit.plan(forward, budget, lossy)) <= budget


def test_the_function_can_tell_a_trial():
    (_, forward), seen = network(depth=2), []

    def noting():
        loss = forward()
        loss.register_hook(lambda _: seen.append(tightfit.is_trial()))
        seen.append(tightfit.is_trial())
        return loss

    step_of(noting, tightfit.plan(noting, "70%"))()
    assert len(seen) >= 8
    assert seen == [True] * (len(seen) - 2) + [False] * 2


def test_lossy_storage_never_raises_the_minimum():
    _, forward = network(depth=3)
    assert least_budget(forward, "int8") <= least_budget(forward)


def test_a_step_with_nothing_to_save():
    weight = torch.ones(1000, requires_grad=True)
    step_of(weight.sum)()
    assert least_budget(weight.sum) == peak_of(weight.sum)
    assert "total" in str(tightfit.plan(weight.sum, "100%"))


@pytest.mark.parametrize("budget", ["50%", "1%"])
def test_planning_leaves_no_trace(budget):
    model, forward = network()
    calls = []
    model[0].zero_grad()
    model[1].layers[0].weight.register_hook(calls.append)
    model[1].layers[0].weight.register_post_accumulate_grad_hook(calls.append)
    options = tightfit.CheckpointOptions(after_backward=calls.append)
    tightfit.checkpoint_modules(model, [model[2]], options)
    outside = torch.randn(512, 32, requires_grad=True).exp()

    def state():
        gradients = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
        tensors = [t.tolist() for t in (*model.state_dict().values(), torch.get_rng_state())]
        return gradients, tensors, random.getstate(), np.random.get_state()[2]

    before = state()
    with pytest.raises(tightfit.BudgetError) if budget == "1%" else torch.no_grad():
        tightfit.plan(lambda: forward(outside * random.random() * np.random.rand()), budget)
    assert (state(), calls) == (before, [])
    forward(outside).backward()  # its graph is still there
    assert len(calls) == 3


_PLAN_WHAT_DOES_NOT_FIT = """
import resource, torch, tightfit
def plan(rows):
    layers = [(torch.nn.Linear(16, 16), torch.nn.Tanh()) for _ in range(32)]
    model = torch.nn.Sequential(*sum(layers, ()))
    x = torch.randn(rows, 16)
    found = tightfit.plan(lambda: model(x).sum(), "25%")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, found.budget_bytes
before, (after, budget) = plan(256)[0], plan(1 << 16)
print((after - before) / budget)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident memory")
def test_planning_takes_little_more_than_the_budget(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed memory leaves the count
    command = [sys.executable, "-c", _PLAN_WHAT_DOES_NOT_FIT]
    assert float(subprocess.run(command, capture_output=True, check=True).stdout) < 1.25


def test_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    store = dist.FileStore(str(tmp_path / "store"))
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model, _ = network()
        x, reduced = torch.randn(512, 32), []
        replica = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

        def note(_, bucket):
            reduced.append(bucket.index())
            (future := torch.futures.Future()).set_result(bucket.buffer())
            return future

        replica.register_comm_hook(None, note)
        plan = tightfit.plan(lambda: replica(x).sum(), "40%")
        assert reduced == []
        found = gradients_of(model, lambda: replica(x).sum(), plan)
        assert reduced == [0]
        assert same_bits(found, gradients_of(model, lambda: replica(x).sum()))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_autocast_tied_weights_and_accumulation(where):
    model, _ = network()
    model[1].layers[0].weight = model[0].layers[0].weight
    x = torch.randn(512, 32)

    def forward():
        with torch.autocast("cpu", enabled=where == "inside" or torch.is_autocast_enabled("cpu")):
            return model(x).square().mean()

    def accumulated(plan):
        model.zero_grad()
        torch.manual_seed(0)
        for _ in range(3):
            step_of(forward, plan)()
        return [p.grad for p in model.parameters()]

    with torch.autocast("cpu", enabled=where == "outside"):
        plan = tightfit.plan(forward, "40%")
        assert_same_bits(accumulated(plan), accumulated(None))
        assert peak_of(forward, plan) <= plan.budget_bytes


def test_a_backward_within_the_context():
    _, forward = network()
    plan = shared_plan()

    def two_steps():
        with plan:
            forward().backward()
            forward().backward()

    assert tightfit.measure(two_steps).peak_bytes <= plan.budget_bytes


def test_a_gradient_penalty():
    model, forward = network()
    x = torch.randn(512, 32, requires_grad=True)

    def penalised():
        (gradient,) = torch.autograd.grad(forward(x), x, create_graph=True)
        return gradient.square().sum()

    assert_fits_exactly(model, penalised, "90%")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_part_stays_compiled():
    model, forward = network()
    graphs = []
    model[2].compile(backend=lambda graph, _: lambda *inputs: graphs.append(1) or graph(*inputs))
    plan = assert_fits_exactly(model, forward, "50%")
    graphs.clear()
    step_of(forward, plan)()
    assert graphs == [1]


def test_frozen_convolutions_keep_no_input():
    model = nn.Sequential(*[nn.Conv2d(8, 8, 3, padding=1) for _ in range(12)])
    model[1:].requires_grad_(False)
    x = torch.randn(8, 8, 32, 32)
    plan = assert_fits_exactly(model, lambda: model(x).sum(), "50%")
    assert not any(treatments for *_, treatments in plan.state_dict()["operators"])


@pytest.mark.parametrize("rows", [2, 100])
def test_a_smaller_batch_keeps_the_budget(rows):
    model, forward = network()
    plan, x = shared_plan(), torch.randn(rows, 32)
    assert tightfit.verify(model, lambda: forward(x), plan)
    assert peak_of(lambda: forward(x), plan) <= plan.budget_bytes * max(rows / 512, 0.2) * 1.5


def test_a_batch_of_one_which_needs_fewer_copies():
    class Mixer(nn.Linear):
        def forward(self, x):
            return super().forward(x.transpose(0, 1).contiguous()).tanh().exp().transpose(0, 1)

    model, x = nn.Sequential(*[Mixer(32, 32) for _ in range(8)]), torch.randn(2, 256, 32)
    plan = assert_fits_exactly(model, lambda: model(x).square().sum(), "45%")
    for smaller in (x[:1], x[:, :50]):
        assert tightfit.verify(model, lambda x=smaller: model(x).square().sum(), plan)
        assert peak_of(lambda x=smaller: model(x).square().sum(), plan) <= plan.budget_bytes


@pytest.mark.parametrize("change", ["larger", "skipped", "added", "eval", "twice"])
def test_another_step_is_exact_and_keeps_the_budget(change):
    model, forward = network()
    plan, x = shared_plan(), torch.randn(512, 32)
    model.train(change != "eval")
    other = {
        "larger": lambda: forward(torch.cat([x, x[:256]])),
        "skipped": lambda: model[3:](model[:2](x)).square().mean(),
        "added": lambda: model[3:](model[:3](x).sin().exp()).square().mean(),
        "eval": forward,
        "twice": lambda: forward() + forward(),
    }[change]
    assert tightfit.verify(model, other, plan)
    assert peak_of(other, plan) <= plan.budget_bytes


def test_a_plan_for_the_plain_step_keeps_its_budget_on_a_larger_batch():
    model, forward = network()
    plan, x = tightfit.plan(forward, "100%"), torch.randn(2048, 32)
    assert tightfit.verify(model, lambda: forward(x), plan)
    assert peak_of(lambda: forward(x), plan) <= plan.budget_bytes


def test_gradients_of_an_input_make_no_allowance_for_those_of_the_weights():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)])

    def penalised(rows):
        x = torch.randn(rows, 256, requires_grad=True)
        slopes = [torch.autograd.grad(model(x).sum(), x, create_graph=True)[0] for _ in range(2)]
        return sum(slope.square().sum() for slope in slopes)

    step_of(lambda: penalised(128))()
    plan = tightfit.plan(lambda: penalised(128), "100%")
    assert peak_of(lambda: penalised(256), plan) <= plan.budget_bytes


def test_a_step_that_cannot_fit_is_refused_with_the_budget_that_would():
    model, forward = network()
    plan, x = shared_plan(), torch.randn(8192, 32)
    with pytest.raises(tightfit.BudgetError, match="Plan on a step like this") as refusal:
        gradients_of(model, lambda: forward(x), plan)
    step_of(forward, plan)()
    plan.budget_bytes = refusal.value.minimum
    assert peak_of(lambda: forward(x), plan) <= plan.budget_bytes


def test_gradients_that_a_step_allocates_are_no_part_of_its_peak():
    model, x = nn.Sequential(*[nn.Linear(256, 256) for _ in range(8)]), torch.randn(64, 256)
    plan = tightfit.plan(lambda: model(x).sum(), "min")
    assert gradients_of(model, lambda: model(x).sum(), plan).nbytes > 3 * plan.budget_bytes


@pytest.mark.parametrize("change", ["unfrozen", "double", "no loss"])
def test_the_same_operators_keep_the_budget_where_they_take_more(change):
    layers = [(nn.Linear(64, 64), nn.GELU()) for _ in range(16)]
    model, x = nn.Sequential(*sum(layers, ())), torch.randn(512, 64)
    model[1:].requires_grad_(False)
    plan = tightfit.plan(lambda: model(x).log_softmax(1).mean(), "60%")
    model[1:].requires_grad_(change == "unfrozen")
    x = x.double() if change == "double" else x
    model.to(x.dtype)(x).sum().backward()

    def step():
        with plan:
            logits = model(x)
            loss = None if change == "no loss" else logits.log_softmax(1).mean()
        (logits.log_softmax(1).mean() if loss is None else loss).backward()

    assert tightfit.measure(step).peak_bytes <= plan.budget_bytes


def test_a_function_that_loads_its_own_batch():
    _, forward = network()
    samples = torch.randn(64, 8, 32)
    plan = tightfit.plan(lambda: forward(torch.cat([s.flip(0) * 2 for s in samples])), "40%")
    assert peak_of(forward, plan) <= plan.budget_bytes


@pytest.mark.parametrize("kept", ["a metric", "a second output", "a running total"])
def test_the_function_may_keep_results_that_are_no_part_of_the_loss(kept):
    model, _ = network(depth=3)
    x, latest = torch.randn(512, 32), {"result": 0}

    def forward():
        y = model(x)
        if kept == "a second output":
            latest["result"] = model[0](x * 2).sum()
        else:
            latest["result"] = y.abs().mean() + (latest["result"] if "total" in kept else 0)
        return y.square().sum()

    with pytest.raises(tightfit.BudgetError):
        tightfit.plan(forward, "1%")
    assert_fits_exactly(model, forward, "80%")


def test_planning_undoes_a_write_that_its_first_call_does_not_make():
    class Averaged(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls % 2 == 0:
                self.average.lerp_(torch.ones_like(self.average), 0.5)
            return super().forward(x)

    model, forward = network()
    model[0] = Averaged()
    model[0].average = nn.Parameter(torch.zeros(20_000), requires_grad=False)
    tightfit.plan(forward, "60%")
    assert not model[0].average.any()


def test_where_a_plan_stands_aside():
    model, _ = network()
    plan, x = shared_plan(), torch.randn(8, 32)
    with torch.no_grad(), plan:
        assert torch._C._len_torch_dispatch_stack() == 0

    def planned(x):
        with plan:
            return model.eval()(x).sum()

    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(planned)(x)
    with contextlib.ExitStack() as stack:
        stack.enter_context(plan)
        assert torch._C._len_torch_dispatch_stack() == 1
    with plan, pytest.raises(RuntimeError, match="cannot be nested"), plan:
        pass
    with pytest.raises(ZeroDivisionError), plan:
        model.train()(x).sum().item() / 0
    assert torch._C._len_torch_dispatch_stack() == 0


def test_saving_and_loading(tmp_path):
    model, forward = network()
    plan = tightfit.plan(forward, "30%", lossy="int8")
    torch.save(plan.state_dict(), tmp_path / "plan.pt")
    loaded = tightfit.Plan.from_state_dict(torch.load(tmp_path / "plan.pt", weights_only=True))
    other = tightfit.plan(forward, "100%")
    other.load_state_dict(json.loads(json.dumps(plan.state_dict())))
    for same in (loaded, other, copy.deepcopy(plan)):
        assert str(same) == str(plan)
        assert same_bits(gradients_of(model, forward, same), gradients_of(model, forward, plan))

    with pytest.raises(ValueError, match="upgrade tightfit"):
        other.load_state_dict({**plan.state_dict(), "format_version": 3})
    for broken in (model.state_dict(), {**plan.state_dict(), "operators": [[1]]}, None):
        with pytest.raises(ValueError, match="not the state_dict of a plan"):
            other.load_state_dict(broken)
    assert other.state_dict() == plan.state_dict()


def test_a_plan_of_format_version_1_still_loads():
    model, forward = network(depth=3)
    plan = tightfit.Plan.from_state_dict(json.loads(STORED.read_text()))
    assert tightfit.verify(model, forward, plan)
    assert peak_of(forward, plan) <= plan.budget_bytes < 0.55 * peak_of(forward)


def test_a_plan_pickled_under_older_names_still_loads():
    plan = tightfit.Plan.from_state_dict(json.loads(STORED.read_text()))
    older = copy.copy(plan)
    older._instructions = vars(older).pop("_program").instructions
    text = pickle.dumps(older, protocol=0)
    for new, old in (
        (b"budget.runtime.instructions\n", b"budget.schedule\n"),
        (b"\nInstruction\n", b"\nEntry\n"),
        (b"\nTradeoff\n", b"\nPoint\n"),
        (b"V_instructions\n", b"V_entries\n"),
    ):
        assert new in text
        text = text.replace(new, old)
    assert pickle.loads(text).state_dict() == plan.state_dict()


def test_the_report(tmp_path):
    plan = shared_plan()
    rows = plan.state_dict()["modules"]
    # In each block: two tensors of the input's size, three of twice that, and two statistics.
    assert sum(map(sum, rows.values())) == 6 * (512 * 32 * 4 * 8 + 2 * 32 * 4)
    assert all(word in str(plan) for word in ("Sequential.3.layers", "recomputed", "exact", " ms"))
    many = {f"Net.{block}.{layer}": [1024, 0, 0] for block in range(7) for layer in range(7)}
    lines = str(tightfit.Plan.from_state_dict({**plan.state_dict(), "modules": many})).splitlines()
    expected = [[f"Net.{block}", "7.0"] for block in range(7)] + [["total", "49.0"]]
    assert [line.split()[:2] for line in lines[2:10]] == expected
    figure = plan.plot(tmp_path / "frontier.png")
    assert (tmp_path / "frontier.png").read_bytes().startswith(b"\x89PNG")
    assert len(figure.axes[0].lines[0].get_xdata()) == len(plan.frontier)


def test_a_lossy_plan_is_close_and_keeps_its_budget():
    model, x = nn.Sequential(*[nn.Linear(256, 256) for _ in range(8)]), torch.randn(256, 256)

    def forward():
        return model(x).square().sum()

    expected = gradients_of(model, forward)
    plan = tightfit.plan(forward, "70%", "int8")
    assert 0 < (gradients_of(model, forward, plan) - expected).norm() / expected.norm() < 0.02
    assert peak_of(forward, plan) <= plan.budget_bytes


def _convolutions():
    blocks = [(nn.Conv2d(32, 32, 5, padding=2), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(10)]
    model, x = nn.Sequential(*sum(blocks, ())), torch.randn(8, 32, 16, 16)
    labels = torch.randint(32, (8,))
    return model, lambda: F.cross_entropy(model(x).mean((2, 3)), labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lossy", "error"),
    [("int8", 0.02), ("int4", 0.3), ("e4m3", 0.1), ("fp16", 1e-3), ("bf16", 0.01), ("mxfp8", 0.1)],
)
def test_lossy_storage(lossy, error):
    model, forward = _convolutions()
    expected = gradients_of(model, forward)
    plan = tightfit.plan(forward, "45%", lossy)
    found = gradients_of(model, forward, plan)
    assert 0 < (found - expected).norm() / expected.norm() < error
    assert same_bits(step_of(forward, plan)(), step_of(forward)())
    assert peak_of(forward, plan) <= plan.budget_bytes


@pytest.mark.parametrize("seed", range(12))
def test_decisions_and_statistics_stay_exact_in_a_lossy_plan(seed):
    """No backward here can take a lossy copy, so two bits per element must change nothing."""
    x = torch.randn(8, 4, 16, 16, requires_grad=True)

    def gradient():
        y = F.max_pool2d((x + 0.1).relu() + 0.5, 2) - 1
        y = F.leaky_relu(F.hardtanh(y * 2) * 3).abs().add(1).log().pow(0.5)
        return y.log_softmax(1).logsumexp(2).amax(1).sum()

    with whimsical_tape(seed, "int2"):
        loss = gradient()
    assert same_bits(*torch.autograd.grad(loss, x), *torch.autograd.grad(gradient(), x))


@pytest.mark.parametrize("seed", range(8))
def test_a_lossy_plan_holds_up_where_a_backward_magnifies_errors(seed):
    x, labels = torch.randn(4, 2, 32, 16, requires_grad=True), torch.randint(16, (4, 2, 32))

    def loss():
        sharp = x * 3
        y = F.scaled_dot_product_attention(sharp, sharp.roll(1, 2), x + 1) * 4
        unlikely = y.softmax(-1).gather(-1, labels[..., None])
        return (unlikely + 1e-12).log().sum() + y.sigmoid().log().sum()

    with whimsical_tape(seed, "int8"):
        lossy = loss()
    (found,), (expected,) = torch.autograd.grad(lossy, x), torch.autograd.grad(loss(), x)
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_a_repeatable_plan_does_not_depend_on_timings(monkeypatch):
    class Reversed(FixedTimings):
        def __getitem__(self, key):
            return 5e-7 / super().__getitem__(key)

    def operators(timings, repeatable):
        monkeypatch.setattr(planner, "_seconds", timings)
        plan = tightfit.plan(forward, "70%", "int8", repeatable=repeatable)
        return plan.state_dict()["operators"]

    _, forward = network(depth=3)
    assert operators(FixedTimings(), True) == operators(Reversed(), True)
    assert operators(FixedTimings(), False) != operators(Reversed(), False)


def test_the_hosts_costs_are_measured_without_gradients_and_as_in_a_later_step(monkeypatch):
    monkeypatch.setattr("tightfit.budget.runtime.follower.watch_operators", None)
    with torch.no_grad():
        found = costs.measured_costs.__wrapped__(torch.device("cpu"))
    assert 0 < found.per_operator <= found.per_call


def test_a_module_that_is_no_part_of_the_model_is_reported_under_its_caller():
    class Layer(nn.Linear):
        def forward(self, x):
            return nn.Tanh()(super().forward(x))

    model, x = nn.Sequential(Layer(8, 8), Layer(8, 8)), torch.randn(64, 8)
    rows = tightfit.plan(lambda: model(x).sum(), "100%").state_dict()["modules"]
    assert {"Sequential.0.Tanh", "Sequential.1.Tanh"} <= rows.keys()
