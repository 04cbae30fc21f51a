"""`fit` on a device, whose allocator cannot call it, and which runs out."""

import pytest
import simulated_device
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from loops import LOOPS, ROWS, WORDS, Encoder, Speaker, assert_holds, one_call, rows, size_of, train
from steps import counts_of, gpt_iteration, peak_of_a_run, torchs_checkpoint

import tightfit
from tightfit.lab.models.gpt import GPT
from tightfit.storage import meter, places, system
from tightfit.storage.live_timeline import watching

pytestmark = pytest.mark.usefixtures("by_default")


def fitting(*budget):
    def fit(model):
        tightfit.fit(model, *budget)
        return model

    return fit


def weights_after(run, prepare, capacity=None):
    torch.manual_seed(0)
    with simulated_device.watching(capacity) as use:
        weights = [weight.detach().cpu() for weight in run(prepare).parameters()]
    return weights, use.peak


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_keeps_its_budget(name):
    assert_holds(name, peak_of_a_run)


@pytest.mark.simulated
@pytest.mark.parametrize("name", [name for name, case in LOOPS.items() if not case.reorder])
def test_a_run_that_runs_out_finishes_with_no_budget(name):
    run, share, _ = LOOPS[name]
    expected, plain = weights_after(run, lambda model: model)
    capacity = int((share + 0.1) * plain)
    with pytest.raises(torch.OutOfMemoryError):
        weights_after(run, lambda model: model, capacity)
    assert_same_bits(weights_after(run, fitting(), capacity)[0], expected)


@pytest.mark.simulated
def test_a_budget_that_is_larger_than_the_card_is_said_to_be_so():
    expected, plain = weights_after(one_call, lambda model: model)
    with pytest.warns(UserWarning, match="1.0 GiB is more than sim:0 has"):
        assert_same_bits(weights_after(one_call, fitting("1GiB"), plain // 2)[0], expected)


@pytest.mark.simulated
def test_memory_that_is_taken_within_a_step_is_recovered_from():
    def run(prepare):
        model, taken = prepare(Encoder()), []

        def take(*_):
            taken.append(torch.empty(30 * ROWS, 24))

        def loss(step):
            if step == 2:
                model.blocks[4].register_forward_hook(take)
            return size_of(model(rows()))

        return train(model, loss)

    expected, plain = weights_after(run, lambda model: model)
    assert_same_bits(weights_after(run, fitting(), int(0.6 * plain))[0], expected)


@pytest.mark.simulated
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_is_a_refusal_and_the_loop_goes_on(where):
    def run(prepare):
        model = prepare(Encoder())
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3):
            torch.manual_seed(step)
            if step != 1:
                size_of(model(rows())).backward()
                optimizer.step()
                optimizer.zero_grad()
            elif prepare is not plainly:
                with pytest.raises(tightfit.BudgetError, match="sim:0 ran out of memory"):
                    too_large(model)
        return model

    def too_large(model):
        if where == "forward":
            model(rows(20 * ROWS))
        x = rows().requires_grad_()
        x.register_hook(lambda gradient: gradient.new_empty(2**24)[0] + gradient)
        size_of(model(x)).backward()

    def plainly(model):
        return model

    expected, plain = weights_after(run, plainly)
    assert_same_bits(weights_after(run, fitting(), plain // 2)[0], expected)


@pytest.mark.simulated
def test_parked_tensors_go_on_to_disk_when_the_host_is_short(monkeypatch):
    expected, plain = weights_after(one_call, lambda model: model)
    monkeypatch.setattr(system, "free_bytes", lambda: 0)
    monkeypatch.setattr(places, "_InExtents", None)
    monkeypatch.setattr(places, "_InPageableMemory", None)
    found, peak = weights_after(one_call, fitting("min"))
    assert_same_bits(found, expected)
    assert peak < 0.5 * plain


def test_after_the_first_step_it_evicts_only_what_the_budget_needs():
    model = Speaker()
    model.body, tokens = Encoder(24), torch.randint(WORDS, (ROWS,))
    fit = tightfit.fit(model, "60%")
    for _ in range(3):
        with torch.no_grad():
            model(tokens)
        F.cross_entropy(model(tokens), tokens).backward()
    kept, recomputed, parked = map(sum, zip(*fit._tracker.figures.fates.values(), strict=True))
    assert kept > recomputed
    assert parked < recomputed / 10


@pytest.mark.simulated
def test_it_parks_nothing_where_recomputing_is_enough_and_seldom_asks_the_allocator():
    *_, plain_peak = gpt_iteration()
    torchs, _, torchs_peak = gpt_iteration(torchs_checkpoint)
    ours, parked, peak = gpt_iteration(budget="45%")
    assert torchs_peak < peak < 0.45 * plain_peak
    assert parked == 0
    assert ours.launches < 1.2 * torchs.launches
    assert ours.readings < ours.launches / 2


@pytest.mark.simulated
def test_a_short_first_batch_does_not_make_later_steps_evict():
    def run(budget):
        with simulated_device.watching() as use:
            model = GPT(2048, 128, 4, 64, 1)
            fit = budget and tightfit.fit(model, budget)
            optimizer = torch.optim.AdamW(model.parameters())
            for length in (32, 72, 72, 72):
                tokens = torch.randint(2048, (8, length))
                F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()
        return fit, use.peak

    _, plain_peak = run(None)
    fit, peak = run(int(1.2 * plain_peak))
    assert 0.95 * plain_peak < peak <= fit.budget_bytes
    assert fit.written_bytes == 0


@pytest.mark.simulated
def test_a_mask_adds_no_host_wait():
    class Masked(Encoder):
        def forward(self, x, attention_mask):
            return super().forward(x) * attention_mask

    model, x, mask = Masked(), rows(), torch.ones(ROWS, 1)
    tightfit.fit(model, "1GiB")
    assert counts_of(lambda: size_of(model(x, mask)).backward()).waits.total() == 0
    tightfit.fit(model, "70%")  # one, for the check of all that was recomputed
    assert counts_of(lambda: size_of(model(x, mask)).backward()).waits.total() <= 1


@pytest.mark.simulated
def test_an_allocator_that_counts_nothing_is_an_error(monkeypatch):
    model = Encoder()
    monkeypatch.setattr(torch.sim, "memory_stats_as_nested_dict", lambda _: {})
    with pytest.raises(RuntimeError, match="counts no bytes"):
        tightfit.fit(model)


@pytest.mark.simulated
def test_a_profiler_that_sees_no_allocation_is_an_error(monkeypatch):
    meter._check_that_it_sees.cache_clear()
    monkeypatch.setattr(meter, "profiler_events", lambda _: [])
    with pytest.raises(RuntimeError, match="sees no allocation on sim"):
        tightfit.measure(rows)


def test_a_plan_keeps_its_budget_on_a_larger_batch():
    model, small, large = Encoder(12), rows(ROWS // 3), rows()
    size_of(model(small)).backward()
    for share in ("100%", "80%"):
        plan = tightfit.plan(lambda: size_of(model(small)), share)

        def step(plan=plan):
            with plan:
                loss = size_of(model(large))
            loss.backward()

        assert peak_of_a_run(step) <= plan.budget_bytes


@pytest.mark.simulated
def test_a_timeline_sees_a_runs_peak_though_fit_resets_the_devices_record(device):
    timeline = watching(device)
    with simulated_device.watching() as use:
        model = torch.nn.Linear(256, 256)
        tightfit.fit(model, "1GiB")
        torch.empty(2**24)  # freed at once, and before `fit` looks
        model(torch.randn(8, 256)).sum().backward()
    assert timeline.peak == pytest.approx(use.peak, rel=0.001)
    assert use.peak > 2**26
