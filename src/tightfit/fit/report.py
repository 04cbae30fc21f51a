"""What `print(fit)` says: what was done about each part of the memory, with some remarks."""

from __future__ import annotations

from typing import NamedTuple

from tightfit.fit.figures import Fates, RunFigures
from tightfit.fit.heads import Heads
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.options import Options
from tightfit.fit.refusal import OWN_LOSS_SETS_THE_LEAST
from tightfit.storage.meter import format_bytes
from tightfit.storage.places import HOST
from tightfit.storage.timeline import Role


class _Row(NamedTuple):
    name: str
    plain: int
    with_fit: int
    comment: str

    def __str__(self) -> str:
        plain, with_fit = format_bytes(self.plain), format_bytes(self.with_fit)
        return f"{self.name:20}{plain:>11}{with_fit:>12}  {self.comment}"


def memory_table(
    figures: RunFigures, options: Options, optimizers: Optimizers, heads: Heads
) -> list[str]:
    place = "host memory" if options.offload == HOST else options.offload

    def pageable(name: str, total: int, role: Role, if_kept: str) -> _Row:
        paged = min(figures.paged[role], total)
        comment = f"{format_bytes(paged)} paged to {place}" if paged else if_kept
        return _Row(name, total, total - paged, comment)

    share = figures.real_peak / max(figures.plain_peak, 1)
    rows = [
        pageable("weights and buffers", figures.weights, Role.WEIGHT, "kept"),
        pageable("gradients", figures.gradients, Role.GRADIENT, "kept, while they exist"),
        pageable("optimiser state", figures.state, Role.STATE, _about_the_state(optimizers)),
        _saved_tensors(figures, heads),
        _Row("peak", figures.plain_peak, figures.real_peak, f"{share:.0%}"),
    ]
    lines = [f"{'':20}{'plain':>11}{'with fit':>12}", *map(str, rows)]
    if figures.traffic.read or figures.traffic.written:
        read, written = format_bytes(figures.traffic.read), format_bytes(figures.traffic.written)
        lines.append(f"The latest iteration read {read} and wrote {written}.")
    return lines


def _saved_tensors(figures: RunFigures, heads: Heads) -> _Row:
    fates = Fates.total(figures.fates.values())
    done = []
    if figures.regions:
        done.append(f"{figures.regions} blocks checkpointed")
    if fates.recomputed:
        done.append(f"{format_bytes(fates.recomputed)} recomputed")
    if fates.parked:
        done.append(f"{format_bytes(fates.parked)} parked")
    if heads.were_tiled:
        done.append("logits in tiles")
    return _Row("saved tensors", sum(fates), fates.kept, ", ".join(done) or "kept")


def _about_the_state(optimizers: Optimizers) -> str:
    if not optimizers.needs.state:
        return "there is none"
    if not optimizers.needs.is_predicted:
        return "kept, and counted as it appears"
    return "kept, and updated in pieces if need be" if optimizers.update_in_pieces else "kept"


def remarks(
    figures: RunFigures, options: Options, heads: Heads, budget: int, compiled_blocks: int
) -> list[str]:
    found = []
    if compiled_blocks:
        found.append(f"The model is compiled block by block, in {compiled_blocks} blocks.")
    if figures.has_own_checkpoints and figures.plain_peak > budget:
        found.append("The model's own checkpointing is on, and the budget needs more than that.")
    elif figures.has_own_checkpoints:
        found.append(
            "The model's own checkpointing is on. With it off, fit would recompute only what the "
            "budget needs, which is faster."
        )
    if figures.own_loss_sets_the_least:
        found.append(OWN_LOSS_SETS_THE_LEAST)
    if options.reorder and not heads.were_tiled:
        found.append(f"reorder=True has had no effect: {heads.why_not_tiled()}.")
    return found
