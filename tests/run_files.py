"""Reads run folders without the lab's own code."""

import json

import torch
from bits import assert_same_bits


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def snapshot_of(folder):
    return torch.load(folder / "snapshot.pt", weights_only=True)


def weights_of(folder):
    return snapshot_of(folder)["model"]


def files_of(folder):
    """Without the lock, which is an empty and hidden file."""
    return {path: path.read_bytes() for path in folder.rglob("*") if _is_content(path)}


def assert_same_run(folder, other, but=("time/",)):
    def untimed(row):
        return {key: value for key, value in row.items() if not key.startswith(but)}

    assert list(map(untimed, rows_of(folder))) == list(map(untimed, rows_of(other)))
    assert untimed(summary_of(folder)) == untimed(summary_of(other))
    assert_same_bits(weights_of(folder), weights_of(other))
    # A short run's weights may not show a lost scale history, since scales are powers of two.
    for key in ("buffers", "loss_scale"):
        states = ([rank[key] for rank in snapshot_of(each)["ranks"]] for each in (folder, other))
        torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


def _is_content(path):
    return path.is_file() and path.name != ".lock"
