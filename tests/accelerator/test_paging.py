"""Weights, gradients and state that wait on the host or in a folder, from a device."""

import io

import paging
import pytest
import simulated_device
import torch
from bits import assert_same_bits
from paging import CASES, Heavy, train
from steps import peak_of_a_run
from torch import nn

import tightfit
from tightfit.storage import system

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def peak_after(run):
    return peak_of_a_run(lambda: run(lambda: None))  # the model is made on the CPU


# The simulated device has no fused optimisers and no scaler.
ONLY_ON_A_CARD = ("fused", "scaler") if hasattr(torch, "sim") else ()


@pytest.mark.parametrize("name", [n for n in CASES if not any(w in n for w in ONLY_ON_A_CARD)])
def test_a_loop_keeps_its_bits_and_its_budget(name, device):
    paging.assert_holds(name, device, "host", peak_after)


@pytest.mark.parametrize("name", ["clipped_by_norm", "resumed_with_adamw"])
def test_so_it_does_with_a_folder(name, device, tmp_path):
    paging.assert_holds(name, device, tmp_path, peak_after)


@pytest.mark.simulated
def test_a_model_that_is_larger_than_the_card_trains_with_its_copies_ahead(device):
    def run(prepare):
        torch.manual_seed(0)
        model = prepare(Heavy(depth=48)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())

        def clip():
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        train(model, optimizer, range(2), clip)
        with simulated_device.counting() as counts:
            paging.loss_of(model, 2).backward()
        torch.save(model.state_dict(), file := io.BytesIO())
        return counts, torch.load(io.BytesIO(file.getvalue()), "cpu")

    def fit(model):
        tightfit.fit(model, offload="host")
        return model

    _, expected = run(lambda model: model)
    capacity = sum(tensor.nbytes for tensor in expected.values()) * 2 // 3
    with pytest.raises(torch.OutOfMemoryError), simulated_device.watching(capacity):
        Heavy(depth=48).to(device)
    with simulated_device.watching(capacity):
        counts, found = run(fit)
    assert_same_bits(found, expected)
    copies = 3 * 2 * 48  # each weight in both directions, and its gradient
    assert counts.stalls < copies / 10
    assert counts.waits.total() <= 1  # for the check of what was recomputed


def test_a_saved_tensor_loads_on_its_device(device):
    model = Heavy().to(device)
    tightfit.fit(model, "min", offload="host")
    torch.save(model.state_dict(), file := io.BytesIO())
    assert {t.device for t in torch.load(io.BytesIO(file.getvalue())).values()} == {device}


@pytest.mark.simulated
def test_a_cast_on_the_way_to_the_device_keeps_the_budget_and_safetensors_saves(device, tmp_path):
    model = Heavy()
    expected = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    tightfit.fit(model, "400KiB", offload=tmp_path)
    with simulated_device.watching() as use:
        model.to(device, torch.bfloat16)
        train(model, torch.optim.SGD(model.parameters(), lr=0), [0])
        pytest.importorskip("safetensors.torch").save_file(model.state_dict(), tmp_path / "saved")
    assert use.peak <= 400 * 2**10
    assert_same_bits(
        pytest.importorskip("safetensors.torch").load_file(tmp_path / "saved"), expected
    )


def test_a_host_that_is_short_says_so_at_the_start(device, monkeypatch):
    model = Heavy().to(device)
    monkeypatch.setattr(system, "free_bytes", lambda: 2**30 + 2**20)
    with pytest.raises(OSError, match=r"more in host memory.*Give offload= a folder"):
        tightfit.fit(model, "500KiB", offload="host")
