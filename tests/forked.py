"""Runs the lab's command in a process of its own, forked from one that has imported it all."""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tightfit.lab.cli", "tightfit.lab.runs.hydra_job", "torch._dynamo"])
PATIENCE_SECONDS = 240


def _main(arguments, cwd, outputs):
    from tightfit.lab import cli

    os.chdir(cwd)
    for number, name in enumerate(outputs, start=1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_NOCTTY), number)
    sys.argv = ["tightfit-train", *arguments]
    cli.main()


class Command:
    def __init__(self, *arguments, cwd, terminal=None):
        self._outputs = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        words = [word for argument in arguments for word in str(argument).split()]
        names = [terminal or file.name for file in self._outputs]
        self.process = CONTEXT.Process(target=_main, args=(words, cwd, names))
        self.process.start()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if not self.process.is_alive() or time.monotonic() > deadline:
                self.process.kill()
                raise AssertionError(self.end().stderr)
            time.sleep(0.001)

    def end(self):
        self.process.join(PATIENCE_SECONDS)
        self.process.kill()
        self.returncode = self.process.exitcode
        self.stdout, self.stderr = (Path(file.name).read_text() for file in self._outputs)
        return self


def command(*arguments, cwd):
    return Command(*arguments, cwd=cwd).end()
