"""One update in each kind of setting, beside torch's fused optimiser and others' 8-bit AdamW."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

import tightfit
from tightfit.lab.timing import time_ratio
from tightfit.optim.needs import resident_state
from tightfit.storage.timeline import bytes_on

MakeOptimizer = Callable[[Iterable[Tensor]], Optimizer]
_COUNT, _SIDE = 16, 1024

SETTINGS: list[tuple[dict[str, object], torch.dtype]] = [  # with a momentum it is SGD
    ({}, torch.float32),
    ({"amsgrad": True}, torch.float32),
    ({"state_format": "8bit"}, torch.float32),
    ({"state_format": "8bit", "amsgrad": True}, torch.float32),
    ({"state_format": "bf16"}, torch.float32),
    ({"state_format": "e5m6_g32"}, torch.float32),
    ({"state_format": "fp16_scaled"}, torch.float32),
    ({"state_format": "int8", "amsgrad": True}, torch.float32),
    ({}, torch.bfloat16),
    ({"update": "stochastic", "state_format": "8bit"}, torch.bfloat16),
    ({"update": "kahan", "state_format": "bf16"}, torch.bfloat16),
    ({"update": "stochastic"}, torch.float16),
    ({}, torch.float64),
    ({"weight_format": "bf16", "update": "kahan"}, torch.float32),
    ({"weight_format": "mxfp4", "update": "stochastic"}, torch.float32),
    ({"weight_format": "int8", "update": "stochastic"}, torch.float32),
    ({"weight_format": "nvfp4", "update": "stochastic"}, torch.float32),
    ({"weight_format": "nvfp4", "update": "kahan"}, torch.float32),
    ({"weight_format": "posit16", "update": "stochastic"}, torch.float32),
    ({"weight_format": "posit16", "update": "kahan"}, torch.float32),
    ({"weight_format": "nf4", "update": "stochastic"}, torch.float32),
    ({"weight_format": "mxfp4", "update": "kahan"}, torch.float32),
    ({"momentum": 0.9}, torch.float32),
    ({"momentum": 0.9, "state_format": "8bit"}, torch.float32),
    ({"momentum": 0.9, "update": "kahan", "state_format": "bf16"}, torch.bfloat16),
]


def label_of(options: dict[str, object], dtype: torch.dtype) -> str:
    words = ["SGD" if "momentum" in options else "AdamW", str(dtype).removeprefix("torch.")]
    for key, value in options.items():
        if key.endswith("_format"):
            words.append(f"{key.removesuffix('_format')}={value}")
        elif key != "momentum":
            words.append(key if value is True else str(value))
    return " ".join(words)


def torchs_fused(options: dict[str, object]) -> MakeOptimizer:
    if "momentum" in options:
        return partial(torch.optim.SGD, momentum=options["momentum"], fused=True)
    return partial(torch.optim.AdamW, amsgrad=options.get("amsgrad", False), fused=True)


def stepped(
    make_optimizer: MakeOptimizer,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    count: int = _COUNT,
    side: int = _SIDE,
) -> Optimizer:
    """An optimiser of `count` square weights, which have gradients and state."""
    values, gradient = torch.randn(2, side, side, device=device).to(dtype)
    weights = [values.clone().requires_grad_() for _ in range(count)]
    for weight in weights:
        weight.grad = gradient.clone()
    optimizer = make_optimizer(weights)
    for _ in range(2):
        optimizer.step()
    return optimizer


def _peer(module: str) -> MakeOptimizer:
    return lambda weights: importlib.import_module(module).AdamW8bit(weights)


def run(device: torch.device, pairs: int) -> None:
    def print_row(label: str, optimizer: Optimizer, baseline: Optimizer) -> None:
        weights = optimizer.param_groups[0]["params"]
        ratio = time_ratio(optimizer.step, baseline.step, pairs, device)
        scratch = tightfit.measure(optimizer.step, device).peak_bytes
        state = bytes_on(device, resident_state(optimizer)) / (_COUNT * _SIDE**2)
        print(
            f"  {label:44}time {ratio:5.2f}x  "
            f"scratch {scratch / sum(weight.nbytes for weight in weights):6.1%} of the weights  "
            f"state {state:.2f} bytes each",
            flush=True,
        )

    print("\nan update of 16M weights, beside torch's fused one in the same dtype")
    for options, dtype in SETTINGS:
        kind = tightfit.SGD if "momentum" in options else tightfit.AdamW
        ours = stepped(partial(kind, **options), device, dtype)
        print_row(label_of(options, dtype), ours, stepped(torchs_fused(options), device, dtype))
    fused = stepped(torchs_fused({}), device)
    for label, make_optimizer in {
        "torch's default AdamW": torch.optim.AdamW,
        "torchao's AdamW8bit": _peer("torchao.optim"),
        "bitsandbytes' AdamW8bit": _peer("bitsandbytes.optim"),
    }.items():
        try:
            print_row(label, stepped(make_optimizer, device), fused)
        except (ImportError, RuntimeError) as error:
            print(f"  {label:44}not run: {str(error).splitlines()[0]}")
