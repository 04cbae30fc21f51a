"""Loads a trained run's model, for use in the user's own program."""

from __future__ import annotations

import os

import torch
from torch import nn

from tightfit.lab.config import read_settings
from tightfit.lab.parts.earlier_run import add_adapters, encoding_for
from tightfit.lab.parts.model import build_model
from tightfit.lab.runs.folder import RunFolder
from tightfit.lab.runs.resume import find_files_from
from tightfit.lab.runs.source import read_source, source_file
from tightfit.lab.state.rank_state import restore_model
from tightfit.precision.own_modules import without_quantizers
from tightfit.replay.random_state import RandomState


def load_model(run: str | os.PathLike[str]) -> nn.Module:
    """The plain model of a run with its trained weights, on the CPU and in evaluation mode.

    It has none of the run's savings; `tightfit.emulate` gives it a number format again. Like
    `evaluate=`, this imports and calls the `_target_` in the run's config, so load only runs
    that you trust.

    Args:
        run: A run folder, which gives its latest weights; or its `best.pt`.
    """
    file, cpu = source_file("load_model", os.fspath(run)), torch.device("cpu")
    stored = read_source(file)
    find_files_from(RunFolder(file.parent).read_origin(), stored["config"])
    settings, callers_random = read_settings(stored["config"]), RandomState()
    try:
        if (arguments := stored["model_arguments"]) is None:  # not recorded, so the data must tell
            batches = settings.data.load(1, settings.seed, cpu, encoding_for(settings, stored))
            arguments = batches.model_arguments
        model = build_model(settings.model, arguments, settings.seed)
        add_adapters(model, settings, stored, is_text="vocabulary" in arguments)
    finally:
        callers_random.rewind()
    model.load_state_dict(without_quantizers(stored["model"]))
    restore_model(model, stored["ranks"][0], cpu, with_precision=False)
    return model.eval()
