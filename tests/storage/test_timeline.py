import torch
from torch import nn

import tightfit
from tightfit.storage.live_timeline import watching
from tightfit.storage.meter import traced
from tightfit.storage.timeline import Role, Timeline
from tightfit.storage.traced_timeline import TracedTimeline, blocks_of

CPU = torch.device("cpu")


def block(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8)


def test_a_storage_keeps_one_span_for_as_long_as_it_has_its_role():
    timeline, first, second = Timeline(), block(100), block(30)
    timeline.hold(Role.WEIGHT, [first, first[:5]], CPU)
    timeline.mark()
    timeline.hold(Role.WEIGHT, [first, second], CPU)
    timeline.mark()
    timeline.hold(Role.WEIGHT, [second], CPU)
    assert [(s.nbytes, s.made, s.freed) for s in timeline.spans] == [(100, 0, 2), (30, 1, None)]
    assert timeline.bytes_over_time(timeline.spans).tolist() == [100, 130, 30]
    assert (timeline.peak, timeline.bytes_of(Role.WEIGHT)) == (130, 30)


def test_a_traced_and_a_live_timeline_both_leave_out_tightfits_own_work():
    def step(timeline):
        kept = block(1000)
        timeline.mark()
        block(500)
        with timeline.own():
            block(9000)
        del kept

    traced_timeline, live = TracedTimeline(), watching(CPU)
    trace = traced(lambda: step(traced_timeline))
    traced_timeline.read(trace, blocks_of(trace)[CPU])
    live.take_peaks()
    step(live)
    peaks = live.take_peaks()
    assert traced_timeline.peak == peaks.plain == 1500
    assert peaks.real == 10_000


def test_a_live_span_ends_with_its_owner():
    timeline, owner = watching(CPU), block(64)
    span = timeline.follow(owner, Role.ACTIVATION, 64, "layer")
    timeline.mark()
    assert timeline.held(Role.ACTIVATION) == [span]
    del owner
    assert timeline.mark() == span.freed
    timeline.forget_the_freed()
    assert not timeline.spans


def test_the_timeline_of_a_run_has_each_role_and_does_not_grow():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 64, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    fit, counts = tightfit.fit(model, "1GiB"), []
    for _ in range(6):
        optimizer.zero_grad()
        model(torch.randn(16, 64)).sum().backward()
        optimizer.step()
        timeline = fit._tracker.guard.timeline
        counts.append(len(timeline.spans))
    assert counts[-1] == counts[-3]
    for role in Role.WEIGHT, Role.GRADIENT, Role.STATE:
        assert timeline.bytes_of(role) == 2 * 64 * 64 * 4
    saved = [span for span in timeline.spans if span.role is Role.ACTIVATION]
    assert [span.module for span in saved] == ["Sequential.0", "Sequential.1"]
    assert all(span.nbytes == 16 * 64 * 4 and span.freed is not None for span in saved)
