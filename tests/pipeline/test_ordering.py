"""The order of a backward: through fork and join, recomputation, and a pipeline's stages."""

import weakref

import pytest
import torch
from torch import nn
from twin import batch

import tightfit
from tightfit.pipeline import Pipeline, copies, depend, fork, join
from tightfit.pipeline.recomputation import ScheduledRegion


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, log, name, x):
        ctx.log, ctx.name = log, name
        log.append(f"{name} {'recompute' if tightfit.is_recomputing() else 'forward'}")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.append(f"{ctx.name} backward")
        return None, None, gradient


@pytest.mark.parametrize("tied", [False, True])
def test_fork_and_join_overrule_autograds_own_order(tied):
    # Of two ready nodes autograd takes the higher numbered, so a's are given high numbers.
    log, x, y = [], batch(), batch()
    a = Logged.apply(log, "a", x)
    if tied:
        a, phony = fork(a)
        y = join(y, phony)
    b = Logged.apply(log, "b", y)
    a.grad_fn._set_sequence_nr(2**40)
    if tied:
        a.grad_fn.next_functions[0][0]._set_sequence_nr(2**40)
    (a + 2 * b).sum().backward()
    assert log[2:] == (["b backward", "a backward"] if tied else ["a backward", "b backward"])
    assert torch.equal(x.grad, torch.ones_like(x))


def test_without_gradients_the_same_tensors_come_back():
    x, y = torch.ones(2), torch.ones(2)
    forked, phony = fork(x)
    assert (forked is x, join(y, phony) is y) == (True, True)
    assert (phony.numel(), phony.requires_grad) == (0, False)

    x, y = batch(), batch()
    _, live = fork(x)
    with torch.no_grad():
        assert (fork(x)[0] is x, join(y, live) is y) == (True, True)
    assert join(torch.ones(2), live).requires_grad
    with pytest.raises(TypeError, match="that fork returns"):
        join(live, y)


def test_no_graph_stays_alive(no_collector):
    a = Logged.apply([], "a", batch())
    node = weakref.ref(a.grad_fn)
    a, phony = fork(a)
    b = join(batch(), phony)
    (a + b).sum().backward()
    del a, b, phony
    assert node() is None


def test_depend_passes_over_integer_tensors():
    log, ids = [], torch.arange(4)
    earlier, later = depend((ids, Logged.apply(log, "a", batch())), (ids, batch()))
    assert earlier[0] is later[0] is ids
    later[1].sum().backward()  # reaches a through the edge alone
    assert log == ["a forward", "a backward"]
    assert depend(batch(), ids)[1] is ids


def test_two_checkpoints_tied_by_fork_and_join():
    log = []

    def checkpointed(name, x):
        options = tightfit.CheckpointOptions()
        region = ScheduledRegion(lambda x: Logged.apply(log, name, x), options, name)
        return region.schedule(region.run((x,), {}))

    a, phony = fork(checkpointed("a", batch()))
    b = checkpointed("b", join(batch(), phony))
    (a + b).sum().backward()
    assert (
        ", ".join(log) == "a forward, b forward, b recompute, b backward, a recompute, a backward"
    )


class Noting(nn.Module):
    """Sample i holds the number i, so a micro-batch of one shows which it is."""

    def __init__(self, log, stage):
        super().__init__()
        self.note = lambda x: Logged.apply(log, f"{int(x)}{stage}", x)

    def forward(self, x):
        return self.note(x)


def logged_pipeline(log, stages, chunks, checkpoint):
    layers = nn.Sequential(*(Noting(log, stage) for stage in stages))
    pipeline = Pipeline(layers, [1] * len(stages), ["cpu"] * len(stages), chunks, checkpoint)
    return pipeline(torch.arange(float(chunks), requires_grad=True))


@pytest.mark.parametrize(
    ("checkpoint", "recomputed"), [("never", ""), ("except_last", "012"), ("always", "0123")]
)
def test_the_clock_order(checkpoint, recomputed):
    log = []
    logged_pipeline(log, "abc", 4, checkpoint).sum().backward()
    clocks = ["0a", "1a", "0b", "2a", "1b", "0c", "3a", "2b", "1c", "3b", "2c", "3c"]
    expected = [f"{task} forward" for task in clocks]
    for task in reversed(clocks):
        expected += [f"{task} recompute"] * (task[0] in recomputed) + [f"{task} backward"]
    assert log == expected


def test_edges_hold_each_stages_order_whatever_autograd_prefers():
    log = []
    output = logged_pipeline(log, "ab", 3, "always")
    nodes, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [after for after, _ in node.next_functions]
    for node in nodes:  # now the oldest of the ready nodes runs first
        node._set_sequence_nr(2**40 - min(node._sequence_nr(), 2**40))
    output.sum().backward()
    for stage in "ab":
        steps = [f"{i}{stage} {step}" for i in (2, 1, 0) for step in ("recompute", "backward")]
        assert [entry for entry in log[6:] if entry[1] == stage] == steps


def test_recomputing_lies_between_sending_and_receiving_the_gradient(monkeypatch):
    log = []
    monkeypatch.setattr(copies, "is_on", lambda *_: False)
    output = logged_pipeline(log, "ab", 1, "always")
    monkeypatch.setattr(copies.Parcel, "send", lambda parcel, _: log.append("send") or parcel)
    monkeypatch.setattr(copies, "_wait", lambda tensor, _: log.append("receive") or tensor)
    output.sum().backward()
    assert log[3:8] == ["0b backward", "send", "0a recompute", "receive", "0a backward"]
