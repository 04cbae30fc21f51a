"""What a snapshot holds: the plain model's weights, and all else that a run needs to go on.

docs/lab.md describes each key. `runs/upgrade.py` gives an older snapshot the keys that it lacks.
"""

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
from tightfit.lab.state.rank_state import RankState, capture, capture_model, restore
from tightfit.lab.train.evaluator import Evaluator
from tightfit.lab.train.trainer import Trainer

_MOST_NAMES = 3  # in a message


def take_snapshot(trainer: Trainer, validation: RankState | None, best: Row) -> Snapshot:
    """Every rank must call it. Only the first rank's result is complete.

    `validation` is `Validator.latest`, and `best` the best score so far.
    """
    state, gathered = capture(trainer)
    state["validation"] = validation
    if problem := lost_state(state["unstored"]):
        say_once(f"warning: resuming this run will be refused, because {problem}")
    plan = None if trainer.plan is None else trainer.plan.state_dict()
    return _with_weights(trainer, state) | {"plan": plan, "best": best, "gathered": gathered}


def take_weights(trainer: Trainer, validation: RankState) -> Snapshot:
    """A snapshot that can be evaluated, but not resumed."""
    return _with_weights(trainer, capture_model(trainer) | {"validation": validation})


def _with_weights(trainer: Trainer, state: RankState) -> Snapshot:
    weights = trainer.engine.state_dict()  # all ranks take part in gathering them
    stored_weights, left_out = None, {}
    if trainer.ranks.is_first:
        left_out = trainer.base_weights.left_out_of(weights)
        stored_weights = {name: x for name, x in weights.items() if name not in left_out}
    batches = trainer.batches
    return {
        "model": _on_cpu(stored_weights),
        "base_weights": left_out,
        "model_arguments": batches.model_arguments,
        "labels": batches.labels,
        "normalization": _on_cpu(batches.normalization),
        "outline": trainer.outline,
        "recipes_version": trainer.versions.recipes,
        "rules_version": trainer.versions.rules,
        "data_checksum": batches.checksum,
        "inputs": trainer.inputs._asdict(),
        "conditions": _conditions(trainer),
        "balance": trainer.engine.balance,
        "ranks": trainer.ranks.gather_on_first(_on_cpu(state)),
    }


def _on_cpu(state: Any) -> Any:
    return map_leaves(state, lambda leaf: leaf.detach().cpu() if isinstance(leaf, Tensor) else leaf)


def load_snapshot(trainer: Trainer, snapshot: Snapshot) -> int:
    """Returns its step, and empties it to free its copy of the weights."""
    _check_can_go_on(trainer, snapshot)
    trainer.engine.load_state_dict(snapshot["model"])
    # Replicas share one state of the optimiser, which only the first rank has stored.
    state = snapshot["ranks"][0] | snapshot["ranks"][trainer.ranks.index]
    restore(trainer, state, snapshot["gathered"])
    if not any(rank["unstored"] for rank in snapshot["ranks"]):
        problem = lost_state(trainer.changes.changed_aliases(state))
        trainer.allowed.raise_if(problem, unless="unstored_state")
    warn_of_other_conditions(trainer, snapshot)
    step: int = snapshot["step"]
    snapshot.clear()
    return step


def _check_can_go_on(trainer: Trainer, snapshot: Snapshot) -> None:
    """Refuses a snapshot that the trainer cannot carry on exactly."""
    if (count := len(snapshot["ranks"])) != trainer.ranks.count:
        raise UsageError(
            f"this run had {count} processes and now has {trainer.ranks.count}; "
            f"resume it with torchrun --nproc-per-node {count}"
        )
    if trainer.batches.labels != snapshot["labels"]:
        raise UsageError(
            "the data has changed since the snapshot, and has other classes; put it back"
        )
    inputs, allowed = Inputs(**snapshot["inputs"]), trainer.allowed
    inputs.check_data(trainer.inputs, "the snapshot; put it back, or name its new place", allowed)
    before, now = snapshot["outline"], trainer.outline
    for name in before | now:
        if before.get(name) != now.get(name):
            raise UsageError(
                f"the model has changed since the snapshot: {name} was "
                f"{before.get(name, 'absent')}, and is now {now.get(name, 'absent')}"
            )
    inputs.check_code(trainer.inputs, "the snapshot; put it back, or start a new run", allowed)
    unstored = (name for rank in snapshot["ranks"] for name in rank["unstored"])
    allowed.raise_if(lost_state(unstored), unless="unstored_state")
    if added := sorted(snapshot["model"].keys() ^ trainer.model.state_dict().keys()):
        raise UsageError(f"the run added or removed {added[0]} in a step, so it cannot go on")


def lost_state(names: Iterable[str]) -> str | None:
    """Describes the problem, if the run changed anything that its snapshot does not hold."""
    if not (lost := sorted(set(names))):
        return None
    listed = ", ".join(lost[:_MOST_NAMES])
    if len(lost) > _MOST_NAMES:
        listed += " and more"
    return (
        f"a snapshot cannot hold {listed}, which the run has changed or added; make objects and "
        "hooks in __init__, and give an owner of other state a state_dict and a load_state_dict "
        "of plain data"
    )


def _conditions(evaluator: Evaluator) -> dict[str, Any]:
    """What the last bits of a result depend on, besides the config."""
    device = evaluator.device
    return {
        "torch": str(torch.__version__),
        "device": device_name(device),
        "threads": torch.get_num_threads() if device.type == "cpu" else None,
    }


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
