"""The shortcuts for usual calls must leave the marks that the general rules do."""

from unittest import mock

import torch
from bits import assert_same_bits
from torch import nn

import tightfit
from tightfit.precision import functions, origins


class ManyCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(8, 8), nn.Parameter(torch.randn(8))
        self.register_buffer("table", torch.randn(4, 8))

    def forward(self, x):
        hidden, table, scale = self.layer(x), self.table, self.scale
        results = [
            *(hidden.tanh(), hidden.t().tanh(), hidden.t().contiguous(), hidden.mean(-1)),
            *(hidden.to(torch.float64), x.to(hidden), table.double().type_as(hidden), x.neg()),
            *(hidden * table, x * hidden.sum(), table * hidden.sum(), torch.cat([hidden, x])),
            *(scale * hidden, hidden.t()[:, :1].t() * scale, scale * x, scale * table),
            *(scale.to(torch.float32).detach(), scale[None].exp(), table.to(x.dtype).detach()),
            *(
                *torch.broadcast_tensors(x, hidden),
                hidden[torch.arange(2)],
                (scale * hidden).sum(1),
            ),
        ]
        marks = [(mark.origin, len(mark.sources), mark.row) for mark in origins.marks_of(results)]
        return results, marks


def test_usual_calls_get_the_marks_and_bits_of_the_general_rules():
    model, x = tightfit.emulate(ManyCalls(), "bf8"), torch.randn(4, 8)
    results, marks = model(x)
    with (
        mock.patch.object(origins, "call_if_usual", return_value=origins.UNUSUAL),
        mock.patch.object(functions, "scale_if_usual", return_value=None),
    ):
        general_results, general_marks = model(x)
    assert marks == general_marks
    assert_same_bits(results, general_results)
