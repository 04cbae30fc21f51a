"""The budget holds over a whole run, in any loop. The meter is torch's profiler."""

import gc

import pytest
from loops import LOOPS, assert_holds

import tightfit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def peak_of(function):
    gc.collect()
    return tightfit.measure(function).peak_bytes


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_keeps_its_budget(name):
    assert_holds(name, peak_of)
