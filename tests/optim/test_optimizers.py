import copy
import functools
import io

import pytest
import torch
from bits import assert_same_bits, same_bits
from oracle import rounded
from torch import nn
from twin import held_after, mlp

import tightfit

PAIRS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}),
    ("AdamW", {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}),
]


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(("name", "options"), PAIRS)
@pytest.mark.parametrize(
    "formats", [{}, {"weight_format": "fp32", "state_format": "fp32", "update": "kahan"}]
)
def test_in_float32_they_are_torchs(name, options, formats):
    results = []
    for family, more in ((torch.optim, {}), (tightfit, formats)):
        torch.manual_seed(0)
        model = mlp()
        results.append(
            train(model, getattr(family, name)(model.parameters(), **options, **more), 9)
        )
    torch.testing.assert_close(*results)


def test_sgd_equals_a_loop_with_gfloats_rounding():
    weight = nn.Parameter(torch.randn(3, 50).T)
    expected, velocity = rounded(weight, "e6m5"), torch.zeros(50, 3)
    optimizer = tightfit.SGD(
        [weight], 0.25, 0.5, weight_format="e6m5", state_format="e4m3", update="truncate"
    )
    for _ in range(5):
        weight.grad = torch.randn(50, 3)
        optimizer.step()
        velocity = 0.5 * velocity + weight.grad
        expected = rounded(expected - 0.25 * velocity, "e6m5", "truncate")
        velocity = rounded(velocity, "e4m3", "truncate")
    assert_same_bits(weight.detach(), expected)


@pytest.mark.parametrize(("update", "end"), [("nearest", 1), ("stochastic", 1.2), ("kahan", 1.2)])
def test_updates_below_half_a_step_need_stochastic_rounding_or_kahan(update, end):
    weight = nn.Parameter(torch.ones(2000))
    optimizer, weight.grad = (
        tightfit.SGD([weight], 1e-3, weight_format="bf16", update=update),
        -torch.ones(2000),
    )
    for _ in range(200):
        optimizer.step()
    assert weight.mean().item() == pytest.approx(end, abs=0.005)
    assert same_bits(weight, weight.bfloat16().float())


@pytest.mark.parametrize(("format", "bits"), [("bf16", 16), ("bf8", 8), ("int4", 4.5)])
def test_the_state_is_really_packed(format, bits):
    weight = nn.Parameter(torch.randn(100, 64))
    optimizer = tightfit.SGD([weight], momentum=0.9, state_format=format)
    weight.grad = torch.randn(100, 64)
    assert held_after(optimizer.step) == 6400 * bits / 8


@pytest.mark.parametrize(("name", "options"), PAIRS[1:])
@pytest.mark.parametrize(
    ("state_format", "update"),
    [("e5m6_g32", "stochastic"), ("e7m12", "kahan"), (None, "nearest")],
)
def test_a_saved_state_continues_bit_for_bit(name, options, state_format, update):
    model, build = mlp(), getattr(tightfit, name)
    optimizer = build(
        model.parameters(),
        **options,
        weight_format="bf16",
        state_format=state_format,
        update=update,
    )
    train(model, optimizer, 3)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    other = copy.deepcopy(model)
    resumed = build(other.parameters())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    ends = []
    for pair in ((model, optimizer), (other, resumed)):
        torch.manual_seed(1)
        ends.append(train(*pair, 3))
    assert_same_bits(*ends)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update": "kahn"}, "did you mean kahan"),
        ({"update": "kahan"}, "needs a weight_format"),
        ({"state_format": "bf9"}, "did you mean"),
        ({"lr": -1}, "0 or more"),
        ({"lr": torch.ones(2)}, "lr must be one number"),
        ({"betas": (0.9,)}, "two numbers"),
        ({"betas": (1, 0)}, "below 1"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        tightfit.AdamW(mlp().parameters(), **options)


def test_a_16_bit_weight_is_stepped_in_float32():
    weight = torch.ones(2000, dtype=torch.bfloat16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = tightfit.SGD([weight], 1e-3, weight_format="bf16", update="stochastic")
    for _ in range(200):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(0.8, abs=0.005)

    weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
    weight.grad = torch.tensor([1e-4, 0], dtype=torch.float16)
    tightfit.AdamW([weight], 0.25, weight_decay=0, state_format="fp32").step()
    assert weight.tolist() == [0.75, 1]


@pytest.mark.parametrize("format", [None, "8bit"])
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {"amsgrad": True}), ("SGD", {"momentum": 0.9})], ids=str
)
def test_a_run_of_torchs_optimiser_goes_on_in_our_format(name, options, format):
    theirs, ours = (torch.zeros(200, requires_grad=True) for _ in range(2))
    first = getattr(torch.optim, name)([theirs], 0.1, weight_decay=0, **options)
    for _ in range(5):
        theirs.grad = torch.randn(200)
        first.step()
    second = getattr(tightfit, name)([ours], state_format=format)
    second.load_state_dict(first.state_dict())
    theirs.detach().zero_()
    theirs.grad = ours.grad = torch.randn(200)
    first.step()
    second.step()
    assert (ours - theirs).norm() < (0.03 if format else 1e-6) * theirs.norm()
    first_moment = second.state[ours]["exp_avg" if name == "AdamW" else "momentum_buffer"]
    assert isinstance(first_moment, list if format else torch.Tensor)


@pytest.mark.parametrize(
    ("ours", "torchs", "message"),
    [
        ("AdamW", "RAdam", r"not the state_dict of a tightfit\.AdamW"),
        ("AdamW", "SGD", r"not the state_dict of a tightfit\.AdamW"),
        ("SGD", "RMSprop", r"not the state_dict of a tightfit\.SGD"),
        ("AdamW", "Adam", "decoupled_weight_decay=False"),
    ],
)
def test_the_state_of_another_optimiser_is_refused(ours, torchs, message):
    weights = [torch.ones(1, requires_grad=True)]
    state = getattr(torch.optim, torchs)(weights).state_dict()
    with pytest.raises(ValueError, match=message):
        getattr(tightfit, ours)(weights).load_state_dict(state)


@pytest.mark.parametrize("format", [None, "8bit"])
def test_a_gradient_from_before_a_weight_grew_is_refused(format):
    weight = torch.ones(64, requires_grad=True)
    weight.grad = torch.ones(64)
    weight.data = torch.ones(256)
    with pytest.raises(ValueError, match=r"shape \(256,\) on cpu has a gradient of shape \(64,\)"):
        tightfit.AdamW([weight], state_format=format).step()
    assert (weight == 1).all()


@pytest.mark.parametrize("formats", [("e5m2", "e4m3"), (None, "e4m3"), ("mxfp8", None)], ids=str)
def test_a_group_may_change_its_state_format(formats):
    weight = nn.Parameter(torch.zeros(1))
    optimizer, weight.grad = tightfit.SGD([weight], 1, 0.5, state_format=formats[0]), torch.ones(1)
    optimizer.step()
    optimizer.param_groups[0]["state_format"] = formats[1]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    assert weight.item() == -1 - 1.5


def test_hooks_around_loading_see_the_whole_state():
    model, seen = mlp(), []
    optimizer = tightfit.SGD(model.parameters(), 0.1, 0.9, state_format="bf16")
    train(model, optimizer, 1)
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [4, 4]


def moved(optimizer_class, dtype, steps, gradient=1.0, **options):
    weight = nn.Parameter(torch.ones(500, dtype=dtype))
    optimizer = optimizer_class([weight], 1e-3, weight_decay=0, **options)
    weight.grad = torch.full_like(weight, gradient)
    for _ in range(steps):
        optimizer.step()
    return 1 - weight.double().mean().item()


@pytest.mark.parametrize(
    ("dtype", "weight_format", "update"),
    [
        (torch.bfloat16, None, "kahan"),
        (torch.bfloat16, None, "stochastic"),
        (torch.bfloat16, "fp32", "kahan"),
        (torch.bfloat16, "fp16", "stochastic"),
        (torch.float16, None, "kahan"),
        (torch.float16, "bf16", "stochastic"),
    ],
    ids=str,
)
def test_adamw_moves_a_16_bit_weight_by_the_learning_rate_each_step(dtype, weight_format, update):
    found = moved(tightfit.AdamW, dtype, 600, 1e-3, weight_format=weight_format, update=update)
    assert found == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize(("update", "distance"), [("nearest", 0), ("up", 0), ("down", 9 / 256)])
def test_a_16_bit_weight_is_rounded_as_update_says(update, distance):
    assert moved(tightfit.SGD, torch.bfloat16, 9, update=update) == distance


def test_a_16_bit_weights_state_is_saved_and_loaded_in_float32():
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer, weight.grad = tightfit.AdamW([weight]), torch.ones_like(weight)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same_bits(optimizer.state[weight]["exp_avg_sq"], torch.full((3,), 1 - 0.999))


class Tagged(torch.Tensor):
    pass


def sparse(gradient):
    return (gradient * (gradient > 0)).to_sparse()


def steps_of(build, convert=torch.clone, convert_gradient=torch.clone):
    torch.manual_seed(0)
    weight = convert(torch.randn(6, 4)).requires_grad_()
    optimizer = build(weight)
    for size in (1, 3, 0.01, 0.1):
        weight.grad = convert_gradient(convert(torch.randn(6, 4) * size))
        optimizer.step()
    return weight


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"maximize": True, "weight_decay": 0.1}),
        ("SGD", {"dampening": 0.3, "momentum": 0.9}),
        ("SGD", {"lr": torch.tensor([0.3]), "weight_decay": torch.tensor(0.1), "foreach": False}),
        ("SGD", {"fused": True, "differentiable": False}),
        ("AdamW", {"maximize": True, "foreach": True, "capturable": False}),
        ("AdamW", {"amsgrad": True, "betas": (0.9, 0.5)}),
        ("AdamW", {"lr": torch.tensor(0.3), "betas": (torch.tensor(0.8), torch.tensor(0.9))}),
    ],
    ids=str,
)
def test_torchs_options_are_honoured(name, options, in_group):
    def by(family, **formats):
        group, keywords = (options, {}) if in_group else ({}, options)
        return lambda weight: getattr(family, name)(
            [{"params": [("w", weight)], **group}], **{"lr": 0.1, **keywords}, **formats
        )

    expected = steps_of(by(torch.optim))
    for state_format in (None, "fp32"):
        torch.testing.assert_close(steps_of(by(tightfit, state_format=state_format)), expected)


@pytest.mark.parametrize(
    "option", [{"capturable": True}, {"differentiable": True}, {"decoupled_weight_decay": False}]
)
def test_torchs_other_options_are_refused_by_name(option):
    (name,), weight = option, torch.ones(1, requires_grad=True)
    optimizer, weight.grad = tightfit.AdamW([weight]), torch.ones(1)
    with pytest.raises(ValueError, match=name):
        tightfit.AdamW([weight], **option)
    with pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": torch.ones(1), **option})
    (group,) = optimizer.param_groups
    group.update(option)
    with pytest.raises(ValueError, match=name):
        optimizer.step()
    with pytest.raises(TypeError, match="state_formt"):
        tightfit.AdamW([weight], state_formt="bf16")


KINDS = {
    "complex": (lambda x: torch.complex(x, x.flip(0)), lambda x: x.conj()),
    "subclass": (lambda x: x.as_subclass(Tagged), torch.clone),
    "transposed": (lambda x: x.T, torch.clone),
    "scalar": (lambda x: x.sum(), torch.clone),
    "empty": (lambda x: x[:0], torch.clone),
    "float64": (torch.Tensor.double, torch.clone),
    "sparse gradient": (torch.clone, sparse),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "options"), PAIRS[1:])
def test_each_kind_of_weight_steps_as_in_torch(name, options, kind):
    convert, convert_gradient = KINDS[kind]
    expected = steps_of(
        lambda weight: getattr(torch.optim, name)([weight], **options),
        convert,
        lambda gradient: convert_gradient(gradient).to_dense().resolve_conj(),
    )
    for formats in ({}, {"weight_format": "fp32", "state_format": "fp32", "update": "kahan"}):
        build = functools.partial(getattr(tightfit, name), **options, **formats)
        found = steps_of(lambda weight, build=build: build([weight]), *KINDS[kind])
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("convert", "message"),
    [(sparse, "sparse_coo"), (lambda x: x.to(torch.float8_e5m2), "float8_e5m2")],
)
def test_a_step_on_other_kinds_of_weight_is_refused_and_changes_nothing(convert, message):
    weights = [nn.Parameter(torch.ones(3)), nn.Parameter(convert(torch.ones(3)))]
    for weight in weights:
        weight.grad = weight.detach().clone()
    with pytest.raises(TypeError, match=f"a weight must be .*{message}"):
        tightfit.SGD(weights).step()
    assert weights[0].tolist() == [1, 1, 1]


def test_state_in_a_format_with_its_own_scales_is_packed_by_that_rule():
    def rule(blocks):
        sizes.append(blocks.numel())
        return blocks.abs().amax(-1) / 256

    sizes, weight = [], torch.nn.Parameter(torch.ones(600, 512))
    tightfit.register_format("own_scales_for_state", like="mxfp8", scale=rule)
    optimizer = tightfit.SGD([weight], 0.1, 0.9, state_format="own_scales_for_state")
    weight.grad = torch.ones_like(weight)
    for _ in range(2):
        optimizer.step()
    assert sizes.count(weight.numel()) == 2
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, 1 - 0.1 - 0.19))
