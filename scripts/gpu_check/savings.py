"""Each saving's time, memory and gradients, beside the plain step and torch's checkpoint."""

import gc
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.utils.checkpoint
from torch import nn

import tightfit
from gpu_check import models
from gpu_check.journal import Journal
from gpu_check.memory import Peaks, peaks_of
from tightfit.lab.comparison import Agreement, Comparison
from tightfit.lab.models.gpt import GPT
from tightfit.lab.reversal import reverse_blocks
from tightfit.lab.timing import seconds
from tightfit.lab.workload import Context, Workload
from tightfit.storage.meter import format_bytes

Build = Callable[[torch.device], tuple[str, Workload]]
_SECONDS_OF_PLAIN_STEPS = 0.5  # for each row, so that a slow card times fewer pairs
_MOST_PAIRS = 15
_BUDGET_SLACK = 1.02  # CUDA's allocator may hand out a larger block than it did during planning


class _Table:
    """The rows of one model."""

    def __init__(self, build: Callable[[], tuple[str, Workload]], journal: Journal):
        self._name, work = build()
        self.work, self._build, self._journal = work, build, journal
        work.step()  # the first is slow, and allocates the gradients
        self._seconds = min(seconds(work.step, work.device) for _ in range(2))
        pairs = min(max(int(_SECONDS_OF_PLAIN_STEPS / self._seconds), 2), _MOST_PAIRS)
        self._comparison = Comparison(work, 1 if work.device.type == "cpu" else pairs)
        self.plain = peaks_of(work.step, work.device)
        noise = self._comparison.noise
        self._write("plain", 1, self.plain, f"vary by {noise:.0e}" if noise else "repeat exactly")

    def add(self, label: str, context: Context) -> None:
        with self._journal.case(f"{self._name}: {label}"):
            self._measure(label, partial(self.work.step, context))

    def add_applied(
        self, label: str, apply: Callable[[nn.Module], object], rounds: bool = False
    ) -> None:
        """It is applied to a second model with the same weights, so the plain one stays plain."""
        with self._journal.case(f"{self._name}: {label}"):
            _, twin = self._build()
            twin.model.load_state_dict(self.work.model.state_dict(keep_vars=True), assign=True)
            apply(twin.model)
            self._measure(label, twin.step, rounds)

    def add_plan(self, label: str, budget: Callable[[], int]) -> None:
        with self._journal.case(f"{self._name}: {label}"):
            limit, start = budget(), time.perf_counter()
            try:
                plan = tightfit.plan(self.work.loss, limit)
            except tightfit.BudgetError as error:  # a kernel's scratch alone can be that large
                label, start = f"{label} refused; the least", time.perf_counter()
                plan = tightfit.plan(self.work.loss, error.minimum)
            took = time.perf_counter() - start
            label = f"{label}: {format_bytes(plan.budget_bytes)}, planned in {took:.0f} s"
            peaks = self._measure(label, partial(self.work.step, lambda: plan))
            if peaks.measured > _BUDGET_SLACK * plan.budget_bytes:
                self._journal.error(f"{self._name}: {label}: the step is over its budget")

    def _measure(self, label: str, step: Callable[[], None], rounds: bool = False) -> Peaks:
        work = self.work
        if rounds:
            is_finite = bool(work.gradients(step).isfinite().all())
            agreement = Agreement(is_finite, "finite" if is_finite else "not finite")
        else:
            agreement = self._comparison.agreement(step)
        peaks = peaks_of(step, work.device)
        self._write(label, self._comparison.time_ratio(step), peaks, agreement.text)
        if not agreement.holds:
            self._journal.error(f"{self._name}: {label}: wrong gradients ({agreement.text})")
        return peaks

    def _write(self, label: str, ratio: float, peaks: Peaks, gradients: str) -> None:
        share = peaks.allocated / self.plain.allocated
        self._journal.row(
            {
                "Model": self._name,
                "Step": label,
                "Time": f"{1000 * ratio * self._seconds:.1f} ms, {ratio:.2f}x",
                "Allocated": f"{format_bytes(peaks.allocated)}, {share:.0%}",
                "`measure`": format_bytes(peaks.measured),
                "Reserved": "n/a" if peaks.reserved is None else format_bytes(peaks.reserved),
                "Gradients": gradients,
            }
        )


def _for_each(
    builds: list[Build], add_rows: Callable[[_Table], None], device: str, journal: Journal
) -> None:
    torch.backends.cudnn.deterministic = True  # as in the lab

    def seeded(build: Build) -> tuple[str, Workload]:
        torch.manual_seed(0)
        return build(torch.device(device))

    for build in builds:
        with journal.case(f"the plain step of {build.__name__}"):
            table = _Table(partial(seeded, build), journal)
            torchs = partial(table.work.checkpointed, torch.utils.checkpoint.checkpoint)
            table.add("torch's checkpoint", torchs)
            add_rows(table)
        table = torchs = None  # or the next model's reserved bytes would include this one's
        gc.collect()


def checkpoints(device: str, journal: Journal) -> None:
    def add_rows(table: _Table) -> None:
        ours = partial(table.work.checkpointed, tightfit.checkpoint)
        on_host = tightfit.CheckpointOptions(offload="host")
        table.add("tightfit's checkpoint", ours)
        table.add('the same, offload="host"', partial(ours, checkpoint_options=on_host))

    _for_each([models.resnet, models.gpt], add_rows, device, journal)


def plans(device: str, journal: Journal) -> None:
    def add_rows(table: _Table) -> None:
        table.add_plan("plan, 50%", lambda: table.plain.measured // 2)
        if isinstance(table.work.model, GPT):  # for one model only, since it plans twice
            table.add_plan("plan, least budget", table.work.least_budget)

    _for_each([models.resnet, models.gpt], add_rows, device, journal)


def reversible(device: str, journal: Journal) -> None:
    def add_rows(table: _Table) -> None:
        table.add_applied("reversible", reverse_blocks)

    _for_each([models.revnet, models.reversible_gpt], add_rows, device, journal)


def emulate(device: str, journal: Journal) -> None:
    def add_rows(table: _Table) -> None:
        recipe = "fp8" if isinstance(table.work.model, GPT) else "bf8"
        table.add_applied(
            f"emulate {recipe}", partial(tightfit.emulate, recipe=recipe), rounds=True
        )

    _for_each([models.resnet, models.gpt], add_rows, device, journal)
