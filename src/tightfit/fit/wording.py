"""What `fit` says: what it did about each part of the memory, and why it refuses a budget."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from tightfit.budget.guard.guard import TENSORS_IN_A_KERNEL
from tightfit.fit.figures import Breakdown, Fates, RunFigures
from tightfit.fit.heads import Heads
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.options import Options
from tightfit.optim.needs import Needs, bytes_on
from tightfit.storage.meter import format_bytes
from tightfit.storage.paging.page import Role
from tightfit.storage.places import HOST

IN_THE_UPDATE = "in the update"
_WORTH_A_ROW = 0.05  # of the least budget
_WORTH_NAMING = 0.25  # of the weights
_MOST_MODULES = 2
_TILES_SHARE = 1 / 8  # of the logits, that their tiles take
_EIGHT_BIT_SHARE = 2.12 / 8  # of float32 state


def report(
    figures: RunFigures, options: Options, optimizers: Optimizers, heads: Heads
) -> list[str]:
    fates = Fates(*map(sum, zip(*figures.fates.values(), strict=True)))
    done = [f"{figures.regions} blocks checkpointed"] if figures.regions else []
    done += [f"{format_bytes(n)} {fate}" for fate, n in list(fates._asdict().items())[1:] if n]
    if heads.were_tiled:
        done.append("logits in tiles")
    share = figures.real_peak / max(figures.plain_peak, 1)
    place = "host memory" if options.offload == HOST else options.offload

    def row(name: str, total: int, role: Role, if_kept: str) -> tuple[str, int, int, str]:
        paged = min(figures.paged[role], total)
        text = f"{format_bytes(paged)} paged to {place}" if paged else if_kept
        return name, total, total - paged, text

    rows = [
        row("weights and buffers", figures.weights, Role.WEIGHT, "kept"),
        row("gradients", figures.gradients, Role.GRADIENT, "kept, while they exist"),
        row("optimiser state", figures.state, Role.STATE, _state(optimizers)),
        ("saved tensors", sum(fates), fates.kept, ", ".join(done) or "kept"),
        ("peak", figures.plain_peak, figures.real_peak, f"{share:.0%}"),
    ]
    lines = [f"  {'':20}{'plain':>11}{'with fit':>12}"]
    for name, plain, fitted, text in rows:
        lines.append(f"  {name:20}{format_bytes(plain):>11}{format_bytes(fitted):>12}  {text}")
    if (traffic := figures.traffic).read or traffic.written:
        read, written = format_bytes(traffic.read), format_bytes(traffic.written)
        lines.append(f"  The latest iteration read {read} and wrote {written}.")
    return lines


def remarks(
    figures: RunFigures, options: Options, heads: Heads, budget: int, compiled_blocks: int
) -> list[str]:
    found = []
    if compiled_blocks:
        found.append(f"The model is compiled block by block, in {compiled_blocks} blocks.")
    if figures.has_own_checkpoints:
        if figures.plain_peak > budget:
            found.append(
                "The model's own checkpointing is on, and the budget needs more than that."
            )
        else:
            found.append(
                "The model's own checkpointing is on. With it off, fit would recompute only what "
                "the budget needs, which is faster."
            )
    if options.reorder and not heads.were_tiled:
        found.append(f"reorder=True has had no effect: {_why_not_tiled(heads)}.")
    return [f"  {text}" for text in found]


def _why_not_tiled(heads: Heads) -> str:
    outcomes = [outcome for each in heads.outcomes.values() for outcome in each]
    if any(outcome.met_the_compiler for outcome in outcomes):
        return "the logits go to compiled code"
    if heads.shapes and not outcomes:
        return "the loss computes the logits in its own way, and so sets their peak"
    return "no wide logits reach a loss"


def _state(optimizers: Optimizers) -> str:
    if not optimizers.needs.state:
        return "there is none"
    if not optimizers.needs.is_predicted:
        return "kept, and counted as it appears"
    return "kept, and updated in pieces" if optimizers.needs.is_in_pieces else "kept"


def weights_by_part(model: nn.Module, device: torch.device) -> Counter[str]:
    """By the outermost parts that do not hold nearly all of them."""
    parts, total = _parts_of(model, type(model).__name__, device), bytes_on(device, _made(model))
    for name, size in parts.most_common(1):
        if size >= (1 - _WORTH_A_ROW) * total:
            inner = weights_by_part(model.get_submodule(name.partition(".")[2]), device)
            if max(inner.values(), default=0) >= _WORTH_NAMING * total:
                return Counter({f"{name}.{k.partition('.')[2]}": n for k, n in inner.items()})
    return parts


def _parts_of(module: nn.Module, prefix: str, device: torch.device) -> Counter[str]:
    children = module.named_children()
    return Counter({f"{prefix}.{name}": bytes_on(device, _made(each)) for name, each in children})


def _made(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]


class Refusal(NamedTuple):
    moment: Breakdown
    least: int
    budget: int
    plain: int | None  # None if the device ran out, and the step could not go on; 0 with no step
    weights: Counter[str]
    figures: RunFigures
    update: int  # the bytes that an update takes, with all that is held then
    largest_saved: int
    needs: Needs
    options: Options
    device: torch.device
    logits_can_go: bool


def refusal(facts: Refusal) -> str:
    least = f"{facts.least:,} bytes ({format_bytes(facts.least)}"
    if facts.plain is None:
        opening = (
            f"{facts.device} ran out of memory at about {format_bytes(facts.budget)}. "
            f"This step needs at least {least})"
        )
    elif not facts.plain:
        opening = (
            f"a budget of {format_bytes(facts.budget)} is too small. Without a training step, the "
            f"run needs {least})"
        )
    else:
        opening = (
            f"a budget of {format_bytes(facts.budget)} is too small. This step works in "
            f"{least}, or {-(-1000 * facts.least // facts.plain) / 10}% of the plain run's peak)"
        )
    lines = [f"{opening}.", f"No weight has changed. The run holds this {facts.moment.place}:"]
    lines += _rows(_holders(facts))
    missing = facts.figures.gradients - facts.moment.gradients
    if facts.plain and missing > 0 and not facts.figures.paged[Role.GRADIENT]:
        lines.append(f"Gradients that accumulate over steps would add {format_bytes(missing)}.")
    if options := _options(facts):
        lines += ["The least budget would be about:", *_rows(options)]
    return "\n".join(lines)


def _rows(sizes: dict[str, int]) -> list[str]:
    return [f"  {format_bytes(size):>10}  {text}" for text, size in sizes.items()]


def _holders(facts: Refusal) -> dict[str, int]:
    moment, worth = facts.moment, _WORTH_A_ROW * facts.least
    parts = facts.weights.most_common(_MOST_MODULES)
    largest = [f"{format_bytes(size)} in {name}" for name, size in parts if size >= worth]
    weights = f"weights: {', '.join(largest)}" if largest else "weights"
    if facts.figures.unpaged_weights < facts.figures.weights:
        weights = "buffers, and weights that are small, compiled or recurrent, and so not paged"
    sizes = Counter(
        {
            weights: facts.figures.unpaged_weights,
            "paged weights, gradients and state that are in use": moment.pages,
            "gradients": moment.gradients,
            "optimiser state": facts.figures.unpaged_state,
            "logits": moment.logits,
        }
    )
    for name, size in moment.in_use.most_common(_MOST_MODULES):
        if size >= worth:
            sizes[f"tensors of {name} that are in use"] = size
    rest = "the kernel's results and scratch, batches, and whatever else the loop holds"
    sizes[rest] = facts.least - sizes.total()
    return {text: size for text, size in sizes.most_common() if size > 0}


def _options(facts: Refusal) -> dict[str, int]:
    """Only those that help."""
    least, moment, needs, options = facts.least, facts.moment, facts.needs, facts.options
    state, gradients = facts.figures.unpaged_state, facts.figures.gradients
    found = {}
    weights = facts.figures.unpaged_weights
    with_the_batch = least - weights - moment.gradients - moment.pages - state
    is_on_the_host = options.offload == HOST and facts.device.type == "cpu"
    if options.offload is None or is_on_the_host:
        place = "a folder" if facts.device.type == "cpu" else f"{HOST!r} or a folder"
        in_a_step = facts.figures.largest_weight + TENSORS_IN_A_KERNEL * facts.largest_saved
        if moment.place != IN_THE_UPDATE:
            in_a_step = max(in_a_step, with_the_batch)
        found[f"offload={place}, which is exact"] = needs.state_that_stays + max(
            in_a_step, needs.scratch_with_offload
        )
    if state > gradients / 2:
        eight_bit = 'tightfit.AdamW or SGD with state_format="8bit"'
        found[eight_bit] = least - int(state * (1 - _EIGHT_BIT_SHARE))
    if facts.logits_can_go and not options.reorder:
        without_logits = least - int(moment.logits * (1 - _TILES_SHARE))
        found["reorder=True, so that the logits are never whole"] = max(
            without_logits, facts.update
        )
    if gradients > facts.figures.weights / 2:
        found["most weights frozen, as by LoRA"] = least - moment.gradients - state
    if moment.place != IN_THE_UPDATE:
        found["half the batch"] = max(least - with_the_batch // 2, facts.update)
    helpful = {text: size for text, size in found.items() if size <= (1 - _WORTH_A_ROW) * least}
    return dict(sorted(helpful.items(), key=lambda item: item[1]))


def overrun(peak: int, budget: int) -> str:
    return (
        f"the run has held {format_bytes(peak)}, over its budget of {format_bytes(budget)}. The "
        "loop allocated more at once than ever before, where fit could not make room first: "
        "outside the model, or in another thread. No weight has changed. fit allows for that "
        "from now on, so the step can be tried again."
    )


def larger_than_the_device(budget: float, capacity: int, device: torch.device) -> str:
    return (
        f"a budget of {format_bytes(budget)} is more than {device} has for this run, so fit keeps "
        f"it within {format_bytes(capacity)}."
    )
