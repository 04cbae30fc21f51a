"""Wherever the user's code keeps its state, a resume restores it or is refused."""

import sys

import numpy as np
import pytest
import torch
from run_files import assert_same_run, files_of, summary_of

from tightfit.lab import load_model
from tightfit.lab.errors import UsageError, say_once
from tightfit.lab.own_code import is_users_file
from tightfit.lab.state.encoding import Encoder

RUN = (
    "model=custom model._target_=keeps.plain data=custom data._target_=keeps.points data.workers=0 "
    "train.batch_size=8"
)
KEEPS = """
import collections, dataclasses, enum, itertools, threading, types
import numpy as np
import torch
import torch.nn.functional as F
import torch.nn.utils.prune
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import tightfit

def points():
    inputs = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
    return [TensorDataset(part, part[:, :3].argmax(1)) for part in inputs.split(40)]

def plain():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))

Pair = collections.namedtuple("Pair", "mean count")
Phase = enum.Enum("Phase", "EARLY LATE", module=__name__)

@dataclasses.dataclass(frozen=True)
class Record:
    mean: float

class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.phase, self.word, self.packed = plain(), Phase.EARLY, "", None
        self.means, self.recent = [], collections.deque(maxlen=2)
        self.by_name, self.stats = {}, types.SimpleNamespace(calls=0)
        self.streams = tightfit.RandomStreams()
        self.streams.add("noise", 1)
        self.current = [self.net[0]]

    def forward(self, x):
        if self.training:
            mean = x.mean(0)
            self.means.append(Pair(mean, Record(float(mean.sum()))))
            self.recent.append(mean)
            self.by_name.setdefault("counts", collections.Counter())[len(self.means) % 2] += 1
            self.by_name.setdefault("lists", collections.defaultdict(list))[len(self.means)] += [1]
            self.stats.calls += 1
            self.word += "a"
            self.packed = tightfit.pack(mean + self.kept() / 9, "int8")
            if len(self.means) == 2:
                self.phase, self.current = Phase.LATE, [self.net[2]]
            with self.streams.fork("noise"):
                x = x + torch.rand(4)
        return self.net(x - self.kept() / 9) * (1 + self.current[0].bias.detach().sum())

    def kept(self):
        total = sum(pair.mean + pair.count.mean for pair in self.means) + sum(self.recent)
        total += sum(self.by_name.get("counts", {}).values()) + len(self.by_name.get("lists", ()))
        total += self.stats.calls + len(self.word) + self.phase.value
        return total + (0 if self.packed is None else self.packed.unpack())

class PackedMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "squash": torch.tanh})

    @torch.no_grad()
    def step(self):
        for weight in (group := self.param_groups[0])["params"]:
            state = self.state[weight]
            mean = weight.grad + (state["mean"].unpack() * 0.9 if state else 0)
            state["mean"] = tightfit.pack(mean, "int8")
            weight.sub_(group["squash"](mean), alpha=group["lr"])

class OwnAdam(torch.optim.Adam):
    pass

TOTAL, SEEN, NOISE = 0.0, [], np.random.default_rng(0)

def in_globals(step):
    global TOTAL
    TOTAL += NOISE.random()
    SEEN.append(step.number)
    return {"mine": TOTAL + sum(SEEN)}

class InTheClass:
    calls, seen = 0, []

    def after_step(self, step):
        InTheClass.calls += 1
        self.seen.append(step.number)
        return {"mine": self.calls + sum(self.seen)}

def in_a_closure():
    total = 0

    @torch.no_grad()
    def after_step(step, seen=[]):
        nonlocal total
        total += step.number
        seen.append(step.number)
        return {"mine": total + sum(seen)}

    return after_step

class InAHook:
    def __init__(self, model):
        outputs = []

        def centre(module, inputs, output):
            if torch.is_grad_enabled():
                outputs.append(output.detach().mean())
            return output - sum(outputs)

        model[1].register_forward_hook(centre)

    def after_step(self, step):
        pass

def on_torchs_module(step):
    step.model[0].seen = [*getattr(step.model[0], "seen", ()), step.number]
    return {"mine": sum(step.model[0].seen)}

def compiled():
    return nn.Sequential(torch.compile(plain(), backend="eager"))

class CompiledAverage:
    def __init__(self, model):
        self.average = torch.compile(plain(), backend="eager")
        self.same = torch.compile(model, backend="eager")

    @torch.no_grad()
    def after_step(self, step):
        for mean, weight in zip(self.average.parameters(), step.model.parameters()):
            mean.lerp_(weight, 0.5)
        return {"mine": (self.average(step.batch[0]) + self.same(step.batch[0])).sum()}

class NothingToLose:
    def __init__(self, folder):
        self.lock, self.loader, self.act = threading.Lock(), DataLoader(points()[1]), F.gelu
        self.unused, self.handle = itertools.cycle("ab"), None

    def before_step(self, step):
        self.handle = step.model[1].register_forward_hook(lambda _, inputs, output: output * 2)

    def after_step(self, step):
        self.handle.remove()
        self.last = step.folder / str(step.number)
        return {"mine": sum(self.act(x).sum() for x, _ in self.loader)}

class Loses:
    def __init__(self, model, what):
        self.what, self.act, self.rates = what, F.relu, iter([0.5] * 9)
        self.first, self.second = [], []
        self.handle = model[0].register_forward_hook(lambda _, inputs, output: output * 2)
        if what == "generator":
            self.numbers = (number for number in range(9))

    def after_step(self, step):
        if step.number != 2:
            return
        match self.what:
            case "iterator": next(self.rates)
            case "generator": next(self.numbers)
            case "function": self.act = F.gelu
            case "alias": self.second = self.first
            case "hook": step.model[1].register_forward_hook(lambda _, inputs, output: -output)
            case "no_hook": self.handle.remove()
            case "gradient_hook": step.model[0].weight.register_hook(torch.sign)
            case "module": step.model[1] = nn.Tanh().eval()
            case "pruning": nn.utils.prune.l1_unstructured(step.model[0], "weight", 0.5)

class Unseeded(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + np.random.default_rng().random(), target

def unseeded():
    return [Unseeded(*each.tensors) for each in points()]
"""
CALLBACK = "+callbacks.mine._target_=keeps."


@pytest.fixture
def start(start, write_module):
    """Each job imports the module anew, as a new process would."""
    write_module("keeps", KEEPS)
    say_once.cache_clear()

    def job(*arguments, **options):
        sys.modules.pop("keeps", None)
        return start(*arguments, **options)

    return job


@pytest.mark.parametrize(
    "overrides",
    [
        "model._target_=keeps.Remembers",
        "optim=custom optim._target_=keeps.PackedMomentum optim.lr=0.1",
        *(f"{CALLBACK}{name}" for name in ("in_globals", "InTheClass", "in_a_closure", "InAHook")),
        *(f"{CALLBACK}{name}" for name in ("on_torchs_module", "NothingToLose")),
        # What a saving adds to the model and the optimiser is no state of the user's.
        *(
            pytest.param(overrides, marks=pytest.mark.slow)
            for overrides in (
                "model._target_=keeps.compiled",
                f"{CALLBACK}CompiledAverage",
                "ckpt=fit optim=custom optim._target_=keeps.OwnAdam",
                "ckpt=fit ckpt.offload=spill optim=adamw",
                "ckpt=auto precision=fp8 precision.switch_after=2 precision.switch_to=bf8",
            )
        ),
    ],
)
def test_state_is_restored(start, capsys, overrides):
    unbroken = start(f"{RUN} {overrides}", "unbroken")
    folder = start(f"{RUN} {overrides}", stop_in=3)
    start("resume=run", stop_in=1)
    start("resume=run")
    assert_same_run(folder, unbroken, but=("time/", "memory/"))
    assert "warning" not in capsys.readouterr().err


def test_a_trained_model_has_what_its_containers_held(start):
    loss = summary_of(run := start(f"{RUN} model._target_=keeps.Remembers"))["val/loss"]
    assert summary_of(start("evaluate=run", "scored"))["val/loss"] == loss
    inputs, targets = sys.modules["keeps"].points()[1].tensors
    found = torch.nn.functional.cross_entropy(load_model(run)(inputs), targets)
    assert found.item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("what", "named"),
    [
        ("iterator", "callbacks.mine.rates"),
        ("generator", "callbacks.mine.numbers"),
        ("function", "callbacks.mine.act"),
        ("alias", "whether callbacks.mine.first and callbacks.mine.second are one object"),
        ("hook", "model.1: hook 0"),
        ("no_hook", "model.0: hook 0"),
        ("gradient_hook", "model.0.weight: hook 0"),
        ("module", "model.1"),
        ("pruning", "model.0.weight_orig"),
    ],
)
def test_a_resume_that_would_lose_state_is_refused(start, what, named):
    folder = start(f"{RUN} {CALLBACK}Loses +callbacks.mine.what={what}", stop_in=3)
    before = files_of(folder)
    with pytest.raises(UsageError, match=f"cannot hold {named}, .*allow=unstored_state"):
        start("resume=run")
    assert files_of(folder) == before
    if what == "pruning":
        with pytest.raises(UsageError, match=r"added or removed 0\.weight"):
            start("resume=run allow=unstored_state")
    else:
        assert summary_of(start("resume=run allow=unstored_state"))["status"] == "finished"


def test_a_model_that_has_lost_a_hook_is_not_scored(start, capsys):
    start(f"{RUN} {CALLBACK}Loses +callbacks.mine.what=hook")
    assert "resuming this run will be refused" in capsys.readouterr().err
    for source in ("run", "run/best.pt"):
        with pytest.raises(UsageError, match=r"cannot hold model\.1: hook 0"):
            start(f"evaluate={source}", "scored")


def test_a_score_that_depends_on_a_callbacks_hook_is_refused(start):
    start(f"{RUN} {CALLBACK}InAHook")
    with pytest.raises(UsageError, match="but the run's validation gave"):
        start("evaluate=run", "scored")
    loss = summary_of(start(f"{RUN} {CALLBACK}in_globals"))["val/loss"]
    assert summary_of(start("evaluate=run", "scored"))["val/loss"] == loss


def test_data_that_no_seed_decides_is_not_resumed(start):
    start(f"{RUN} data._target_=keeps.unseeded", stop_in=3)
    with pytest.raises(UsageError, match="other samples each time"):
        start("resume=run")
    assert summary_of(start("resume=run allow=unstored_state"))["status"] == "finished"


@pytest.mark.parametrize("dtype", [">f4", ">i8"])
def test_an_array_that_no_tensor_can_hold_is_left_out_and_watched(dtype):
    array, encoder = np.zeros(3, dtype), Encoder()
    encoder.encode({"sums": array}, "mine")
    before = encoder.fingerprints()
    assert before == encoder.fingerprints()
    array[1] = 1
    assert before != encoder.fingerprints()


def test_a_package_of_another_environment_is_not_the_users_code(tmp_path):
    assert is_users_file(str(tmp_path / "mine.py"))
    assert not is_users_file(str(tmp_path / "site-packages" / "theirs.py"))
