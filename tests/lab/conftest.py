import functools
import os
import signal
import sys

import pytest
from configs import composed
from run_files import rows_of

from tightfit.lab.config import read_settings
from tightfit.lab.data import text_batches
from tightfit.lab.data.images import ImageData, Split
from tightfit.lab.data.sources import FashionSample
from tightfit.lab.runs.jobs import run_job
from tightfit.lab.train.trainer import Trainer

_read_sample = functools.cache(FashionSample().read)


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def settings_of():
    return lambda *overrides: read_settings(composed(*overrides)[0])


@pytest.fixture
def trainer_of(settings_of, tmp_path):
    def build(*overrides):
        settings = settings_of("device=cpu", *overrides)
        return Trainer(settings, settings.parallel.join(settings.device), tmp_path)

    return build


@pytest.fixture
def few_images(monkeypatch):
    """A tenth of the sample."""
    *splits, classes, _ = _read_sample()
    cut = [Split(*(x[: len(x) // 10] for x in split)) for split in splits]
    monkeypatch.setattr(FashionSample, "read", lambda _: ImageData(*cut, classes))


@pytest.fixture
def run(tmp_path, few_images, monkeypatch):
    """Trains here for a few steps; gives the folder and rows."""
    monkeypatch.setattr(text_batches, "_SAMPLE_LENGTH", 20)

    def start(*overrides, folder=None):
        folder = folder or tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir(exist_ok=True)
        quick = ["wandb.mode=disabled", "train.max_steps=3", "train.batch_size=16"]
        config, origin = composed(*quick, *overrides)
        run_job(config, folder, origin, in_sweep=False)
        return folder, rows_of(folder)

    return start


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Works in a user's folder, which has `text.txt` and the modules that the test writes."""
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 9)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(text_batches, "_SAMPLE_LENGTH", 5)
    names = []

    def write(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(source)

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def start(tmp_path, monkeypatch, few_images):
    """Trains here. With `stop_in`, a Ctrl-C arrives in the middle of that step of the process."""
    monkeypatch.setattr(text_batches, "_SAMPLE_LENGTH", 5)

    def job(overrides, name="run", stop_in=None):
        steps, step = [], Trainer.update

        def counted(self, *arguments):
            steps.append(None)
            if len(steps) == stop_in:
                signal.raise_signal(signal.SIGINT)
            return step(self, *arguments)

        (folder := tmp_path / name).mkdir(exist_ok=True)
        if "resume=" not in overrides:
            length = "" if "evaluate=" in overrides else "train.max_steps=8"
            overrides = f"wandb.mode=disabled {length} {overrides}"
        config, origin = composed(overrides)
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "update", counted)
            try:
                run_job(config, folder, origin, in_sweep=False)
            except KeyboardInterrupt:
                assert len(steps) == stop_in
        return folder

    return job
