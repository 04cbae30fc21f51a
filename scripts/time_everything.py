"""Times each feature beside a baseline, and lists them worst first.

    python scripts/time_everything.py                       # all rows, in about five minutes
    python scripts/time_everything.py tiny_llama "AdamW*8bit"   # rows whose names match
    python scripts/time_everything.py --list

Run it on a quiet machine. The first run takes longer, since it compiles the kernels.
"""

import argparse
import fnmatch
import tempfile
from pathlib import Path

import torch
from benchmarks.everything import commands, kernels, training
from benchmarks.everything.cases import Case

from tightfit.lab.timing import keep_freed_memory


def _line(ratio: float, case: Case) -> str:
    return f"{ratio:8.2f}x  {case.name:64}{case.baseline}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="part of a name, or a glob")
    parser.add_argument("--list", action="store_true", help="name the rows, and time none")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device, patterns = torch.device(arguments.device), arguments.patterns or ["*"]
    keep_freed_memory()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases = [*kernels.cases(device), *training.cases(device, folder)]
        cases += commands.cases(device, folder)
        chosen = [c for c in cases if any(fnmatch.fnmatch(c.name, f"*{p}*") for p in patterns)]
        if not chosen:
            parser.error(f"no row matches {' or '.join(patterns)}; --list names them")
        if arguments.list:
            print(*(case.name for case in chosen), sep="\n")
            return
        rows = []
        for case in chosen:
            torch.manual_seed(0)
            rows.append((case.measure(), case))
            print(_line(*rows[-1]), flush=True)

    print(f"\nWorst first\n{'Time':>9}  {'Row':64}Baseline")
    for ratio, case in sorted(rows, key=lambda row: -row[0]):
        print(_line(ratio, case))


if __name__ == "__main__":
    main()
