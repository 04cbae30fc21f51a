"""The fused update: its back ends agree, and so do a state in place, a staged one, and pieces."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from back_ends import UPDATES, assert_same_updates_as_numba, updated
from bits import assert_same_bits
from torch import nn

import tightfit
from tightfit.formats.format import ROUNDINGS
from tightfit.formats.names import parse_format
from tightfit.formats.packed import unpack_vector
from tightfit.optim import fused, spans
from tightfit.optim.kernels import cpu, reference
from tightfit.optim.kernels.variant import Codec, Coefficients, Variant


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("case", [UPDATES[0], *map(slow, UPDATES[1:])], ids=str)
def test_the_reference_gives_numbas_bits(case):
    assert_same_updates_as_numba(reference, cases=[case])


@pytest.mark.gpu
def test_cuda_gives_numbas_bits():
    from tightfit.optim.kernels import triton

    assert_same_updates_as_numba(triton, "cuda")


def each_rounding():
    """Of a short float32, of another float, and to both 16-bit dtypes."""
    for number, rounding in enumerate(ROUNDINGS):
        weights, dtype = [("e8m12", torch.float16), ("e5m9", torch.bfloat16)][number % 2]
        state = ["e8m9", "e4m7"][number % 2]
        options = {"weight_format": weights, "state_format": state, "update": rounding}
        yield slow({"momentum": 0.5, **options}, dtype)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"state_format": "bf16", "update": "kahan"}, torch.bfloat16),
        slow({"state_format": "e5m6_g32", "weight_format": "mxfp4"}, torch.float32),
        slow({"state_format": "fp16_scaled", "update": "stochastic"}, torch.float16),
        slow({"state_format": "e5m6_absmax_g128", "weight_format": "fp32"}, torch.float32),
        slow({"state_format": "mxfp8", "amsgrad": True, "weight_format": "int8"}, torch.float32),
        slow({"momentum": 0.5, "state_format": "e4m3fnuz", "weight_format": "q1.6"}, torch.float32),
        slow({"momentum": 0, "weight_format": "mxfp8", "update": "kahan"}, torch.float32),
        *each_rounding(),
    ],
    ids=str,
)
def test_the_kernel_rounds_as_the_formats_own_kernels_do(options, dtype):
    with mock.patch.object(fused.WeightSpan, "read", side_effect=AssertionError("it was staged")):
        in_place = updated(options, dtype)
    with (
        mock.patch.object(fused, "_can_round", return_value=False),
        mock.patch.object(fused, "_can_store", return_value=False),
    ):
        assert_same_bits(in_place, updated(options, dtype))


@pytest.mark.parametrize(
    ("format", "update"),
    [
        ("posit16", "stochastic"),
        *(slow(format, update) for format in ("posit8", "nf4") for update in ROUNDINGS),
        *(slow(format, "kahan") for format in ("posit16", "posit8_g64", "nf4", "mxfp4", "int8")),
    ],
)
def test_the_kernel_rounds_to_a_table_at_each_edge_as_the_formats_do(format, update):
    element = parse_format(format).element
    values = torch.tensor(getattr(element, "values", (0.0, 1.0)))
    midpoints = torch.tensor(getattr(element, "midpoints", None) or (0.5,))
    edges = torch.cat([values, midpoints, (values[1:] + values[:-1]) / 2])
    near = [edges.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    special = torch.tensor([-0.0, 1e-45, 3e38, -3e38, math.inf, math.nan])
    start = torch.cat([special, edges, *near, torch.randn(512)])
    start = F.pad(start, (0, -len(start) % 256))

    def four_steps():
        torch.manual_seed(0)
        weight = nn.Parameter(start.clone())
        optimizer = tightfit.SGD([weight], lr=1.0, weight_format=format, update=update)
        ends = []
        for begin in (start.nan_to_num(0, 0, 0), None, start, None):
            weight.grad = torch.zeros_like(weight)
            if begin is None:
                weight.grad = torch.randn_like(weight) * weight.detach().nan_to_num(0, 0, 0) / 8
            else:
                weight.data.copy_(begin)
            optimizer.step()
            owed = optimizer.state[weight].get("owed")
            ends += [
                weight.detach().clone(),
                owed and unpack_vector(owed, format, len(weight), weight.dtype),
            ]
        return ends

    assert cpu.can_round(format)
    assert cpu.can_store(format)
    in_kernel = four_steps()
    with mock.patch.object(fused, "_can_round", return_value=False):
        assert_same_bits(in_kernel, four_steps())


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"momentum": 0.9, "dampening": 0.5}, torch.float32),
        slow({"state_format": "8bit", "update": "stochastic"}, torch.bfloat16),
        slow(
            {"state_format": "bf16", "update": "stochastic", "weight_format": "int8"}, torch.float32
        ),
        slow({"weight_format": "mxfp4", "update": "kahan"}, torch.float32),
        slow({"state_format": "int8", "amsgrad": True}, torch.float32),
    ],
    ids=str,
)
def test_a_repeated_step_gives_each_weight_the_bits_of_its_own(options, dtype):
    def four_steps():
        torch.manual_seed(0)
        tensors = [torch.randn(shape) for shape in (256, (16, 16), 5, 512, 256, 0, 256)]
        weights = [nn.Parameter(x.to(dtype)) for x in (*tensors, torch.randn(16, 16).T)]
        optimizer = (tightfit.SGD if "momentum" in options else tightfit.AdamW)(weights, **options)
        for step in range(4):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            if step == 0:
                weights[4].grad = None  # it falls a step behind
            if step == 2:
                weights[3].grad[7] = math.nan
            optimizer.step()
        states, versions = optimizer.state_dict()["state"], [w._version > 2 for w in weights]
        return weights, states, versions, torch.get_rng_state()

    own_step = mock.patch.object(
        fused.FusedStep, "run", autospec=True, side_effect=fused.FusedStep.run
    )
    with own_step as run:
        repeated = four_steps()
    assert run.call_count < 31 - 5
    with mock.patch.object(fused.FusedStep, "repeated", return_value=None):
        assert_same_bits(repeated, four_steps())


@pytest.mark.parametrize("count", [1, 63, 64, 1024 + 65])
def test_a_kernel_writes_nothing_past_the_end(count):
    floats, codes = torch.ones(4, count + 64), torch.ones(2, count + 64, dtype=torch.int8)
    blocks = -(-count // 64)
    states = [
        [codes[0, :count], floats[2, :blocks]],
        [codes[1, :count].view(torch.uint8), floats[3, :blocks]],
    ]
    variant = Variant("adamw", (Codec("8bit", "stochastic"),) * 2, "weights")
    weights, gradient = floats[:2, :count]
    cpu.update(variant, Coefficients(*[0.5] * 9), weights, weights, gradient, states, [0, 0])
    assert (weights != 1).all()
    assert (codes[:, :count] != 1).all()
    for untouched in (floats[0, count:], floats[1], floats[2:, blocks:], codes[:, count:]):
        assert (untouched == 1).all()


@pytest.mark.parametrize("format", [None, "bf16"])
def test_a_state_of_another_size_is_refused(format):
    weight = nn.Parameter(torch.ones(64))
    optimizer, weight.grad = tightfit.AdamW([weight], state_format=format), torch.ones(64)
    optimizer.step()
    weight.data = torch.ones(256)
    weight.grad = torch.ones(256)
    with pytest.raises(ValueError, match="does not belong to this weight of 256"):
        optimizer.step()
    assert (weight == 1).all()


@pytest.mark.parametrize(
    ("options", "is_staged"),
    [
        ({}, False),
        slow({"state_format": "e5m6_g32", "update": "stochastic"}, False),
        slow({"state_format": "8bit", "weight_format": "bf16", "update": "kahan"}, False),
        slow({"state_format": "e5m6_scaled", "update": "stochastic"}, False),
        slow({"state_format": "e5m6_g128", "weight_format": "int8"}, False),
        slow({"state_format": "8bit", "amsgrad": True}, False),
        slow({"state_format": "int4_g48", "momentum": 0.9}, True),
        slow({"state_format": "nvfp4", "update": "stochastic", "momentum": 0.9}, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_pieces_change_no_bit_and_take_little_scratch(options, is_staged, is_transposed):
    ends, peaks = [], []
    for piece in (10**9, 2048):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(96, 701).T if is_transposed else torch.randn(701, 96))
        with mock.patch.object(spans, "CPU_PIECE", piece):
            kind = tightfit.SGD if "momentum" in options else tightfit.AdamW
            optimizer = kind([weight], **options)
            for _ in range(2):
                weight.grad = torch.randn_like(weight)
                optimizer.step()
            peaks.append(tightfit.measure(optimizer.step).peak_bytes)
        ends.append((weight, optimizer.state[weight]))
    assert_same_bits(*ends)
    assert peaks[1] < weight.nbytes / 3
    assert (peaks[0] > weight.nbytes / 3) == (is_staged or is_transposed)
