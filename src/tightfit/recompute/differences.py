"""Compares the results of two runs of a step: bit for bit, or within the kernels' own noise."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightfit.replay.fingerprint import Fingerprint, differing
from tightfit.replay.generators import same_state

Results = dict[str, Any]
"""By name, in the order in which the step made them: tensors, `Output`s and `Drawn`s."""

MARGIN = 30  # a few runs say little about how far the next may lie
_GROSS = 0.02  # a relative difference above this is more than rounding, even in bfloat16


@dataclass
class Output:
    """Outputs are compared by checksum, since keeping them all might not fit."""

    checksum: Fingerprint


@dataclass
class Drawn:
    """The state of a random generator."""

    state: Any


class PlainRuns:
    """Holds one plain run's results, and how far other plain runs have been from them."""

    def __init__(self, expected: Results):
        self.expected = expected
        self.noise: str | None = None
        """The first difference between plain runs."""
        self._first_noisy = len(expected)
        self._distances: dict[str, float] = {}
        self._is_only_rounding = True
        self._ignored: set[str] = set()

    def add_plain_run(self, found: Results) -> None:
        for place, name in enumerate({**self.expected, **found}):
            if (how := self._difference(name, found, "in one run", "in one run")) is None:
                continue
            if isinstance(found.get(name), Drawn):  # as when each call makes a new generator
                self._ignored.add(name)
                continue
            if place < self._first_noisy or self.noise is None:
                self._first_noisy, self.noise = place, how
            expected, other = self.expected.get(name), found.get(name)
            if (distance := _distance(expected, other)) is not None:
                self._distances[name] = max(distance, self._distances.get(name, 0))
            elif not (isinstance(expected, Output) and isinstance(other, Output)):
                self._is_only_rounding = False

    @property
    def noise_is_gross(self) -> bool:
        return not (self._is_only_rounding and self._usual_noise() <= _GROSS)

    def first_difference(self, found: Results) -> str | None:
        """The first that the plain runs' differences do not account for."""
        usual = self._usual_noise()
        # Noise in one gradient may, in another run, show in any of them first.
        gradients = (n for n, name in enumerate(self.expected) if name.startswith("gradient"))
        noisy_from = min(self._first_noisy, next(gradients, len(self.expected)))
        for place, name in enumerate({**self.expected, **found}):
            how = self._difference(name, found, "with the savings", "without the savings")
            may_be_noise = self.noise is not None and place >= noisy_from
            if how is not None and not (may_be_noise and self._is_noise(name, found, usual)):
                return how
        return None

    def _usual_noise(self) -> float:
        """The median, since a gradient that should be zero consists of nothing but noise."""
        shares = [
            d / max(_norm(self.expected[name]), d) for name, d in self._distances.items() if d
        ]
        return statistics.median_low(shares or [0])

    def _is_noise(self, name: str, found: Results, usual: float) -> bool:
        expected, other = self.expected.get(name), found.get(name)
        if (distance := _distance(expected, other)) is None:
            return isinstance(expected, Output) and isinstance(other, Output)
        assert isinstance(expected, Tensor)
        share = max(MARGIN * usual, 2 * torch.finfo(expected.dtype).eps)
        return distance <= max(MARGIN * self._distances.get(name, 0), share * _norm(expected))

    def _difference(self, name: str, found: Results, if_extra: str, if_missing: str) -> str | None:
        if name in self._ignored:
            return None
        if name not in self.expected or name not in found:
            # A generator that the first run left alone has been forgotten since.
            if isinstance(self.expected.get(name), Drawn):
                return None
            return f"there is a {name} only {if_extra if name in found else if_missing}"
        how = _how_they_differ(self.expected[name], found[name])
        return None if how is None else f"the {name} differs{how}"


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to_dense().cpu().to(torch.cdouble if tensor.is_complex() else torch.double)


def _norm(tensor: Tensor) -> float:
    return float(_on_host(tensor).nan_to_num(0, 0, 0).norm())


def _distance(first: Any, second: Any) -> float | None:
    """None unless both are floating-point tensors of one shape, finite in the same places."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return None
    if first.shape != second.shape or not (first.is_floating_point() or first.is_complex()):
        return None
    first, second = _on_host(first), _on_host(second)
    return _norm(first - second) if torch.equal(first.isfinite(), second.isfinite()) else None


def _how_they_differ(expected: Any, found: Any) -> str | None:
    """None if the two are the same; otherwise the end of a sentence on how they differ."""
    if isinstance(expected, Output):
        return "" if differing([expected.checksum], [found.checksum]) else None
    if isinstance(expected, Drawn):
        return None if same_state(expected.state, found.state) else ""
    if expected.shape != found.shape:
        return f" in shape: {tuple(found.shape)} for {tuple(expected.shape)}"
    expected, found = expected.to_dense(), found.to_dense()
    unequal = expected != found
    if expected.is_floating_point():  # -0 equals 0, but has other bits
        unequal |= expected.signbit() != found.signbit()
    unequal &= ~(expected.isnan() & found.isnan())
    if not unequal.any():
        return None
    largest = (_on_host(expected[unequal]) - _on_host(found[unequal])).abs().max()
    return f" in {int(unequal.sum())} of {unequal.numel()} elements, by up to {float(largest):.3g}"
