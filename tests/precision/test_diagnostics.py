from unittest import mock

import pytest
import torch
from bits import same_bits
from oracle import rounded
from torch import nn
from twin import batch, call, checkpointer, mlp

import tightfit
from tightfit.precision import diagnostics


def test_counts_overflow_underflow_and_error():
    model = tightfit.emulate(nn.Sequential(nn.Linear(8, 1)), "e4m3")
    x = torch.tensor([500, -1000, 1e-5, 1e-4, -1e-4, 0, 448, 1.1])
    with tightfit.diagnose(model) as found:
        model(x).backward()
    model(x * 0)  # no longer collected

    row = found.rows[0]
    assert row[:5] == ("0", "input", "e4m3", 2 / 8, 3 / 7)
    assert row.error == pytest.approx((rounded(x, "e4m3") - x).norm() / x.norm())
    assert [row.point for row in found.rows[4:]] == [
        "weight gradient",
        "bias gradient",
        "output gradient",
    ]
    assert str(found).splitlines()[1].split()[:5] == ["0", "input", "e4m3", "25.00%", "42.86%"]


@pytest.mark.parametrize(("format", "share"), [("mxfp4", 1 / 32), ("mxfp4_ceil", 0), ("int4", 0)])
def test_overflow_is_judged_at_the_blocks_scale(format, share):
    layer, x = tightfit.emulate(nn.Linear(32, 1), format), torch.full((32,), 2.0**40)
    x[3] *= 1.9
    with tightfit.diagnose(layer) as found:
        layer(x)
    assert found.rows[0].overflow == share


def test_changes_nothing_and_counts_no_recomputation(reentrant):
    def step(run, diagnosed):
        torch.manual_seed(0)
        model, x = tightfit.emulate(nn.Sequential(mlp(), mlp()), "e4m3_stochastic"), batch()
        with tightfit.diagnose(model if diagnosed else tightfit.emulate(nn.ReLU(), "bf8")) as found:
            (run(model, x).sum() + model(x * 1000).sum()).backward()
        return x.grad, found.rows

    plain, diagnosed = step(call, False), step(call, True)
    assert same_bits(plain[0], diagnosed[0])
    assert step(checkpointer(reentrant), True)[1] == diagnosed[1] != plain[1] == []


def test_a_plain_model_is_an_error():
    with pytest.raises(ValueError, match="emulate first"), tightfit.diagnose(mlp()):
        pass


def test_nan_counts_as_overflow():
    model = tightfit.emulate(nn.Linear(4, 1), "bf8")
    with tightfit.diagnose(model) as found:
        model(torch.tensor([1, 2, 3, torch.nan]))
    assert found.rows[0].overflow == 0.25


@pytest.mark.parametrize("format", ["e4m3", "fp32", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_kernel_adds_up_what_torchs_operators_do(format, dtype):
    x = torch.randn(33, 32) * torch.logspace(-30, 30, 33)[:, None]
    x[0, :5] = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf])
    recipe = tightfit.Recipe(activations=tightfit.Quantizer(format))
    layer = tightfit.emulate(torch.nn.Linear(32, 3).to(dtype), recipe)

    def shares():
        with tightfit.diagnose(layer) as found:
            layer(x.to(dtype))
        return [share for row in found.rows for share in row[3:]]

    with mock.patch.object(diagnostics, "_error_sums", side_effect=AssertionError("no kernel")):
        by_kernel = shares()
    with mock.patch.object(diagnostics, "_fit_the_kernel", return_value=False):
        assert by_kernel == pytest.approx(shares(), rel=1e-12, abs=0)
