import gc
import logging
import sys
import threading
import types
import weakref

import pytest
import torch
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


def _shared_lists(*modules):
    walk = SharedWalk(wanted=bool)
    return walk, [value for _, value in walk.from_modules(modules) if type(value) is list]


CHANGES = {
    "a global": lambda patch: patch.setitem(globals(), "LOSSES", ["new"]),
    "a global that was None": lambda patch: patch.setitem(globals(), "UNSET", ["new"]),
    "a global that was missing": lambda patch: patch.setitem(globals(), "MISSING", ["new"]),
    "an item": lambda patch: patch.setitem(TABLE, "key", ["new"]),
    "a class's attribute": lambda patch: patch.setattr(Block, "kept", ["new"], raising=False),
    "a function's attribute": lambda patch: patch.setattr(_helper, "kept", ["new"], raising=False),
    "a closure": lambda patch: patch.setattr(_helper.__closure__[0], "cell_contents", ["new"]),
    "a default": lambda patch: patch.setattr(Block.forward, "__defaults__", (["new"],)),
    "a keyword's default": lambda patch: patch.setitem(Block.forward.__kwdefaults__, "b", ["new"]),
}
LOSSES, UNSET, TABLE = [], None, {"key": 0}
_helper = (lambda held: lambda: held)([])


class Block(nn.Module):
    def forward(self, a=None, *, b=None):
        return LOSSES, UNSET, MISSING, TABLE, self.kept, _helper()  # noqa: F821


@pytest.mark.parametrize("what", CHANGES)
def test_twins_share_the_walk_of_their_code_until_something_there_changes(what, monkeypatch):
    first, _ = _shared_lists(Block())
    assert _shared_lists(Block())[0].reaches == first.reaches
    CHANGES[what](monkeypatch)
    assert ["new"] in _shared_lists(Block())[1]


@pytest.mark.parametrize("what", CHANGES)
def test_a_bound_forward_leads_to_what_has_changed(what, monkeypatch):
    def block():
        module = Block()
        module.bound = module.forward
        return module

    first, _ = _shared_lists(block())
    assert _shared_lists(block())[0].reaches == first.reaches
    CHANGES[what](monkeypatch)
    assert _shared_lists(block())[1].count(["new"]) == 1


def _kept_reaches(*modules):
    walk, _ = _shared_lists(*modules)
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


PACKAGE = """
from torch import nn

def module_for(function):
    class Made(nn.Module):
        def forward(self, x):
            return function(x)
    return Made()

SHARED = module_for(abs)

class Layer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return SHARED(self.inner(x))
"""


@pytest.fixture
def package(monkeypatch):
    module = types.ModuleType("installed")
    module.__file__ = "/site-packages/installed.py"
    exec(compile(PACKAGE, module.__file__, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.mark.parametrize("package_holds_it", [True, False])
def test_the_walk_of_a_made_class_outlives_a_step_only_if_the_class_does(package, package_holds_it):
    inner = type(package.SHARED)() if package_holds_it else package.module_for(torch.ones(3).mul)
    reaches = _kept_reaches(package.Layer(inner), inner)
    gc.collect()
    assert [reach() is not None for reach in reaches] == [package_holds_it]


def test_a_walk_stops_short_of_all_of_an_installed_package():
    def uses_a_package():
        return pytest.main, pytest.raises

    assert sum(1 for _ in Walk().from_values([uses_a_package])) < 2000
