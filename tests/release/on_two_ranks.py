"""Runs a checkout's training commands under torchrun, on 127.0.0.1. They share one start."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

_LAUNCHER = (
    "-m torch.distributed.run --nnodes 1 --nproc-per-node 2 --local-addr 127.0.0.1 "
    "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
)


def train(checkout, folder, lines, stop_after=0):
    """With `stop_after`, Ctrl-C ends each command after that step."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(checkout / "src"), str(Path(__file__).parents[1])]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    script = ["-m", "release.on_two_ranks", checkout, str(stop_after), *lines]
    command = [sys.executable, *_LAUNCHER.split(), *script]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]


def _as_a_rank(checkout, stop_after, *lines):
    from release import commands, make_fixtures

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with mock.patch.object(dist, "destroy_process_group"):  # the next command needs it
        for line in lines:
            stopping = make_fixtures.interrupted_in(int(stop_after))
            with stopping if int(stop_after) else contextlib.nullcontext():
                commands.run_command(Path(checkout), "tightfit-train", line.split(), Path.cwd())
    dist.destroy_process_group()


if __name__ == "__main__":
    _as_a_rank(*sys.argv[1:])
