"""Torch's optimisers in pieces, with their state at home or in a folder, against themselves."""

import copy
import errno
import io
import resource
import signal

import pytest
import torch
from bits import assert_same_bits
from torch import nn

import tightfit
from tightfit.core.nested import tensors_in
from tightfit.optim.needs import bytes_on, needs_of
from tightfit.optim.piecewise import Piecewise
from tightfit.storage.files import SpillFile

CPU = torch.device("cpu")
OPTIMIZERS = [
    ("AdamW", {}),
    ("AdamW", {"fused": True}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "foreach": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "fused": True}),
    ("SGD", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    *((name, {}) for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")),
]


def weights_of_each_kind(dtype=torch.float32, odd=True):
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in [(101, 131), (7,), (), (1,), (5, 3), (9001,)]]
    tensors.append(torch.randn(20, 30, 3, 3).contiguous(memory_format=torch.channels_last))
    tensors = [tensor.to(dtype) for tensor in tensors]
    if odd:
        tensors += [torch.randn(90, 200)[:, ::2], torch.randn(5000, dtype=torch.complex64)]
    return [nn.Parameter(tensor) for tensor in tensors]


def build(name, options, weights, target=None, in_pieces=True):
    groups = [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.02}]
    optimizer = getattr(torch.optim, name)(groups[: 1 + (len(weights) > 2)], lr=0.01, **options)
    if in_pieces:
        Piecewise(optimizer).keep_state_in(optimizer, target)
    return optimizer


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def run(optimizer, steps=range(3)):
    for step in steps:
        torch.manual_seed(step)
        for weight in weights_of(optimizer):
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    return weights_of(optimizer), optimizer.state_dict()["state"]


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_weights_and_state_are_bit_equal(name, options, in_folder, tmp_path):
    odd = not options.get("fused")
    expected = run(build(name, options, weights_of_each_kind(odd=odd), in_pieces=False))
    target = tmp_path if in_folder else None
    assert_same_bits(run(build(name, options, weights_of_each_kind(odd=odd), target)), expected)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_the_ends_of_each_threads_share_round_as_in_torch(threads, dtype, fused, tmp_path):
    def weights():
        torch.manual_seed(0)
        return [nn.Parameter(torch.randn(count).to(dtype)) for count in (200_003, 70_001)]

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        expected = run(build("AdamW", {"fused": fused}, weights(), in_pieces=False), range(2))
        found = run(build("AdamW", {"fused": fused}, weights(), tmp_path), range(2))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(found, expected)


def test_closures_hooks_schedulers_and_sparse_or_missing_gradients(tmp_path):
    def train(in_pieces):
        torch.manual_seed(0)
        table, seen = nn.Embedding(900, 8, sparse=True), []
        late = nn.Parameter(torch.ones(9000))
        optimizer = torch.optim.SGD([table.weight, late], 0.1, 0.9)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        if in_pieces:
            Piecewise(optimizer).keep_state_in(optimizer, tmp_path)
        optimizer.register_step_pre_hook(lambda *_: seen.append(late.sum().item()))
        optimizer.register_step_post_hook(lambda *_: seen.append(late.sum().item()))

        def closure():
            optimizer.zero_grad()
            loss = table(torch.tensor([1, 5])).sum() + (late.sum() if len(seen) > 2 else 0)
            loss.backward()
            return loss.item()

        for _ in range(3):
            seen.append(optimizer.step(closure))
            schedule.step()
        return seen, table.weight, late

    assert_same_bits(train(True), train(False))


@pytest.mark.parametrize("resumes_in_folder", [False, True])
def test_a_saved_state_resumes_with_or_without_the_folder(resumes_in_folder, tmp_path):
    expected = run(build("AdamW", {}, weights_of_each_kind(), in_pieces=False), range(4))
    first = build("AdamW", {}, weights_of_each_kind(odd=False), tmp_path)
    weights, _ = run(first, range(2))
    torch.save(first.state_dict(), file := io.BytesIO())
    second = build("AdamW", {}, copy.deepcopy(weights), tmp_path, resumes_in_folder)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    in_a_file = second.state[weights_of(second)[0]]["exp_avg"].untyped_storage().filename
    assert bool(in_a_file) == resumes_in_folder
    assert_same_bits(run(second, range(2, 4))[0], expected[0][: len(weights)])


def test_a_full_disk_changes_nothing_and_the_step_can_be_repeated(tmp_path):
    expected = run(build("AdamW", {}, weights_of_each_kind(), in_pieces=False))
    optimizer = build("AdamW", {}, weights_of_each_kind(), in_pieces=False)
    before = copy.deepcopy(run(optimizer, range(1)))
    pieces, limits = Piecewise(optimizer), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        for attempt in (lambda: pieces.keep_state_in(optimizer, tmp_path), optimizer.step):
            with pytest.raises(OSError, match=f"{tmp_path}.*No weight or state has changed"):
                attempt()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same_bits(run(optimizer, ()), before)
    assert not list(tmp_path.iterdir())
    assert_same_bits(run(optimizer, range(1, 3)), expected)


def test_a_disk_that_fails_during_an_update_loses_no_state(tmp_path, monkeypatch):
    expected = run(build("AdamW", {}, weights_of_each_kind(), in_pieces=False))
    optimizer, write, writes = (
        build("AdamW", {}, weights_of_each_kind(), tmp_path),
        SpillFile.write,
        [],
    )
    run(optimizer, range(1))

    def fail_from_the_fourth(file, bytes_, position):
        writes.append(position)
        write(file, bytes_ if len(writes) < 4 else bytes_[:3], position)
        if len(writes) >= 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(SpillFile, "write", fail_from_the_fourth)
        with pytest.raises(OSError, match=r"No space left.*The update is complete"):
            run(optimizer, range(1, 2))
    assert_same_bits(run(optimizer, range(2, 3)), expected)


def test_removing_brings_the_state_home(tmp_path):
    optimizer = build("AdamW", {}, weights_of_each_kind(), in_pieces=False)
    (pieces := Piecewise(optimizer)).keep_state_in(optimizer, tmp_path)
    run(optimizer, range(1))
    pieces.remove(optimizer)
    assert not any(t.untyped_storage().filename for t in tensors_in(dict(optimizer.state)))
    expected = run(build("AdamW", {}, weights_of_each_kind(), in_pieces=False))
    assert_same_bits(run(optimizer, range(1, 3)), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.Adagrad, {}),
        (torch.optim.Adafactor, {}),
        (tightfit.AdamW, {"state_format": "8bit"}),
        (tightfit.AdamW, {"state_format": "bf16", "update": "stochastic"}),
    ],
    ids=str,
)
def test_state_and_scratch_are_predicted_before_the_first_update(kind, options, tmp_path):
    weights = [nn.Parameter(torch.ones(rows, 300)) for rows in (1500, 1, 200, 200)]
    optimizer, random_state = kind(weights, **options), torch.get_rng_state()
    needs = needs_of(optimizer, CPU, tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    run(optimizer, range(1))
    assert needs.state == bytes_on(CPU, tensors_in(dict(optimizer.state)))
    plain = tightfit.measure(optimizer.step).peak_bytes
    assert needs.plain_scratch == pytest.approx(plain, rel=0.3, abs=10_000)
    if needs.state_that_stays == needs.state:
        assert plain <= needs.scratch
        return
    pieces = Piecewise(optimizer)
    assert tightfit.measure(optimizer.step).peak_bytes <= needs.scratch < plain / 5
    pieces.keep_state_in(optimizer, tmp_path)
    assert tightfit.measure(optimizer.step).peak_bytes <= needs.scratch_with_offload < plain / 2


def test_an_optimiser_that_wraps_another_is_not_tried():
    class Wrapping(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    assert not needs_of(Wrapping(torch.optim.SGD([weight])), CPU, None).is_predicted
    assert not needs_of(torch.optim.LBFGS([weight]), CPU, None).is_predicted
    assert weight.tolist() == [1, 1, 1]
