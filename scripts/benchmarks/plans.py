"""Plans beside torch's ways to checkpoint, as ratios to the plain step."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tightfit
from benchmarks.workloads import each_workload, tiny_llama
from tightfit.lab.comparison import Comparison
from tightfit.lab.timing import seconds
from tightfit.lab.workload import Context, Workload

PLOT = Path(__file__).parents[2] / "outputs" / "frontier.png"


def torchs_ways(work: Workload) -> dict[str, Context]:
    aten = torch.ops.aten
    products = [aten.convolution.default, aten.addmm.default, aten.mm.default]
    selective = partial(create_selective_checkpoint_contexts, products)
    return {
        "every block": partial(work.checkpointed, checkpoint),
        "first half": partial(work.checkpointed, checkpoint, len(work.blocks) // 2),
        "selective": partial(work.checkpointed, checkpoint, context_fn=selective),
    }


class PlanTable:
    def __init__(self, work: Workload, pairs: int):
        self.work, self.comparison = work, Comparison(work, pairs)
        self.plain_peak = self.comparison.baseline_peak
        self.points: dict[str, list[tuple[float, float]]] = {}
        self.frontiers: dict[str, list[tuple[float, float]]] = {}

    def row(self, label: str, series: str, step: Callable[[], None], note: str = "") -> int:
        gradients, cost = self.comparison.agreement(step).text, self.comparison.cost(step)
        self.points.setdefault(series, []).append((cost.peak_share, cost.time_ratio))
        print(f"  {label:36}{cost}  {gradients}{note}", flush=True)
        return cost.peak_bytes

    def plan(
        self, label: str, budget: int | str, lossy: str | None = None, reorder: bool = False
    ) -> None:
        start = time.perf_counter()
        plan = tightfit.plan(self.work.loss, budget, lossy, reorder=reorder)
        note = f"  planned in {time.perf_counter() - start:.0f} s"
        series, (plain_peak, plain_seconds) = f"tightfit, {lossy or 'exact'}", plan.frontier[-1]
        step = partial(self.work.step, lambda: plan)
        assert self.row(label, series, step, note) <= plan.budget_bytes
        self.frontiers[series] = [(p / plain_peak, s / plain_seconds) for p, s in plan.frontier]


def draw(comparisons: dict[str, PlanTable]) -> None:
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


def hosts_time(device: torch.device, pairs: int) -> None:
    """On kernels that cost nothing, as a fast card's may."""
    threads, work = torch.get_num_threads(), tiny_llama(device)
    torch.set_num_threads(1)
    print("\nplans for tiny_llama, on one thread")
    PlanTable(work, 3 * pairs).plan("plan, 50%", "50%")
    planning = seconds(lambda: tightfit.plan(work.loss, "50%"), device)
    step = statistics.median(seconds(work.step, device) for _ in range(pairs))
    print(f"  planning takes {planning / step:.0f} plain steps")
    torch.set_num_threads(threads)


def run(device: torch.device, pairs: int) -> None:
    comparisons = {}
    for name, work in each_workload(device):
        comparisons[name] = each = PlanTable(work, pairs)
        print(f"\nplans for {name}, beside the plain step (peak {each.plain_peak / 2**20:.0f} MiB)")
        each.plan("plan, 50%", "50%")
        each.plan("plan, 30%, int8", "30%", "int8")
        each.plan("plan, least budget", "min")
        for way, context in torchs_ways(work).items():
            try:
                peak = each.row(f"torch, {way}", "torch's checkpoint", partial(work.step, context))
            except RuntimeError as error:
                print(f"  torch, {way}: fails: {str(error).splitlines()[0]}")
            else:
                each.plan("  plan, at that peak", peak)
    draw(comparisons)
    hosts_time(device, pairs)
