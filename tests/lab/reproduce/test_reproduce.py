"""The paper tables at smoke scale, and the recipes of the scales that are too long to run here."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from run_files import assert_same_run, files_of

from tightfit.lab.config import composed, read_settings
from tightfit.lab.report.runs import Group
from tightfit.lab.report.tables import ACCURACY, cell
from tightfit.lab.reproduce import cli, positnn, workspace
from tightfit.lab.reproduce.gpipe import gpipe, idle_share

SCRIPT = Path(__file__).parents[3] / "scripts" / "reproduce.py"


def rows_in(folder):
    lines = (folder / "table.md").read_text().splitlines()
    return [line[2:-2].split(" | ") for line in lines if line.startswith("| ")][2:]


@pytest.mark.slow
def test_every_table_at_smoke_scale_and_nothing_twice(tmp_path, monkeypatch):
    command = [sys.executable, SCRIPT, "--scale", "smoke", "--out", tmp_path, "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    tables = {name: rows_in(tmp_path / "smoke" / name) for name in cli.TABLES}
    assert all(tables.values())

    probed, published = tables["formats"][::2], tables["formats"][1::2]
    assert [row[2:] for row in probed] == [row[2:] for row in published]
    assert [row[2:4] for row in tables["revolve"]] == [["15", "15"], ["122", "122"]]
    assert [row[1:4] for row in tables["gpipe"]] == [[f"{x}%"] * 3 for x in (75.0, 60.0, 42.9)]
    assert tables["resnet"][0][1:3] == ["269,722"] * 2
    assert tables["revnet"][0][1:3] == ["464,890"] * 2
    assert tables["resnet"][0][5] == tables["nanogpt"][2][4] == "not run"  # CIFAR, and a GPU
    nearest, _, stochastic = tables["fp4_error"]
    for row in (nearest, stochastic):
        assert float(row[2]) == pytest.approx(float(row[3]), rel=0.02)
    for name in ("sublinear", "truncation"):
        assert (tmp_path / "smoke" / name / f"{name}.png").exists()

    before = files_of(tmp_path)
    monkeypatch.setattr(sys, "argv", [*map(str, command[1:]), "resnet", "revolve", "nanogpt"])
    monkeypatch.setattr(cli, "keep_freed_memory", lambda: None)
    monkeypatch.delattr("tightfit.measure")  # which every run and measurement calls
    cli.main()
    changed = {path.name for path, content in files_of(tmp_path).items() if content != before[path]}
    assert changed == {"log.txt"}


@pytest.mark.slow
def test_the_stages_of_the_gpipe_table_share_the_activations_evenly(tmp_path):
    space = workspace.Workspace("cpu", tmp_path, torch.device("cpu"))
    space.by_scale = lambda **_: (56, 16)
    space.measured = lambda name, measure: measure() if name.startswith(("plain", "1 ")) else 1
    (sheet,) = gpipe(space)
    # A quarter for one of four stages, and their inputs. Balanced by weights, it is over half.
    assert 25 < float(sheet.rows[0][5].rstrip("%")) < 40


@pytest.mark.slow
def test_a_run_that_cannot_start_is_not_run_and_workers_give_the_same_results(tmp_path):
    def trained(name, workers):
        space = workspace.Workspace("smoke", tmp_path / name, torch.device("cpu"), workers)
        setting = "model=convnet train.max_steps=1 wandb.mode=disabled"
        absent = f"data=cifar10 data.download=false data.root={tmp_path}"
        groups = space.trained(setting, {"absent": absent, "sample": ""}, seeds=1)
        assert cell(groups["absent"], ACCURACY) == "not run"
        assert ["cannot load cifar10" in failure for failure in space.failures] == [True]
        return groups["sample"].runs[0].folder.path

    assert_same_run(trained("spread", workers=2), trained("here", workers=1))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("resnet", {"data": "cifar10", "steps": 64_000, "batch": 128, "decay": 1e-4}),
        ("revnet", {"data": "cifar10", "steps": 80_000, "batch": 100, "decay": 2e-4}),
        ("nanogpt", {"data": "shakespeare", "steps": 5000, "batch": 64, "decay": 0.1}),
        ("fp8", {"data": "shakespeare", "steps": 5000}),
        ("truncation", {"data": "fashion_mnist"}),
        ("rounding", {"data": "fashion_mnist"}),
        ("posits", {"data": "fashion_mnist", "batch": 64}),
    ],
)
def test_the_paper_scale_has_the_papers_recipes(tmp_path, table, expected):
    class Asked(Exception):
        pass

    class Noting(workspace.Workspace):
        def trained(self, setting, variants, seeds):
            raise Asked(f"{setting} {list(variants.values())[-1]}")

    with pytest.raises(Asked) as caught:
        cli.TABLES[table](Noting("paper", tmp_path, torch.device("cpu")))
    settings = read_settings(composed(str(caught.value).split())[0])
    found = {
        "data": settings.data.name,
        "steps": settings.train.max_steps,
        "batch": settings.train.batch_size,
        "decay": settings.optim.weight_decay,
    }
    assert expected.items() <= found.items()
    if settings.data.name == "cifar10":  # no recipe may run out of epochs
        assert settings.train.epochs * (50_000 // found["batch"]) >= found["steps"]
    if table == "nanogpt":
        assert (settings.model["width"], settings.data.context) == (384, 256)


def test_without_rounding_the_loss_and_update_of_positnn_are_torchs():
    torch.manual_seed(0)
    ours = positnn.LeNet5(10)
    theirs = copy.deepcopy(ours)
    own = positnn.PositSGD(ours.parameters(), 0.1, 0.5, "fp32", "fp32", divisor=8)
    torchs = torch.optim.SGD(theirs.parameters(), 0.1, 0.5)
    for _ in range(3):
        images, labels = torch.randn(8, 1, 28, 28), torch.randint(10, (8,))
        losses = [
            positnn.cross_entropy(ours(images), labels, "fp32"),
            F.cross_entropy(theirs(images), labels),
        ]
        torch.testing.assert_close(*losses)
        for loss, optimizer in zip(losses, (own, torchs), strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_narrow_loss_gives_no_gradient_to_a_target_that_is_nearly_sure():
    logits = torch.tensor([[3.0, 0.0]], requires_grad=True)
    positnn.cross_entropy(logits, torch.tensor([0]), "posit8").backward()
    # e^-3 is 3/64 in posit8, and 1 + 3/64 is 1.
    assert logits.grad.tolist() == [[0, 3 / 64]]


def test_the_idle_share_shows_a_schedule_that_does_not_overlap():
    one_after_another = [(batch, stage) for batch in range(8) for stage in range(4)]
    assert idle_share(one_after_another) > 0.6
    assert idle_share(sorted(one_after_another, key=sum)) == pytest.approx(3 / 11)


def test_a_group_with_no_runs_is_not_run():
    assert cell(Group([]), ACCURACY) == cell(None, ACCURACY) == "not run"
