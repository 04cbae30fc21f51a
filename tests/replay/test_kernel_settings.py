import contextlib

import pytest
import torch
import torch.nn.functional as F
from hazards import finish
from plans import under_whims
from torch import backends, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from twin import Log, assert_exact, batch, checkpointer

from tightfit.replay.kernel_settings import current_settings, switch_to


@contextlib.contextmanager
def setting(holder, name, value):
    before = getattr(holder, name)
    setattr(holder, name, value)
    yield
    setattr(holder, name, before)


@pytest.fixture(autouse=True)
def _settings_are_put_back():
    before = current_settings()
    yield
    switch_to(before)


def attention_in_math(run):
    x = batch(2, 4, 64, 16)
    with sdpa_kernel(SDPBackend.MATH):
        y = run(lambda x: F.scaled_dot_product_attention(x * 2, x, x).sin(), x)
    return finish(y, x)


def convolution_without_onednn(run):
    model, x = nn.Sequential(nn.Conv2d(16, 16, 3), nn.GELU()), batch(4, 16, 40, 40)
    with setting(backends.mkldnn, "enabled", False):
        y = run(lambda x: model(x).sin(), x)
    return finish(y, model, x)


@pytest.mark.parametrize("step", [attention_in_math, convolution_without_onednn])
@pytest.mark.parametrize("run", [checkpointer(), checkpointer(True), under_whims(None)])
def test_a_replay_takes_the_forwards_kernels(step, run):
    assert_exact(step, run)


@pytest.mark.parametrize(
    ("holder", "name", "value"),
    [
        (backends.cudnn, "allow_tf32", False),
        (backends.cudnn, "benchmark", True),
        (backends.cudnn, "deterministic", True),
        (backends.cudnn, "enabled", False),
        (backends.cuda.matmul, "allow_tf32", True),
        (backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
        (backends.cuda.matmul, "fp32_precision", "tf32"),
        (backends.cudnn.conv, "fp32_precision", "ieee"),
        (backends, "fp32_precision", "ieee"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_replay_sees_the_forwards_setting_and_the_backward_its_own(holder, name, value):
    seen, x, usual = Log(), batch(), getattr(holder, name)

    def region(x):
        seen.append(getattr(holder, name))
        return x.sin()

    x.register_hook(lambda _: seen.append(getattr(holder, name)))
    with setting(holder, name, value):
        y = checkpointer()(region, x)
    before = current_settings()
    y.sum().backward()
    assert seen == [value, value, usual]
    assert current_settings() == before


def test_deterministic_algorithms_are_replayed():
    seen = Log()
    torch.use_deterministic_algorithms(True)
    y = checkpointer()(
        lambda x: seen.append(torch.get_deterministic_debug_mode()) or x.sin(), batch()
    )
    torch.use_deterministic_algorithms(False)
    y.sum().backward()
    assert (seen, torch.get_deterministic_debug_mode()) == ([2, 2], 0)


def test_a_replay_runs_on_the_forwards_number_of_threads():
    seen, usual = Log(), torch.get_num_threads()
    torch.set_num_threads(usual + 1)
    y = checkpointer()(lambda x: seen.append(torch.get_num_threads()) or x.sin(), batch())
    torch.set_num_threads(usual)
    y.sum().backward()
    assert (seen, torch.get_num_threads()) == ([usual + 1, usual + 1], usual)


@pytest.mark.usefixtures("no_collector")
def test_autograds_threads_are_off_only_during_a_backward_that_may_replay(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr("tightfit.replay.kernel_settings.accelerator_in_use", lambda: "a device")
    seen, x, is_on = [], batch(), torch.autograd.is_multithreading_enabled
    x.register_hook(lambda _: seen.append(is_on()))
    first, second = (checkpointer()(torch.sin, x).sum() for _ in range(2))
    for loss in (first, second, x.sum()):
        assert is_on()
        loss.backward()
    assert (seen[0], seen[-1], is_on()) == (False, True, True)
