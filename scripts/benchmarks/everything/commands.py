"""Rows for the lab's commands. Each runs once, in a process of its own, as a user's would."""

import functools
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.everything.cases import Case

_IMPORT = "import torch"
_STEPS = 60
_IMAGES = {"200 images": 200, "4,000 images": 4000}
_TEXTS = {"100 kB": 10**5, "20 MB": 2 * 10**7}
_SWEEPS = {"1 run": 1, "8 runs": 8}


def cases(device: torch.device, folder: Path) -> Iterator[Case]:
    common = f"device={device.type} wandb.mode=disabled train.batch_size=16"
    images, text = "model=convnet", "model=gpt model.depth=1 model.width=32 data=text"

    @functools.cache
    def seconds(code: str, arguments: str = "", is_refused: bool = False) -> float:
        start, command = time.perf_counter(), [sys.executable, "-c", code, *arguments.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if bool(done.returncode) != is_refused:
            raise RuntimeError(f"{code} {arguments} has failed: {done.stderr}")
        return time.perf_counter() - start

    def command(module: str, arguments: str, is_refused: bool = False) -> float:
        return seconds(f"from tightfit.lab.{module} import main; main()", arguments, is_refused)

    def train(overrides: str, steps: int = _STEPS) -> float:
        return command("cli", f"{overrides} {common} train.max_steps={steps}")

    def sweep(runs: int) -> float:
        seeds = ",".join(map(str, range(runs)))
        return train(f"-m {images} seed={seeds} hydra.sweep.dir=sweep{runs}", steps=1)

    def report(runs: int) -> float:
        sweep(runs)
        return command("report.cli", f"sweep{runs}") / seconds(_IMPORT)

    def export() -> float:
        sweep(1)
        return command("export.cli", "sweep1/0 exported") / seconds(_IMPORT)

    def on_images(count: int) -> float:
        _write_images(folder / f"images{count}", count)
        own = f"data=image_folder data.path={folder}/images{count} data.size=28"
        return train(f"{images} {own}") / train(images)

    def on_text(size: int) -> float:
        letters = np.random.default_rng(0).integers(ord("a"), ord("z"), size, dtype=np.uint8)
        (path := folder / f"text{size}.txt").write_bytes(letters.tobytes())
        return train(f"{text} data.path={path} data.holdout=0.01", steps=1) / seconds(_IMPORT)

    def with_keys(keys: str) -> float:
        return train(f"{images} {keys}") / train(images)

    a_run = f"a plain run of {_STEPS} steps"
    yield Case("lab: --help", _IMPORT, lambda: command("cli", "--help") / seconds(_IMPORT))
    yield Case(
        "lab: a mistyped key", _IMPORT, lambda: command("cli", "sede=1", True) / seconds(_IMPORT)
    )
    yield Case("lab: start-up, one step and the end", _IMPORT, lambda: sweep(1) / seconds(_IMPORT))
    yield Case("lab: a sweep of 8 runs", "a sweep of 1", lambda: sweep(8) / sweep(1))
    for keys in ("train.snapshot_every=1", "ckpt=sequential precision=bf8"):
        yield Case(f"lab: {keys}", a_run, partial(with_keys, keys))
    for size, count in _IMAGES.items():
        yield Case(f"lab: a folder of {size}", a_run, partial(on_images, count))
    for size, count in _TEXTS.items():
        yield Case(f"lab: one step on a text of {size}", _IMPORT, partial(on_text, count))
    yield Case("lab: export", _IMPORT, export)
    for size, runs in _SWEEPS.items():
        yield Case(f"report: {size}", _IMPORT, partial(report, runs))


def _write_images(folder: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for number in range(count):
        (of_its_class := folder / f"class{number % 4}").mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(of_its_class / f"{number}.png")
