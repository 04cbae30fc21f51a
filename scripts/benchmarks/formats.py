"""Rounding and packing, beside a copy."""

import importlib
import timeit
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

import tightfit
from tightfit.formats.format import ROUNDINGS
from tightfit.lab.timing import time_ratio

KINDS = (
    *("e5m2", "bf16", "e4m3fnuz", "q8.8", "e4m3_scaled", "mxfp8", "mxint8", "int8", "int4_g128"),
    *("nvfp4", "nvfp4_g16x16", "nf4", "posit8", "posit12", "posit16", "posit16_g64"),
    *("random_256", "even_65536", "random_65536"),
)


def _qtorch(x: Tensor) -> Callable[[], object]:
    return partial(importlib.import_module("qtorch.quant").float_quantize, x, 5, 2, "nearest")


def _pychop(x: Tensor) -> Callable[[], object]:
    pychop = importlib.import_module("pychop")
    pychop.backend("torch")
    return partial(pychop.Chop(exp_bits=5, sig_bits=2, rmode=1), x)


def _torchao(x: Tensor) -> Callable[[], object]:
    mx = importlib.import_module("torchao.prototype.mx_formats.mx_tensor").MXTensor
    return lambda: mx.to_mx(x, torch.float8_e4m3fn, 32).dequantize(torch.float32)


def _peers(x: Tensor) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "torch's cast to e5m2 and back", lambda: x.to(torch.float8_e5m2).float()
    for name, prepare in (
        ("qtorch e5m2", _qtorch),
        ("pychop e5m2", _pychop),
        ("torchao mxfp8", _torchao),
    ):
        try:
            yield name, prepare(x)
        except (ImportError, RuntimeError) as error:  # qtorch compiles as it is imported
            print(f"  {name:36}not run: {str(error).splitlines()[0]}")


def kernel_cases(x: Tensor) -> dict[str, Callable[[], object]]:
    """No kernel runs until its case is called. The first call of an `unpack` case also packs."""
    cases = {f"quantize e5m2, {r}": partial(tightfit.quantize, x, "e5m2", r) for r in ROUNDINGS}
    for format in ("bf16", "mxfp8", "mxfp4", "mxint8", "nvfp4", "nf4", "int8", "e4m3_scaled"):
        cases[f"quantize {format}"] = partial(tightfit.quantize, x, format)
    cases["quantize mxfp8, axis 0"] = partial(tightfit.quantize, x, "mxfp8", axis=0)
    for format in ("e5m2", "e2m1", "mxfp8", "mxfp4", "nvfp4", "nf4", "int8", "int4"):
        cases[f"pack {format}"] = partial(tightfit.pack, x, format)
        packed = cache(cases[f"pack {format}"])
        cases[f"unpack {format}"] = lambda packed=packed: packed().unpack()
    return cases


def register_tables() -> None:
    """Those of `KINDS` that are not built in."""
    draws = torch.randn(2**16, generator=torch.Generator().manual_seed(0))
    tightfit.register_format("even_65536", torch.linspace(-4, 4, 2**16).tolist())
    tightfit.register_format("random_65536", draws.unique().tolist())
    tightfit.register_format("random_256", draws[:256].tolist())


def _every_rounding(x: Tensor, device: torch.device, pairs: int) -> None:
    register_tables()
    baseline, rows = partial(tightfit.quantize, x, "e5m2"), []
    for format in KINDS:
        cases = {r: partial(tightfit.quantize, x, format, r) for r in ROUNDINGS}
        ratios = {r: time_ratio(case, baseline, pairs, device) for r, case in cases.items()}
        worst = max(ratios, key=ratios.__getitem__)
        rows.append((ratios[worst], worst, ratios["nearest"], format))
    print("\nquantize, as multiples of e5m2 to nearest: the slowest rounding, and nearest")
    for slowest, rounding, nearest, format in sorted(rows, reverse=True):
        print(f"  {format:22}{rounding:14}{slowest:6.1f}x{nearest:6.1f}x", flush=True)


def run(device: torch.device, pairs: int) -> None:
    x = torch.randn(1 << 12, 1 << 10, device=device)
    print("\n4M float32 elements, as multiples of x.clone()")
    for name, case in kernel_cases(x).items():
        print(f"  {name:36}{time_ratio(case, x.clone, 10 * pairs, device):6.2f}x", flush=True)
    for name, case in _peers(x):
        print(f"  {name:36}{time_ratio(case, x.clone, pairs, device):6.2f}x", flush=True)
    _every_rounding(x, device, pairs)

    print("\none call on 1,000 elements")
    for format in ("e5m2", "mxfp8"):
        call = partial(tightfit.quantize, x[0, :1000].clone(), format)
        microseconds = min(timeit.repeat(call, number=1000, repeat=pairs)) * 1000
        print(f"  {'quantize ' + format:36}{microseconds:6.1f} µs")
