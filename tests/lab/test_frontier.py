"""`tightfit-frontier` gives the peaks that runs with the same settings report."""

import csv
import sys

import pytest
from run_files import summary_of

from tightfit.lab import frontier

GPT = "model=gpt model.depth=4 model.width=16 data.path=text.txt data.context=8 train.batch_size=4"


@pytest.fixture
def command(write_module, monkeypatch):
    monkeypatch.setattr(frontier, "keep_freed_memory", lambda: None)  # it would outlast the test

    def run(words):
        monkeypatch.setattr(sys, "argv", ["tightfit-frontier", *words.split()])
        frontier.main()

    return run


@pytest.mark.slow
def test_each_point_has_the_peak_of_its_run(command, start, tmp_path, capsys):
    command(f"{GPT} --ckpt sequential,reversible --pairs 1 --out out")
    assert "ckpt=reversible is left out" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "out" / "frontier.csv").read_text().splitlines()))
    assert [row["setting"] for row in rows] == ["", "ckpt.segments=2", "ckpt.segments=4"]
    for row in rows:
        run = start(f"{GPT} train.max_steps=1 ckpt={row['strategy']} {row['setting']}")
        assert int(row["peak_bytes"]) == summary_of(run)["memory/step_peak_bytes"]
    assert (tmp_path / "out" / "frontier.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [("ckpt=block", "sets ckpt itself"), ("train.batchsize=2", "train.batch_size")],
)
def test_a_slip_is_one_line(command, words, message):
    with pytest.raises(SystemExit, match=message):
        command(words)
