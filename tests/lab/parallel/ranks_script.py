"""Run by torchrun: trains each job of a JSON file in turn, so that the ranks start only once."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

from tightfit.lab.config import composed
from tightfit.lab.data import text_batches
from tightfit.lab.errors import UsageError
from tightfit.lab.runs import jobs
from tightfit.lab.train import loop
from tightfit.lab.train.trainer import Trainer

RANK = int(os.environ["RANK"])


class Watched(Trainer):
    """Notes what the ranks must agree on, and on request makes one of them overflow or stop."""

    notes = None

    def backward(self, batch):
        self.notes["samples"] = len(batch[1])
        self.notes["draw"] = torch.rand(1, generator=torch.default_generator.clone_state()).item()
        if self.notes["stops"] and RANK == 1 and len(self.notes["moved"]) == 1:
            signal.raise_signal(signal.SIGTERM)
        backward = self.engine.backward
        if self.notes["overflow"] and RANK == 1 and len(self.notes["moved"]) == 1:
            backward = self._overflowing
        with mock.patch.object(self.engine, "backward", backward):
            return super().backward(batch)

    def update(self):
        before = self._checksum()
        super().update()
        self.notes["checksum"] = self._checksum()
        self.notes["moved"].append(self._checksum() != before)
        self.notes["scale"] = self.precision.scaler.get_scale()

    def _overflowing(self, batch):
        weight = self.optimizer.param_groups[0]["params"][-1]
        if isinstance(weight, DTensor):  # in this rank's shard alone
            loss = type(self.engine).backward(self.engine, batch)
            weight.grad.to_local().fill_(torch.inf)
            return loss
        with weight.register_hook(lambda gradient: gradient + torch.inf):
            return type(self.engine).backward(self.engine, batch)

    def _checksum(self):
        weights = [w.detach() for group in self.optimizer.param_groups for w in group["params"]]
        local = [w.to_local() if isinstance(w, DTensor) else w for w in weights]
        return sum(weight.double().square().sum().item() for weight in local)


def main(folder):
    loop.Trainer, text_batches._SAMPLE_LENGTH = Watched, 3
    notes = {}
    for name, overrides in json.loads((folder / "jobs.json").read_text()).items():
        asked = {"overflow": "overflow" in name, "stops": "stopped" in name}
        Watched.notes = notes[name] = {**asked, "moved": []}
        config, origin = composed(overrides)
        (folder / name).mkdir(exist_ok=True)
        try:
            jobs.run_job(config, folder / name, origin, in_sweep=False)
        except UsageError as error:
            notes[name]["error"] = str(error)
        except SystemExit:
            notes[name]["stopped_after"] = len(notes[name]["moved"])
            config, origin = composed([f"resume={folder / name}"])
            jobs.run_job(config, folder, origin, in_sweep=False)
    (folder / f"rank{RANK}.json").write_text(json.dumps(notes))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
