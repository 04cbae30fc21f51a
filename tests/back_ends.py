"""Holds another back end to the bits of the Numba kernels.

Run as a script, it checks Triton's kernels in its interpreter, or compiles them for sm_90. Each
needs a process of its own, since Triton reads TRITON_INTERPRET once.
"""

import itertools
import sys
from unittest import mock

import torch
from oracle import assert_same_bits, hard_cases

import tightfit
from tightfit.formats import operators
from tightfit.formats.format import DTYPES, OVERFLOWS, ROUNDINGS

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


def results(rounding, dtype, device="cpu"):
    torch.manual_seed(0)
    cases = [(name, hard_cases(name, dtype), -1) for name in PLAIN]
    cases = [(name, x[:: len(x) // 3000 * 2 + 1].clone(), axis) for name, x, axis in cases]
    cases.append(("e5m2_nosub", hard_cases("e5m2", dtype), -1))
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


def each_rounding_and_dtype():
    yield from ((rounding, torch.float32) for rounding in ROUNDINGS)
    yield from ((r, d) for r in ("nearest", "stochastic") for d in DTYPES if d != torch.float32)


def compile_for_sm_90():
    """Compiles each variant that the launches would, instead of running it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from tightfit.formats import gpu

    done = set()

    def compile_instead(kernel, count, *arguments, **constants):
        constants = {**constants, "TILE": 1024}
        types = dict(zip(kernel.arg_names, map(mangle_type, (*arguments, count)), strict=False))
        signature = {**types, **dict.fromkeys(constants, "constexpr")}
        if (key := (kernel, str(signature), str(constants))) not in done:
            done.add(key)
            source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32)
            built = triton.compile(source, target=target, options={"enable_fp_fusion": False})
            assert built.asm["cubin"]
            for inexact in (
                "div.full",
                "div.approx",
                "mul.ftz",
                "mul.rn.ftz",
                "div.rn.ftz",
                "fma.rn",
            ):
                assert inexact not in built.asm["ptx"], inexact

    with (
        mock.patch.object(gpu, "launch", compile_instead),
        mock.patch.object(operators, "_kernels", return_value=gpu),
    ):
        for rounding, dtype in each_rounding_and_dtype():
            x = torch.randn(64, dtype=dtype)
            tightfit.quantize(x, "mxfp8" if rounding == "nearest" else "e5m2", rounding)
            if rounding == "nearest":
                operators.apply_mask(x, operators.positive_mask(x))
                tightfit.pack(x, "mxfp4" if dtype == torch.float32 else "e6m9").unpack()
    return len(done)


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        print(f"compiled {compile_for_sm_90()} kernels")
    else:
        from tightfit.formats import gpu

        # The interpreter's time is per tile. The scaled cases still span two.
        gpu._TILE = 4096
        for rounding, dtype in each_rounding_and_dtype():
            assert_same_as_numba(gpu, rounding, dtype)
        print("interpreted")
