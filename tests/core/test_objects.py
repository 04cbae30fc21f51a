import gc
import logging
import threading
import types
import weakref

import pytest
from torch import nn

from tightfit.core.objects import Walk
from tightfit.core.shared_walk import SharedWalk


def lists_behind(*values, **options):
    return [value for _, value in Walk(**options).from_values(values) if type(value) is list]


def test_only_attributes_that_some_code_names_are_followed():
    trainer = types.SimpleNamespace(features=["named"], data_set=["not named"])
    assert lists_behind(trainer) == []
    assert lists_behind(lambda: trainer.features) == [["named"]]
    assert lists_behind(lambda: getattr(trainer, "data_set", None)) == [["not named"]]
    assert lists_behind(trainer, names=["features"]) == [["named"]]


def test_code_that_is_found_later_leads_into_what_was_found_before():
    walk, cache = Walk(), types.SimpleNamespace(layers=[])
    assert all(value is not cache.layers for _, value in walk.from_values([cache]))
    assert any(value is cache.layers for _, value in walk.from_values([lambda it: it.layers]))


def test_a_cycle_ends_and_an_alias_comes_once():
    ring = []
    ring += [ring, {"again": ring}]
    assert len(lists_behind(ring, ring)) == 1


def test_a_module_that_is_still_being_built_is_passed_over():
    assert lists_behind(object.__new__(nn.Linear), []) == [[]]


def test_services_and_the_state_of_libraries_are_left_alone():
    service = types.SimpleNamespace(lock=threading.Lock(), rows=[])
    logger = logging.getLogger(__name__)
    assert lists_behind(lambda: (service.rows, logger.handlers)) == []


def _shared_lists(module):
    walk = SharedWalk(wanted=bool)
    return walk, [value for _, value in walk.from_modules([module]) if type(value) is list]


CHANGES = {
    "a global": lambda patch: patch.setitem(globals(), "LOSSES", ["new"]),
    "a global that was None": lambda patch: patch.setitem(globals(), "UNSET", ["new"]),
    "a global that was missing": lambda patch: patch.setitem(globals(), "MISSING", ["new"]),
    "an item": lambda patch: patch.setitem(TABLE, "key", ["new"]),
    "a class's attribute": lambda patch: patch.setattr(Block, "kept", ["new"], raising=False),
    "a function's attribute": lambda patch: patch.setattr(_helper, "kept", ["new"], raising=False),
    "a closure": lambda patch: patch.setattr(_helper.__closure__[0], "cell_contents", ["new"]),
}
LOSSES, UNSET, TABLE = [], None, {"key": 0}
_helper = (lambda held: lambda: held)([])


class Block(nn.Module):
    def forward(self):
        return LOSSES, UNSET, MISSING, TABLE, self.kept, _helper()  # noqa: F821


@pytest.mark.parametrize("what", CHANGES)
def test_twins_share_the_walk_of_their_code_until_something_there_changes(what, monkeypatch):
    first, _ = _shared_lists(Block())
    assert _shared_lists(Block())[0].reaches == first.reaches
    CHANGES[what](monkeypatch)
    assert ["new"] in _shared_lists(Block())[1]


def _kept_reaches(module):
    walk, _ = _shared_lists(module)
    for reach in walk.reaches:
        reach.keep()
    return list(map(weakref.ref, walk.reaches))


def test_only_the_walk_of_installed_code_outlives_a_step(monkeypatch):
    block = pytest.importorskip("torchvision.models.resnet").BasicBlock
    own, installed = _kept_reaches(Block()), _kept_reaches(block(1, 1))
    gc.collect()
    assert [reach() for reach in own] == [None] * len(own)
    assert _shared_lists(block(1, 1))[0].reaches == [reach() for reach in installed] != []

    monkeypatch.setattr(block, "forward", lambda self, kept=["new"]: kept)
    assert ["new"] in _shared_lists(block(1, 1))[1]


def test_a_walk_stops_short_of_all_of_an_installed_package():
    def uses_a_package():
        return pytest.main, pytest.raises

    assert sum(1 for _ in Walk().from_values([uses_a_package])) < 2000
