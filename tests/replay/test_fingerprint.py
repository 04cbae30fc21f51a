"""Changes that a careless checksum would miss."""

import pytest
import torch

import tightfit
from tightfit.replay.fingerprint import fingerprint

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])


def test_two_flipped_signs_do_not_cancel(dtype):
    x = torch.randn(1000).to(dtype)
    for distance in range(1, 200):
        flipped = x.clone()
        flipped[[3, 3 + distance]] *= -1
        assert fingerprint(flipped, whole=True) != fingerprint(x, whole=True), distance


def test_nor_do_all_of_them(dtype):
    for x in torch.randn(200, 256).to(dtype):
        assert fingerprint(-x, whole=True) != fingerprint(x, whole=True)


VIEWS = {
    "columns": lambda x: x[..., 1:4],
    "every other": lambda x: x[::2, 1:, ::2].transpose(0, 2),
    "expanded": lambda x: x[1, :, None].expand(-1, 3, -1),
    "windows": lambda x: x[:2].unfold(2, 3, 2),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_is_read_in_all_its_elements_and_no_others(view, dtype):
    x = torch.randn(3, 4, 6).to(dtype)
    expected = fingerprint(view(x), whole=True)
    its_own = view(torch.arange(x.numel()).view(x.shape))
    for position in range(x.numel()):
        other = x.clone()
        other.view(-1)[position] *= -1
        assert (fingerprint(view(other), whole=True) != expected) == (position in its_own)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_is_read_without_a_copy(view, dtype):
    x = view(torch.randn(3, 256, 256).to(dtype))
    assert tightfit.measure(lambda: fingerprint(x, whole=True)).peak_bytes == 0
