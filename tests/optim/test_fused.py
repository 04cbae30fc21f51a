"""The fused update: its back ends agree, and so do a state in place, a staged one, and pieces."""

import copy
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
from tightfit.optim import fused, repeated, spans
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
        ({"weight_format": "nvfp4", "update": "stochastic"}, torch.float32),
        slow({"weight_format": "nvfp4", "state_format": "fp16_scaled"}, torch.bfloat16),
        slow({"weight_format": "nvfp4_g256", "state_format": "8bit"}, torch.float16),
        slow({"weight_format": "fp16_scaled", "update": "stochastic"}, torch.bfloat16),
        slow({"weight_format": "e4m3_scaled", "update": "kahan"}, torch.float32),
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
    ("options", "dtype"),
    [
        ({"weight_format": "nvfp4", "update": "kahan"}, torch.float32),
        slow({"weight_format": "nvfp4", "update": "kahan"}, torch.bfloat16),
        slow({"weight_format": "e2m1_scaled", "update": "kahan"}, torch.float32),
        slow({"state_format": "nvfp4", "amsgrad": True}, torch.float32),
        slow({"state_format": "posit8_scaled", "momentum": 0.5}, torch.bfloat16),
        *(slow({"weight_format": "nvfp4", "update": up}, torch.float32) for up in ROUNDINGS),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [0, 1e-42, 1e-36, 1, 3e37])
def test_the_kernel_finds_a_tensors_scale_as_the_formats_do(options, dtype, size):
    count = 2**15 + 256  # enough for threads

    def five_steps():
        torch.manual_seed(0)
        spread = torch.logspace(-8, 0, count) * size
        weight = nn.Parameter((torch.randn(count) * spread).to(dtype))
        kind = tightfit.SGD if "momentum" in options else tightfit.AdamW
        optimizer, ends = kind([weight], lr=min(size, 1) / 8, **options), []
        for step in range(5):
            weight.grad = (torch.randn(count) * spread.flip(0) * 3.0**-step).to(dtype)
            if step == 4:
                weight.grad[5], weight.grad[700] = math.nan, math.inf
            optimizer.step()
            ends.append(weight.detach().clone())
            for held in optimizer.state[weight].values():
                if isinstance(held, list):  # as values, since a NaN has several codes
                    ends.append(unpack_vector(held, held[0].format, count, torch.float32))
                    ends += [scales.clone() for scales in held[1:]]
        return ends

    with mock.patch.object(
        fused.WeightSpan, "read", autospec=True, side_effect=fused.WeightSpan.read
    ) as staged_read:
        in_kernel = five_steps()
    assert staged_read.call_count <= 1  # a state with a mask starts staged
    with (
        mock.patch.object(fused, "_can_round", return_value=False),
        mock.patch.object(fused, "_can_store", return_value=False),
    ):
        assert_same_bits(in_kernel, five_steps())


@pytest.mark.parametrize(
    "options",
    [
        {"weight_format": "nvfp4", "update": "kahan"},
        slow({"weight_format": "nf4", "update": "kahan"}),
        slow({"weight_format": "posit16_g8", "update": "kahan"}),
        slow({"weight_format": "mxfp4", "update": "kahan", "eps": 0}),  # the filling becomes NaN
        slow({"state_format": "posit8_scaled", "amsgrad": True}),
        slow({"state_format": "int4_g2", "amsgrad": True, "update": "stochastic"}),
    ],
    ids=str,
)
def test_a_short_last_group_leaves_the_bytes_that_packing_does(options):
    def four_steps():
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(count) / 64) for count in (1, 7, 10, 65, 100, 301)]
        optimizer, ends = tightfit.AdamW(weights, **options), []
        for step in range(4):
            for weight in weights:
                weight.grad = torch.randn_like(weight) / 64
            if step == 3:
                weights[3].grad[-1] = math.nan
            optimizer.step()
            ends.append(copy.deepcopy((weights, optimizer.state_dict()["state"])))
        return ends

    with mock.patch.object(
        fused.WeightSpan, "read", autospec=True, side_effect=fused.WeightSpan.read
    ) as staged_read:
        in_kernel = four_steps()
    assert staged_read.call_count == 6  # in the first step
    with mock.patch.object(fused, "_can_store", return_value=False):
        assert_same_bits(in_kernel, four_steps())


@pytest.mark.slow
def test_a_table_without_zero_keeps_its_scale_in_a_short_group():
    tightfit.register_format("odd_numbers", range(-15, 16, 2))

    def three_steps():
        torch.manual_seed(0)
        weights = [nn.Parameter(-torch.rand(count)) for count in (256, 256, 10)]
        optimizer = tightfit.SGD(weights, weight_format="odd_numbers_scaled", update="kahan")
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weights, optimizer.state_dict()["state"]

    in_kernel = three_steps()
    with mock.patch.object(fused, "_can_store", return_value=False):
        assert_same_bits(in_kernel, three_steps())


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
        ({"weight_format": "nvfp4", "update": "kahan"}, torch.float32),
        slow({"weight_format": "nvfp4", "state_format": "fp16_scaled"}, torch.bfloat16),
        slow({"state_format": "fp16_scaled", "update": "stochastic"}, torch.float16),
        slow({"state_format": "nvfp4", "amsgrad": True}, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("largest", [512, slow(2**16)])
def test_a_repeated_step_gives_each_weight_the_bits_of_its_own(options, dtype, largest):
    def four_steps():
        torch.manual_seed(0)
        shapes = 256, (16, 16), 5, largest, 256, 0, 256
        tensors = [torch.randn(shape) * 10 ** torch.randn(()) for shape in shapes]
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
        together = four_steps()
    assert run.call_count < 31 - 5
    with mock.patch.object(fused.FusedStep, "repeated", return_value=None):
        assert_same_bits(together, four_steps())


@pytest.mark.parametrize("most_waiting", [200, 10**6])
def test_unlike_weights_that_wait_together_draw_their_seeds_in_order(most_waiting):
    def three_steps(are_together):
        torch.manual_seed(0)
        dtypes = [torch.bfloat16, torch.float32] * 6
        weights = [nn.Parameter(torch.randn(70).to(dtype)) for dtype in dtypes]
        groups = weights if are_together else [{"params": [weight]} for weight in weights]
        optimizer = tightfit.AdamW(groups, state_format="bf16", update="stochastic")
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weights, optimizer.state_dict()["state"], torch.get_rng_state()

    with mock.patch.object(repeated, "_MOST_WAITING", most_waiting):
        assert_same_bits(three_steps(are_together=True), three_steps(are_together=False))


@pytest.mark.parametrize(("update", "copies"), [("stochastic", 0), ("kahan", 1)])
def test_a_scale_for_the_whole_weight_takes_at_most_one_copy_of_it(update, copies):
    weights = [nn.Parameter(torch.randn(4096)) for _ in range(3)]
    optimizer = tightfit.AdamW(weights, weight_format="nvfp4", update=update)
    for weight in weights:
        weight.grad = torch.randn(4096)
    optimizer.step()
    assert tightfit.measure(optimizer.step).peak_bytes < (copies + 0.02) * weights[0].nbytes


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
@pytest.mark.parametrize("weights_before", [0, 2])
def test_a_state_of_another_size_is_refused(format, weights_before):
    weights = [nn.Parameter(torch.ones(64)) for _ in range(weights_before + 1)]
    optimizer = tightfit.AdamW(weights, state_format=format)
    for weight in weights:
        weight.grad = torch.ones(64)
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
        slow({"state_format": "nvfp4", "update": "stochastic", "momentum": 0.9}, False),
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
