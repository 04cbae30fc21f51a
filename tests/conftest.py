import gc
import os
import signal
import tempfile
import threading

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("run_files")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
os.environ["WANDB_DATA_DIR"] = tempfile.gettempdir()  # where it stages a table

# A shell's background job inherits an ignored SIGINT, and the tests of interrupts need to get it.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers share the cores. Their threads would spin, waiting for one another's turn.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_other_threads(monkeypatch):
    """Beside a thread, such as one that an earlier test has left, a replay that differs reruns."""
    monkeypatch.setattr(threading, "active_count", lambda: 1)


@pytest.fixture
def no_collector():
    """Memory must be freed by reference counts alone."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=[False, True], ids=["default", "reentrant"])
def reentrant(request):
    return request.param
