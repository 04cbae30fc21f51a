"""Reversible stacks: memory, gradient error and time, beside revlib where it is installed."""

import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.utils.checkpoint
from torch import nn

import tightfit
from tightfit.lab.comparison import Comparison
from tightfit.lab.models.revnet import RevNet
from tightfit.lab.models.streams import TwoStreams
from tightfit.lab.reversal import reverse_blocks
from tightfit.lab.workload import with_random_labels
from tightfit.recompute.blocks import run_blocks_with

torchs_checkpoint = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def with_tightfit(blocks: Iterable[nn.Module], input: tuple) -> tuple:
    return tightfit.ReversibleSequential(*blocks)(*input)


def with_revlib(blocks: Iterable[nn.Module], input: tuple) -> tuple:
    """It reverses each run of couplings, and torch checkpoints the blocks between."""
    import revlib

    for are_couplings, group in itertools.groupby(blocks, lambda b: type(b) is tightfit.Coupling):
        if are_couplings:
            branches = [branch for block in group for branch in (block.f, block.g)]
            input = revlib.ReversibleSequential(*branches)(torch.cat(input, 1)).chunk(2, 1)
        else:
            for block in group:
                input = torchs_checkpoint(block, *input)
    return input


def couplings(depth: int, exact: bool, device: torch.device) -> TwoStreams:
    def branch() -> nn.Module:
        return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))

    torch.manual_seed(0)
    blocks = (tightfit.Coupling(branch(), branch(), exact) for _ in range(depth))
    return TwoStreams(*blocks).to(device)


def stack_step(run: Callable, blocks: TwoStreams, x: torch.Tensor, bf16: bool = False) -> None:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
        y1, y2 = run(blocks, (x, x))
    (y1 * y2).mean().backward()


def peak_of(step: Callable[[], None]) -> int:
    step()  # allocates the gradients
    return tightfit.measure(step).peak_bytes


def by_depth(libraries: dict[str, Callable], device: torch.device) -> None:
    print("\nstep peak of equal couplings on tensors of 1 MiB, at depth 8 and 64")
    x = torch.randn(4096, 64, device=device, requires_grad=True)
    for name, run in {"stored": TwoStreams.forward, **libraries}.items():
        shallow, deep = (
            peak_of(partial(stack_step, run, couplings(depth, True, device), x)) / 2**20
            for depth in (8, 64)
        )
        print(f"  {name:36}{shallow:6.1f} MiB {deep:6.1f} MiB  {deep / shallow:.3f}x", flush=True)


def gradient_errors(libraries: dict[str, Callable], device: torch.device) -> None:
    print("\nrelative error of the gradients at depth 256, against stored activations")
    x = torch.randn(64, 64, device=device, requires_grad=True)

    def gradients(run: Callable, exact: bool, bf16: bool) -> torch.Tensor:
        stack_step(run, blocks := couplings(256, exact, device), x, bf16)
        return torch.cat([weight.grad.flatten() for weight in blocks.parameters()])

    rows = [("tightfit", with_tightfit, True)]
    rows += [(f"{name}, float couplings", run, False) for name, run in libraries.items()]
    for name, run, exact in rows:
        errors = []
        for bf16 in (False, True):
            true = gradients(TwoStreams.forward, exact, bf16)
            errors.append((gradients(run, exact, bf16) - true).norm() / true.norm())
        print(f"  {name:36}fp32 {errors[0]:.1e}  bf16 autocast {errors[1]:.1e}", flush=True)


def revnet110(libraries: dict[str, Callable], device: torch.device, pairs: int) -> None:
    plain = RevNet((3, 32, 32), classes=10, units=9, channels=(32, 32, 64, 128)).to(device)
    images = torch.randn(100, 3, 32, 32).to(device)
    comparison = Comparison(with_random_labels(plain, images, classes=10), pairs)
    peak = comparison.baseline_peak
    print(f"\nrevnet110 at batch 100, beside ckpt=none (step peak {peak / 2**20:.0f} MiB)")
    for name, run in libraries.items():
        model = copy.deepcopy(plain)
        if run is with_tightfit:
            reverse_blocks(model)
        else:
            model.stem.forward = partial(torchs_checkpoint, model.stem.forward)
            run_blocks_with(model.blocks, run)
        reversed_ = with_random_labels(model, images, classes=10)
        print(f"  {name:36}{comparison.cost(reversed_.step)}", flush=True)


def run(device: torch.device, pairs: int) -> None:
    libraries = {"tightfit": with_tightfit}
    if importlib.util.find_spec("revlib") is not None:
        libraries["revlib"] = with_revlib
    by_depth(libraries, device)
    gradient_errors(libraries, device)
    revnet110(libraries, device, pairs)
