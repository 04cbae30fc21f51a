"""The private torch APIs still behave as `core/torch_private/` relies on."""

import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import set_checkpoint_early_stop
from torch.utils.flop_counter import FlopCounterMode

from tightfit.core.torch_private import (
    backward,
    compiler,
    graph,
    hooks,
    modes,
    modules,
    operators,
    optimizers,
    profiler,
    switches,
    tensors,
)

aten = torch.ops.aten


def test_every_bound_name_is_in_this_torch():
    source = "".join(path.read_text() for path in Path(modes.__file__).parent.glob("*.py"))
    paths = re.findall(r'bind\(\s*"(.*?)"', source)
    assert len(paths) > 10
    for path in paths:
        attrgetter(path)(torch)


@pytest.mark.slow
def test_a_torch_that_lacks_a_name_loses_only_what_calls_it():
    code = """if True:
        import pytest, torch
        del torch._C._get_fa3_sdp_enabled, torch._C._set_sdp_use_fa3
        del torch._C._DisableTorchDispatch
        import tightfit
        from tightfit.core.torch_private.modes import no_subclass_dispatch
        assert callable(tightfit.fit)
        x = torch.zeros(2, requires_grad=True)
        tightfit.checkpoint(torch.sin, x).sum().backward()
        assert x.grad.tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="needs torch._C._DisableTorchDispatch"):
            no_subclass_dispatch()
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_versions_and_bases():
    x = torch.zeros(4)
    view = x[1:].add_(1)
    assert tensors.base_of(view) is tensors.base_of(x) is x
    with torch.inference_mode():
        assert tensors.versions_of([view, torch.zeros(1)]) == [1, 0]
    tensors.set_versions([x], [7])
    tensors.copy_each([x.data], [torch.ones(4)])
    assert (tensors.version_of(view), x.sum()) == (7, 4)


def test_an_optimisers_twin_steps_other_weights_and_fires_no_hook():
    own, other, calls = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []
    own.grad, other.grad, optimizer = torch.ones(1), torch.ones(1), torch.optim.SGD([own], 1)
    optimizer.register_step_pre_hook(lambda *_: calls.append("own"))
    twin = optimizers.optimizer_like(optimizer, [{**optimizer.defaults, "params": [other]}], {})
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        optimizers.step_without_hooks(twin)
        twin.step()
    assert (own.item(), other.item(), calls) == (1, -1, ["global"])


def test_a_node_tells_what_it_saves():
    x = torch.ones(3, 4, requires_grad=True)
    nodes = [(y := x.exp()).grad_fn, (y := y.sin()).grad_fn, y.sum().grad_fn]
    assert list(map(graph.saved_tensor_names, nodes)) == [{"result"}, {"self"}, set()]
    assert list(map(graph.result_bytes_of, nodes)) == [[48], [48], [4]]


def test_a_nodes_tensors_are_found_without_unpacking():
    x, frozen = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    assert [id(each) for each in graph.tensors_held_by((x @ frozen).grad_fn)] == [id(frozen)]
    with torch.autograd.graph.saved_tensors_hooks(id, pytest.fail):
        assert graph.tensors_held_by((x @ frozen).grad_fn) == []


def test_each_way_to_compile_a_module_is_recognised():
    plain, in_place, by_forward = (nn.Tanh() for _ in range(3))
    in_place.compile(backend="eager")
    by_forward.forward = torch.compile(by_forward.forward, backend="eager")
    modules = plain, in_place, by_forward, torch.compile(plain, backend="eager")
    names = [compiler.compiled_attribute(module) for module in modules]
    assert names == [None, "_compiled_call_impl", "forward", "forward"]


def test_a_backward_local_value_and_the_export_flag():
    value, seen, x = backward.BackwardLocal("test", 1), [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(value.get()))
    with value.set(2):
        x.backward()
    assert (seen, value.get()) == ([2], 1)

    class Telling(nn.Module):
        def forward(self, x):
            return x + compiler.is_exporting()

    x = torch.zeros(1)
    assert torch.export.export(Telling(), (x,)).module()(x) == 1
    assert torch.compile(Telling(), backend="eager")(x) == Telling()(x) == 0


def test_a_backward_local_value_keeps_its_references():
    local, value = backward.BackwardLocal("references", None), object()
    holders = [value] * 10  # so that a lost reference fails the test, and not the process
    before = sys.getrefcount(value)
    with local.set(value):
        assert local.get() is holders[0]
    assert sys.getrefcount(value) == before


def test_a_storage_keeps_its_python_object():
    x = torch.zeros(4)
    x.untyped_storage().mark = True
    assert x[1:].untyped_storage().mark


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_can_be_recorded_within_any_mode(mode):
    x = torch.zeros(1, requires_grad=True)
    with mode():
        with graph.recording_gradients():
            assert (x * 2).grad_fn is not None
        assert (x * 2).grad_fn is None


def test_nodes_are_numbered_in_order():
    x = torch.zeros(1, requires_grad=True)
    before, start, after = x * 2, graph.next_node_number(), x * 2
    assert graph.node_number(before.grad_fn) < start <= graph.node_number(after.grad_fn)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_the_running_backward(retain_graph):
    x, events = torch.zeros((), requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: backward.after_this_backward(lambda: events.append("end")))
    x.register_hook(lambda _: events.append(backward.backward_keeps_graph()))
    y.backward(retain_graph=retain_graph)
    with hooks.without_gradient_hooks([x]):
        (x * 2).backward()
    backward.after_this_backward(lambda: events.append("now"))
    assert events == [retain_graph, "end", "now"]


def test_hooks_and_modes():
    assert graph.innermost_saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(id, abs):
        assert graph.innermost_saved_tensor_hooks() == (id, abs)
    x = torch.ones(2, 2)
    with BaseTorchFunctionMode() as mode:
        assert modes.function_modes() == [mode]
        with modes.no_function_modes():
            assert not torch.overrides.has_torch_function([x])
        modes.set_function_modes([])
        assert not torch.overrides.has_torch_function([x])
        modes.set_function_modes([mode])
    with FlopCounterMode(display=False) as counter, modes.no_dispatch_modes():
        x @ x
    assert counter.get_total_flops() == 0


def test_a_tensor_detached_in_a_dispatch_mode_follows_changes():
    class Detaching(modes.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs)
            self.detached = tensors.detach_below_autograd(result)
            return result

    x = torch.zeros(1)
    with Detaching() as mode:
        x = x.sin()
    x.add_(1)
    assert tensors.version_of(mode.detached) == 1


def test_operators():
    assert [operators.makes_new_tensors(op.default) for op in (aten.mm, aten.t, aten.relu_)] == [
        True,
        False,
        False,
    ]
    assert [operators.is_composite(op.default) for op in (aten.mm, aten.matmul)] == [False, True]
    assert "addmm" in operators.operator_names()


def test_schemas():
    add_, view = operators.schema_of(aten.add_.Tensor), operators.schema_of(aten.t.default)
    assert add_[::2] == ("aten::add_.Tensor", ["self", "other", "alpha"], False)
    assert (add_.written, view.written, view.returns_views) == ([0], [], True)
    assert add_.call(torch.ones(()), 2) == 3
    assert operators.schema_of(torch.ops.higher_order.cond).name == "higher_order::cond"


def test_what_intercepts_a_call():
    x = torch.ones(2, 2)
    assert modes.calls_are_intercepted()
    with torch.no_grad():
        assert not modes.calls_are_intercepted()
        assert not tensors.dispatcher_has_work(x)
        for context in (
            torch.autocast("cpu"),
            BaseTorchFunctionMode(),
            FlopCounterMode(display=False),
        ):
            with context:
                assert modes.calls_are_intercepted()
    with FlopCounterMode(display=False):
        assert tensors.dispatcher_has_work(x)
    with torch.autocast("cpu"), modes.no_autocast():
        assert (x @ x).dtype == torch.float32


def test_the_running_node_and_its_function():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, g: seen.append(backward.running_node()) or g * 2)

    seen, y = [], Double.apply(torch.ones((), requires_grad=True))
    y.backward()
    assert (seen, backward.running_node()) == ([y.grad_fn], None)
    assert (graph.function_of(y.grad_fn), graph.function_of(y.exp().grad_fn)) == (Double, None)


def test_tensors_with_no_memory():
    found = [tensors.has_memory(torch.ones(1)), tensors.has_memory(torch._efficientzerotensor(1))]
    torch.vmap(lambda x: found.append(tensors.has_memory(x)) or x)(torch.ones(1))
    assert found == [True, False, False]


def test_global_module_hooks():
    calls = []
    hooks.set_global_module_hooks("test", (lambda *_: calls.append(1), lambda *_: calls.append(2)))
    with pytest.raises(RuntimeError):
        nn.Linear(2, 2)(torch.ones(3))
    hooks.set_global_module_hooks("test", None)
    nn.Identity()(0)
    assert calls == [1, 2]


def test_this_torch_has_every_kernel_switch():
    assert [name for name, each in switches.KERNEL_SWITCHES.items() if each.get() is None] == []


def test_switches():
    inside = []
    torch.vmap(lambda x: inside.append(modes.inside_functorch()) or x)(torch.ones(1))
    assert (inside, modes.inside_functorch()) == ([True], False)
    with set_checkpoint_early_stop(False):
        assert graph.early_stop_override() is False
    assert graph.early_stop_override() is None


def test_compiling_is_noticed():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert compiler.anything_was_compiled()
    module = nn.Identity()
    assert (
        compiler.uncompiled(torch.compile(module, backend="eager"))
        is compiler.uncompiled(module)
        is module
    )


def test_modules():
    parameters, buffers, children = modules.module_tables(nn.BatchNorm1d(2))
    assert (list(parameters), len(buffers), children) == (["weight", "bias"], 3, {})
    conv, x = nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect"), torch.randn(1, 5)
    assert torch.equal(modules.convolve_with(conv, x, conv.weight, conv.bias), conv(x))


def test_profiler_events():
    with torch.profiler.profile(profile_memory=True) as trace:
        with torch.profiler.record_function("mine"):
            torch.empty(10)
        assert profiler.profiler_is_running()
    events = sorted(profiler.profiler_events(trace), key=lambda event: event.time)
    assert [event.size for event in events if isinstance(event, profiler.Allocation)] == [40, -40]
    assert [event.name for event in events if isinstance(event, profiler.Range)] == ["mine"]


def test_each_backward_has_a_number():
    x, numbers = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: numbers.append(backward.backward_number()))
    for _ in range(2):
        x.sum().backward()
    assert backward.backward_number() == -1
    assert len({-1, *numbers}) == 3


def test_call_hooks_are_found():
    module = nn.Identity()
    for kind in "forward_pre", "forward", "full_backward_pre", "full_backward":
        with getattr(module, f"register_{kind}_hook")(print):
            assert hooks.has_call_hooks(module)
        assert not hooks.has_call_hooks(module)


def test_a_nodes_settings_are_read_without_unpacking():
    x = torch.ones(4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, pytest.fail):
        scaled, part, square = x * 3.0, x[1:3], x * x
    assert graph.settings_of(scaled.grad_fn) == [3.0]
    assert {1, 3} <= set(graph.settings_of(part.grad_fn))
    assert graph.settings_of(square.grad_fn) == []


def test_hooks_of_every_kind_are_numbered():
    model, start = nn.Sequential(nn.Linear(1, 1)), hooks.next_hook_number()
    model(torch.ones(1)).grad_fn.register_prehook(print)
    assert hooks.next_hook_number() == start + 1
    for register in (model[0].register_forward_hook, model[0].bias.register_hook):
        assert not hooks.has_hooks_since(start, model)
        with register(print):
            assert hooks.has_hooks_since(start, model)


def test_whether_subclasses_are_consulted_and_parametrizations_cached():
    with modes.consulting_subclasses(False), nn.utils.parametrize.cached():
        assert modules.parametrizations_are_cached()
        assert not modes.subclasses_are_consulted()
        with modes.consulting_subclasses(True):
            assert modes.subclasses_are_consulted()
    assert not modules.parametrizations_are_cached()
