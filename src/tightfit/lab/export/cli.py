"""Writes a run's weights as safetensors, as the run's forward rounds them.

For a Hugging Face model, from_pretrained(FOLDER) then loads it, and its tokenizer too.
"""

from __future__ import annotations

import argparse

from tightfit.lab.errors import exiting_in_one_line
from tightfit.lab.files import user_path


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tightfit-export", description=__doc__)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder, or its best.pt")
    add("folder", metavar="FOLDER", help="where the files go; it must be new or empty")
    add("keys", metavar="KEY=VALUE", nargs="*", help="allow=, or the new place of data.path")
    kinds = parser.add_mutually_exclusive_group()
    for kind, meaning in (
        ("master", "the weights that the optimiser updated, without the forward's rounding"),
        ("packed", "the codes with their scales, for tightfit.lab.load_packed"),
    ):
        kinds.add_argument(f"--{kind}", dest="kind", action="store_const", const=kind, help=meaning)
    parser.set_defaults(kind="rounded")
    return parser.parse_intermixed_args()


def main() -> None:
    asked = _arguments()
    with exiting_in_one_line():
        from tightfit.lab.export.exporting import export  # after --help, which needs no torch

        export(asked.run, user_path(asked.folder), asked.kind, asked.keys)
