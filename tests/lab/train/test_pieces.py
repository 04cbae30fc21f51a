"""A batch that runs in pieces has the whole batch's loss and update, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from run_files import rows_of, summary_of, weights_of

from tightfit.lab import load_model
from tightfit.lab.errors import UsageError

RUN = (
    "model=custom model._target_=losses.net data=custom data._target_=losses.points data.workers=0 "
    "train.batch_size=8 loss=custom loss._target_=losses."
)
LOSSES = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

WEIGHTS = torch.tensor([1.0, 20.0, 0.5, 3.0])

def points():
    inputs = torch.randn(85, 4, generator=torch.Generator().manual_seed(0))
    targets = inputs[:, :3].argmax(1)
    targets[-1] = 3  # no training sample has this class
    return TensorDataset(inputs[:64], targets[:64]), TensorDataset(inputs[64:], targets[64:])

def net():
    hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, 4))

def weighted():
    return nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)

def as_a_function(logits, targets):
    return 2 * F.nll_loss(logits.log_softmax(1), targets, WEIGHTS)

def padded():
    return nn.CrossEntropyLoss(ignore_index=0)

def one_class_without_weight():
    return nn.CrossEntropyLoss(torch.tensor([0.0, 2.0, 1.0, 1.0]))

def focal(logits, targets):
    each = F.cross_entropy(logits, targets, WEIGHTS, reduction="none")
    return ((1 - (-each).exp()) * each).mean()

class Later(nn.CrossEntropyLoss):
    STEP = 0

    def forward(self, logits, targets):
        return F.cross_entropy(logits, targets, WEIGHTS if Later.STEP > 3 else None)

def count_steps(step):
    Later.STEP = step.number % 8

def summed():
    return nn.CrossEntropyLoss(reduction="sum")

def by_hand(logits, targets):
    weights = torch.tensor([1.0, 1.0, 1.0, 9.0])[targets]
    return (F.cross_entropy(logits, targets, reduction="none") * weights).sum() / weights.sum()

def two_means(logits, targets):
    return F.cross_entropy(logits, targets, WEIGHTS) + logits.square().mean()

def across_the_batch(logits, targets):
    return F.cross_entropy(logits - logits.mean(0), targets)

class Counting:
    calls = 0

    def __call__(self, logits, targets):
        self.calls += 1
        return F.cross_entropy(logits, targets) * self.calls
"""


@pytest.fixture(autouse=True)
def _losses(write_module):
    write_module("losses", LOSSES)


@pytest.mark.parametrize(
    ("loss", "pieces"),
    [
        ("weighted", "train.accumulate=3"),
        ("as_a_function", "train.accumulate=8"),
        ("padded", "train.accumulate=8"),
        ("one_class_without_weight", "train.accumulate=8"),
        ("focal", "train.accumulate=3"),
        ("Later +callbacks.steps._target_=losses.count_steps", "train.accumulate=4"),
        pytest.param("weighted", "train.accumulate=2 ckpt=auto", marks=pytest.mark.slow),
        pytest.param("weighted", "train.accumulate=2 ckpt=fit", marks=pytest.mark.slow),
    ],
)
def test_pieces_give_the_whole_batchs_run(start, loss, pieces):
    whole, cut = start(f"{RUN}{loss}", "whole"), start(f"{RUN}{loss} {pieces}")
    assert summary_of(whole)["status"] == "finished"
    losses = [[row["train/loss"] for row in rows_of(each)] for each in (whole, cut)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    torch.testing.assert_close(weights_of(cut), weights_of(whole))


@pytest.mark.parametrize("loss", ["summed", "by_hand", "two_means", "across_the_batch", "Counting"])
def test_a_loss_whose_pieces_do_not_add_up_is_refused(start, loss):
    with pytest.raises(UsageError, match=r"do not add up.*allow=piece_means"):
        start(f"{RUN}{loss} train.accumulate=2")
    for way_out in ("train.accumulate=1", "train.accumulate=2 allow=piece_means"):
        assert summary_of(start(f"{RUN}{loss} {way_out} train.max_steps=1"))["steps"] == 1


def test_a_weighted_validation_loss_is_that_of_the_whole_set(start):
    folder = start(f"{RUN}as_a_function")
    import losses

    inputs, targets = losses.points()[1].tensors
    expected = 2 * F.cross_entropy(load_model(folder)(inputs), targets, losses.WEIGHTS)
    assert summary_of(folder)["val/loss"] == pytest.approx(expected.item(), rel=1e-5)
