import logging
import types

from torch import nn
from twin import Log

from tightfit.core.objects import Walk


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
    log, logger = Log(), logging.getLogger(__name__)
    log.append(["within"])
    assert lists_behind(lambda: (log, logger.handlers)) == []
