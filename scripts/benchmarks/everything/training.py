"""Rows for what the library does to a training step."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

import tightfit
from benchmarks.everything.cases import Case, ratio, ratio_of_one_call
from benchmarks.reversible import couplings, stack_step, with_tightfit
from benchmarks.total import Training
from benchmarks.workloads import Builder, on_tokens, tiny_llama
from tightfit.lab.models.streams import TwoStreams
from tightfit.lab.workload import Workload
from tightfit.pipeline import Pipeline

_PLAIN_STEP = "the plain step"
_ROWS = {"16 rows": 16, "4,096 rows": 4096}  # of a stack's input


def small_llama(device: torch.device) -> Workload:
    """Large enough for its kernels to count, and for its logits to be tiled."""
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 4}
    sizes |= {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 8000}
    return on_tokens("llama", sizes, (2, 256), device)


def cases(device: torch.device, folder: Path) -> Iterator[Case]:
    for build in (tiny_llama, small_llama):
        yield from _of_a_model(build, device, folder)
    for size in _ROWS:
        yield from _of_a_stack(size, device)


def _of_a_model(build: Builder, device: torch.device, folder: Path) -> Iterator[Case]:
    @functools.cache
    def plain() -> Workload:
        work = build(device)
        work.step()
        return work

    @functools.cache
    def planned() -> tuple[tightfit.Plan, float]:
        plans, work = [], plain()
        cost = ratio_of_one_call(
            lambda: plans.append(tightfit.plan(work.loss, "50%")), work.step, device
        )
        return plans[0], cost

    def checkpointing() -> float:
        ours, torchs = (
            partial(plain().step, partial(plain().checkpointed, checkpoint))
            for checkpoint in (tightfit.checkpoint, torch.utils.checkpoint.checkpoint)
        )
        return ratio(ours, torchs, device)

    def a_plan() -> float:
        plan = planned()[0]
        return ratio(partial(plain().step, lambda: plan), plain().step, device)

    def emulating(recipe: str) -> float:
        work = build(device)
        tightfit.emulate(work.model, recipe)
        return ratio(work.step, plain().step, device)

    def diagnosing() -> float:
        work = build(device)
        tightfit.emulate(work.model, "bf8")
        diagnosed = partial(work.step, partial(tightfit.diagnose, work.model))
        return ratio(diagnosed, work.step, device)

    def fitting(budget: str, **options: object) -> float:
        fitted = Training(build(device))
        tightfit.fit(fitted.work.model, budget, **options)
        try:
            return ratio(fitted.iteration, Training(build(device)).iteration, device)
        finally:
            tightfit.undo(fitted.work.model)

    def measuring() -> float:
        return ratio_of_one_call(plain().peak_bytes, plain().step, device)

    def verifying() -> float:
        with plain().checkpointed(tightfit.checkpoint):
            return ratio_of_one_call(
                partial(tightfit.verify, plain().model, plain().loss), plain().step, device
            )

    place, iteration = folder if device.type == "cpu" else "host", "the plain iteration"
    rows: list[tuple[str, str, Callable[[], float]]] = [
        ("a checkpoint on every block", "torch's checkpoint", checkpointing),
        ("a plan at 50%", _PLAIN_STEP, a_plan),
        ("planning", _PLAIN_STEP, lambda: planned()[1]),
        ("fit, with room to spare", iteration, partial(fitting, "8GiB")),
        ("fit, the least", iteration, partial(fitting, "min")),
        ("fit, the least, reordered", iteration, partial(fitting, "min", reorder=True)),
        ("fit, the least, offloaded", iteration, partial(fitting, "min", offload=place)),
        ("diagnose", "the emulated step", diagnosing),
        ("measure", _PLAIN_STEP, measuring),
        ("verify", "the checkpointed step", verifying),
    ]
    for recipe in ("bf8", "fp8", "mxfp8", "nvfp4"):
        rows.append((f"emulate {recipe}", _PLAIN_STEP, partial(emulating, recipe)))
    for name, baseline, measure in rows:
        yield Case(f"{name}, {build.__name__}", baseline, measure)


def _of_a_stack(size: str, device: torch.device) -> Iterator[Case]:
    depth, width = 16, 64

    def x() -> Tensor:
        return torch.randn(_ROWS[size], width, device=device, requires_grad=True)

    def reversing() -> float:
        ours, stored = (
            partial(stack_step, run, couplings(depth, True, device), x())
            for run in (with_tightfit, TwoStreams.forward)
        )
        return ratio(ours, stored, device)

    def running(prepare: Callable[[nn.Sequential], Callable[[Tensor], Tensor]]) -> float:
        blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        stack, input = nn.Sequential(*blocks).to(device), x()
        run = prepare(stack)
        return ratio(
            lambda: run(input).sum().backward(), lambda: stack(input).sum().backward(), device
        )

    ways: dict[str, Callable[[nn.Sequential], Callable[[Tensor], Tensor]]] = {
        "checkpoint_sequential": lambda stack: partial(tightfit.checkpoint_sequential, stack, 4),
        "checkpoint_binomial": lambda stack: partial(tightfit.checkpoint_binomial, stack, 4),
        "Pipeline of 4 micro-batches": lambda stack: Pipeline(stack, [8, 8], [device] * 2, 4),
    }
    yield Case(f"ReversibleSequential, {size}", "stored activations", reversing)
    for name, prepare in ways.items():
        yield Case(f"{name}, {size}", _PLAIN_STEP, partial(running, prepare))
