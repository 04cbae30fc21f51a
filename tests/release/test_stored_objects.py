"""What the first release's library stored still opens, and works as it did."""

import copy
import dataclasses

import pytest
import torch
from bits import assert_same_bits
from release import programs, stored

import tightfit
from tightfit.precision.recipe import first_release_recipe


def work_of_a_step(model):
    """The layers and callbacks that a step calls, and its step peak. Only these show a saving."""
    programs.CALLS.clear()
    for name, module in model.named_modules():
        if not list(module.children()):
            module.register_forward_pre_hook(lambda *_, name=name: programs.CALLS.append(name))
    model.zero_grad()
    peak = tightfit.measure(lambda: programs.loss_of(model).backward()).peak_bytes
    return list(programs.CALLS), peak


@pytest.mark.parametrize("name", programs.MODELS)
def test_a_pickled_model(name, monkeypatch):
    # A stored model keeps the recipe that its name had then.
    monkeypatch.setattr(tightfit.Recipe, "named", first_release_recipe)
    model, new = stored.load(f"models/{name}.pt"), programs.used_model(name)
    expected = stored.load(f"models/{name}.next_step.pt")
    for each in (copy.deepcopy(model), model, new):
        torch.testing.assert_close(programs.step(each).float(), expected)
    assert work_of_a_step(model) == work_of_a_step(new)


@pytest.mark.parametrize("name", ["segments", "emulated_with_history", "emulated_and_marked"])
def test_undo_makes_a_pickled_model_plain(name):
    model, plain = tightfit.undo(stored.load(f"models/{name}.pt")), programs.network().double()
    plain.load_state_dict(model.state_dict())
    assert_same_bits(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert_same_bits(programs.step(model), programs.step(plain))
    assert work_of_a_step(model) == work_of_a_step(plain)


@pytest.mark.parametrize("name", programs.lab_models())
def test_a_pickled_model_of_the_lab(name):
    build, inputs = programs.lab_models()[name]
    model, new = stored.load(f"lab_models/{name}.pt").to_empty(device="cpu"), build()
    model.load_state_dict(new.state_dict())
    assert_same_bits(model.eval()(inputs), new.eval()(inputs))


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
@pytest.mark.parametrize("name", programs.OPTIMIZERS)
def test_an_optimizer_goes_on(name, form):
    optimizer = stored.load_optimizer("optimizers", name, form, programs)
    expected = stored.load(f"optimizers/{name}.next_steps.pt")
    torch.testing.assert_close(programs.update(optimizer, seeds=[3, 4]), expected)


@pytest.mark.parametrize("form", ["json", "pt"])
@pytest.mark.parametrize("kind", ["exact", "lossy"])
def test_a_plan_keeps_its_budget(kind, form):
    plan = stored.load(f"plans/{kind}.{form}")
    plan = tightfit.Plan.from_state_dict(plan) if form == "json" else plan
    (model, forward), (plain, plain_forward) = programs.planned_step(), programs.planned_step()

    def planned_step():
        with plan:
            loss = forward()
        loss.backward()

    peak = tightfit.measure(planned_step).peak_bytes
    plain_peak = tightfit.measure(lambda: plain_forward().backward()).peak_bytes
    assert peak <= 1.05 * plan.budget_bytes < 0.9 * plain_peak
    got, expected = (torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (model, plain))
    if kind == "exact":
        assert_same_bits(got, expected)
    else:
        assert 0 < (got - expected).norm() < 0.05 * expected.norm()
    assert kind in str(plan)
    assert tightfit.Plan.from_state_dict(plan.state_dict()).frontier == plan.frontier


@pytest.mark.parametrize("format", programs.PACKED_FORMATS)
def test_a_packed_tensor(format):
    packed, values, nbytes = stored.load(f"packed/{format}.pt")
    assert_same_bits(packed.unpack(), values)
    assert (packed.nbytes, packed.unpack().stride()) == (nbytes, values.stride())
    assert_same_bits(tightfit.quantize(programs.tensor_to_pack(), format), values)


def test_options_and_recipes_equal_new_ones():
    for name, options in stored.load("options.pt").items():
        new = tightfit.CheckpointOptions(**{"check": "sample"} | programs.OPTIONS[name])
        assert options == dataclasses.replace(options) == new
    assert stored.load("recipe.pt") == programs.recipe_with_history()


def test_random_streams_go_on_where_they_were():
    streams = stored.load("random_streams.pt")
    for name, seed, drawn in (("used", 1, 3), ("unused", 2, 0)):
        expected = torch.rand(drawn + 4, generator=torch.Generator().manual_seed(seed))[drawn:]
        x = torch.ones(4, requires_grad=True)

        def region(x, name=name):
            with streams.fork(name):
                return x * torch.rand(4)

        tightfit.checkpoint(region, x).sum().backward()
        assert_same_bits(x.grad, expected)
