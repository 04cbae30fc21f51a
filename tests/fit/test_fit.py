import copy
import functools
import inspect
import io
import pickle
import re
import threading
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint.state_dict
import torch.nn.functional as F
from bits import assert_same_bits
from fits import Network, Run, assert_fits, assert_same_runs, entropy, held_bytes, inside, outside
from loops import Encoder, rows, size_of
from torch import nn

import tightfit
from tightfit.budget.runtime.open_tape import OpenTape
from tightfit.storage import gauge

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
slow = pytest.mark.slow
wide = functools.partial(Network, classes=2048, depth=4, width=16)
heavy = functools.partial(Network, depth=6, width=128)
tiny = functools.partial(Network, depth=3)


def holding(model, tokens, kept):
    output = model(tokens, labels=tokens)
    kept[:] = [output["logits"]]
    return output["loss"]


def squared_error(output, tokens):
    return F.mse_loss(output, torch.ones_like(output))


def focal(logits, tokens):
    logp = logits.log_softmax(-1)
    return -((1 - logp.exp()) ** 2 * logp).mean()


def twice(model, tokens, _):
    return (model(tokens) - model(tokens.flip(1))).square().mean()


def test_a_loss_within_the_model_with_accumulation_and_clipping():
    fit, _ = assert_fits("50%", sizes={"accumulation": 2})
    assert fit.total_bytes <= fit.budget_bytes <= 0.5 * fit.plain_bytes


@pytest.mark.parametrize(
    ("loss", "build", "budget"),
    [
        (outside(entropy), Network, "50%"),
        pytest.param(inside, wide, "55%", marks=slow),
        pytest.param(holding, wide, "80%", marks=slow),
        pytest.param(outside(entropy, holds=False), wide, "60%", marks=slow),
        pytest.param(outside(entropy), wide, "70%", marks=slow),
        pytest.param(outside(lambda x, y: entropy(x[:, :-1], y[:, 1:])), wide, "70%", marks=slow),
        pytest.param(outside(squared_error), lambda: Network(64), "60%", marks=slow),
        pytest.param(
            outside(lambda x, _: x.square().mean()), lambda: Network(64), "60%", marks=slow
        ),
        pytest.param(outside(focal), lambda: Network(64), "70%", marks=slow),
        pytest.param(twice, Network, "50%", marks=slow),
    ],
)
def test_the_budget_allows_for_what_the_loop_does_with_the_output(loss, build, budget):
    assert_fits(budget, loss, build=build)


@slow
@pytest.mark.parametrize("loss", [inside, outside(entropy)])
def test_reordered_logits_and_8_bit_state(loss):
    eight_bit = functools.partial(tightfit.AdamW, state_format="8bit")
    plain, run = Run(loss, wide), Run(loss, wide, eight_bit)
    plain.iteration()
    plain_total = plain.total()
    fit = tightfit.fit(run.model, "30%", reorder=True)
    run.iteration()
    assert run.total() <= fit.budget_bytes < 0.3 * plain_total
    assert run.losses == pytest.approx(plain.losses, rel=1e-3)
    assert "(reordered)" in str(fit)


def test_the_scratch_of_8_bit_state_is_counted_for_weights_that_are_not_contiguous():
    model = nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last)
    optimizer = tightfit.AdamW(model.parameters(), state_format="8bit")
    fit = tightfit.fit(model, "min")
    model(torch.randn(1, 64, 3, 3)).sum().backward()
    optimizer.step()
    scratch = tightfit.measure(optimizer.step).peak_bytes
    assert scratch >= 2 * model.weight.nbytes
    assert held_bytes(model, optimizer) + scratch <= fit.budget_bytes


def test_features_that_a_hook_collects_may_enter_the_loss():
    def with_features(model, tokens, features):
        if not model.blocks[0]._forward_hooks:
            model.blocks[0].register_forward_hook(lambda *call: features.append(call[-1]))
        features.clear()
        return inside(model, tokens, None) + sum(each.square().mean() for each in features)

    plain, run = Run(with_features, tiny), Run(with_features, tiny)
    tightfit.fit(run.model, "80%")
    for each in (plain, run, plain, run):
        each.iteration()
    assert_same_runs(run, plain)


@slow
def test_a_lossy_run_keeps_its_budget_and_repeats():
    runs = Run(), Run()
    for run in runs:
        fit = tightfit.fit(run.model, "35%", lossy="int8")
        run.iteration()
        run.iteration()
        assert run.total() <= fit.budget_bytes
    assert_same_runs(*runs)
    assert "lossy, int8" in str(fit)


def test_the_model_runs_once_for_each_call_whatever_its_size():
    plain, run, calls = Run(build=tiny), Run(build=tiny), []
    lengths = (64, 16, 50, 96, 80, 64, 96)
    for length in (*lengths, 96, 70):
        plain.iteration(length)
    tightfit.fit(run.model, "900KiB")
    run.model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    for length in lengths:
        run.iteration(length)
    assert len(calls) == len(lengths)
    for length in (96, 70):
        assert run.total(length=length) <= 900 * 1024
    assert_same_runs(run, plain)


@pytest.mark.parametrize("loss", [inside, outside(entropy)])
@slow
def test_a_share_is_of_the_largest_batch_also_if_a_small_one_follows_at_once(loss):
    plain, run = Run(loss, wide), Run(loss, wide)
    fit = tightfit.fit(run.model, "70%")
    for length in (64, 2, 2):
        run.iteration(length)
    plain.iteration(64)
    assert fit.budget_bytes == pytest.approx(0.7 * plain.total(length=64), rel=0.05)


OUTSIDE_LOSSES = {
    "smoothed": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "with a temperature": lambda x, y: entropy(x / 2, y),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "spelled out": lambda x, y: (x.logsumexp(-1) - x.gather(2, y[..., None])[..., 0]).mean(),
}


@pytest.mark.parametrize("name", OUTSIDE_LOSSES)
@slow
def test_an_outside_loss_that_runs_in_tiles_keeps_them(name):
    plain, run = (Run(outside(OUTSIDE_LOSSES[name], holds=False), wide) for _ in range(2))
    plain.iteration()
    budget = plain.total() // 5
    tightfit.fit(run.model, budget, reorder=True)
    for _ in range(3):
        run.iteration()
    assert run.total() <= budget
    assert run.losses[:2] == pytest.approx(plain.losses, rel=1e-5)


@slow
@pytest.mark.parametrize("use", [torch.clone, lambda logits: logits.detach().median(-1).values])
def test_what_the_loop_does_with_logits_beside_their_loss_is_allowed_for(use):
    def loss(model, tokens, kept):
        output = model(tokens, labels=tokens)
        kept[:] = [use(output.pop("logits"))]
        return output["loss"]

    assert_fits("min", loss, build=wide)


@pytest.mark.parametrize("budget", ["1GiB", None])
def test_with_room_to_spare_no_tape_runs_after_the_first_step(budget):
    run, modes = Run(build=tiny), []
    fit = tightfit.fit(run.model, budget)
    run.model.head.register_forward_hook(
        lambda *_: modes.append(torch._C._len_torch_dispatch_stack())
    )
    for length in range(8, 12):
        run.iteration(length)
    assert modes == [1, 0, 0, 0]
    assert str(fit).splitlines()[5].endswith("kept")


def test_a_settled_run_records_only_the_operators_that_it_runs_again(monkeypatch):
    model, recorded, parked = Encoder(), [], []
    new_call = OpenTape._new_call
    monkeypatch.setattr(OpenTape, "_new_call", lambda *call: recorded.append(1) or new_call(*call))
    fit = tightfit.fit(model, "70%")
    optimizer, counts = torch.optim.SGD(model.parameters()), []
    for _ in range(4):
        size_of(model(rows())).backward()
        optimizer.step()
        optimizer.zero_grad()
        counts.append(len(recorded))
        parked.append(fit.written_bytes)
        recorded.clear()
    assert counts[0] == counts[1] > 2 * counts[2] == 2 * counts[3] > 0
    assert parked[1:] == [0, 0, 0]


def test_a_run_that_has_had_to_park_for_want_of_a_record_records_more():
    model, parked = Encoder(), []
    size_of(model(rows())).backward()
    peak = tightfit.measure(lambda: size_of(model(rows())).backward()).peak_bytes
    fit = tightfit.fit(model, int(0.9 * peak))
    optimizer = torch.optim.SGD(model.parameters())
    for passes in (1, 1, 1, 2, 2, 2):
        size_of(model(rows(), passes)).backward()
        optimizer.step()
        optimizer.zero_grad()
        parked.append(fit.written_bytes)
    assert parked[3] > 0
    assert parked[4:] == [0, 0]


@pytest.mark.parametrize("calls", [1, 2])
def test_rebuilds_may_use_the_room_of_a_tables_gradient_which_comes_last(calls):
    def run(budget):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(2**15, 24), Encoder())
        optimizer, parked = torch.optim.SGD(model.parameters()), []
        fit = budget and tightfit.fit(model, budget)
        for _ in range(3):
            batches = [torch.randint(2**15, (count,)) for count in (32, 768)[-calls:]]
            sum(size_of(model(tokens)) for tokens in batches).backward()
            optimizer.step()
            optimizer.zero_grad()
            parked.append(fit and fit.written_bytes)
        return model.state_dict(), parked

    table = 2**15 * 24 * 4
    budget, ends = (1 + calls) * table + 2**19, []
    assert tightfit.measure(lambda: ends.append(run(budget))).peak_bytes <= budget
    (weights, parked), (plain, _) = ends[0], run(None)
    assert_same_bits(weights, plain)
    assert parked[1:] == [0, 0]


def test_the_figures_are_those_of_the_real_runs():
    def whole_run(budget):
        run = Run(build=heavy)
        fits.append(budget and tightfit.fit(run.model, budget))
        for _ in range(3):
            inside(run.model, torch.randint(10, (8, 64)), []).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()

    fits = []
    plain, fitted = (
        tightfit.measure(functools.partial(whole_run, b)).peak_bytes for b in (0, "50%")
    )
    assert fits[1].plain_bytes == pytest.approx(plain, rel=0.005)
    assert fits[1].total_bytes == pytest.approx(fitted, rel=0.01)
    assert fitted <= min(fits[1].budget_bytes, plain / 2)
    assert "Network.blocks.0.0" in fits[1].plan


def refusal_of(run, budget, **sizes):
    tightfit.fit(run.model, budget)
    with pytest.raises(tightfit.BudgetError) as refusal:
        run.iteration(**sizes)
    return refusal.value


def test_a_refusal_changes_nothing_and_names_the_least_budget():
    run = Run(build=heavy)
    before = copy.deepcopy(run.model.state_dict())
    error = refusal_of(run, "10%", rows=2)
    assert_same_bits(run.model.state_dict(), before)
    assert all(weight.grad is None for weight in run.model.parameters())
    assert f"{error.minimum:,} bytes" in str(error)
    assert "in Network.blocks" in str(error)
    assert refusal_of(Run(build=heavy), int(0.97 * error.minimum), rows=2)
    tightfit.fit(run.model, error.minimum)
    for _ in range(2):
        inside(run.model, torch.randint(10, (2, 64)), []).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()


@pytest.mark.parametrize(
    ("build", "option", "not_named"), [(heavy, "offload", "reorder"), (wide, "reorder", "offload")]
)
def test_a_refusal_says_what_each_helpful_option_would_bring(tmp_path, build, option, not_named):
    rows = 2 if option == "offload" else 16
    message = str(refusal_of(Run(build=build), "1%", rows=rows))
    assert not_named not in message
    size, unit = re.search(rf"([\d.]+) (.iB)  {option}=", message).groups()
    run = Run(build=build)
    fit = tightfit.fit(run.model, "min", **{option: tmp_path if option == "offload" else True})
    run.iteration(rows=rows)
    promised = float(size) * (2**10 if unit == "KiB" else 2**20)
    assert fit.budget_bytes == pytest.approx(promised, rel=0.25)


def test_a_loop_can_skip_a_refused_batch():
    plain, run = Run(build=tiny), Run(build=tiny)
    for step in (0, 2):
        plain.steps = step
        plain.model.zero_grad()
        plain.iteration()
    tightfit.fit(run.model, "600KiB")
    run.iteration()
    run.model.zero_grad()
    with pytest.raises(tightfit.BudgetError):
        run.iteration(rows=128)
    run.iteration()
    assert_same_runs(run, plain)


def test_memory_that_the_loop_takes_between_steps_is_refused_before_the_next_update():
    run = Run(build=tiny)
    tightfit.fit(run.model, "1MiB")
    run.iteration()
    torch.empty(2**20)
    with pytest.raises(tightfit.BudgetError, match="between two steps"):
        run.iteration()
    run.iteration()


@pytest.mark.parametrize(("budget", "is_whole"), [("1GiB", True), ("min", False)])
def test_an_update_of_small_weights_runs_whole_if_it_has_room(budget, is_whole):
    ends = []
    for each in None, budget:
        torch.manual_seed(0)
        model = nn.Linear(256, 256)
        optimizer = torch.optim.AdamW(model.parameters())
        fit = each and tightfit.fit(model, each)
        for _ in range(3):
            model(torch.ones(1, 256)).sum().backward()
            scratch = tightfit.measure(optimizer.step).peak_bytes
        ends.append(model.state_dict())
    assert (scratch >= model.weight.nbytes) == is_whole
    assert fit.total_bytes <= fit.budget_bytes
    assert_same_bits(*ends)


def test_another_optimisers_step_hides_no_overrun():
    run, other = Run(build=tiny), torch.optim.SGD([nn.Parameter(torch.ones(1))])
    tightfit.fit(run.model, "1MiB")
    run.iteration()
    torch.empty(2**20)
    other.step()
    with pytest.raises(tightfit.BudgetError):
        run.iteration()


def test_a_validation_is_judged_while_an_old_graph_is_kept():
    run = Run(build=tiny)
    tightfit.fit(run.model, "1MiB")
    run.iteration()
    kept = run.model(torch.randint(10, (2, 64)))
    with torch.no_grad(), pytest.raises(tightfit.BudgetError, match="Without a training step"):
        run.model(torch.randint(10, (256, 64)))
    del kept


def test_what_only_the_tape_holds_is_no_part_of_the_plain_peak():
    class Noisy(nn.Linear):
        def forward(self, x):
            return (super().forward(x) + torch.randn(len(x), 32, 8).mean(-1)).tanh()

    def whole_run(budget):
        model = nn.Sequential(*[Noisy(32, 32) for _ in range(32)])
        if budget:
            tightfit.fit(model, budget)
        model(torch.randn(1024, 32)).sum().backward()

    plain, fitted = (tightfit.measure(lambda b=b: whole_run(b)).peak_bytes for b in (None, "90%"))
    assert fitted <= 0.9 * plain


@pytest.mark.parametrize(("is_in_a_function", "copies"), [(False, 20), (True, 2)])
def test_the_tape_copies_no_scratch_buffer(is_in_a_function, copies):
    """It may hold `copies` of the batch's size, which can be parked. The buffer is 128 of those."""

    def through_a_buffer(x):
        buffer = torch.empty(len(x), 32 if is_in_a_function else 4096)
        return sum(torch.mul(x, k, out=buffer[:, :32]).cos() for k in range(16))

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda _, x: through_a_buffer(x))
        backward = staticmethod(lambda _, gradient: gradient)

    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return (Function.apply(y) if is_in_a_function else y + through_a_buffer(x)).square()

    def whole_run(budget):
        model = Model(32, 32)
        if budget:
            tightfit.fit(model, budget)
        model(torch.ones(256, 32)).sum().backward()

    plain, fitted = (tightfit.measure(lambda b=b: whole_run(b)).peak_bytes for b in (None, "1GiB"))
    assert fitted <= plain + copies * 256 * 32 * 4


@pytest.mark.parametrize("reorder", [False, True])
def test_the_plain_peak_of_a_tied_head_that_is_larger_than_its_logits_is_right(reorder):
    def whole_run(budget):
        model = Network(classes=2048, depth=1, width=256)
        fits.append(budget and tightfit.fit(model, budget, reorder=reorder))
        inside(model, torch.randint(10, (2, 32)), []).backward()

    fits = []
    plain = tightfit.measure(lambda: whole_run(None)).peak_bytes
    whole_run("min")
    assert "logits in tiles" in str(fits[1])
    assert fits[1].plain_bytes == pytest.approx(plain, rel=0.002)


def test_an_early_update_and_torch_func_work_as_without_fit():
    run, tokens = Run(build=tiny), torch.randint(10, (2, 8))
    tightfit.fit(run.model.eval(), "1GiB")
    torch.distributed.checkpoint.state_dict.get_state_dict(run.model, run.optimizer)
    loss, weights = run.model(tokens).sum(), dict(run.model.named_parameters())
    found = torch.func.grad(lambda w: torch.func.functional_call(run.model, w, tokens).sum())(
        weights
    )
    loss.backward()
    torch.testing.assert_close(found, {name: weight.grad for name, weight in weights.items()})


def test_a_part_that_is_called_leaves_no_hooks_on_once_its_graph_is_gone():
    model = tiny()
    tightfit.fit(model, "60%")
    output = model.blocks(torch.randn(64, 32))
    del output
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


@slow
@pytest.mark.parametrize("work", ["load", "evaluate"])
def test_another_thread_may_allocate_or_evaluate_meanwhile(work):
    model, x, stop, errors = Encoder().eval(), rows(), threading.Event(), []
    size_of(model(x)).backward()
    expected = [weight.grad for weight in model.parameters()]

    @torch.no_grad()
    def meanwhile():
        try:
            while not stop.wait(0.0005):
                torch.empty(50_000) if work == "load" else model(x[:64])
        except Exception as error:
            errors.append(error)

    tightfit.fit(model, "2MiB")
    (thread := threading.Thread(target=meanwhile)).start()
    try:
        for _ in range(60):
            model.zero_grad()
            size_of(model(x)).backward()
    finally:
        stop.set()
        thread.join()
    assert not errors
    assert_same_bits([weight.grad for weight in model.parameters()], expected)


def test_a_full_disk_is_an_error_that_names_the_way_out(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: Path("/dev/full").open("r+b", 0))  # noqa: SIM115
    run = Run(build=tiny)
    tightfit.fit(run.model, "min")
    with pytest.raises(OSError, match="set TMPDIR"):
        run.iteration()


def test_a_budget_that_is_larger_than_the_machine_is_said_to_be_so():
    run = Run(build=tiny)
    tightfit.fit(run.model, "900TiB")
    with pytest.warns(UserWarning, match="is more than cpu has"):
        run.iteration()


@pytest.mark.parametrize("when", ["before", "after"])
def test_data_parallel_around_the_model_is_refused_by_name(when):
    def train():
        model = tiny()
        wrapper = nn.DataParallel(model) if when == "before" else None
        tightfit.fit(model, "1GiB")
        (wrapper or nn.DataParallel(model))(torch.randint(10, (2, 8)))

    with pytest.raises(ValueError, match=r"nn\.DataParallel"):
        train()


def test_undo_works_after_a_trainer_has_replaced_the_forward():
    run = Run(build=tiny)
    before = [set(vars(module)) for module in run.model.modules()]
    tightfit.fit(run.model, "1KiB")
    run.model.forward = functools.partial(Network.forward, run.model)
    tightfit.undo(run.model)
    run.iteration()
    assert [set(vars(module)) - {"forward"} for module in run.model.modules()] == before


@slow
def test_a_run_with_offload_resumes_bit_for_bit(tmp_path):
    plain, first, second = (Run(build=heavy) for _ in range(3))
    for run in (first, second):
        tightfit.fit(run.model, "50%", run.optimizer, offload=tmp_path)
    for run in (plain, plain, first):
        run.iteration(rows=2)
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    second.model.load_state_dict(weights)
    second.optimizer.load_state_dict(state)
    del weights, state  # which the run would hold
    second.steps, second.losses = first.steps, first.losses
    second.iteration(rows=2)
    assert_same_runs(second, plain)


def test_evaluation_copies_and_pickles_are_those_of_the_plain_model():
    model, tokens = tiny(), torch.randint(10, (2, 8))
    names, signature = list(model.state_dict()), inspect.signature(model.forward)
    fit = tightfit.fit(model, "1MiB")
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (names, signature)
    with torch.no_grad():
        model(tokens)
    expected = model.eval()(tokens)
    pickled = pickle.dumps(model)
    assert b"tightfit" not in pickled
    for twin in (copy.deepcopy(model), pickle.loads(pickled)):
        assert twin.head.weight is twin.embedding.weight is not model.head.weight
        assert_same_bits(twin(tokens), expected)
        twin.train()(tokens).sum().backward()
    assert model.head.weight.grad is None
    assert fit.budget_bytes is None
    assert "no figures yet" in str(fit)


@pytest.mark.usefixtures("no_collector")
def test_it_keeps_no_model_optimiser_or_batch_alive():
    run, tokens = Run(build=tiny), torch.randint(10, (8, 64))
    fit = tightfit.fit(run.model, "min", run.optimizer)
    inside(run.model, tokens, []).backward()
    references = [weakref.ref(each) for each in (run.model, run.optimizer, tokens)]
    del run, tokens
    assert [reference() for reference in references] == [None] * 3
    assert fit.total_bytes


@slow
@pytest.mark.parametrize("fused", [False, True])
def test_autocast_a_scaler_and_weights_that_are_unfrozen_later(fused, tmp_path):
    ends = []
    for is_fitted in (False, True):
        run = Run(build=heavy, optimizer=functools.partial(torch.optim.AdamW, fused=fused))
        run.model.blocks[:3].requires_grad_(False)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
        if is_fitted:
            tightfit.fit(run.model, "70%", offload=tmp_path)
        for step in range(10):
            run.model.requires_grad_(True) if step == 8 else None
            with torch.autocast("cpu", torch.float16):
                loss = inside(run.model, torch.randint(10, (2, 64)), [])
            scaler.scale(loss).backward()
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
        ends.append([run.model.state_dict(), scaler.get_scale()])
    assert 2.0**9 < scaler.get_scale() < 2.0**19  # some steps were skipped, and some were not
    assert_same_bits(*ends)


@slow
def test_a_larger_second_call_under_autocast_stays_exact():
    def pair(model, tokens, _):
        with torch.autocast("cpu"):
            return inside(model, tokens[:, :32], _) + inside(model, tokens, _)

    plain, run = Run(pair), Run(pair)
    fit = tightfit.fit(run.model, "1600KiB")
    for each in (run, run, plain, plain, plain):
        each.iteration()
    assert run.total() <= fit.budget_bytes
    assert_same_runs(run, plain)


def test_a_forward_may_change_its_arguments():
    class Cache:
        def __init__(self):
            self.seen = []

    class Changing(nn.Linear):
        def forward(self, batch, cache):
            x = batch.pop("x").mul_(2)
            cache.seen.append(x)
            return super().forward(x).sum() * len(cache.seen)

    ends = []
    for is_fitted in (False, True):
        torch.manual_seed(0)
        model, x, cache = Changing(4, 4), torch.randn(3, 4, requires_grad=True), Cache()
        if is_fitted:
            tightfit.fit(model, "min")
        model({"x": x * 3}, cache).backward()
        ends.append([model.weight.grad, x.grad, cache.seen])
    assert_same_bits(*ends)


def test_an_optimiser_that_is_made_later_is_counted_before_its_first_update():
    model, tokens = heavy(), torch.randint(10, (1, 8))
    weights = sum(weight.nbytes for weight in model.parameters())
    tightfit.fit(model, 3 * weights)
    inside(model, tokens, []).backward()
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(tightfit.BudgetError, match="optimiser state") as refusal:
        optimizer.step()
    assert refusal.value.minimum > 4 * weights
    assert_same_bits(model.state_dict(), before)


@slow
def test_state_that_cannot_be_predicted_is_counted_once_it_exists():
    class Lookahead(torch.optim.SGD):
        def __init__(self, weights):
            super().__init__(weights, momentum=0.9)
            self.slow = torch.zeros(1)

    fit, _ = assert_fits("70%", optimizer=Lookahead, build=heavy, sizes={"rows": 4})
    assert "counted as it appears" in str(fit)


@slow
@pytest.mark.parametrize("way", ["in place", "wrapped"])
def test_compiled_blocks_are_checkpointed_whole(way):
    def build():
        model = Network(depth=6)
        for number, block in enumerate(model.blocks):
            del block[2]
            if way == "in place":
                block.compile()
            else:
                model.blocks[number] = torch.compile(block)
        return model

    torch.compiler.reset()  # or other tests' variants count toward its limit
    warnings.filterwarnings("ignore", "The .grad attribute|.*global hooks")  # the compiler's own
    fit, _ = assert_fits("75%", build=build)
    assert "blocks checkpointed" in str(fit)


def test_training_that_fit_does_not_see_is_an_error():
    run = Run(lambda model, tokens, _: model.embedding.weight[tokens].sum(), tiny)
    tightfit.fit(run.model, "60%")
    with pytest.raises(RuntimeError, match="neither it nor any of its parts has been called"):
        run.iteration()


@slow
def test_verify_and_lazy_modules():
    model, x = nn.Sequential(nn.LazyLinear(32), *tiny().blocks), torch.randn(512, 8)
    fit = tightfit.fit(model, "min")
    for _ in range(2):
        model(x).sum().backward()
    assert fit.total_bytes < fit.plain_bytes
    assert tightfit.verify(model, lambda: model(x).sum())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": lambda x: x}, TypeError, "takes an nn.Module"),
        ({"budget": "much"}, ValueError, "cannot read 'much'"),
        ({"optimizer": "adamw"}, TypeError, "takes a torch optimiser"),
        ({"optimizer": torch.optim.SGD([nn.Parameter(torch.ones(1))])}, ValueError, "none of"),
        ({"reorder": "yes"}, TypeError, "True or False"),
        ({"lossy": "int9x"}, ValueError, "int9x"),
        ({"offload": True}, TypeError, "'host' or a directory"),
        ({"offload": "cpu"}, ValueError, "for host memory"),
        ({"offload": f"{__file__}/folder"}, OSError, "cannot offload to"),
        ({"model": nn.Sequential(nn.DataParallel(nn.Linear(1, 1)))}, ValueError, "use DDP"),
    ],
)
def test_bad_arguments_are_explained_and_change_nothing(arguments, error, message):
    model = nn.Linear(1, 1)
    with pytest.raises(error, match=message):
        tightfit.fit(**{"model": model, "budget": "1GiB", **arguments})
    assert "forward" not in vars(model)


def test_the_report_says_what_has_no_effect_or_costs_time():
    def checkpointed(model, tokens, _):
        x = model.embedding(tokens)
        return torch.utils.checkpoint.checkpoint(model.blocks, x, use_reentrant=False).sum()

    run = Run(checkpointed, tiny)
    fit = tightfit.fit(run.model, "1GiB", reorder=True)
    run.iteration()
    assert "own checkpointing is on. With it off" in str(fit)
    assert "reorder=True has had no effect" in str(fit)


def test_a_familiar_step_leaves_room_only_for_what_kernels_threads_have_taken(monkeypatch):
    ballast, budget = 400 * 2**20, 406 * 2**20
    model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(64)])
    model.register_buffer("ballast", torch.empty(ballast, dtype=torch.uint8))
    tightfit.fit(model, budget)

    def left_free(rows):
        model.zero_grad()
        peak = tightfit.measure(lambda: model(torch.randn(rows, 32)).sum().backward()).peak_bytes
        return (budget - ballast - peak) / 2**20

    assert [left_free(rows) > 2 for rows in (512, 512, 511, 512)] == [True, False, True, False]
    monkeypatch.setattr(gauge._CpuGauge, "unheard_bytes", lambda _: 3 * 2**19)
    assert min(left_free(512), left_free(500)) > 3


class Replacing(nn.Module):
    """It lets go of a tensor that it has just read."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.scale = kind, nn.Parameter(torch.ones(256))
        self.register_buffer("state", torch.randn(256, 256))

    def forward(self, x):
        if self.kind == "a parameter":
            return (x * self.scale + nn.Parameter(self.state / 2, requires_grad=False)).tanh()
        y = (
            x @ self.state.T if self.kind == "a saved buffer" else x + self.state
        ).tanh() * self.scale
        if self.kind == "new data":
            self.state.data = y.detach() / 2
        elif self.kind == "a swap":
            torch.utils.swap_tensors(self.state, y.detach() / 2)
        else:
            self.state = y.detach() / 2
        return y


@pytest.mark.parametrize(
    "kind", ["a parameter", "a buffer", "a saved buffer", "new data", "a swap"]
)
def test_what_the_model_frees_in_its_forward_is_not_held_for_good(kind):
    fits, ends = [], []

    def run(budget):
        torch.manual_seed(0)
        model = nn.Sequential(*[Replacing(kind) for _ in range(24)])
        fits.append(budget and tightfit.fit(model, budget))
        for _ in range(2):
            model(torch.ones(256, 256)).sum().backward()
        ends.append([weight.grad for weight in model.parameters()])

    plain, real = (tightfit.measure(lambda b=b: run(b)).peak_bytes for b in (None, "65%"))
    assert real <= 0.65 * plain
    assert fits[1].plain_bytes == pytest.approx(plain, rel=0.03)
    assert_same_bits(*ends)


def test_a_backward_in_inference_mode_works_and_compiled_autograd_is_refused_by_name():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(64, 64)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    tightfit.fit(model, "min")
    loss = model(x).sum()
    with torch.inference_mode():
        loss.backward()
    assert_same_bits(model[0].weight.grad, expected)
    loss = model(x).sum()
    compiling = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
    with compiling, pytest.raises(RuntimeError, match="compiled autograd"):
        loss.backward()
