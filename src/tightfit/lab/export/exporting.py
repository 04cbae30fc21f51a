"""Opens a run, builds a plain model with its weights, checks that model, and writes it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import Tensor, nn

from tightfit.lab.config import read_settings, resolved
from tightfit.lab.errors import UsageError
from tightfit.lab.export.packed_file import save_packed
from tightfit.lab.export.rounded import RoundedWeights
from tightfit.lab.files import user_path
from tightfit.lab.models import pretrained
from tightfit.lab.models.lora import describe_adapters, merge_adapters
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.parts.model import build_model, logits_in
from tightfit.lab.runs.checksums import Inputs
from tightfit.lab.runs.folder import CONFIG, RunFolder
from tightfit.lab.runs.inputs import inputs_of, source_of
from tightfit.lab.runs.origin import Config, only_scores
from tightfit.lab.runs.resume import find_files_from
from tightfit.lab.runs.source import read_source, source_file
from tightfit.lab.state.attributes import restore_attributes
from tightfit.lab.train.evaluation import ready_to_score
from tightfit.lab.train.evaluator import Evaluator
from tightfit.storage.meter import format_bytes

_MAY_BE_SET = ("allow", "data.path", "data.validation", "data.root")
_MOST_DIFFERENCE = 1e-3  # between the outputs' norms; a merged adapter adds up in another order


def export(run: str, folder: Path, kind: str = "rounded", keys: Sequence[str] = ()) -> None:
    """`kind` is "rounded", "master" or "packed". The folder appears only once it is whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is in use; name a new or empty folder")
    evaluator, attributes = _open(run, keys)
    weights = {k: x for k, x in evaluator.model.state_dict().items() if k in evaluator.outline}
    for name, weight in weights.items():
        if not isinstance(weight, Tensor):
            raise UsageError(f"{name} is no tensor, so safetensors cannot hold it; use load_model")
        if kind != "master" and weight.isnan().any():
            raise UsageError(f"{name} has NaNs, since the run diverged; try its best.pt")
    found = None if kind == "master" else RoundedWeights(evaluator, weights, kind == "packed")
    if kind == "packed" and found and not found.rounded:
        raise UsageError("this run rounds no weight, so it has no codes; leave out --packed")
    exported, parted = _tied_again(weights, found.rounded if found else {})
    model = _plain_model(evaluator, exported, attributes)
    losses = _compare(evaluator, model, must_agree=found is not None and not found.rounds_more)

    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent, prefix=".export-") as scratch:
        (partial := Path(scratch, "whole")).mkdir()
        if kind == "packed" and found:
            adapters = describe_adapters(evaluator.model) if evaluator.settings.lora.rank else {}
            save_packed(exported, found.codes, adapters, partial)
        _save(model, evaluator, partial, with_weights=kind != "packed")
        size = sum(file.stat().st_size for file in partial.glob("*.safetensors"))
        if folder.exists():  # it may be the working directory, and must then stay the same folder
            for file in [*partial.iterdir()]:
                file.rename(folder / file.name)
        else:
            partial.rename(folder)

    count = f"{len(found.rounded)} of {len(weights)} tensors {kind}" if found else "master weights"
    print(f"{folder}: {count}, {format_bytes(size)}")
    print(f"loss on the first validation batch: {losses[1]:.6f}; in the run: {losses[0]:.6f}")
    if found and found.rounds_more:
        print("the run's forward also rounds activations or sums, which weights cannot hold")
    if parted and evaluator.settings.model["_target_"] != pretrained.TARGET:
        print(f"{', '.join(parted)} is no longer tied: pass assign=True to load_state_dict")


def _open(run: str, keys: Sequence[str]) -> tuple[Evaluator, Mapping[str, Any]]:
    """A run that only scored has no snapshot, and its config says where its weights come from."""
    path, stored = user_path(run), None
    if (path / CONFIG).exists() and only_scores(config := RunFolder(path).read_config()):
        folder = RunFolder(path)
        before = Inputs.in_folder(folder)
    else:
        stored = read_source(file := source_file("RUN", run))
        folder, before = RunFolder(file.parent), Inputs(**stored["inputs"])
        config = stored["config"] | {"evaluate": str(file.absolute())}
    config = _with_keys(config | {"parallel": {"name": "none"}}, keys)
    find_files_from(origin := folder.read_origin(), config)
    settings, began_in = read_settings(config), Path(origin.directory)
    is_scored = stored is None
    if is_scored and (source := source_of(settings, began_in)) is not None:
        stored = read_source(source)
    evaluator = ready_to_score(settings, Ranks(torch.device("cpu")), config, stored)
    if before is not None:
        now = inputs_of(settings, evaluator.batches, began_in)
        before.check_code(now, "the run; put it back", evaluator.allowed)
        if is_scored and before.source != now.source:
            raise UsageError(f"{source} has changed since {run} scored it; score it again")
    is_own = stored is not None and settings.evaluate is not None
    return evaluator, stored["ranks"][0]["attributes"] if stored and is_own else {}


def _with_keys(config: Config, keys: Sequence[str]) -> Config:
    for word in keys:
        if word.partition("=")[0] not in _MAY_BE_SET:
            raise UsageError(
                f"an export takes only {', '.join(_MAY_BE_SET)}, not {word}; for another "
                "precision, score the run in it with evaluate=, and export that evaluation"
            )
    merged: Any = OmegaConf.merge(config, OmegaConf.from_dotlist([*keys]))
    return resolved(merged)


def _tied_again(
    master: Mapping[str, Tensor], rounded: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """Tied weights stay one tensor, unless they are rounded differently. Those are named."""
    weights, parted, first_names = {**master, **rounded}, [], dict[Any, str]()
    for name, weight in master.items():
        first = first_names.setdefault((weight.data_ptr(), weight.shape, weight.stride()), name)
        if first != name and weights[name].equal(weights[first]):
            weights[name] = weights[first]
        elif first != name:
            parted.append(name)
    return weights, parted


def _plain_model(
    evaluator: Evaluator, weights: Mapping[str, Tensor], attributes: Mapping[str, Any]
) -> nn.Module:
    settings, batches = evaluator.settings, evaluator.batches
    model = build_model(settings.model, batches.model_arguments, settings.seed)
    settings.lora.add_to(model, batches.is_text)
    with torch.no_grad():
        model.eval()(batches.first()[0][:2])  # gives lazy modules their shapes
    # An adapter is merged in place, and the run's model or a tied layer may share that weight.
    copies = {name: x.clone() for name, x in weights.items() if ".base_layer." in name}
    model.load_state_dict({**weights, **copies}, assign=True)
    modules = dict(model.named_modules())
    own = {key: x for key, x in attributes.items() if key.rpartition(".")[0] in modules}
    # A switch of precision wraps each `forward`, which the plain model must keep as it is.
    own = {key: x for key, x in own.items() if key.rpartition(".")[2] != "forward"}
    restore_attributes(model, own, torch.device("cpu"))
    if settings.lora.rank:
        merge_adapters(model)
    return model.eval()


def _compare(evaluator: Evaluator, model: nn.Module, must_agree: bool) -> list[float]:
    """The losses of the run and of the export, on one batch."""
    inputs, targets = next(evaluator.batches.validation())
    with evaluator.evaluating():
        ours = logits_in(model(inputs.clone())).float()
        theirs = evaluator.objective.logits(inputs)
        losses = [evaluator.objective.mean_loss(x, targets).item() for x in (theirs, ours)]
    if must_agree and (ours - theirs).norm() > _MOST_DIFFERENCE * theirs.norm():
        raise UsageError(
            f"the rounded weights give a loss of {losses[1]:.4g} where the run gives "
            f"{losses[0]:.4g}: the model rounds a weight in two ways, or has state outside its "
            "state_dict; --master exports the weights without their rounding"
        )
    return losses


def _save(model: nn.Module, evaluator: Evaluator, folder: Path, with_weights: bool) -> None:
    batches, config = evaluator.batches, evaluator.settings.model
    if config["_target_"] == pretrained.TARGET:
        pretrained.save(model, config, batches.labels, folder, with_weights)
        return
    if with_weights:
        state = model.state_dict().items()
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in state}
        save_file(copies, folder / "model.safetensors", {"format": "pt"})
    about = {
        "model": config,
        "model_arguments": batches.model_arguments,
        "labels": batches.labels,
        "normalization": batches.normalization
        and [x.flatten().tolist() for x in batches.normalization],
    }
    (folder / "model.json").write_text(json.dumps(about, indent=2) + "\n")
