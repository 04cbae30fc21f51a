"""The message of a `BudgetError`: what holds the bytes, and what would help."""

from __future__ import annotations

import enum
import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from tightfit.budget.guard.guard import TENSORS_IN_A_KERNEL
from tightfit.core.denormals import THREADS_DIFFER, parts_keep_the_bits
from tightfit.fit.figures import Breakdown, RunFigures
from tightfit.fit.options import Options
from tightfit.optim.needs import Needs
from tightfit.storage.meter import format_bytes
from tightfit.storage.places import HOST
from tightfit.storage.timeline import Role, bytes_on

BETWEEN_STEPS = "between two steps"
IN_THE_UPDATE = "in the update"
OWN_LOSS_SETS_THE_LEAST = (
    "The least budget is set by a loss that computes the logits in its own autograd Function, as "
    "a trainer's chunked loss does. fit cannot make that smaller; fewer tokens in a batch can."
)
_WORTH_A_ROW = 0.05  # of the least budget
_WORTH_NAMING = 0.25  # of the weights
_MOST_MODULES = 2
_TILES_SHARE = 1 / 8  # of the logits, that their tiles take
_EIGHT_BIT_SHARE = 2.12 / 8  # of float32 state
# Of the gradients. One plain moment is as large as they are, and two in 8 bits are about half.
_LEAST_PLAIN_STATE = 3 / 4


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


class Cause(enum.Enum):
    A_STEP = enum.auto()  # it ran to its end, so its least budget is known
    OUTSIDE_A_STEP = enum.auto()  # such as a call without gradients
    OUT_OF_MEMORY = enum.auto()  # the step could not go on, so only a lower bound is known


class Refusal(NamedTuple):
    """The facts that the message is written from. Sizes are in bytes."""

    cause: Cause
    breakdown: Breakdown
    least: int
    budget: int
    plain: int
    weights: Counter[str]  # by part of the model
    figures: RunFigures
    update: int  # the bytes that an update takes, with all that is held then
    largest_saved: int
    needs: Needs
    options: Options
    device: torch.device
    reorder_would_shrink_logits: bool
    has_packed_state: bool  # by `state_format=`


def explain(facts: Refusal) -> str:
    breakdown, figures = facts.breakdown, facts.figures
    lines = [_opening(facts), f"The run holds this {breakdown.when}:"]
    lines += _rows(_holders(facts))
    if breakdown.is_in_own_loss:
        lines.append(OWN_LOSS_SETS_THE_LEAST)
    if not parts_keep_the_bits(facts.device):
        lines.append(THREADS_DIFFER)
    missing = figures.gradients - breakdown.gradients
    if facts.cause is Cause.A_STEP and missing > 0 and not figures.paged[Role.GRADIENT]:
        lines.append(f"Gradients that accumulate over steps would add {format_bytes(missing)}.")
    if ways_out := _ways_out(facts):
        lines += ["The least budget would be about:", *_rows(ways_out)]
    return "\n".join(lines)


def _opening(facts: Refusal) -> str:
    budget, least = format_bytes(facts.budget), format_bytes(facts.least)
    if facts.cause is Cause.OUT_OF_MEMORY:
        return (
            f"{facts.device} ran out of memory at about {budget}. "
            f"This step needs at least {facts.least:,} bytes ({least})."
        )
    if facts.cause is Cause.OUTSIDE_A_STEP:
        return (
            f"a budget of {budget} is too small. "
            f"Without a training step, the run needs {facts.least:,} bytes ({least})."
        )
    percent = math.ceil(1000 * facts.least / facts.plain) / 10  # up, so that this share works
    return (
        f"a budget of {budget} is too small. This step works in {facts.least:,} bytes "
        f"({least}, or {percent}% of the plain run's peak)."
    )


def _rows(sizes: dict[str, int]) -> list[str]:
    return [f"  {format_bytes(size):>10}  {text}" for text, size in sizes.items()]


def _holders(facts: Refusal) -> dict[str, int]:
    """What holds the bytes of the least budget, the largest first."""
    breakdown, figures = facts.breakdown, facts.figures
    sizes = Counter(
        {
            _label_of_the_weights(facts): figures.unpaged_weights,
            "paged weights, gradients and state that are in use": breakdown.pages,
            "gradients": breakdown.gradients,
            "optimiser state": figures.unpaged_state,
            "logits": breakdown.logits,
        }
    )
    for name, size in _largest(breakdown.in_use, facts.least):
        sizes[f"tensors of {name} that are in use"] = size
    rest = "the kernel's results and scratch, batches, and whatever else the loop holds"
    sizes[rest] = facts.least - sizes.total()
    return {text: size for text, size in sizes.most_common() if size > 0}


def _label_of_the_weights(facts: Refusal) -> str:
    if facts.figures.unpaged_weights < facts.figures.weights:
        return "buffers, and weights that are small, scripted or recurrent, and so not paged"
    parts = [f"{format_bytes(n)} in {name}" for name, n in _largest(facts.weights, facts.least)]
    return f"weights: {', '.join(parts)}" if parts else "weights"


def _largest(by_module: Counter[str], least: int) -> list[tuple[str, int]]:
    first = by_module.most_common(_MOST_MODULES)
    return [(name, size) for name, size in first if size >= _WORTH_A_ROW * least]


def _ways_out(facts: Refusal) -> dict[str, int]:
    """An estimate of the least budget after each change that would help, the lowest first."""
    least, breakdown, figures = facts.least, facts.breakdown, facts.figures
    options, state = facts.options, figures.unpaged_state
    is_in_a_step = breakdown.when != IN_THE_UPDATE
    of_the_model = figures.unpaged_weights + breakdown.gradients + breakdown.pages + state
    of_the_batch = least - of_the_model
    found = {}

    is_on_a_cpu = facts.device.type == "cpu"
    if options.offload is None or (options.offload == HOST and is_on_a_cpu):
        in_a_step = figures.largest_weight + TENSORS_IN_A_KERNEL * facts.largest_saved
        if is_in_a_step:
            in_a_step = max(in_a_step, of_the_batch)
        at_work = max(in_a_step, facts.needs.scratch_with_offload)
        place = "a folder" if is_on_a_cpu else f"{HOST!r} or a folder"
        found[f"offload={place}, which is exact"] = facts.needs.state_that_stays + at_work
    if not facts.has_packed_state and state > _LEAST_PLAIN_STATE * figures.gradients:
        saving = int(state * (1 - _EIGHT_BIT_SHARE))
        found['tightfit.AdamW or SGD with state_format="8bit"'] = least - saving
    if facts.reorder_would_shrink_logits and not options.reorder:
        tiled = least - int(breakdown.logits * (1 - _TILES_SHARE))
        found["reorder=True, so that the logits are never whole"] = max(tiled, facts.update)
    if figures.gradients > figures.weights / 2:  # or else most are frozen already
        found["most weights frozen, as by LoRA"] = least - breakdown.gradients - state
    if is_in_a_step:
        found["half the batch"] = max(least - of_the_batch // 2, facts.update)

    helpful = {text: size for text, size in found.items() if size <= (1 - _WORTH_A_ROW) * least}
    return dict(sorted(helpful.items(), key=lambda item: item[1]))


def overrun(peak: int, budget: int) -> str:
    return (
        f"the run has held {format_bytes(peak)}, over its budget of {format_bytes(budget)}. The "
        "loop allocated more at once than ever before, where fit could not make room first: "
        "outside the model, or in another thread. If that was within a step, try the step again: "
        "fit makes room for the most that it has measured. Between steps only offload= can do that."
    )


def aftermath(has_cleared_gradients: bool, last_update_overran: bool) -> str:
    """A refusal's last lines, on the state in which it leaves the run."""
    if has_cleared_gradients:
        gradients = "The model's gradients are cleared, with any that had accumulated."
    else:
        gradients = "The gradients are kept."
    lines = [f"This step has changed no weight. {gradients}"]
    if last_update_overran:
        lines.append("The update before it passed the budget, and ran to its end.")
    return "\n".join(lines)
