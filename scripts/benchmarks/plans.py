"""Plans beside torch's ways to checkpoint, as ratios to the plain step."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tightfit
from benchmarks.workloads import Workload, each_workload
from tightfit.lab.timing import time_ratio

Context = Callable[[], AbstractContextManager[object]]
PLOT = Path(__file__).parents[2] / "outputs" / "frontier.png"


@contextmanager
def checkpointed(blocks: list[nn.Module], **options: object) -> Iterator[None]:
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def torchs_ways(blocks: list[nn.Module]) -> dict[str, Context]:
    aten = torch.ops.aten
    products = [aten.convolution.default, aten.addmm.default, aten.mm.default]
    selective = partial(create_selective_checkpoint_contexts, products)
    return {
        "every block": partial(checkpointed, blocks),
        "first half": partial(checkpointed, blocks[: len(blocks) // 2]),
        "selective": partial(checkpointed, blocks, context_fn=selective),
    }


class Comparison:
    def __init__(self, work: Workload, pairs: int):
        self.work, self.pairs = work, pairs
        self.plain = partial(self.step, nullcontext)
        self.expected = work.gradients(self.plain)
        self.plain_peak = tightfit.measure(self.plain).peak_bytes
        self.points: dict[str, list[tuple[float, float]]] = {}
        self.frontiers: dict[str, list[tuple[float, float]]] = {}

    def step(self, context: Context) -> None:
        with context():
            loss = self.work.loss()
        loss.backward()

    def row(self, label: str, series: str, context: Context, note: str = "") -> int:
        step = partial(self.step, context)
        error = (self.work.gradients(step) - self.expected).norm() / self.expected.norm()
        peak = tightfit.measure(step).peak_bytes
        share, ratio = peak / self.plain_peak, time_ratio(step, self.plain, self.pairs)
        self.points.setdefault(series, []).append((share, ratio))
        gradients = f"error {error:.2%}" if error else "bit-equal"
        print(f"  {label:28}peak {share:6.1%}  time {ratio:.2f}x  {gradients}{note}", flush=True)
        return peak

    def plan(self, label: str, budget: int | str, lossy: str | None = None) -> tightfit.Plan:
        start = time.perf_counter()
        plan = tightfit.plan(self.work.loss, budget, lossy)
        note = f"  planned in {time.perf_counter() - start:.0f} s"
        series, (plain_peak, plain_seconds) = f"tightfit, {lossy or 'exact'}", plan.frontier[-1]
        assert self.row(label, series, lambda: plan, note) <= plan.budget_bytes
        self.frontiers[series] = [(p / plain_peak, s / plain_seconds) for p, s in plan.frontier]
        return plan


def draw(comparisons: dict[str, Comparison]) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter
    except ModuleNotFoundError:
        print("  no plot, since matplotlib is not installed")
        return
    figure = Figure((3.4 * len(comparisons), 3.3), layout="constrained")
    panels = figure.subplots(1, len(comparisons), sharey=True, squeeze=False)[0]
    for panel, (name, comparison) in zip(panels, comparisons.items(), strict=True):
        for number, (series, points) in enumerate(comparison.points.items()):
            style = {"color": f"C{number}"}
            marker = "o" if series in comparison.frontiers else "x"
            panel.plot(*zip(*points, strict=True), marker, label=series, **style)
            if series in comparison.frontiers:
                panel.plot(*zip(*comparison.frontiers[series], strict=True), alpha=0.5, **style)
        panel.set(title=name, xlabel="step peak, of the plain step's", xlim=(0, 1), ylim=(1, 1.7))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("time, relative to the plain step")
    panels[-1].legend(title="marks measured, lines predicted", title_fontsize="small")
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=130)
    print(f"  the frontiers are in {PLOT}")


def run(device: torch.device, pairs: int) -> None:
    comparisons = {}
    for name, work in each_workload(device):
        comparisons[name] = each = Comparison(work, pairs)
        print(f"\nplans for {name}, beside the plain step (peak {each.plain_peak / 2**20:.0f} MiB)")
        frontier = each.plan("plan, 50%", "50%").frontier
        each.plan("plan, 30%, int8", "30%", "int8")
        each.plan("plan, least budget", frontier[0].peak_bytes)
        for way, context in torchs_ways(work.blocks).items():
            try:
                peak = each.row(f"torch, {way}", "torch's checkpoint", context)
            except RuntimeError as error:
                print(f"  torch, {way}: fails: {str(error).splitlines()[0]}")
            else:
                each.plan("  plan, at that peak", peak)
    draw(comparisons)
