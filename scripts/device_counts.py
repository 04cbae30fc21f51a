"""Prints the tables of docs/accelerators.md, from the simulated device."""

import importlib
import sys
from functools import partial
from pathlib import Path

import tightfit
from tightfit.lab.models.revnet import RevNet
from tightfit.lab.reversal import reverse_blocks

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))  # the device is the tests'
simulated_device, steps, plans = map(
    importlib.import_module, ("simulated_device", "steps", "plans")
)
ROWS = 32


def cases(device: str):
    """Yields a name, a forward and its plan."""
    model, forward = steps.resnet20(device, rows=ROWS)
    yield "ResNet-20, plain", forward, None
    sampling = tightfit.CheckpointOptions(check="sample")
    for name, checkpoint in {
        "torch's checkpoint on each block": steps.torchs_checkpoint,
        "tightfit's checkpoint on each block": tightfit.checkpoint,
        'the same, `check="sample"`': partial(tightfit.checkpoint, checkpoint_options=sampling),
    }.items():
        yield name, steps.resnet20(device, checkpoint, ROWS)[1], None
    plan = tightfit.plan(forward, "50%", repeatable=True)
    yield "a plan for 50%", forward, plan
    least = plan.frontier[0].peak_bytes
    yield "the least plan", forward, tightfit.plan(forward, least, repeatable=True)
    for recipe in ("bf8", "hfp8", "fp8", "mxfp8", "mxfp4", "nvfp4"):
        tightfit.emulate(model, recipe)
        yield f"`emulate`, {recipe}", forward, None
    revnet = RevNet((3, 32, 32), classes=10, units=3, channels=(32, 32, 64, 112))
    forward = steps.classifying(revnet, device, ROWS)[1]
    yield "RevNet-38, plain", forward, None
    reverse_blocks(revnet)
    yield "`ReversibleSequential`", forward, None


def print_iterations() -> None:
    print("| One iteration | Peak | Launches | Parked | Readings |\n|---|---|---|---|---|")

    def add_row(name: str, **saving) -> int:
        counts, parked, peak = steps.gpt_iteration(**saving)
        sizes = [f"{nbytes / 2**20:.1f} MiB" for nbytes in (peak, parked)]
        print(f"| {name} | {sizes[0]} | {counts.launches} | {sizes[1]} | {counts.readings} |")
        return peak

    add_row("GPT, plain")
    peak = add_row("torch's checkpoint on each block", checkpoint=steps.torchs_checkpoint)
    add_row("`fit` to that peak", budget=peak)
    for budget in ("45%", "70%", "1GiB", "min"):
        add_row(f'`fit` to `"{budget}"`', budget=budget)


def print_steps() -> None:
    print("| One step | Launches | Host waits | Step peak | On the CPU |\n|---|---|---|---|---|")
    for (name, *on_device), (_, *on_cpu) in zip(cases("sim"), cases("cpu"), strict=True):
        counts = steps.counts_of(plans.step_of(*on_device))
        peaks = [plans.peak_of(*case) for case in (on_device, on_cpu)]
        if name.endswith("plain"):
            plain = peaks
        shares = " | ".join(f"{peak / whole:.1%}" for peak, whole in zip(peaks, plain, strict=True))
        print(f"| {name} | {counts.launches} | {counts.waits.total()} | {shares} |", flush=True)


if __name__ == "__main__":
    simulated_device.install()
    print_steps()
    print()
    print_iterations()
