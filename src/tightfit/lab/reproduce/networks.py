"""The `resnet`, `revnet`, `rev_vit` and `nanogpt` tables: the lab's models beside their papers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from tightfit.lab.report.runs import Group
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.tables import ABSENT, ACCURACY, LOSS, NOT_RUN, PEAK, cell
from tightfit.lab.reproduce.workload import workload_of
from tightfit.lab.reproduce.workspace import TINY_GPT, Workspace, describe

_SMOKE = "train.max_steps=1 train.batch_size=32"
_MB = 10**6


class _Published(NamedTuple):
    parameters: int  # counted from the published layout
    accuracy: str
    activation_megabytes: str = ABSENT


_RESNETS = {
    "resnet20": _Published(269_722, f"{100 - 8.75:.2f}"),
    "resnet32": _Published(464_154, f"{100 - 7.51:.2f}", "238.6"),
    "resnet56": _Published(853_018, f"{100 - 6.97:.2f}"),
    "resnet110": _Published(1_727_962, f"{100 - 6.61:.2f}", "810.7"),
}
_REVNETS = {
    "revnet38": _Published(464_890, "93.14", "85.6"),
    "revnet110": _Published(1_729_194, "94.02", "85.7"),
    "revnet164": _Published(1_748_778, "94.56"),
}


class _Vit(NamedTuple):
    depth: int
    width: int
    heads: int
    plain: float  # the published megabytes for each image
    reversible: float


_VITS = {
    "ViT-S": _Vit(depth=12, width=384, heads=6, plain=66.5, reversible=8.8),
    "ViT-B": _Vit(depth=12, width=768, heads=12, plain=129.7, reversible=17.0),
    "ViT-L": _Vit(depth=24, width=1024, heads=16, plain=349.3, reversible=22.6),
}


def resnet(workspace: Workspace) -> list[Sheet]:
    setting = workspace.by_scale(
        smoke=f"{_SMOKE} model.depth=8", cpu="", paper="experiment=he_cifar10"
    )
    names = workspace.shortened(_RESNETS, smoke=1)
    source = (
        "He et al. 2016, Table 6, where depth 110 is a mean of five runs. Those warm up, and ours "
        "does not. Activations: MemCNN's README."
    )
    return [_family(workspace, "ResNets", _RESNETS, setting, names, source, strategies=["none"])]


def revnet(workspace: Workspace) -> list[Sheet]:
    setting = "ckpt=reversible " + workspace.by_scale(
        smoke=f"{_SMOKE} model.units=2 model.channels=[4,4,4,4]",
        cpu="",
        paper="experiment=gomez_cifar10",
    )
    names = list(_REVNETS)[: workspace.by_scale(smoke=1, cpu=2, paper=3)]
    source = (
        "the layouts of Gomez et al. 2017, with accuracy from MemCNN's rerun of their code, and "
        "activations from MemCNN's README, whose RevNets are 7 to 23% larger. Ours round their "
        "activations to a grid, so that reversal is exact."
    )
    strategies = ["none", "reversible"]
    return [_family(workspace, "RevNets", _REVNETS, setting, names, source, strategies)]


def _family(
    workspace: Workspace,
    title: str,
    published: Mapping[str, _Published],
    setting: str,
    names: list[str],
    source: str,
    strategies: list[str],
) -> Sheet:
    """Measures the memory of each `published` model, and trains those that `names` lists."""
    trained = workspace.trained(setting, {name: f"model={name}" for name in names}, seeds=1)
    batch_size = workspace.by_scale(smoke=2, cpu=100, paper=100)
    is_cifar = workspace.scale == "paper"

    def measure(name: str, strategy: str) -> list[int]:
        work = workload_of(workspace, f"model={name} ckpt={strategy}", batch_size)
        return [work.parameter_count, work.peak_bytes()]

    rows = []
    for name in workspace.shortened(published, smoke=1):
        found = [
            workspace.measured(f"{name}, {strategy}", functools.partial(measure, name, strategy))
            for strategy in strategies
        ]
        paper, accuracy = published[name], cell(trained.get(name), ACCURACY)
        parameters, _ = found[0]
        row = [name, f"{parameters:,}", f"{paper.parameters:,}"]
        row += [f"{peak / _MB:,.1f}" for _, peak in found]
        row.append(paper.activation_megabytes)
        if is_cifar:
            row += [accuracy, paper.accuracy]
        else:
            row += [NOT_RUN, paper.accuracy, accuracy]
        rows.append(row)
    columns = [
        *("Model", "Parameters", "By the layout"),
        *(f"Step peak, {strategy} (MB)" for strategy in strategies),
        *("Published activations (MB)", "CIFAR-10 (%)", "Published"),
    ]
    if not is_cifar:
        columns.append("Fashion sample (%)")
    note = (
        f"Published: {source} The second count of parameters is ours too, from the paper's "
        f"layout for CIFAR-10. Memory is for {batch_size} images of that shape; ours includes "
        "scratch memory."
    )
    return Sheet(columns, rows, title, [note, describe(f"{setting} model=MODEL", 1)])


def rev_vit(workspace: Workspace) -> list[Sheet]:
    side, few, more = workspace.by_scale(smoke=(96, 4, 8), cpu=(224, 4, 8), paper=(224, 32, 64))

    def peak(model: str, vit: _Vit, batch_size: int) -> int:
        sizes = f"model.depth={vit.depth} model.width={vit.width} model.heads={vit.heads}"
        overrides = f"{model} {sizes} model.patch=16"
        work = workload_of(workspace, overrides, batch_size, shape=(3, side, side), classes=1000)
        return work.peak_bytes()

    def per_image(model: str, vit: _Vit) -> float:
        rise = peak(model, vit, more) - peak(model, vit, few)
        return rise / (more - few) / _MB

    rows = []
    for name, vit in workspace.shortened(_VITS.items(), smoke=1):
        if workspace.is_smoke:
            vit = vit._replace(depth=2, width=32, heads=2)
        plain, reversible = (
            workspace.measured(f"{name}, {model}", functools.partial(per_image, model, vit))
            for model in ("model=vit", "model=rev_vit ckpt=reversible")
        )
        figures = [plain, vit.plain, reversible, vit.reversible]
        figures += [plain / reversible, vit.plain / vit.reversible]
        rows.append([name, *(f"{figure:.1f}" for figure in figures)])
    columns = ["Model", "Plain", "Published", "Reversible", "Published", "Ratio", "Published"]
    note = (
        "Published: Mangalam et al. 2022, at 224 pixels, through a secondary source. Ours is the "
        f"rise of the step peak from {few} to {more} images of {side} pixels, in float32. The "
        "setting differs: our attention is fused, and we average the patches."
    )
    return [Sheet(columns, rows, "Megabytes for each image", [note])]


def nanogpt(workspace: Workspace) -> list[Sheet]:
    setting = workspace.by_scale(smoke=f"{TINY_GPT} train.max_steps=1", cpu="", paper="")
    recipes = {"nanogpt": ("804,096", "1.88"), "nanogpt_gpu": ("10,745,088", "1.4697")}
    models = {"gpt": "", "rev_gpt": "model=rev_gpt ckpt=reversible"}
    to_train = list(recipes) if workspace.scale == "paper" else ["nanogpt"]
    variants = {
        (recipe, model): f"experiment={recipe} {overrides}"
        for recipe in to_train
        for model, overrides in models.items()
    }
    trained = workspace.trained(setting, variants, seeds=1)

    rows = []
    for recipe, published in recipes.items():
        for model in models:
            group = trained.get((recipe, model))
            parameters, loss = published if model == "gpt" else (ABSENT, ABSENT)
            counted = None if group is None else group.spread("parameters")
            last, best = cell(group, LOSS), _best_loss(group)
            size = f"{counted.mean:,}" if counted else NOT_RUN
            rows.append([recipe, model, size, parameters, last, best, loss, cell(group, PEAK)])
    columns = [
        *("experiment", "model", "Parameters", "By the layout"),
        *("Last loss", "Best", "Published"),
    ]
    notes = [
        "Published: nanoGPT's README, whose GPU figure is the best validation loss. The setting "
        "differs: our loss is over the whole validation split, after each epoch, and an epoch "
        "serves each window once. The warm-up is 5% of the steps, which is nanoGPT's 100 for "
        "the CPU recipe and 250 for the other. `rev_gpt` has `ckpt=reversible`. The second count "
        "of parameters is ours too, from nanoGPT's layout.",
        describe(f"{setting} experiment=EXPERIMENT model=MODEL", 1),
    ]
    return [Sheet([*columns, PEAK.name], rows, "Character-level Shakespeare", notes, labels=2)]


def _best_loss(group: Group | None) -> str:
    if group is None or group.runs[0].status != "finished":
        return cell(group, LOSS)
    rows = group.runs[0].folder.read_metrics()
    return f"{min(row[LOSS.key] for row in rows if LOSS.key in row):.3f}"
