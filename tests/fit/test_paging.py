"""Weights, gradients and state that wait in a folder. The meter is torch's profiler."""

import copy
import ctypes
import errno
import gc
import hashlib
import io
import itertools
import os
import pickle
import re
import sys

import paging
import pytest
import safetensors.torch
import torch
from bits import assert_same_bits
from paging import CASES, Heavy, loss_of, peak_after, train
from torch import nn

import tightfit
from tightfit.storage import places
from tightfit.storage.files import SpillFile

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
WEIGHTS = sum(weight.nbytes for weight in Heavy().parameters())
TIGHT = WEIGHTS // 2


def fitted(tmp_path, budget=TIGHT):
    torch.manual_seed(0)
    model = Heavy()
    gc.collect()
    return model, tightfit.fit(model, budget, offload=tmp_path)


def pair(tmp_path, loop=train, budget=TIGHT):
    """Runs the loop on a plain model, and then on a fitted one."""
    torch.manual_seed(0)
    loop(plain := Heavy())
    model, fit = fitted(tmp_path, budget)
    loop(model)
    return plain, model, fit


def assert_same_models(found, expected):
    assert_same_bits(found.state_dict(), expected.state_dict())


@pytest.fixture
def traffic(monkeypatch):
    """The bytes that go to files and come from them, by the system's calls."""
    counts = {"pwrite": 0, "preadv": 0}

    def counting(name, call):
        def counted(*args):
            counts[name] += (count := call(*args))
            return count

        return counted

    for name in counts:
        monkeypatch.setattr(os, name, counting(name, getattr(os, name)))
    return counts


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "clipped_by_norm")) for n in CASES]
)
def test_a_loop_keeps_its_bits_and_its_budget(name, tmp_path):
    paging.assert_holds(name, "cpu", tmp_path, peak_after)
    assert not list(tmp_path.iterdir())


@on_linux
def test_an_iteration_reads_the_weights_seven_times_and_writes_them_four(tmp_path, traffic):
    model, fit = fitted(tmp_path)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        traffic.update(pwrite=0, preadv=0)
        train(model, optimizer, [step], lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    assert 5 * WEIGHTS < traffic["preadv"] <= 7 * WEIGHTS
    assert 3 * WEIGHTS < traffic["pwrite"] <= 4 * WEIGHTS
    assert (fit.read_bytes, fit.written_bytes) == (traffic["preadv"], traffic["pwrite"])
    report = str(fit)
    assert report.count(f"paged to {tmp_path}") == 3
    assert "The latest iteration read" in report


@on_linux
def test_nothing_moves_while_the_budget_has_room(tmp_path, traffic):
    plain, model, fit = pair(tmp_path, budget=8 * WEIGHTS)
    torch.save(model.state_dict(), io.BytesIO())
    assert traffic == {"pwrite": 0, "preadv": 0}
    assert "paged" not in str(fit)
    assert_same_models(model, plain)


@pytest.mark.parametrize("budget", ["25%", "min"])
def test_a_share_is_of_the_plain_runs_peak(tmp_path, budget):
    def run(start_counting, fits):
        model = Heavy()
        fits[:] = [tightfit.fit(model, budget, offload=tmp_path) for _ in fits]
        start_counting()
        train(model)

    fits = [None]
    plain, peak = (peak_after(lambda start, f=f: run(start, f)) for f in ([], fits))
    assert fits[0].plain_bytes == pytest.approx(plain, rel=0.03)
    assert peak <= fits[0].budget_bytes <= plain / 4 * 1.03


@on_linux
@pytest.mark.parametrize("kind", ["safetensors", "torch"])
def test_a_loaded_model_is_read_from_its_file_which_never_changes(tmp_path, traffic, kind):
    file = tmp_path / "weights"
    save = safetensors.torch.save_file if kind == "safetensors" else torch.save
    save(Heavy().state_dict(), file)
    digest = hashlib.sha256(file.read_bytes()).digest()

    def loaded():
        with torch.device("meta"):
            model = Heavy()
        is_torchs = kind == "torch"
        weights = torch.load(file, mmap=True) if is_torchs else safetensors.torch.load_file(file)
        model.load_state_dict(weights, assign=True)
        model.requires_grad_(False).blocks[3].requires_grad_()
        model.blocks[8].up.weight.data[7] = 1  # which is now in memory alone
        return model

    plain, model = loaded(), loaded()
    train(plain)
    tightfit.fit(model, TIGHT, offload=tmp_path / "pages")
    train(model)
    assert traffic["preadv"] > 3 * WEIGHTS
    assert traffic["pwrite"] < WEIGHTS
    assert_same_models(model, plain)
    assert hashlib.sha256(file.read_bytes()).digest() == digest
    os.utime(file, ns=(0, 0))
    with pytest.raises(OSError, match="weights has been written to"):
        loss_of(model, 0)


def test_files_copies_and_pickles_are_plain(tmp_path):
    def tied(model):
        model.head = nn.Linear(paging.WIDTH, paging.WORDS, bias=False)
        model.head.weight = model.embedding.weight
        train(model, steps=[0])

    plain, model, _ = pair(tmp_path / "pages", tied)
    pickled = pickle.dumps(model)
    assert b"tightfit" not in pickled
    for twin in (pickle.loads(pickled), copy.deepcopy(model)):
        assert {type(weight) for weight in twin.parameters()} == {nn.Parameter}
        assert twin.head.weight is twin.embedding.weight
        assert_same_models(twin, plain)
    torch.save(model.state_dict(), tmp_path / "found.pt")
    torch.save(plain.state_dict(), tmp_path / "plain.pt")
    assert (tmp_path / "found.pt").stat().st_size == (tmp_path / "plain.pt").stat().st_size
    for copied in (torch.load(tmp_path / "found.pt"), copy.deepcopy(model.state_dict())):
        assert {type(tensor) for tensor in copied.values()} == {torch.Tensor}
        assert copied["head.weight"].data_ptr() == copied["embedding.weight"].data_ptr()
        assert_same_bits(copied, plain.state_dict())
    for each, name in ((model, "found"), (plain, "plain")):
        safetensors.torch.save_file(each.blocks.state_dict(), tmp_path / name)
    assert (tmp_path / "found").read_bytes() == (tmp_path / "plain").read_bytes()
    assert repr(model.embedding.weight) == repr(plain.embedding.weight)


def test_numpy_shares_a_weights_memory(tmp_path):
    def halved(model):
        arrays.append(array := model.blocks[0].up.weight.detach().numpy())
        train(model, before_update=lambda: array.__imul__(0.5))

    arrays = []
    plain, model, _ = pair(tmp_path, halved)
    assert (arrays[0] == arrays[1]).all()
    assert_same_models(model, plain)


def test_a_kernel_may_take_a_weights_address(tmp_path):
    class Copied(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            address, result = weight.data_ptr(), torch.empty(weight.shape)
            torch.zeros(TIGHT // 8)  # for which all that can leave does
            ctypes.memmove(result.data_ptr(), address, weight.nbytes)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def with_the_kernel(model):
        layer = model.blocks[2].up
        layer.forward = lambda x: x @ Copied.apply(layer.weight).T
        train(model)

    plain, model, _ = pair(tmp_path, with_the_kernel)
    assert_same_models(model, plain)


def test_reading_past_torchs_operators_is_an_error(tmp_path):
    model, _ = fitted(tmp_path)
    with pytest.raises(RuntimeError, match=r"offload pages.*weight.clone"):
        torch.utils.dlpack.to_dlpack(model.embedding.weight.detach())


def test_functions_that_torch_computes_otherwise_for_a_subclass_keep_their_bits(tmp_path):
    def measured(model):
        model.square = square = nn.Parameter(torch.eye(40) + torch.randn(40, 40) / 20)
        train(model, steps=[0])
        with torch.no_grad():
            weight = model.blocks[0].up.weight
            seen.append([torch.linalg.matrix_norm(weight, 2), torch.linalg.eigvalsh(square)])
        (square.det() + square.slogdet()[1] + square.prod(0).sum()).backward()
        seen[-1] += [square.grad, float(f"{weight.detach()[0, 0]:.3f}")]

    seen = []
    pair(tmp_path, measured)
    assert_same_bits(*seen)


def test_data_may_be_swapped_with_a_plain_tensors_or_set(tmp_path):
    def swapped(model):
        layer = model.blocks[1].up
        average = copy.deepcopy(layer)
        for step in range(3):
            train(model, steps=[step])
            average.weight.data, layer.weight.data = layer.weight.data, average.weight.data
            seen.append(average(torch.ones(paging.WIDTH)).detach())
        with torch.no_grad():
            layer.weight.set_(2 * layer.weight)
            model.blocks[2].up.weight.set_(model.blocks[3].up.weight)
        train(model, steps=[3])

    seen = []
    plain, model, _ = pair(tmp_path, swapped)
    assert_same_models(model, plain)
    assert_same_bits(seen[3:], seen[:3])


def test_functional_calls_leave_the_callers_tensors_plain(tmp_path):
    model, _ = fitted(tmp_path)
    weights = {"embedding.weight": model.embedding.weight.detach().clone()}
    tokens = torch.arange(4)
    torch.func.functional_call(model, weights, tokens).sum().backward()
    assert type(weights["embedding.weight"]) is torch.Tensor


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_cannot_change_its_parents_pages(tmp_path):
    plain, model, _ = pair(tmp_path)
    if not (child := os.fork()):
        try:
            torch.save(model.state_dict(), io.BytesIO())
        except RuntimeError as error:
            os._exit(0 if "a forked process" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_models(model, plain)


def test_undo_brings_all_back_and_a_second_fit_does_not(tmp_path, traffic):
    torch.manual_seed(0)
    train(plain := Heavy())
    model, _ = fitted(tmp_path)
    train(model, optimizer := torch.optim.AdamW(model.parameters()), [0, 1])
    read = traffic["preadv"]
    tightfit.fit(model, TIGHT, offload=tmp_path)
    assert traffic["preadv"] == read
    (loss := loss_of(model, 2)).backward()
    view = model.embedding.weight.detach()
    tightfit.undo(model)
    optimizer.step()
    gradients = [weight.grad for weight in model.parameters()]
    state = itertools.chain(*map(dict.values, optimizer.state.values()))
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    assert {type(tensor) for tensor in (*gradients, *state)} == {torch.Tensor}
    assert_same_models(model, plain)
    assert_same_bits(view, plain.embedding.weight.detach())
    assert loss.grad_fn is not None


@pytest.mark.parametrize("failing", ["reserve", "write"])
@pytest.mark.parametrize("after", [0, 25, 45, 70])
def test_after_a_full_disk_the_run_can_be_saved_and_go_on(tmp_path, monkeypatch, failing, after):
    model, _ = fitted(tmp_path)
    optimizer = torch.optim.AdamW(model.parameters())
    real, calls = getattr(SpillFile, failing), itertools.count()

    def fail(*args):
        if next(calls) >= (after if failing == "write" else after // 2):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(SpillFile, failing, fail)
        with pytest.raises(OSError, match=f"{tmp_path}: No space left") as raised:
            train(model, optimizer, [0])
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    done = int("The update is complete" in str(raised.value))
    del raised
    optimizer.zero_grad()
    train(model, optimizer, [1, 2])
    tightfit.undo(model)

    torch.manual_seed(0)
    plain = Heavy()
    train(plain, optimizer := torch.optim.AdamW(plain.parameters()), range(done))
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()))[0], plain.state_dict())
    train(plain, optimizer, [1, 2])
    assert_same_models(model, plain)


def test_a_folder_that_is_too_small_is_refused_before_anything_moves(tmp_path, monkeypatch):
    monkeypatch.setattr(places.Folder, "free_bytes", lambda _: WEIGHTS // 2)
    model = Heavy()
    with pytest.raises(OSError, match=f"offload needs .* more in {tmp_path}"):
        tightfit.fit(model, TIGHT, offload=tmp_path)
    assert type(model.embedding.weight) is nn.Parameter


def test_the_least_budget_of_a_refusal_works(tmp_path):
    model, _ = fitted(tmp_path, "100KiB")
    with pytest.raises(tightfit.BudgetError) as raised:
        train(model)
    assert not re.search(r"offload=|accumulate\b", str(raised.value))
    assert raised.value.minimum < WEIGHTS / 2
    model, fit = fitted(tmp_path, raised.value.minimum)
    train(model)
    assert fit.total_bytes <= raised.value.minimum


def test_another_models_gradients_do_not_count_once_they_are_gone(tmp_path):
    plain = Heavy()
    train(plain, others := torch.optim.AdamW(plain.parameters()), [0])
    model, fit = fitted(tmp_path)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        train(model, optimizer, [step])
        train(plain, others, [step])
    assert fit.total_bytes <= TIGHT


def test_the_report_has_a_row_for_each_role(tmp_path):
    *_, fit = pair(tmp_path)
    assert [line[2:22].strip() for line in str(fit).splitlines()[2:-1]] == [
        *("weights and buffers", "gradients", "optimiser state", "saved tensors", "peak"),
    ]


def test_recurrent_weights_stay(tmp_path):
    model = nn.ModuleList([nn.LSTM(64, 64), nn.Linear(64, 64)])
    tightfit.fit(model, "min", offload=tmp_path)
    assert type(model[0].weight_ih_l0) is nn.Parameter
    assert type(model[1].weight) is not nn.Parameter
    assert isinstance(model[1].weight, nn.Parameter)
