"""The check, at run time, of how torch cuts its CPU kernels."""

from unittest import mock

import pytest
import torch

from tightfit.optim import spans
from tightfit.optim.pieces import can_be_cut


@pytest.fixture(autouse=True)
def _forget_the_answer():
    spans._try_cuts.cache_clear()
    yield
    spans._try_cuts.cache_clear()


def test_this_torch_cuts_as_assumed():
    assert can_be_cut(torch.ones(8))


def test_if_the_cuts_change_any_bit_a_weight_stays_whole():
    def leaving_elements_out(count, size):
        return [range(count - 50)]

    with mock.patch.object(spans, "spans_with_torchs_tails", leaving_elements_out):
        assert not can_be_cut(torch.ones(8))
