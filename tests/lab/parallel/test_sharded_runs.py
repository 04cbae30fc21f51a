"""Under FSDP on two ranks, an optimiser's state goes on, whichever version has stored it."""

import json
import shutil

import pytest
import torch
from release import on_two_ranks, second_programs, stored
from run_files import assert_same_run, rows_of, snapshot_of

from tightfit.lab.runs.folder import RunFolder

VERSION_2 = stored.ROOT / "tests" / "lab" / "run_version_2"
STORED = second_programs.SHARDED_RUNS
ADAMW = STORED["sharded_adamw"]
OWN = f"{STORED['sharded_factored']} optim._target_="
CALLBACK = "+callbacks.mine._target_=awkward."
# Torch's distributed calls, if given the optimiser itself, refuse or spoil most of these.
RUNS = STORED | {
    "stateless": f"{ADAMW} optim=sgd optim.momentum=0",
    "8bit": f"{OWN}tightfit.AdamW model._target_=awkward.wide +optim.state_format=8bit",
    "nested": f"{OWN}awkward.Nested",
    "paused": f"{ADAMW} {CALLBACK}FreezesAWhile",
    "late": f"{ADAMW} {CALLBACK}NoGradientsAtFirst",
}
AWKWARD = """
import collections, torch
from torch import nn

def wide(classes):
    return nn.Sequential(nn.Linear(4, 4099), nn.Tanh(), nn.Linear(4099, classes))

class Nested(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, own = self.state[weight], weight.grad.to_local()
            past = state.setdefault("past", [])
            past.append(weight.grad.bfloat16())
            state.setdefault("norms", collections.deque(maxlen=2)).append(own.norm().item())
            state["own"] = state.get("own", 0) + own
            weight.sub_(sum(past[1:], past[0]).float(), alpha=0.01)
            weight.to_local().sub_(state["own"], alpha=0.01 * sum(state["norms"]))

class FreezesAWhile:
    def before_step(self, step):
        step.model[0].weight.requires_grad_(step.number not in (3, 4))

class NoGradientsAtFirst:
    def before_update(self, step):
        if step.number <= 3:
            step.optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    (folder / "awkward.py").write_text(AWKWARD)
    starts = [f"{second_programs.QUICK} {line} hydra.run.dir={name}" for name, line in RUNS.items()]
    on_two_ranks.train(stored.ROOT, folder, starts, stop_after=second_programs.STOPPED_AFTER)
    assert {snapshot_of(folder / name)["step"] for name in RUNS} == {second_programs.STOPPED_AFTER}

    stopped = [folder / name for name in RUNS]
    stopped += [stored.extract(f"second/runs/{name}", folder) for name in STORED]
    stopped.append(shutil.copytree(VERSION_2, folder / "version_2"))
    lines = [f"{start}-unbroken" for start in starts] + [f"resume={path}" for path in stopped]
    on_two_ranks.train(stored.ROOT, folder, lines)
    return folder


def losses_of(folder):
    return [row["train/loss"] for row in rows_of(folder)]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_has_the_unbroken_ones_bits(folder, name):
    assert_same_run(folder / name, folder / f"{name}-unbroken", but=("time/", "memory/"))


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED)
def test_a_run_of_the_second_release_ends_as_the_unbroken_one(folder, name):
    unbroken = losses_of(stored.extract(f"second/unbroken/{name}", folder))
    assert losses_of(folder / "second" / "runs" / name) == pytest.approx(unbroken, rel=1e-5)


@pytest.mark.slow
def test_a_run_folder_of_format_version_2_ends_as_the_unbroken_one(folder):
    """Never make this folder again: it stands for those that users have stored."""
    assert snapshot_of(VERSION_2)["format_version"] == 2
    unbroken = json.loads((VERSION_2 / "unbroken_losses.json").read_text())
    assert losses_of(folder / "version_2") == pytest.approx(unbroken, rel=1e-5)


def test_the_shards_of_version_1_get_the_layout_of_version_2(tmp_path):
    """The two fixtures are of the same command."""
    old = RunFolder(stored.extract("second/runs/sharded_factored", tmp_path)).read_snapshot()
    new = snapshot_of(VERSION_2)
    assert {entry["split_along"] for entry in new["gathered"].values()} == {0, None}
    assert old["gathered"].keys() == new["gathered"].keys()
    for name, entry in new["gathered"].items():
        assert old["gathered"][name]["split_along"] == entry["split_along"]
        assert old["gathered"][name]["whole"].shape == entry["whole"].shape
    assert [x["optimizer"] for x in old["ranks"]] == [x["optimizer"] for x in new["ranks"]]


def test_equal_shards_of_version_1_are_not_taken_for_replicas(tmp_path):
    snapshot = snapshot_of(folder := stored.extract("second/runs/sharded_factored", tmp_path))
    for rank in snapshot["ranks"]:
        rank["optimizer"]["state"][0]["rows"].zero_()
    torch.save(snapshot, folder / "snapshot.pt")
    rows = RunFolder(folder).read_snapshot()["gathered"]["0"]
    assert (rows["whole"].shape, rows["split_along"]) == ((8, 1), 0)
