"""Applies `evaluate=` and `train.max_steps=0`: scores weights, and records that as a run."""

from __future__ import annotations

import math
from pathlib import Path

from tightfit.lab.config import RunSettings
from tightfit.lab.metrics import WHAT_IS_ROUNDED
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.runs.checksums import Inputs
from tightfit.lab.runs.folder import Row, Snapshot
from tightfit.lab.runs.inputs import inputs_of, source_of
from tightfit.lab.runs.logbook import Logbook
from tightfit.lab.runs.origin import Config, is_same_setting, settings_in
from tightfit.lab.runs.source import read_source
from tightfit.lab.state.rank_state import capture_for_forward, restore_for_forward, restore_model
from tightfit.lab.state.snapshot import lost_state, threads_of, warn_of_other_conditions
from tightfit.lab.train import display
from tightfit.lab.train.diagnosing import diagnosing, is_emulated
from tightfit.lab.train.evaluator import Evaluator

# How far a score may be from the run's own. In few bits, another device's sums move some values to
# the next point of the grid.
_TOLERANCE, _TOLERANCE_IN_FEW_BITS = 1e-3, 0.02


def evaluate(settings: RunSettings, ranks: Ranks, book: Logbook) -> Row:
    """The weights are those of the run that `evaluate=` or `init=` names, or else new ones."""
    began_in = Path(book.origin.directory)
    file = source_of(settings, began_in)
    stored = None if file is None else read_source(file)
    with threads_of(stored if settings.evaluate else None):
        evaluator = ready_to_score(settings, ranks, book.config, stored)
        inputs = inputs_of(settings, evaluator.batches, began_in)
        step, expected_loss = 0, None
        if stored is not None and settings.evaluate:
            _check_inputs(evaluator, inputs, stored, book.config)
            step = stored["step"]
            expected_loss = _loss_to_repeat(evaluator, stored, book.config)
        book.check_inputs_match_sweep(inputs, evaluator.allowed)

        if stored is None:
            weights = f"{evaluator.parameters:,} parameters, without training"
        else:
            weights = f"the weights of step {stored['step']} in {file}"
            stored.clear()  # frees its copy of the weights
        print(f"{book.origin.name(book.config)}: {weights}, on {evaluator.device}")
        print(f"data: {evaluator.batches.description}")
        print(f"rounded: {evaluator.precision.description}")

        facts = {
            "parameters": evaluator.parameters,
            WHAT_IS_ROUNDED: evaluator.precision.description,
        }
        with book.recording(step=0, earlier=[], facts=facts, inputs=inputs, plan=None) as summary:
            state_before = capture_for_forward(evaluator)
            row: Row = {"step": step, **evaluator.validate()}
            if expected_loss is not None:
                _check_repeated(evaluator, row["val/loss"], expected_loss)
            if settings.diagnoses and is_emulated(evaluator.model):
                restore_for_forward(evaluator, state_before)  # to diagnose the pass that scored
                with diagnosing(evaluator.model) as found:
                    evaluator.validate()
                row |= found.metrics
                display.show_diagnostics(step, found.table, [row])
            book.add(row)
            summary |= evaluator.sample()
            summary["status"] = "finished" if math.isfinite(row["val/loss"]) else "diverged"
    display.show_summary(summary, book.folder.path, evaluator)
    return summary


def ready_to_score(
    settings: RunSettings, ranks: Ranks, config: Config, stored: Snapshot | None
) -> Evaluator:
    """In this job's precision. Under `evaluate=`, the model is as the run's validation found it."""
    evaluator = Evaluator(settings, ranks, source=stored)
    if stored is None or settings.evaluate is None:
        evaluator.apply_precision(steps_done=0)
        evaluator.spread(settings.parallel)
        return evaluator
    evaluator.apply_precision(steps_done=stored["step"])
    run_config = stored["config"]

    # The model's buffers and attributes.
    has_same_ranks = len(stored["ranks"]) == ranks.count
    state = stored["ranks"][ranks.index if has_same_ranks else 0]
    lost_by_model = (name for name in state["unstored"] if name.startswith("model"))
    evaluator.allowed.raise_if(lost_state(lost_by_model), unless="unstored_state")
    if not _is_unchanged("model", run_config, config):
        state = state | {"attributes": {}}  # a stored attribute would undo the key that was changed
    with_precision = _is_unchanged("precision", run_config, config)
    restore_model(evaluator.model, state, evaluator.device, with_precision)
    evaluator.spread(settings.parallel)

    # The generators and the loss, as they were before the validation of these weights, if any.
    start = state["validation"]
    if start is None or start["step"] != stored["step"]:
        start = state
    loss = start["loss"] if _is_unchanged("loss", run_config, config) else None
    random = start["random"] if run_config["seed"] == settings.seed else {}
    restore_for_forward(evaluator, {"random": random, "loss": loss})
    warn_of_other_conditions(evaluator, stored)
    return evaluator


def _is_unchanged(group: str, earlier: Config, later: Config) -> bool:
    """Whether the group's keys are the same, as far as they decide a score."""
    before, now = settings_in(earlier), settings_in(later)
    keys = (key for key in before | now if key.startswith(f"{group}."))
    keys = (key for key in keys if "diagnostics" not in key and key != "data.workers")
    return all(is_same_setting(key, before.get(key), now.get(key)) for key in keys)


def _loss_to_repeat(evaluator: Evaluator, stored: Snapshot, config: Config) -> float | None:
    """The run's own score, if this job differs from its validation only in having no callbacks.

    Callbacks do not run here, and only a score shows whether they changed the model. All else that
    decides a score is stored or has a checksum, so a run without callbacks needs no such check.
    """
    before, validation = stored["config"], stored["ranks"][0]["validation"]
    if not before["callbacks"] or validation is None or validation["step"] != stored["step"]:
        return None
    groups = ("data", "model", "precision", "loss", "parallel")
    is_same_job = (
        all(_is_unchanged(group, before, config) for group in groups)
        and before["seed"] == config["seed"]
        and before["train"]["batch_size"] == config["train"]["batch_size"]
        and {"changed_code", "changed_data"}.isdisjoint(evaluator.allowed.names)
    )
    loss: float | None = validation["val/loss"]
    return loss if is_same_job else None


def _check_repeated(evaluator: Evaluator, loss: float, expected: float) -> None:
    tolerance = _TOLERANCE_IN_FEW_BITS if evaluator.precision.changes_the_step else _TOLERANCE
    if abs(loss - expected) > tolerance * abs(expected):
        evaluator.allowed.raise_if(
            f"these weights score {loss:.4g}, but the run's validation gave {expected:.4g}; its "
            "callbacks do not run here, so move their hooks into the model, and let them change "
            "no weight after a validation",
            unless="unstored_state",
        )


def _check_inputs(evaluator: Evaluator, now: Inputs, stored: Snapshot, config: Config) -> None:
    """Refuses data or code that has changed since the run, unless the config names other data."""
    before = Inputs(**stored["inputs"])
    before.check_code(now, "the run; put it back", evaluator.allowed)
    if not _is_unchanged("data", stored["config"], config):
        if before.has_other_data(now) and (advice := evaluator.settings.data.how_to_score_more()):
            share = config["data"]["holdout"]
            print(f"note: only data.holdout={share} of this data is scored; {advice}")
        return
    has_other_seed = stored["config"]["seed"] != config["seed"]
    if has_other_seed and evaluator.batches.is_read_as_needed:
        return  # the user's function may make other data from another seed
    before.check_data(now, "the run; put it back", evaluator.allowed)
