"""Changes that a careless checksum would miss."""

import pytest
import torch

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
