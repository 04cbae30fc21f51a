"""Torch's optimisers in pieces, with their state at home or in a folder, against themselves."""

import errno

import pytest
import torch
from bits import assert_same_bits
from torch import nn

import tightfit
from tightfit.core.nested import tensors_in
from tightfit.fit.paging import page_the_state, state_of
from tightfit.optim.needs import needs_of
from tightfit.optim.piecewise import Piecewise
from tightfit.optim.samples import is_elementwise
from tightfit.storage.files import SpillFile
from tightfit.storage.paging.pager import Pager
from tightfit.storage.paging.tensor import adopt
from tightfit.storage.places import Folder
from tightfit.storage.timeline import Role, bytes_on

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


def in_pieces_with(optimizer, folder):
    """With a folder, the weights and the state are paged. No budget keeps them on the device."""
    pager = folder and Pager(Folder(folder))
    for weight in weights_of(optimizer) if pager else ():
        adopt(pager, weight, Role.WEIGHT)
    if pager:
        pager.evict_all(CPU)
    return Piecewise(optimizer, pager)


def build(name, options, weights, target=None, in_pieces=True):
    groups = [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.02}]
    optimizer = getattr(torch.optim, name)(groups[: 1 + (len(weights) > 2)], lr=0.01, **options)
    if in_pieces:
        in_pieces_with(optimizer, target)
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
            in_pieces_with(optimizer, tmp_path)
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


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.Adagrad, {}),
        (torch.optim.Adafactor, {}),
        (tightfit.AdamW, {"state_format": "8bit"}),
        (tightfit.AdamW, {"state_format": "bf16", "update": "stochastic"}),
        (tightfit.AdamW, {"weight_format": "mxfp4", "update": "kahan"}),
    ],
    ids=str,
)
def test_state_and_scratch_are_predicted_before_the_first_update(kind, options, tmp_path):
    weights = [nn.Parameter(torch.ones(rows, 300)) for rows in (1500, 1, 200, 200)]
    optimizer, random_state = kind(weights, **options), torch.get_rng_state()
    needs = needs_of(optimizer, CPU)
    assert torch.equal(torch.get_rng_state(), random_state)
    run(optimizer, range(1))
    assert needs.state == bytes_on(CPU, tensors_in(dict(optimizer.state)))
    weights[0].grad[0, 0] = torch.nan  # a state with no code for it is then staged
    optimizer.step()
    plain = tightfit.measure(optimizer.step).peak_bytes
    assert needs.plain_scratch == pytest.approx(plain, rel=0.3, abs=10_000)
    if not is_elementwise(optimizer):
        assert plain <= needs.scratch
        return
    pieces = Piecewise(optimizer)
    assert tightfit.measure(optimizer.step).peak_bytes <= needs.scratch < plain / 5
    pieces.remove()
    page_the_state(pager := in_pieces_with(optimizer, tmp_path).pager, state_of(optimizer))
    pager.evict_all(CPU)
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
    assert not needs_of(Wrapping(torch.optim.SGD([weight])), CPU).is_predicted
    assert not needs_of(torch.optim.LBFGS([weight]), CPU).is_predicted
    assert weight.tolist() == [1, 1, 1]
