"""What a snapshot holds: the plain model's weights, and all else that a run needs to go on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tightfit.core.nested import map_leaves
from tightfit.lab.errors import UsageError, say_once
from tightfit.lab.parallel.ranks import usable_cores
from tightfit.lab.runs.checksums import Inputs
from tightfit.lab.runs.environment import device_name
from tightfit.lab.runs.folder import Row, Snapshot
from tightfit.lab.train.evaluator import Evaluator
from tightfit.lab.train.rank_state import capture, capture_model, restore
from tightfit.lab.train.trainer import Trainer


def _on_cpu(state: Any) -> Any:
    return map_leaves(state, lambda leaf: leaf.detach().cpu() if isinstance(leaf, Tensor) else leaf)


def _conditions(trainer: Evaluator) -> dict[str, Any]:
    """What the last bits of a result depend on, besides the config."""
    device = trainer.device
    return {
        "torch": str(torch.__version__),
        "device": device_name(device),
        "threads": torch.get_num_threads() if device.type == "cpu" else None,
    }


def take_snapshot(trainer: Trainer, validation: dict[str, Any] | None, best: Row) -> Snapshot:
    """Every rank must call it. Only the first rank's result is complete."""
    state = capture(trainer)
    if problem := lost_state(state["unstored"]):
        say_once(f"warning: resuming this run will be refused, because {problem}")
    return _with_weights(trainer, state | {"validation": validation}) | {
        "plan": None if trainer.plan is None else trainer.plan.state_dict(),
        "best": best,
    }


def take_weights(trainer: Trainer, validation: dict[str, Any]) -> Snapshot:
    """A snapshot that can be evaluated, but not resumed."""
    return _with_weights(trainer, capture_model(trainer) | {"validation": validation})


def _with_weights(trainer: Trainer, rank_state: dict[str, Any]) -> Snapshot:
    weights, batches = trainer.engine.state_dict(), trainer.batches
    left_out = trainer.base_weights.left_out_of(weights) if trainer.ranks.is_first else {}
    weights = {name: weight for name, weight in weights.items() if name not in left_out}
    return {
        "model": _on_cpu(weights) if trainer.ranks.is_first else None,
        "base_weights": left_out,
        "model_arguments": batches.model_arguments,
        "labels": batches.labels,
        "normalization": _on_cpu(batches.normalization),
        "outline": trainer.outline,
        "recipes_version": trainer.precision.version,
        "rules_version": trainer.allowed.rules_version,
        "data_checksum": batches.checksum,
        "inputs": trainer.inputs._asdict(),
        "conditions": _conditions(trainer),
        "balance": trainer.engine.balance,
        "ranks": trainer.ranks.gather_on_first(_on_cpu(rank_state)),
    }


def load_snapshot(trainer: Trainer, snapshot: Snapshot) -> int:
    """Returns its step, and empties it to free its copy of the weights.

    It refuses a snapshot that the trainer cannot carry on exactly.
    """
    if (count := len(snapshot["ranks"])) != trainer.ranks.count:
        raise UsageError(
            f"this run had {count} processes and now has {trainer.ranks.count}; "
            f"resume it with torchrun --nproc-per-node {count}"
        )
    inputs, allowed = Inputs.in_snapshot(snapshot), trainer.allowed
    if trainer.batches.labels != snapshot["labels"]:
        raise UsageError(
            "the data has changed since the snapshot, and has other classes; put it back"
        )
    inputs.check_data(trainer.inputs, "the snapshot; put it back, or name its new place", allowed)
    before, now = snapshot["outline"], trainer.outline
    for name in before | now:
        if before.get(name) != now.get(name):
            raise UsageError(
                f"the model has changed since the snapshot: {name} was "
                f"{before.get(name, 'absent')}, and is now {now.get(name, 'absent')}"
            )
    inputs.check_code(trainer.inputs, "the snapshot; put it back, or start a new run", allowed)
    unstored = (name for rank in snapshot["ranks"] for name in rank.get("unstored", ()))
    allowed.check("unstored_state", lost_state(unstored))
    if added := sorted(snapshot["model"].keys() ^ trainer.model.state_dict().keys()):
        raise UsageError(f"the run added or removed {added[0]} in a step, so it cannot go on")

    trainer.engine.load_state_dict(snapshot["model"])
    restore(trainer, state := snapshot["ranks"][0] | snapshot["ranks"][trainer.ranks.index])
    if not any(rank.get("unstored") for rank in snapshot["ranks"]):
        allowed.check("unstored_state", lost_state(trainer.own_changes.wrongly_joined(state)))
    warn_of_other_conditions(trainer, snapshot)
    step: int = snapshot["step"]
    snapshot.clear()
    return step


def lost_state(names: Iterable[str]) -> str | None:
    """Describes the problem, if the run changed anything that its snapshot does not hold."""
    if not (lost := sorted(set(names))):
        return None
    return (
        f"a snapshot cannot hold {', '.join(lost[:3])}{' and more' if lost[3:] else ''}, which the "
        "run has changed or added; make objects and hooks in __init__, and give an owner of other "
        "state a state_dict and a load_state_dict of plain data"
    )


def warn_of_other_conditions(evaluator: Evaluator, snapshot: Snapshot) -> None:
    for name, value in _conditions(evaluator).items():
        if value != (earlier := snapshot["conditions"][name]):
            print(
                f"warning: the run had {name} {earlier}, and now {value}, so its last bits may "
                "differ from an unbroken run's"
            )


@contextmanager
def threads_of(snapshot: Snapshot | None) -> Iterator[None]:
    """Uses as many threads as the run had, because the order of a CPU's sums depends on that."""
    own = torch.get_num_threads()
    wanted = snapshot["conditions"]["threads"] if snapshot else None
    if wanted and wanted != own and wanted <= usable_cores():
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if torch.get_num_threads() != own:
            torch.set_num_threads(own)
