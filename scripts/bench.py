"""Prints tightfit's speed and memory figures: `python scripts/bench.py [SECTION ...]`.

Times are ratios to a baseline in the same run, so run it on a quiet machine. It needs torchvision,
and transformers for the language models, but nothing else of the lab's. It stays offline, so
fetch the models that `benchmarks/trainers/` names with `hf download NAME`.
"""

import argparse
import functools
import os
import platform

import torch
from benchmarks import (
    checkpoints,
    formats,
    larger,
    lengths,
    logits,
    optimizers,
    paging,
    plans,
    recipes,
    resident,
    resnet56,
    reversible,
    total,
    trainers,
)

from tightfit.lab import timing

SECTIONS = {
    "formats": formats.run,
    "recipes": recipes.run,
    "resnet56": resnet56.run,
    "checkpoints": checkpoints.run,
    "plans": plans.run,
    "logits": logits.run,
    "total": total.run,
    "paging": paging.run,
    "lengths": lengths.run,
    "optimizers": optimizers.run,
    "resident": resident.run,
    "reversible": reversible.run,
    "trainers": trainers.run,
    "larger": larger.run,
}
ONE_TRAINER = {
    f"trainers:{name}": functools.partial(trainers.run_one, name) for name in trainers.JOBS
}
SECTIONS |= ONE_TRAINER
ON_REQUEST = {"larger", *ONE_TRAINER}  # "larger" takes 45 GB of disk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--pairs", type=int, default=21, help="timed pairs for each step")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}; use {', '.join(SECTIONS)}")

    # Importing bitsandbytes, as peft does, would ask the hub for a kernel, and TRL reports its use.
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    device = torch.device(arguments.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"torch {torch.__version__} on {name}, {torch.get_num_threads()} threads")
    timing.keep_freed_memory()
    torch.backends.cudnn.deterministic = True
    for section in arguments.sections or [name for name in SECTIONS if name not in ON_REQUEST]:
        torch.manual_seed(0)
        SECTIONS[section](device, arguments.pairs)


if __name__ == "__main__":
    main()
