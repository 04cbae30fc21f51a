"""`--help`. Hydra's own takes longer to list the groups than all the rest takes together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tightfit.lab.keys import config_folder

_FLAGS = ("--help", "-h")
_START = """\
Trains a model in less memory or fewer bits, and measures what that saves and costs.

Choose an option with GROUP=OPTION, set a key with KEY=VALUE, and add one with +KEY=VALUE.
In a checkout, `python train.py` is the same command.

  tightfit-train model=resnet56 ckpt=auto precision=bf8      trains with two savings
  tightfit-train model=gpt data.path=novel.txt               trains on your own text
  tightfit-train optim=custom optim._target_=torch.optim.RMSprop +optim.alpha=0.9
  tightfit-train model=huggingface model.name=distilbert/distilgpt2 data=text
  tightfit-train resume=RUN                                  goes on with a stopped run
  tightfit-train evaluate=RUN precision=mxfp4                scores a run in another format
  tightfit-train init=RUN optim.lr=0.01                      starts from a run's weights
  tightfit-train -m precision=fp32,bf8 seed=0,1              runs a sweep
  tightfit-report FOLDER                                     makes its tables and plots
  tightfit-export RUN FOLDER                                 writes a run's weights as safetensors
  tightfit-frontier model=resnet56                           draws memory against time for each ckpt

The groups and their options:
"""


@contextmanager
def showing_help(arguments: list[str], own_folders: Sequence[str]) -> Iterator[None]:
    """If help is asked for, this prints it around the config, which it has Hydra print."""
    if not {*_FLAGS} & {*arguments}:
        yield
        return
    others = (word for word in arguments if word not in (*_FLAGS, "-m", "--multirun"))
    arguments[:] = [*others, "--cfg", "job"]
    folders = [config_folder(), *map(Path, own_folders)]
    options: dict[str, set[str]] = {}
    for file in (file for folder in folders for file in folder.glob("[!.]*/*.yaml")):
        options.setdefault(file.parent.name, set()).add(file.stem)
    print(_START)
    for group, names in sorted(options.items()):
        print(f"{group}: {', '.join(sorted(names))}")
    print("\nThe keys, as this command line would set them:\n")
    yield
    print("\ndocs/config.md explains each key. --hydra-help lists Hydra's own flags.")
