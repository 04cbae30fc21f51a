"""Holds another back end to the bits of the Numba kernels.

Run as a script, it checks Triton's kernels in its interpreter, or compiles them for sm_90. Each
needs a process of its own, since Triton reads TRITON_INTERPRET once.
"""

import dataclasses
import itertools
import re
import sys
import tempfile
import types
from unittest import mock

import bits
import torch
from oracle import assert_same_bits, hard_cases

import tightfit
from tightfit.formats import operators
from tightfit.formats.format import DTYPES, OVERFLOWS, ROUNDINGS
from tightfit.formats.kernels.cpu import backend as numba_kernels
from tightfit.formats.layout import Blocks, Scaling
from tightfit.formats.names import parse_format
from tightfit.formats.packed import unpack_vector
from tightfit.formats.rounder import Quantizer, Rounder
from tightfit.optim import fused
from tightfit.replay import device_checksums
from tightfit.replay.fingerprint import fingerprint

PLAIN = [
    "e5m2",
    "e4m3",
    "e2m1",
    "e3m0",
    "e8m0",
    "e8m7",
    "e7m22",
    "e8m23",
    "e4m3fnuz",
    "e3m3b-4",
    "q2.6",
]
SCALED = ["mxfp8", "mxfp6_ceil", "mxint8", "nvfp4", "int8", "int2_g5", "e5m2_scaled"]
SCALED += ["nf4", "nvfp4_g16x16"]
# Some of its values are so close that they share a cell of the index.
tightfit.register_format("bunched", [-300, 0.001, *(1 + n * 2**-20 for n in range(-20, 20)), 9])
TABLES = ["nf4_values", "posit9es1", "bunched"]
# As (length, inner, size): regular, short at the end, longer than a row or a tile, and strided.
BLOCKS = [(1000, 1, 20), (9, 1, 1), (1000, 1, 64), (3, 1, 32), (4500, 1, 1300), (9000, 1, 9000)]
BLOCKS += [(50, 6, 32), (5, 1800, 16), (180, 50, 7)]


def results(rounding, dtype, device="cpu"):
    torch.manual_seed(0)
    cases = [(name, hard_cases(name, dtype), -1) for name in PLAIN]
    cases = [(name, x[:: len(x) // 3000 * 2 + 1].clone(), axis) for name, x, axis in cases]
    cases.append(("e5m2_nosub", hard_cases("e5m2", dtype), -1))
    cases += [(name, hard_cases("e5m2", dtype), -1) for name in TABLES]
    for name, axis in itertools.product(SCALED, (1, 2)):
        x = (
            torch.randn(3, 35, 70) * torch.logspace(-44, 38, 70, dtype=torch.float64).roll(axis)
        ).to(dtype)
        x[0, 0, :4], x[1] = torch.tensor([torch.inf, torch.nan, 0, -0.0]), torch.randn(35, 70)
        cases.append((name, x, axis))

    for (name, x, axis), overflow in itertools.product(cases, OVERFLOWS):
        if x.dim() == 1 or overflow == "saturate":
            label, x = f"{name} {rounding} {overflow} {dtype}", x.to(device)
            yield label, tightfit.quantize(x, name, rounding, overflow, axis=axis)
            if overflow != "infinity":
                yield (
                    f"{label}, packed",
                    tightfit.pack(x, name, rounding, overflow, axis=axis).unpack(),
                )
    x, gradient = torch.randn(2, 1003).to(dtype).to(device)
    x[:3] = torch.tensor([torch.nan, 0, -0.0])
    yield "mask", operators.apply_mask(gradient, operators.positive_mask(x))


def assert_same_as_numba(kernels, rounding, dtype, device="cpu"):
    expected = list(results(rounding, dtype))
    with mock.patch.object(operators, "_kernels", return_value=kernels):
        for (label, found), (_, wanted) in zip(
            results(rounding, dtype, device), expected, strict=True
        ):
            try:
                assert_same_bits(found.cpu(), wanted)
            except AssertionError as error:
                raise AssertionError(f"{label}: {error}") from None


def assert_same_maxima_and_scales(kernels, dtype, device="cpu"):
    """Rounded values do not show a maximum's sign, nor reach every layout of blocks."""

    def check(operator, x, *arguments):
        expected = operator(x, *arguments)
        with mock.patch.object(operators, "_kernels", return_value=kernels):
            found = operator(x.to(device), *arguments)
        for one, wanted in zip(*map(as_tuple, (found, expected)), strict=True):
            assert_same_bits(one.cpu(), wanted)

    x = (torch.randn(9000) * torch.rand(9000) ** 20).to(dtype)
    x[:200], x[::701], x[5::1103], x[-1] = -0.0, torch.nan, -torch.inf, -torch.finfo(dtype).max
    x[300:400] = torch.inf
    for blocks in BLOCKS:
        check(operators.block_maxima, x, Blocks(*blocks))
    for with_infinities in (False, True):
        check(operators.nan_mask, x[:-3], with_infinities)
    if dtype in (torch.float32, torch.float64):
        powers = 2.0 ** torch.arange(-150, 128, dtype=torch.float64)
        edges = torch.outer(powers, torch.tensor([1, -1.5, 1.75]).double()).flatten().to(dtype)
        maxima = torch.cat([edges, edges.nextafter(edges * 2), edges.nextafter(edges / 2)])
        for name in ("mxfp8", "mxfp4_ceil", "mxfp4_fit", "e4m3_scaled", "e8m7_scaled"):
            check(operators.power_scales, maxima, name)
        check(operators.powers_of_two, torch.arange(255, dtype=torch.uint8), dtype)


EIGHT = {"state_format": "8bit"}
NESTEROV = {"momentum": 0.9, "nesterov": True}
UPDATES = [  # the options, and the weight's dtype; with a momentum it is SGD
    (EIGHT, torch.float32),
    ({"state_format": "bf16", "update": "kahan"}, torch.bfloat16),
    ({**EIGHT, "amsgrad": True, "maximize": True, "keeps_step_size": False}, torch.bfloat16),
    ({**EIGHT, "momentum": 0.9, "weight_decay": 0.1}, torch.float16),
    ({**EIGHT, **NESTEROV, "update": "kahan"}, torch.bfloat16),
    ({"amsgrad": True, "update": "stochastic", "weight_format": "e6m12"}, torch.float16),
    ({"momentum": 0.5, "state_format": "e5m9", "update": "up"}, torch.bfloat16),
    ({"momentum": 0, "weight_format": "q4.8", "update": "kahan"}, torch.float32),
]


def updated(options, dtype, device="cpu", count=2501):
    """The weight and its state's values, after steps on gradients of every size."""
    torch.manual_seed(0)
    weight = (torch.randn(count) * torch.rand(count) ** 8).to(device, dtype).requires_grad_()
    kind = tightfit.SGD if "momentum" in options else tightfit.AdamW
    optimizer = kind([{"params": [weight], **options}], 0.01)
    for _ in range(3):
        gradient = torch.randn(count) * torch.logspace(-44, 6, count) * torch.rand(count) ** 8
        gradient[2000:2200], gradient[2300], gradient[2400] = 0, torch.inf, torch.nan
        weight.grad = gradient.to(device, dtype)
        optimizer.step()
    found = [weight.detach()]
    for _, held in sorted(optimizer.state[weight].items()):
        format = vars(held[0])["format"] if isinstance(held, list) else None
        if format == "8bit":
            found += held
        elif format is not None:  # as values, since a NaN has several codes
            found += [unpack_vector(held, format, count, torch.float32), *held[1:]]
        elif isinstance(held, torch.Tensor):
            found.append(held)
    return [tensor.cpu() for tensor in found]


def assert_same_updates_as_numba(kernels, device="cpu", cases=UPDATES):
    for case in cases:
        expected = updated(*case)
        with mock.patch.object(fused, "kernels_for", return_value=kernels):
            bits.assert_same_bits(updated(*case, device), expected)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def each_rounding_and_dtype():
    yield from ((rounding, torch.float32) for rounding in ROUNDINGS)
    yield from ((r, d) for r in ("nearest", "stochastic") for d in DTYPES if d != torch.float32)


def speed_up_the_interpreter():
    """Most of its time goes to work that changes no result."""
    from triton.runtime import interpreter

    # It repeats each integer operation in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the whole language anew for each call of a jit function.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return types.SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def interpret_the_end_of(count):
    """Runs only the last programs over a tensor so long that nothing else of it is ever touched."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from tightfit.formats.kernels.triton import backend

    launch, set_place, tail = backend.launch, builder.set_grid_idx, 2 * backend._TILE

    def launch_the_last_two(kernel, programs, *arguments, **constants):
        def shifted(x, y, z):
            builder.set_grid_dim(programs, 1, 1)
            set_place(programs - 2 + x, y, z)

        with mock.patch.object(builder, "set_grid_idx", shifted):
            launch(kernel, 2, *arguments, **constants)

    def ending_in(end, length):
        with tempfile.NamedTemporaryFile() as file:  # a sparse file needs no memory to be promised
            file.truncate(length * end.itemsize)
            whole = torch.from_file(file.name, shared=True, size=length, dtype=end.dtype)
        whole[-len(end) :] = end
        return whole

    def check(name, out, source, *arguments):
        """`arguments` gives the other arguments, for a tensor of any length."""
        getattr(numba_kernels, name)(out, source, *(of(tail) for of in arguments))
        found = ending_in(torch.zeros_like(out), count * len(out) // tail)
        long_source = ending_in(source, count * len(source) // tail)
        with mock.patch.object(backend, "launch", launch_the_last_two):
            getattr(backend, name)(found, long_source, *(of(count) for of in arguments))
        assert_same_bits(found[-len(out) :], out)

    x, format = torch.randn(tail).half(), parse_format("e3m2")
    codes, packed = (
        torch.empty(tail, dtype=torch.uint8),
        torch.empty(tail // 8 * 6, dtype=torch.uint8),
    )
    how = [lambda _, given=given: given for given in (format, "nearest", "saturate", 0)]
    for blocks in (Blocks(64, 1, 32), Blocks(64, 2, 32)):
        maxima = torch.empty(tail // 32)
        check("block_maxima", maxima, x, lambda _, blocks=blocks: blocks)

        def scaling(length, maxima=maxima, blocks=blocks):
            return Scaling(ending_in(maxima, length // 32), blocks)

        check("round_values", codes, x, *how, scaling)
        check("decode", torch.empty_like(x), codes, how[0], scaling)
    check("pack_bits", packed, codes, lambda _: 6)
    check("unpack_bits", torch.empty_like(codes), packed, lambda _: 6)


def tritons_checksums(words):
    """As a plan takes one, and as a checkpoint does."""
    from tightfit.replay.checksum_kernel import add_checksum

    with mock.patch.object(device_checksums, "_triton_kernel", return_value=add_checksum):
        of_storage = device_checksums.checksum_of_storage(words.clone().untyped_storage())
        return of_storage, device_checksums.checksums([(words[:1], True), (words, True)], True)[1]


def assert_same_checksums_as_numba(device):
    for count, offset in itertools.product((301, 8192, 20_001), (0, 1)):
        words = torch.randn(offset + count).view(torch.int32)
        for narrow in (words, words.short(), words.byte())[: 3 if count % 2 else 1]:
            expected = fingerprint(narrow[offset:].int(), whole=True)
            for found in tritons_checksums(narrow.to(device)[offset:]):
                assert found.item() % 2**32 == expected


def interpret():
    from tightfit.formats.kernels.triton import backend
    from tightfit.optim.kernels import triton as update_kernels

    speed_up_the_interpreter()
    assert_same_checksums_as_numba("cpu")
    assert_same_updates_as_numba(update_kernels)
    # The interpreter's time is per tile. The scaled cases still span two.
    backend._TILE = 4096
    for rounding, dtype in each_rounding_and_dtype():
        assert_same_as_numba(backend, rounding, dtype)
    for dtype in DTYPES:
        assert_same_maxima_and_scales(backend, dtype)
    for count in (2**31 - 2**21, 2**32 + 2**21):
        interpret_the_end_of(count)


def compile_for_sm_90():
    """Compiles each variant that a launch would, by Triton's own choice, instead of running it."""
    import triton
    from triton.backends.compiler import GPUTarget

    from tightfit.formats.kernels.triton import backend
    from tightfit.optim.kernels import triton as update_kernels

    driver, variants, launched = mock.Mock(), set(), []
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)

    def compile_instead(kernel, *arguments, warmup, **options):
        built = run(kernel, *arguments, warmup=True, **options)
        assert built.asm["cubin"]
        assert not re.findall(
            r"div\.full|div\.approx|(?:mul|div)\S*\.ftz|fma\.rn", built.asm["ptx"]
        )
        variants.add(built.hash)
        launched.append((built.name, built.asm["ptx"]))

    def ptx_of(function, *arguments, **options):
        launched.clear()
        function(*arguments, **options)
        return dict(reversed(launched))  # each kernel's first launch

    def pack_and_unpack(x, name, axis=-1):
        Rounder(x, Quantizer(name), None, axis).packed(x, may_wait=False).unpack()

    run = triton.JITFunction.run
    with (
        mock.patch.object(triton.JITFunction, "run", compile_instead),
        mock.patch.object(operators, "_kernels", return_value=backend),
    ):
        for rounding, dtype in each_rounding_and_dtype():
            x = torch.randn(64, dtype=dtype)
            name = "mxfp8" if rounding == "nearest" else "e5m2"
            assert_quick(ptx_of(tightfit.quantize, x, name, rounding))
            if rounding == "nearest":
                assert_quick(ptx_of(operators.positive_mask, x))
                assert_quick(ptx_of(operators.apply_mask, x, operators.positive_mask(x)))
                assert_quick(ptx_of(pack_and_unpack, x, "e6m9"))

        x = torch.randn(4, 64, 2, 32)
        for name, axis in [("e4m3_scaled", -1), ("mxfp6", -1), ("mxfp4", 1)]:
            assert_quick(ptx_of(pack_and_unpack, x, name, axis), may_divide=axis == 1)
        for name in ("nf4", "posit8"):
            ptx_of(pack_and_unpack, x, name)
            ptx_of(tightfit.quantize, x, name, "stochastic")
        for with_infinities in (False, True):
            assert_quick(ptx_of(operators.nan_mask, x, with_infinities))
        # Triton turns an argument of 1 into a constant, which the interpreter never does.
        pack_and_unpack(torch.randn(1), "mxfp4")

        before = len(variants)
        for shape in [(2, 32, 16, 16), (3, 96, 4, 32), (40, 128, 4, 4)]:
            for name, axis in [("e5m2_scaled", -1), ("mxfp4", 1)]:
                pack_and_unpack(torch.randn(shape), name, axis)
        assert len(variants) - before <= 2, "shapes and formats should share their kernels"

        with mock.patch.object(fused, "kernels_for", return_value=update_kernels):
            for case in UPDATES:
                assert "update_kernel" in ptx_of(updated, *case)

        assert_quick(ptx_of(tritons_checksums, torch.zeros(10_001, dtype=torch.int32)))
        for dtype in (torch.int32, torch.int16, torch.uint8):
            ptx_of(tritons_checksums, torch.zeros(302, dtype=dtype)[1:])

        with mock.patch.object(backend, "_WIDE_FROM", 0):
            assert "div.s64" in ptx_of(pack_and_unpack, x, "mxfp4", 1)["round_kernel"]
    return len(variants)


def assert_quick(ptx_by_kernel, may_divide=False):
    """The kernels that pass over a whole tensor read vectors, and divide little."""
    for name, ptx in ptx_by_kernel.items():
        divisions = re.findall(r"\b(?:div|rem)\.[su](\d+)", ptx)
        assert "64" not in divisions, name
        if name in ("round_kernel", "decode_kernel"):
            assert len(divisions) <= (2 * 8 if may_divide else 0), name  # a thread has 8 elements
            assert re.search(r"st\.global\.v[24]", ptx), name
        if name not in ("power_scales_kernel", "powers_kernel", "unpack_kernel"):
            assert re.search(r"ld\.global\.v[24]", ptx), name


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        print(f"compiled {compile_for_sm_90()} kernels")
    else:
        interpret()
        print("interpreted")
