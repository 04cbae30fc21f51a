"""A researcher's own optimiser, schedule, loss, data and callbacks."""

import ast
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from forked import Command, command
from run_files import assert_same_run, rows_of, snapshot_of, summary_of, weights_of

import tightfit.lab
from tightfit.lab.errors import UsageError, say_once

EXAMPLES = Path(__file__).parents[3] / "examples"
POINTS = (
    "model=custom model._target_=mine.Net data=custom data._target_=mine.points data.workers=0 "
    "train.batch_size=8"
)
MASKED = f"{POINTS} model._target_=mine.embedding data._target_=mine.masked"
SCALED = f"{POINTS} loss=custom loss._target_=mine.Scaled"
FROM_MODEL = "optim=custom optim._target_=mine.from_model"
DECAYING = "optim=custom optim._target_=mine.Decaying"
MINE = """
import copy
import random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Linear):
    def __init__(self, classes):
        super().__init__(4, classes)
        with torch.no_grad():
            self.weight.fill_(0.1).mul_(torch.arange(4))
            self.bias.zero_()

class Points(torch.utils.data.Dataset):
    def __init__(self, count, noise):
        self.count, self.noise = count, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        jitter = self.noise * (torch.randn(4) + random.random())
        return torch.eye(4)[index % 4] + jitter, index % 3

def points(count=40, noise=0.1):
    return Points(count, noise), Points(8, 0)

class WarmingLoss:
    def __init__(self):
        self.calls = 0

    def __call__(self, logits, targets):
        self.calls += torch.is_grad_enabled()
        return F.cross_entropy(logits * (1 + self.calls / 10), targets)

class Counter:
    def __init__(self):
        self.seen = 0

    def after_step(self, step):
        self.seen += len(step.batch[0])
        return {"mine/seen": self.seen}

def halving(step):
    return 0.5**step

def normed(classes):
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, classes))

class Aliases:
    def __init__(self, model):
        self.late = None
        self.ema = copy.deepcopy(model).requires_grad_(False)
        self.shadow = list(self.ema.parameters())
        self.counts = np.zeros(4)
        self.half = self.counts[:2]
        self.seen = self.also_seen = set()
        self.low = self.high = torch.zeros(())  # these part in the first step
        self.before = model.bias.detach()  # and this parts from the model

    @torch.no_grad()
    def after_step(self, step):
        self.late = self.late or [self.ema.bias]
        for mean, weight in zip(self.shadow, step.model.parameters()):
            mean.lerp_(weight, 0.1)
        self.late[0].add_(0.5)
        self.half += 1
        self.seen.add(step.number)
        self.low, self.high, self.before = self.low - 1, self.high + 1, self.before + 1
        ema, spread = self.ema(torch.ones(4)).sum(), self.high - self.low
        return {"ema": ema, "n": self.counts.sum(), "seen": len(self.also_seen), "spread": spread}

class Wrapper(torch.optim.Optimizer):
    def __init__(self, params, lr):
        self.base = torch.optim.Adam(params, lr)
        super().__init__(self.base.param_groups, {"lr": lr})
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()

def freeze(step):
    if step.number == 2:
        step.model[0].requires_grad_(False)
        step.model[1].eval()

def masked():
    inputs = torch.randint(0, 5, (24, 6))
    targets = inputs.roll(1, 1)
    targets[::3, :4] = targets[1::2] = -100
    return [torch.utils.data.TensorDataset(inputs, targets)] * 2

def copies():
    return [torch.utils.data.TensorDataset(*[torch.randint(0, 5, (24, 6))] * 2)] * 2

def embedding(vocabulary):
    return nn.Embedding(vocabulary, vocabulary)

def sums(shape):
    inputs = torch.randn(16, 4)
    return [torch.utils.data.TensorDataset(inputs, inputs.sum(1).view(shape))] * 2

def squared_error(outputs, targets):
    return (outputs - targets).square().mean()

class Scaled(nn.Module):
    def __init__(self, smoothing=0.0, size=1):
        super().__init__()
        self.scale, self.smoothing = nn.Parameter(torch.ones(size)), smoothing

    def forward(self, logits, targets):
        return F.cross_entropy(logits * self.scale, targets, label_smoothing=self.smoothing)

def from_model(model, lr):
    return torch.optim.Adam(model.parameters(), lr)

class Stream(torch.utils.data.IterableDataset):
    def __init__(self, is_random, length):
        self.is_random, self.length = is_random, length

    def __iter__(self):
        for index in range(self.length):
            yield torch.randn(4), random.randrange(3) if self.is_random else index % 3

def stream(is_random, length=1000):
    return Stream(is_random, length), Points(8, 0)

class Sometimes:
    def after_validation(self, step):
        return {"score": step.number} if step.number % 3 == 0 else None

def add_group(step):
    step.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})

class SetsRate:
    def before_step(self, step):
        step.optimizer.param_groups[0]["lr"] = 0.0

class SetsRateAtOnce:
    def __init__(self, optimizer):
        optimizer.param_groups[0]["lr"] /= 10

    def after_step(self, step):
        pass

class RateOfUpdate:
    def before_update(self, step):
        step.optimizer.param_groups[0]["lr"] = 0.5**step.number

class Decaying(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] *= 0.9

class Extra(nn.Module):
    def __init__(self, classes, kind):
        super().__init__()
        self.first, self.head, self.other = nn.Linear(4, 4), nn.Linear(4, classes), nn.Linear(4, 2)
        self.kind = kind

    def forward(self, x):
        logits = self.head(hidden := self.first(x))
        if self.kind == "kept":
            self.penalty = hidden.square().mean()
        return {
            "in_a_dict": {"logits": logits, "aux_loss": hidden.square()},
            "in_a_tuple": (logits, hidden.square().mean()),
            "second_head": (logits, self.other(hidden)),
            "features": (logits, hidden, hidden.softmax(1)),
            "detached": (logits, hidden.square().mean().detach()),
        }.get(self.kind, logits)

def with_kept(logits, targets, model):
    return F.cross_entropy(logits, targets) + model.penalty
"""


@pytest.fixture(autouse=True)
def _mine(write_module):
    write_module("mine", MINE)
    say_once.cache_clear()


def test_an_optimiser_and_a_loss_by_name_train_as_a_plain_loop_does(start):
    folder = start(
        f"{POINTS} +data.count=8 +data.noise=0 train.epochs=8 optim=custom optim.lr=0.002 "
        "optim._target_=torch.optim.RMSprop +optim.alpha=0.9 loss=custom "
        "loss._target_=torch.nn.CrossEntropyLoss +loss.label_smoothing=0.3"
    )
    import mine

    model, numbers = mine.Net(3), torch.arange(8)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.002, alpha=0.9)
    for row in rows_of(folder):
        loss = F.cross_entropy(model(torch.eye(4)[numbers % 4]), numbers % 3, label_smoothing=0.3)
        assert row["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights_of(folder), dict(model.state_dict()))


@pytest.mark.parametrize(
    "schedule", ["mine.halving", "torch.optim.lr_scheduler.ExponentialLR +schedule.gamma=0.5"]
)
def test_a_schedule_sets_the_rates(start, schedule):
    folder = start(f"{POINTS} optim.lr=0.4 schedule=custom schedule._target_={schedule}")
    first = 0.2 if schedule == "mine.halving" else 0.4  # a function's steps count from 1
    expected = [first / 2**step for step in range(8)]
    assert [row["train/lr"] for row in rows_of(folder)] == pytest.approx(expected)


def test_the_state_of_every_part_resumes(start):
    overrides = (
        f"{POINTS} optim=custom optim._target_=torch.optim.Adagrad optim.lr=0.1 loss=custom "
        "loss._target_=mine.WarmingLoss +callbacks.count._target_=mine.Counter schedule=custom "
        "schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR"
    )
    unbroken, folder = start(overrides, "unbroken"), start(overrides, stop_in=3)
    start("resume=run")
    assert_same_run(folder, unbroken)
    assert [row["mine/seen"] for row in rows_of(folder)] == list(range(8, 72, 8))


@pytest.mark.slow
def test_random_augmentation_does_not_depend_on_the_workers(start):
    assert_same_run(start(POINTS, "alone"), start(f"{POINTS} data.workers=2", "workers"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim=custom optim._target_=torch.optim.LBFGS", "closure"),
        ("optim=custom optim._target_=torch.optim.RMSprop +optim.alfa=1", "alfa"),
        ("loss=custom loss._target_=mine.absent", "mine.absent"),
        ("data._target_=mine.Counter", "Dataset"),
        (f"{FROM_MODEL} optim.decay_vectors=false", "cannot follow optim.decay_vectors"),
        ("+callbacks.more._target_=mine.add_group", "callbacks.more: .* requires_grad_"),
    ],
)
def test_a_part_that_cannot_work_is_explained(start, overrides, message):
    with pytest.raises(UsageError, match=message):
        start(f"{POINTS} {overrides}")


@pytest.mark.parametrize(
    "overrides",
    [
        "+callbacks.mine._target_=mine.Aliases",
        "optim=custom optim._target_=mine.Wrapper optim.schedule=cosine",
    ],
)
def test_two_names_for_one_thing_stay_so_after_a_resume(start, overrides):
    overrides = f"{POINTS} {overrides}"
    unbroken, folder = start(overrides, "unbroken"), start(overrides, stop_in=3)
    start("resume=run")
    assert_same_run(folder, unbroken)


def test_what_a_callback_freezes_stays_frozen_through_validations_and_a_resume(start):
    overrides = f"{POINTS} model._target_=mine.normed +callbacks.mine._target_=mine.freeze"
    unbroken, folder = start(overrides, "unbroken"), start(overrides, stop_in=3)
    start("resume=run")
    assert_same_run(folder, unbroken, but=("time/", "memory/"))
    assert weights_of(folder)["1.num_batches_tracked"] == 2


@pytest.mark.parametrize("pieces", [3, 8])
def test_pieces_are_weighted_by_the_targets_that_count(start, pieces):
    whole, cut = start(MASKED, "whole"), start(f"{MASKED} train.accumulate={pieces}")
    losses = [[row["train/loss"] for row in rows_of(each)] for each in (whole, cut)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    torch.testing.assert_close(weights_of(cut), weights_of(whole))


def test_a_batch_with_no_target_that_counts_has_a_loss_of_zero(start):
    folder = start(f"{MASKED} train.batch_size=1")
    assert summary_of(folder)["status"] == "finished"
    assert min(row["train/loss"] for row in rows_of(folder)) == 0


def test_a_single_output_meets_only_its_own_target(start):
    fit = f"{POINTS} data._target_=mine.sums loss=custom loss._target_=mine.squared_error"
    flat, column = start(f"{fit} +data.shape=[-1]"), start(f"{fit} +data.shape=[-1,1]", "column")
    assert_same_run(flat, column)


def scale_in(folder):
    return snapshot_of(folder)["ranks"][0]["loss"]["state"]["scale"]


def test_an_optimiser_of_the_model_trains_the_losss_weights_too(start):
    assert scale_in(start(f"{SCALED} {FROM_MODEL}")) != 1


def test_a_losss_weights_come_with_the_models_or_are_said_not_to(start, capsys):
    run = start(SCALED)
    for source, loss in ("run", "val/loss"), ("run/best.pt", "best/val/loss"):
        scored = start(f"evaluate={source} +loss.smoothing=0.0", "scored")
        assert summary_of(scored)["val/loss"] == summary_of(run)[loss]
    assert scale_in(start("init=run optim.lr=1e-30", "later")) == scale_in(run) != 1
    assert "anew" not in capsys.readouterr().out
    start("evaluate=run +loss.size=3", "wider")
    assert "loss: scale start anew" in capsys.readouterr().out


def test_a_validation_without_the_metric_is_not_the_best(start):
    overrides = "+callbacks.mine._target_=mine.Sometimes train.metric=score train.validate_every=1"
    folder = start(f"{POINTS} {overrides}")
    assert (summary_of(folder)["best/step"], summary_of(folder)["best/score"]) == (3, 3)
    assert torch.load(folder / "best.pt")["step"] == 3


def test_a_misspelt_metric_is_named_at_the_first_validation(start, capsys):
    start(f"{POINTS} +callbacks.mine._target_=mine.Counter train.metric=mine/sen", stop_in=6)
    assert "no 'mine/sen' (did you mean mine/seen" in capsys.readouterr().err


STREAM = f"{POINTS} data._target_=mine.stream data.epoch_size=16 +data.is_random=false"
EXTRA = f"{POINTS} model._target_=mine.Extra +model.kind="
RATE, CONSTANT = f"{POINTS} +callbacks.mine._target_=mine.", "optim.schedule=constant"


@pytest.mark.parametrize(
    ("slip", "name", "sound"),
    [
        (f"{MASKED} data._target_=mine.copies", "unshifted_targets", "data._target_=mine.masked"),
        (STREAM, "repeated_stream", "data.is_random=true"),
        (STREAM, "repeated_stream", "+data.length=16"),
        (STREAM, "repeated_stream", "train.max_steps=2"),
        (f"{RATE}SetsRate", "overwritten_rate", CONSTANT),
        (f"{RATE}SetsRateAtOnce", "overwritten_rate", CONSTANT),
        (f"{POINTS} {DECAYING} optim.schedule=cosine", "overwritten_rate", CONSTANT),
        (f"{EXTRA}in_a_dict", "dropped_outputs", "model.kind=detached"),
        (f"{EXTRA}in_a_tuple", "dropped_outputs", "model.kind=features"),
        (f"{EXTRA}second_head", "dropped_outputs", "model.kind=features"),
        (f"{EXTRA}kept", "dropped_outputs", "loss=custom loss._target_=mine.with_kept"),
    ],
)
def test_what_is_likely_a_slip_is_refused_unless_it_is_allowed(start, slip, name, sound):
    with pytest.raises(UsageError, match=f"add allow={name}$"):
        start(slip)
    for way_out in (f"allow={name}", sound):
        assert summary_of(start(f"{slip} {way_out}"))["status"] == "finished"


def test_allowing_one_thing_allows_no_other(start):
    with pytest.raises(UsageError, match=r"'allow=\[piece_means,overwritten_rate\]'"):
        start(f"{RATE}SetsRate allow=piece_means")
    with pytest.raises(UsageError, match="did you mean overwritten_rate"):
        start(f"{RATE}SetsRate allow=[overwriten_rate]")


def test_the_logged_rate_is_that_of_the_update(start):
    folder = start(f"{RATE}RateOfUpdate")
    assert [row["train/lr"] for row in rows_of(folder)] == [0.5**step for step in range(1, 9)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nimport einopz", r"ModuleNotFoundError: No module named 'einopz' \(.*bad.py, line 2"),
        ("\n\ndef part(:", r"SyntaxError: .* \(.*bad.py, line 3"),
        ("import torch\ntorch.ones(2) + torch.ones(3)", r"RuntimeError: .*bad.py, line 2"),
        ("def part():\n    return {}['key']", r"KeyError: 'key' \(.*bad.py, line 2"),
        ("", "cannot load 'bad.part': No module named 'bad.part'"),
    ],
)
@pytest.mark.parametrize("key", ["model", "data", "callbacks.mine"])
def test_an_error_in_the_users_module_has_its_cause_and_place(
    start, write_module, key, source, message
):
    write_module("bad", source)
    with pytest.raises(UsageError, match=f"^{key}: {message}"):
        start(f"{POINTS} {key}._target_=bad.part")


def test_the_example_study_uses_no_private_name():
    nodes = ast.walk(ast.parse((EXAMPLES / "study.py").read_text()))
    ours = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("tightfit")]
    assert {node.module for node in ours} == {"tightfit.lab"}
    assert {alias.name for node in ours for alias in node.names} <= set(tightfit.lab.__all__)


@pytest.mark.slow
def test_the_example_study_is_killed_and_resumes_to_the_same_loss(tmp_path):
    study = f"--config-dir {EXAMPLES} --config-name study wandb.mode=disabled"
    done = command(study, "hydra.run.dir=unbroken", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert summary_of(tmp_path / "unbroken")["val/accuracy"] > 0.5

    running = Command(study, "hydra.run.dir=run train.snapshot_every=7", cwd=tmp_path)
    running.wait_until((tmp_path / "run" / "snapshot.pt").exists)
    running.process.kill()
    assert running.end().returncode == -signal.SIGKILL
    assert snapshot_of(tmp_path / "run")["step"] < summary_of(tmp_path / "unbroken")["steps"]

    done = command("resume=run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
