"""What `fit` says: what it did about each part of the memory, and why it refuses a budget."""

from __future__ import annotations

import operator

from tightfit.budget.plans import summary_of
from tightfit.budget.report import Shares
from tightfit.fit.planning import Entry, Options
from tightfit.fit.totals import Fixed, Totals
from tightfit.storage.meter import format_bytes
from tightfit.storage.offload import HOST

_LABELS = (
    "weights and buffers",
    "gradients",
    "optimiser state",
    "batch and margin",
    "step peak",
    "optimiser scratch",
)
_WORTH_ADVICE = 0.05  # of the total
_EIGHT_BIT = 'tightfit.AdamW or SGD with state_format="8bit"'


def table(entry: Entry, fixed: Fixed, options: Options) -> list[str]:
    before, after = entry.plain, entry.fitted
    done = (
        "kept",
        "kept, and again in DDP's buckets" if fixed.buckets else "kept",
        _state(entry, fixed, options),
        "kept",
        _step(entry),
        "updates in pieces" if fixed.needs.is_in_pieces else "as it was",
    )
    rows = [("", "plain", "with fit", "")]
    rows += zip(_LABELS, map(format_bytes, before), map(format_bytes, after), done, strict=True)
    share = f"{after.total / before.total:.0%}; of the last two parts, the higher counts"
    rows.append(("total", format_bytes(before.total), format_bytes(after.total), share))
    return [f"  {name:20}{old:>11}{new:>12}  {text}".rstrip() for name, old, new, text in rows]


def _state(entry: Entry, fixed: Fixed, options: Options) -> str:
    if entry.is_away:
        return f"waits in {'host memory' if options.offload == HOST else options.offload}"
    if not fixed.needs.is_predicted:
        return "kept; counted as it appears, and its scratch is not counted"
    if not fixed.needs.state:
        return "there is none"
    is_movable = fixed.needs.state_that_stays < fixed.needs.state
    return "kept, since that is faster than offload" if is_movable else "kept"


def _step(entry: Entry) -> str:
    if entry.is_plain:
        return "as it was"
    _, shares, tiles_logits, _ = summary_of(entry.plan)
    done = [f"{len(entry.checkpoints)} compiled blocks checkpointed"] * bool(entry.checkpoints)
    done += [
        f"{format_bytes(n)} {name}"
        for name, n in zip(Shares._fields[1:], shares[1:], strict=True)
        if n
    ]
    done += ["logits in tiles"] * tiles_logits
    return ", ".join(done) or "kept"


def refusal(entry: Entry, fixed: Fixed, options: Options) -> str:
    least, plain = entry.fitted, entry.plain.total
    counted = least._replace(**{min(Totals._fields[-2:], key=lambda n: getattr(least, n)): 0})
    parts = sorted(zip(_LABELS, counted, strict=True), key=operator.itemgetter(1), reverse=True)
    words = [
        f"no plan fits a total budget of {format_bytes(entry.budget_bytes)}. The least that works "
        f"is {least.total:,} bytes ({format_bytes(least.total)}, or "
        f"{-(-1000 * least.total // plain) / 10}% of the plain run's {format_bytes(plain)}): "
        + ", ".join(f"{name} {format_bytes(size)}" for name, size in parts if size)
        + f". To lower the total, try {'; or '.join(_remedies(entry, fixed, options))}."
    ]
    if counted.step_peak:
        words.append(summary_of(entry.plan).floor.replace("The floor", "The step's floor", 1))
    return " ".join(words)


def _remedies(entry: Entry, fixed: Fixed, options: Options) -> list[str]:
    """The most promising come first."""
    least, habits, needs = entry.fitted, entry.habits, fixed.needs
    found = {"freezing weights, as LoRA does": (least.gradients + least.optimizer_state) // 2}
    if needs.can_wait and not entry.is_away:
        place = "a folder" if fixed.device.type == "cpu" else f"{HOST!r} or a folder"
        found[f"offload={place}, which is exact"] = least.optimizer_state
    if least.optimizer_state > least.gradients * 0.8:
        found[_EIGHT_BIT] = least.optimizer_state * 3 // 4
    if summary_of(entry.plan).tiles_logits and not options.reorder:
        found["reorder=True, so that the logits are never whole"] = least.step_peak * 3 // 4
    if fixed.buckets:
        found["gradient_as_bucket_view=True for DDP, without no_sync"] = least.gradients // 2
    if habits.holds:
        text = "dropping the model's output before the backward, if the loop keeps it"
        found[text] = habits.calls * entry.outputs.in_memory
    found["a smaller batch, with gradient accumulation"] = least.step_peak // 2
    first, *others = sorted(found, key=found.__getitem__, reverse=True)
    return [first, *(text for text in others if found[text] >= _WORTH_ADVICE * least.total)]
