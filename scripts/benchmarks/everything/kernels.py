"""Rows for the formats, the optimisers and the accumulator."""

import functools
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import tightfit
from benchmarks.everything.cases import Case, ratio
from benchmarks.formats import KINDS, register_tables
from benchmarks.optimizers import SETTINGS, label_of, stepped, torchs_fused
from tightfit.formats.format import ROUNDINGS

_TENSORS = {"1K elements": (16, 64), "4M elements": (4096, 1024)}
_WEIGHTS = {  # a count and a side
    "200 weights of 100": (200, 10),  # which fill no whole group of the kernel's
    "200 weights of 256": (200, 16),
    "8 weights of 1M": (8, 1024),
}
_LINEARS = {"width 32": 32, "width 256": 256}


def cases(device: torch.device) -> Iterator[Case]:
    yield from _formats(device)
    yield from _optimizers(device)
    yield from _accumulators(device)


def _formats(device: torch.device) -> Iterator[Case]:
    register_tables()

    @functools.cache
    def tensor(size: str) -> torch.Tensor:
        return torch.randn(_TENSORS[size], device=device)

    def of_e5m2(size: str) -> float:
        return ratio(partial(tightfit.quantize, tensor(size), "e5m2"), tensor(size).clone, device)

    def of_rounding(size: str, format: str, rounding: str) -> float:
        rounding_x = partial(tightfit.quantize, tensor(size))
        return ratio(partial(rounding_x, format, rounding), partial(rounding_x, "e5m2"), device)

    def of_packing(size: str, format: str) -> float:
        def round_trip(format: str) -> None:
            tightfit.pack(tensor(size), format).unpack()

        return ratio(partial(round_trip, format), partial(round_trip, "e5m2"), device)

    for size in _TENSORS:
        yield Case(f"quantize e5m2, {size}", "a copy", partial(of_e5m2, size))
        for format in KINDS:
            for rounding in ROUNDINGS:
                measure = partial(of_rounding, size, format, rounding)
                yield Case(f"quantize {format} {rounding}, {size}", "e5m2 to nearest", measure)
            name = f"pack and unpack {format}, {size}"
            yield Case(name, "the same in e5m2", partial(of_packing, size, format))


def _optimizers(device: torch.device) -> Iterator[Case]:
    def measure(size: str, options: dict[str, object], dtype: torch.dtype) -> float:
        kind = tightfit.SGD if "momentum" in options else tightfit.AdamW
        ours = stepped(partial(kind, **options), device, dtype, *_WEIGHTS[size])
        torchs = stepped(torchs_fused(options), device, dtype, *_WEIGHTS[size])
        return ratio(ours.step, torchs.step, device)

    for size in _WEIGHTS:
        for options, dtype in SETTINGS:
            name = f"{label_of(options, dtype)}, {size}"
            yield Case(name, "torch's fused one", partial(measure, size, options, dtype))


def _accumulators(device: torch.device) -> Iterator[Case]:
    def measure(width: int, rounding: str) -> float:
        x = torch.randn(width, width, device=device, requires_grad=True)
        recipe = tightfit.Recipe(accumulator=tightfit.Accumulator("bf16", rounding))
        plain = nn.Linear(width, width, device=device)
        layer = tightfit.emulate(nn.Linear(width, width, device=device), recipe)
        return ratio(lambda: layer(x).sum().backward(), lambda: plain(x).sum().backward(), device)

    for size, width in _LINEARS.items():
        for rounding in ("nearest", "stochastic"):
            name = f"Accumulator bf16 {rounding}, a Linear of {size}"
            yield Case(name, "the plain Linear", partial(measure, width, rounding))
