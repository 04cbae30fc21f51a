"""These run on CUDA, or on the simulated device when `test_simulated_device.py` starts them."""

import functools
import os
from pathlib import Path

import pytest
import simulated_device
import torch

IS_SIMULATED = os.environ.get("TIGHTFIT_TEST_DEVICE") == "sim"
if IS_SIMULATED:
    simulated_device.install()
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def pytest_itemcollected(item):
    if not IS_SIMULATED and item.path.is_relative_to(Path(__file__).parent):
        is_simulated_only = item.get_closest_marker("simulated")
        item.add_marker(
            pytest.mark.skip("runs simulated") if is_simulated_only else pytest.mark.gpu
        )


@functools.cache
def _take_cublas_workspaces():
    """Each thread takes one for good, which would outweigh the first test's tiny model."""
    layer = torch.nn.Linear(8, 8).cuda()
    layer(torch.ones(8, 8).cuda().requires_grad_()).sum().backward()


@pytest.fixture(autouse=True)
def device():
    """A simulated test also fails if its streams race. A GPU's kernels are made to repeat."""
    if IS_SIMULATED:
        with simulated_device.counting() as counts:
            yield torch.device("sim", 0)
        assert counts.races == 0
    else:
        _take_cublas_workspaces()
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield torch.device("cuda", torch.cuda.current_device())
        torch.use_deterministic_algorithms(False)
    torch.autograd.set_multithreading_enabled(True)


@pytest.fixture
def by_default(device):
    """Tensors and modules are made on the device, so that the CPU's cases serve here too."""
    with device:
        yield
