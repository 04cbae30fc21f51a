"""The `posits` table: LeNet-5 trained wholly in posits, beside PositNN's accuracies."""

from __future__ import annotations

from typing import NamedTuple

from tightfit.lab.report.runs import Group
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.tables import ACCURACY, cell
from tightfit.lab.reproduce import positnn
from tightfit.lab.reproduce.workspace import Workspace, describe

_BATCH_SIZE, _MOMENTUM = 64, 0.5
_STEPS_AT_EACH_RATE = 4 * (60_000 // _BATCH_SIZE)
_RECIPE = (
    f"model=custom model._target_={positnn.__name__}.LeNet5 train.epochs=10 "
    f"train.batch_size={_BATCH_SIZE} train.log_every=100 optim.lr=0.0625 schedule=custom "
    "schedule._target_=torch.optim.lr_scheduler.StepLR +schedule.gamma=0.5 "
    f"+schedule.step_size={_STEPS_AT_EACH_RATE}"
)
_FLOAT32 = f"optim.momentum={_MOMENTUM} optim.weight_decay=0"
_IN_POSITS = (
    f"loss=custom loss._target_={positnn.__name__}.cross_entropy optim=custom "
    f"optim._target_={positnn.__name__}.PositSGD +optim.momentum={_MOMENTUM} "
    f"+optim.divisor={_BATCH_SIZE} +optim.layer_format=${{precision.format}} "
    "precision.overflow=saturate"
)


class _Bits(NamedTuple):
    layers: int
    optimiser: int
    loss: int

    @property
    def overrides(self) -> str:
        return (
            f"precision.format=posit{self.layers} +optim.format=posit{self.optimiser} "
            f"+loss.format=posit{self.loss}"
        )


_PUBLISHED_FLOAT32 = "90.28"
_MAIN = _Bits(8, 16, 16)
_PUBLISHED = {
    _MAIN: "90.46",
    _Bits(8, 12, 16): "90.03",
    _Bits(8, 12, 12): "90.07",
    _Bits(8, 12, 10): "90.13",
    _Bits(8, 12, 9): "89.35",
    _Bits(8, 16, 8): "88.14",
    _Bits(8, 12, 8): "88.06",
    _Bits(8, 10, 8): "86.07",
    _Bits(8, 9, 8): "84.80",
    _Bits(8, 8, 8): "19.39",
    _Bits(7, 12, 12): "89.69",
    _Bits(6, 12, 12): "88.47",
    _Bits(5, 12, 12): "54.19",
}


def posits(workspace: Workspace) -> list[Sheet]:
    data = "data=fashion_sample train.max_steps=1" if workspace.is_smoke else "data=fashion_mnist"
    setting = f"{data} data.shift=0 data.flip=false {_RECIPE}"
    main_seeds = workspace.by_scale(smoke=1, cpu=3, paper=5)
    other_seeds = workspace.by_scale(smoke=1, cpu=1, paper=5)

    def trained(rows: list[_Bits], seeds: int) -> dict[_Bits, Group]:
        variants = {bits: bits.overrides for bits in rows}
        return workspace.trained(f"{setting} {_IN_POSITS}", variants, seeds)

    groups = trained([_MAIN], main_seeds)
    float32 = workspace.trained(setting, {"float32": _FLOAT32}, main_seeds)["float32"]
    if not workspace.is_smoke:
        groups |= trained([bits for bits in _PUBLISHED if bits != _MAIN], other_seeds)

    rows = [["float32", "float32", "float32", cell(float32, ACCURACY), _PUBLISHED_FLOAT32]]
    for bits, published in _PUBLISHED.items():
        rows.append([*map(str, bits), cell(groups.get(bits), ACCURACY), published])
    columns = ["Layers", "Optimiser", "Loss", ACCURACY.name, "Published"]
    notes = [
        "Published: Raposo, Tomás and Roma 2021 (arXiv 2105.00053), Tables 5 to 7 of the extended "
        "abstract. The authors take differences under one point for noise. The first columns "
        "are the bits of posits with two exponent bits. Float32 sums stand in for their quire, "
        "and an epoch leaves out its short last batch. As in their code, it is the weights' "
        "gradients that are divided by the batch size.",
        describe(setting, main_seeds),
    ]
    if other_seeds != main_seeds:
        notes[-1] += " That is for the first two rows. The others have one seed."
    return [Sheet(columns, rows, "LeNet-5 on Fashion-MNIST, in posits", notes, labels=3)]
