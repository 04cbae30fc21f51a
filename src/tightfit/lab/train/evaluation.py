"""Applies `evaluate=` and `train.max_steps=0`: scores weights, and records that as a run."""

from __future__ import annotations

import functools
import math
from pathlib import Path

from tightfit.lab.config import Settings
from tightfit.lab.metrics import ROUNDED
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.runs.checksums import Inputs
from tightfit.lab.runs.folder import Row, Snapshot
from tightfit.lab.runs.inputs import inputs_of, source_of
from tightfit.lab.runs.logbook import Logbook
from tightfit.lab.runs.origin import Config, is_same_setting, settings_in
from tightfit.lab.runs.source import read_source
from tightfit.lab.train import display
from tightfit.lab.train.diagnosing import diagnosing, is_emulated
from tightfit.lab.train.evaluator import Evaluator
from tightfit.lab.train.rank_state import restore_for_validation, restore_model
from tightfit.lab.train.snapshot import lost_state, threads_of, warn_of_other_conditions


def evaluate(settings: Settings, ranks: Ranks, book: Logbook) -> Row:
    began_in = Path(book.origin.directory)
    file = source_of(settings, began_in)
    stored = None if file is None else read_source(file)
    with threads_of(stored if settings.evaluate else None):
        evaluator = ready_to_score(settings, ranks, book.config, stored)
        inputs, step, expected = inputs_of(settings, evaluator.batches, began_in), 0, None
        if stored is not None and settings.evaluate:
            _check_inputs(evaluator, inputs, stored, book.config)
            step, expected = stored["step"], _loss_to_repeat(evaluator, stored, book.config)
        book.check_sweep(inputs, evaluator.allowed)
        weights = f"{evaluator.parameters:,} parameters, without training"
        if stored is not None:
            weights = f"the weights of step {stored['step']} in {file}"
            stored.clear()  # frees its copy of the weights
        print(f"{book.origin.name(book.config)}: {weights}, on {evaluator.device}")
        print(f"data: {evaluator.batches.description}")
        print(f"rounded: {evaluator.precision.rounded}")
        facts = {"parameters": evaluator.parameters, ROUNDED: evaluator.precision.rounded}
        with book.recording(0, [], facts, inputs, plan=None) as summary:
            row: Row = {"step": step, **evaluator.validate()}
            _check_repeated(evaluator, row["val/loss"], expected)
            if settings.diagnoses and is_emulated(evaluator.model):
                with diagnosing(evaluator.model) as found:
                    evaluator.validate()
                display.show_diagnostics(step, found.table, [row := row | found.metrics])
            book.add(row)
            summary |= evaluator.sample()
            summary["status"] = "finished" if math.isfinite(row["val/loss"]) else "diverged"
    display.show_summary(summary, book.folder.path, settings)
    return summary


def ready_to_score(
    settings: Settings, ranks: Ranks, config: Config, stored: Snapshot | None
) -> Evaluator:
    """In this job's precision. Under `evaluate=`, the model is as the run's validation found it."""
    evaluator = Evaluator(settings, ranks, stored, takes_weights=stored is not None)
    if stored is None or settings.evaluate is None:
        evaluator.apply_precision(0)
        evaluator.spread(settings.parallel)
        return evaluator
    evaluator.apply_precision(stored["step"])
    is_unchanged = functools.partial(_is_unchanged, stored["config"], config)

    state = stored["ranks"][ranks.index if len(stored["ranks"]) == ranks.count else 0]
    of_model = (name for name in state.get("unstored", ()) if name.startswith("model"))
    evaluator.allowed.check("unstored_state", lost_state(of_model))
    if not is_unchanged("model"):  # a stored attribute would undo the key that was changed
        state = state | {"attributes": {}}
    restore_model(evaluator.model, state, evaluator.device, is_unchanged("precision"))
    evaluator.spread(settings.parallel)

    if (found := state.get("validation")) is None or found["step"] != stored["step"]:
        found = state
    loss = found.get("loss") if is_unchanged("loss") else None
    random = found["random"] if stored["config"]["seed"] == settings.seed else {}
    restore_for_validation(evaluator, {"random": random, "loss": loss})
    warn_of_other_conditions(evaluator, stored)
    return evaluator


def _is_unchanged(earlier: Config, later: Config, group: str) -> bool:
    before, now = settings_in(earlier), settings_in(later)
    keys = (key for key in before | now if key.startswith(f"{group}."))
    keys = (key for key in keys if "diagnostics" not in key and key != "data.workers")
    return all(is_same_setting(key, before.get(key), now.get(key)) for key in keys)


def _loss_to_repeat(evaluator: Evaluator, stored: Snapshot, config: Config) -> float | None:
    """The run's own score, if this job repeats its validation but for its callbacks."""
    before, found = stored["config"], stored["ranks"][0].get("validation") or {}
    groups = ("data", "model", "precision", "loss", "parallel")
    repeats = (
        all(_is_unchanged(before, config, group) for group in groups)
        and before["seed"] == config["seed"]
        and before["train"]["batch_size"] == config["train"]["batch_size"]
        and found.get("step") == stored["step"]
        and not {"changed_code", "changed_data"} & {*evaluator.allowed.names}
    )
    return found.get("val/loss") if repeats and before.get("callbacks") else None


def _check_repeated(evaluator: Evaluator, loss: float, expected: float | None) -> None:
    # In few bits, another device's sums move some values to the next point of the grid.
    tolerance = 0.02 if evaluator.precision.changes_the_step else 1e-3
    if expected is not None and abs(loss - expected) > tolerance * abs(expected):
        evaluator.allowed.check(
            "unstored_state",
            f"these weights score {loss:.4g}, but the run's validation gave {expected:.4g}; its "
            "callbacks do not run here, so move their hooks into the model, and let them change "
            "no weight after a validation",
        )


def _check_inputs(evaluator: Evaluator, now: Inputs, stored: Snapshot, config: Config) -> None:
    """Under the run's own config, a score would be taken for one on the run's data and code."""
    before, batches = Inputs.in_snapshot(stored), evaluator.batches
    before.check_code(now, "the run; put it back", evaluator.allowed)
    if not _is_unchanged(stored["config"], config, "data"):
        if before.has_other_data(now) and (advice := evaluator.settings.data.how_to_score_more()):
            share = config["data"]["holdout"]
            print(f"note: only data.holdout={share} of this data is scored; {advice}")
    # The user's function may make other data from another seed.
    elif stored["config"]["seed"] == config["seed"] or not batches.is_read_as_needed:
        before.check_data(now, "the run; put it back", evaluator.allowed)
