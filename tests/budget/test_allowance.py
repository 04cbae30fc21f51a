"""Parking in place of recomputing stays within an iteration's traffic."""

from tightfit.budget.guard.allowance import ParkingAllowance
from tightfit.storage.homes import Traffic

WEIGHTS = 1000
PRICES = [0.5, 2, 2, 2, 2, 9, 9]  # in the order of eviction, each for 100 bytes


def parked_prices(pages_written):
    allowance = ParkingAllowance(price=1)
    for _ in range(4):
        parked = [price for price in PRICES if allowance.takes(price, 100)]
        moved = 100 * len(parked)
        allowance.end_iteration(Traffic(2 * WEIGHTS + moved, pages_written + moved), WEIGHTS)
    return parked


def test_the_writes_that_pages_leave_go_to_the_dearest_tensors():
    assert parked_prices(4 * WEIGHTS) == []
    assert parked_prices(3600) == [2, 9, 9]
    assert parked_prices(0) == PRICES[1:]
