"""Rounding and packing, beside a copy."""

from functools import partial

import torch

import tightfit
from benchmarks.timing import time_ratio


def run(device: torch.device, pairs: int) -> None:
    x = torch.randn(1 << 22, device=device)
    cases = {
        f"quantize e5m2, {rounding}": partial(tightfit.quantize, x, "e5m2", rounding)
        for rounding in ("nearest", "truncate", "stochastic")
    }
    for format in ("e5m2", "e2m1"):
        cases[f"pack {format}"] = partial(tightfit.pack, x, format)
        cases[f"unpack {format}"] = tightfit.pack(x, format).unpack
    cases["torch's cast to e5m2 and back"] = lambda: x.to(torch.float8_e5m2).float()

    print("\n4M float32 elements, as multiples of x.clone()")
    for name, case in cases.items():
        print(f"  {name:36}{time_ratio(case, x.clone, 10 * pairs):6.2f}x", flush=True)
