"""Runs a test file's function on two ranks of a gloo group, on the loopback interface."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def assert_passes(file, folder):
    """Runs `file` as a script, which calls `start`. A process that has threads cannot fork."""
    paths = [str(Path(__file__).parent), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, file, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def start(function):
    """Each rank calls `function(folder)`."""
    arguments = function, Path(sys.argv[1])
    torch.multiprocessing.start_processes(_as_a_rank, arguments, 2, start_method="fork")


def _as_a_rank(rank, function, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, patience = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=180)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    function(folder)
    dist.destroy_process_group()
