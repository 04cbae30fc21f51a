"""Every use of a private torch API. A test of each fails if torch changes it."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.graph import Node, _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tightfit.core.restoring import Restoring

_C: Any = torch._C
_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOTHING = nullcontext()
_IN_PLACE_OR_VIEW = _C.DispatchKey.ADInplaceOrView

no_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
inside_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
is_tracing: Callable[[], bool] = _C._is_tracing
profiler_is_running: Callable[[], bool] = _C._autograd._profiler_enabled
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
running_node: Callable[[], Node | None] = _C._current_autograd_node
no_autocast: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast


def left_uncompiled(function: _Function) -> _Function:
    """When this function runs as Python, the compiler takes none of the functions that it calls.

    It may still be traced as part of its caller. `torch.compiler.disable` would prevent that too,
    but as a decorator it would import the compiler with tightfit.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


class UncompiledDispatchMode(TorchDispatchMode):
    """A mode that the compiler leaves alone, without torch's wrapper and its cost for each call.

    It sees a higher-order operator, such as `torch.cond`, as one call.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled. Run eagerly, it would give other bits."""
        return True

    def __init_subclass__(cls) -> None:
        if "__torch_dispatch__" in vars(cls):
            left_uncompiled(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def version_of(tensor: Tensor) -> int:
    """Counts in-place changes. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(version_of, tensors))


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def leaf_of_class(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    """An alias of a tensor that has no history, as an instance of a subclass."""
    return Tensor._make_subclass(kind, tensor, tensor.requires_grad)


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """A sparse tensor's values, and then its indices."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


def set_versions(tensors: Sequence[Tensor], versions: Sequence[int]) -> None:
    _C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def tracking_changes() -> AbstractContextManager[None]:
    """For a dispatch mode, where a detached tensor would otherwise lose track of changes."""
    return _C._SetExcludeDispatchKeyGuard(_IN_PLACE_OR_VIEW, False)  # type: ignore[no-any-return]


def detach_below_autograd(tensor: Tensor) -> Tensor:
    with tracking_changes():
        return tensor.detach()


def version_counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor whose version follows this one's, but which holds none of its memory."""
    with no_function_modes():
        alias = detach_below_autograd(tensor)
        alias.data = alias.new_empty(0)
    return alias


def node_number(node: Node) -> int:
    """Nodes are numbered as they are made, and a backward runs ready ones from the highest down."""
    return node._sequence_nr()


def inside_a_custom_function() -> bool:
    """Whether the caller runs in the forward of a custom autograd Function."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def function_of(node: Node) -> type | None:
    """The custom autograd Function that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


@functools.cache
def _saved_names(kind: type) -> list[tuple[str, str | None]]:
    names = [name for name in dir(kind) if name.startswith("_saved_")]
    return [(name, f"_raw{name}" if hasattr(kind, f"_raw{name}") else None) for name in names]


def saved_tensor_names(node: Node) -> set[str]:
    """What a node may save, such as "self" and "result". A custom Function's are "tensors"."""
    prefix = "_raw_saved_"
    return {name.removeprefix(prefix) for name in dir(type(node)) if name.startswith(prefix)}


def tensors_held_by(node: Node) -> list[Tensor]:
    """What a node has saved as it is. What hooks have stored is not unpacked, but left out."""
    try:
        saved = [getattr(node, raw_name) for _, raw_name in _saved_names(type(node)) if raw_name]
    except RuntimeError:  # a backward has freed them
        return []
    singles = (each for raw in saved for each in (raw if type(raw) is tuple else [raw]))
    return [each.data for each in singles if isinstance(getattr(each, "data", None), Tensor)]


def result_bytes_of(node: Node) -> list[int]:
    """The size of each result of the forward's operator that made this node."""
    forms: list[Any] = node._input_metadata
    return [0 if f.is_nested_tensor else math.prod(f.shape) * f.dtype.itemsize for f in forms]


def roots_of_this_backward(thread: int) -> list[Node]:
    """Where the running backward started, if that `thread` started it. Torch has no call for it."""
    frame: types.FrameType | None = sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not _engine_run_backward.__code__:
        frame = frame.f_back
    roots = () if frame is None else frame.f_locals["t_outputs"]
    nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    return list(filter(None, nodes))


def settings_of(node: Node) -> list[object]:
    """The numbers and options that one of torch's own nodes holds for its backward.

    A Python number that stood for a tensor is saved as one, but never through the hooks.
    """
    settings = []
    for name, raw_name in _saved_names(type(node)):
        if raw_name is None:
            settings.append(getattr(node, name))
        elif getattr(raw := getattr(node, raw_name), "unpack_hook", True) is None:
            number = raw.data
            if number is not None and number.is_cpu and number.dim() == 0:
                settings.append(number.item())
    return settings


unpack_saved_tensors: Callable[[Any], tuple[Any, ...]] = _C._FunctionBase.saved_tensors.__get__


def next_hook_number() -> int:
    """Hooks of every kind, on modules, tensors and nodes, are numbered as they are registered."""
    return torch.utils.hooks.RemovableHandle.next_id


def has_hooks_since(start: int, module: nn.Module) -> bool:
    """Whether the module, its parts or their weights hold a hook numbered `start` or higher."""
    tables: list[Any] = []
    for part in module.modules():
        tables += part._forward_pre_hooks, part._forward_hooks
        tables += part._backward_pre_hooks, part._backward_hooks
    for weight in module.parameters():
        tables += weight._backward_hooks, weight._post_accumulate_grad_hooks
    return any(number >= start for table in tables for number in table or ())


def parametrizations_are_cached() -> bool:
    return bool(nn.utils.parametrize._cache_enabled)


def after_this_backward(callback: Callable[[], object]) -> None:
    """Runs `callback` when the running backward ends, or now if none is running."""
    if backward_number() == -1:
        callback()
    else:
        # On a device's thread, the profiler loses what is freed outside any range.
        queued = functools.partial(_in_a_range, callback) if profiler_is_running() else callback
        torch.autograd.Variable._execution_engine.queue_callback(queued)  # type: ignore[arg-type]


def _in_a_range(callback: Callable[[], object]) -> None:
    with torch.profiler.record_function("tightfit.after_backward"):
        callback()


class BackwardLocal(Generic[_T]):
    """A value of this thread's, which a backward takes along to the threads of the devices."""

    def __init__(self, name: str, default: _T):
        self._key, self._default = f"tightfit.{name}", default

    def get(self) -> _T:
        return _C._get_obj_in_tls(self._key)[0] if _C._is_key_in_tls(self._key) else self._default

    def _stash(self, value: _T) -> None:
        box = [value]
        references = sys.getrefcount(box)
        _C._stash_obj_in_tls(self._key, box)
        if sys.getrefcount(box) == references:  # torch 2.11 releases a reference that it never took
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))

    @contextmanager
    def set(self, value: _T) -> Iterator[None]:
        with Restoring() as restoring:
            restoring.defer(self._stash, self.get())
            self._stash(value)
            yield


class without_gradient_hooks(Restoring):
    """Silences what `register_hook` added, or else `register_post_accumulate_grad_hook`."""

    def __init__(self, tensors: Sequence[Tensor], after_accumulation: bool = False):
        name = "_post_accumulate_grad_hooks" if after_accumulation else "_backward_hooks"
        self._tables = [hooks for tensor in tensors if (hooks := getattr(tensor, name))]

    def start(self) -> None:
        for hooks in self._tables:
            self.defer(hooks.update, dict(hooks))
            hooks.clear()


push_saved_tensor_hooks: Callable[..., None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks


def innermost_saved_tensor_hooks() -> (
    tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None
):
    hooks: Any = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks  # type: ignore[no-any-return]


def function_modes() -> list[TorchFunctionMode]:
    """The active modes, outermost first."""
    return list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


def set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


subclasses_are_consulted: Callable[[], bool] = _C._is_torch_function_enabled


def consulting_subclasses(consults: bool) -> AbstractContextManager[None]:
    """Sets whether `__torch_function__` runs. It is off within a subclass's own `backward()`."""
    return _C._EnableTorchFunction() if consults else _C.DisableTorchFunctionSubclass()  # type: ignore[no-any-return]


def has_memory(tensor: Tensor) -> bool:
    """False for torch's stand-in for zeros, and for the wrappers of `torch.func`."""
    return not (tensor._is_zerotensor() or _C._functorch.is_functorch_wrapped_tensor(tensor))


def dispatcher_has_work(tensor: Tensor) -> bool:
    """Whether anything would see or change an operator on its way to the kernel."""
    return bool(
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or tensor.is_neg()
        or not has_memory(tensor)
        or _C._len_torch_dispatch_stack()
        or inside_functorch()
        or _C._is_tracing()
    )


def calls_are_intercepted() -> bool:
    """Whether autograd, autocast or a mode would see an operator that is called now."""
    return bool(
        torch.is_grad_enabled()
        or _C._is_any_autocast_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack()
    )


def no_dispatch_modes() -> AbstractContextManager[object]:
    if not (depth := _C._len_torch_dispatch_stack()):
        return _NOTHING
    if depth == 1 and isinstance(mode := _C._get_dispatch_stack_at(0), UncompiledDispatchMode):
        return _without_the_only(mode)  # torch's way, which knows its compiler's modes, is slow
    return _disable_current_modes()


@contextmanager
def _without_the_only(mode: TorchDispatchMode) -> Iterator[None]:
    try:
        _C._pop_torch_dispatch_stack(None)
        yield
    finally:
        if not _C._len_torch_dispatch_stack():
            _C._push_on_torch_dispatch_stack(mode)


def remove_dispatch_mode(mode: object) -> None:
    """Does nothing unless it is the innermost."""
    if (depth := _C._len_torch_dispatch_stack()) and _C._get_dispatch_stack_at(depth - 1) is mode:
        _C._pop_torch_dispatch_stack(None)


def makes_new_tensors(operator: Any) -> bool:
    """Whether an operator returns tensors that are neither views nor changed arguments."""
    schema = operator._schema
    return not schema.is_mutable and any(
        "Tensor" in str(result.type) and result.alias_info is None for result in schema.returns
    )


class Schema(NamedTuple):
    name: str  # as "aten::add.Tensor"
    call: Callable[..., Any]
    arguments: list[str]
    written: list[int]  # positions in `arguments`
    returns_views: bool


def schema_of(operator: Any) -> Schema:
    """What an operator declares. A higher-order one, such as `cond`, declares nothing."""
    if not isinstance(operator, torch._ops.OpOverload):
        return Schema(f"higher_order::{operator.name()}", operator, [], [], False)
    schema = operator._schema
    return Schema(
        operator.name(),
        operator._op,
        [argument.name for argument in schema.arguments],
        [at for at, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write],
        any(result.alias_info and not result.alias_info.is_write for result in schema.returns),
    )


def is_composite(operator: Any) -> bool:
    """Whether torch splits an operator into others before a dispatch mode can see it."""
    name = operator.name()
    return not _C._dispatch_has_kernel(name) or bool(
        _C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
    )


def operator_names() -> set[str]:
    return {name.partition("::")[2].partition(".")[0] for name in _C._dispatch_get_all_op_names()}


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also true within `torch.compile`."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)  # gone in 2.16
    return torch.compiler.is_exporting() if flag is None else flag


def anything_was_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and dynamo.counters["stats"]["unique_graphs"] > 0


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The module within what `torch.compile` made of one. Anything else is returned as it is."""
    return getattr(function, "_orig_mod", function)


def compiled_attribute(module: nn.Module) -> str | None:
    """The name under which a module holds its compiled code, however it was compiled."""
    own = vars(module)
    if own.get("_compiled_call_impl") is not None:
        return "_compiled_call_impl"
    is_compiled = hasattr(own.get("forward"), "_torchdynamo_orig_callable")
    return (
        "forward"
        if is_compiled or (uncompiled(module) is not module and "forward" in own)
        else None
    )


def early_stop_override() -> bool | None:
    """What torch's `set_checkpoint_early_stop` asks for, if one is open."""
    return torch.utils.checkpoint._enable_checkpoint_early_stop


def module_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dictionaries in which a module holds its own parameters, buffers and children."""
    tables = module._parameters, module._buffers, module._modules
    if isinstance(module, torch.jit.ScriptModule):  # holds them in C++, so these are copies
        return dict(tables[0].items()), dict(tables[1].items()), dict(tables[2].items())
    return tables


parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
"""Quicker than `module_tables`. Of a TorchScript module they give wrappers, and no dicts."""

MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
"""The attributes in which every module holds its tables and hooks."""


def is_set_up(module: nn.Module) -> bool:
    """Whether torch's own `__init__` has finished."""
    if isinstance(module, torch.jit.ScriptModule):
        return "_concrete_type" in vars(module) or "_actual_script_module" in vars(module)
    return "_modules" in vars(module)


def script_attributes(module: Any) -> list[str]:
    """The names of what a TorchScript module holds in C++, other than parameters and children."""
    attributes = module._concrete_type.get_attributes().items()
    names = [name for name, (_, is_parameter) in attributes if not is_parameter]
    return [name for name in names if name not in MODULE_BOOKKEEPING]


def set_global_module_hooks(key: str, hooks: tuple[Callable[..., None], ...] | None) -> None:
    """Sets or removes a hook before, and one after, every module's forward, even one that raises.

    The public functions make a new key each time, on which compiled code would compile again.
    """
    tables: Any = nn.modules.module
    before, after = tables._global_forward_pre_hooks, tables._global_forward_hooks
    if hooks is None:
        for table in (before, after, tables._global_forward_hooks_always_called):
            table.pop(key, None)
    else:
        before[key], after[key] = hooks
        tables._global_forward_hooks_always_called[key] = True


@functools.cache
def without_own_dispatch(function: Any) -> Callable[..., Any]:
    """A Python function of `torch.nn.functional` that runs its body even under a function mode."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)


def optimizer_like(
    optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, Any]
) -> torch.optim.Optimizer:
    """One of the same class and options, for other weights, and with no hooks on its step."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=defaultdict(dict, state))
    vars(twin).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    vars(twin).pop("step", None)  # a scheduler's wrapper, which would step the original
    return twin


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Leaves out the global hooks too, which torch calls from a wrapper around each `step`."""
    type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]


def convolve_with(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A convolution module's forward, padding included, with other parameters."""
    output: Tensor = module._conv_forward(x, weight, bias)
    return output


class Switch(NamedTuple):
    get: Callable[[], Any]  # gives None if it cannot tell
    set: Callable[[Any], object]


def _switch(name: str, setter: str | None = None) -> Switch:
    set_ = getattr(_C, f"_set_{setter or name}")
    return Switch(
        getattr(_C, f"_get_{name}"), lambda to: set_(*to) if type(to) is tuple else set_(to)
    )


def _older_tf32_switch(name: str) -> Switch:
    """Torch refuses to read one of these while the newer switches contradict it."""
    switch = _switch(name)

    def get() -> Any:
        try:
            return switch.get()
        except RuntimeError:
            return None

    return Switch(get, switch.set)


def _precision_switch(backend: str, operator: str) -> Switch:
    accessors = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    return Switch(*(functools.partial(each, backend, operator) for each in accessors))


# A switch that also moves others comes before them.
KERNEL_SWITCHES = {
    # Reading it also gives a new thread the process's count, which its first product would ignore.
    "threads": Switch(torch.get_num_threads, torch.set_num_threads),
    **{
        f"{kernel} attention": _switch(f"{kernel}_sdp_enabled", f"sdp_use_{kernel}")
        for kernel in ("flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable")
    },
    **{
        name: _switch(name)
        for name in (
            "sdp_priority_order",
            "math_sdp_allow_fp16_bf16_reduction",
            "cudnn_enabled",
            "cudnn_benchmark",
            "cudnn_deterministic",
            "mkldnn_enabled",
            "mkldnn_deterministic",
            "cublas_allow_fp16_reduced_precision_reduction",
            "cublas_allow_bf16_reduced_precision_reduction",
            "cublas_allow_fp16_accumulation",
        )
    },
    "deterministic_algorithms": Switch(
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda to: _C._set_deterministic_algorithms(to[0], warn_only=to[1]),
    ),
    **{n: _older_tf32_switch(n) for n in ("float32_matmul_precision", "cudnn_allow_tf32")},
    "generic all": _precision_switch("generic", "all"),
    **{
        f"{backend} {operator}": _precision_switch(backend, operator)
        for backend in ("cuda", "mkldnn")
        for operator in ("all", "matmul", "conv", "rnn")
    },
}


class Allocation(NamedTuple):
    time: int
    device: torch.device
    address: int
    size: int  # negative when a block is freed


class Range(NamedTuple):
    time: int
    name: str


def profiler_events(trace: torch.profiler.profile) -> Iterator[Allocation | Range]:
    """The raw events of a finished trace, in no order. Only these show kernels' scratch memory."""
    profiler: Any = trace.profiler
    pending = list(profiler.kineto_results.experimental_event_tree())
    while pending:
        node = pending.pop()
        pending.extend(node.children)
        if node.tag == _C._profiler._EventType.Allocation:
            block = node.extra_fields
            yield Allocation(node.start_time_ns, block.device, block.ptr, block.alloc_size)
        else:
            yield Range(node.start_time_ns, node.name)


def backward_number() -> int:
    """Tells the running backward from every other. It is -1 if none is running."""
    number: int = _C._current_graph_task_id()
    return number


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Its own, before and after its forward."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    return [*before.values(), *after.values()] if before or after else []


def has_call_hooks(module: nn.Module) -> bool:
    """Whether hooks of its own run when the module is called, or in that call's backward."""
    forward = module._forward_pre_hooks, module._forward_hooks
    return any((*forward, module._backward_pre_hooks, module._backward_hooks))


def dispatch_modes() -> list[object]:
    return list(map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack())))


def innermost_dispatch_mode() -> object:
    depth = _C._len_torch_dispatch_stack()
    return _C._get_dispatch_stack_at(depth - 1) if depth else None


def leave_dispatch_mode(mode: TorchDispatchMode) -> None:
    """Undoes torch's own `__enter__`. It may be called again, or without that having finished."""
    if torch.utils._python_dispatch._get_current_dispatch_mode() is mode:
        with suppress(IndexError):  # an interrupted call has put torch's flags back already
            TorchDispatchMode.__exit__(mode, None, None, None)
        remove_dispatch_mode(mode)


no_subclass_dispatch: Callable[[], AbstractContextManager[None]] = _C._DisableTorchDispatch


def tensor_without_memory(
    kind: type[_T],
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    device: torch.device,
) -> _T:
    """A wrapper subclass's instance. A C++ kernel that asks for its memory gets an error."""
    make: Any = Tensor._make_wrapper_subclass
    tensor: _T = make(kind, shape, strides, offset, dtype=dtype, device=device)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def storage_has_one_tensor(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # which is a holder too
    return bool(_C._storage_Use_Count(storage._cdata) == 2)


def out_of_place(operator: Any) -> Any:
    """The overload that does what one such as `add_.Tensor` does, in a new tensor; or None."""
    space, _, name = operator._schema.name.partition("::")
    if space != "aten" or not name.endswith("_") or name.endswith("__"):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), operator._overloadname, None)


def inside_torchs_checkpoint() -> bool:
    hooks = innermost_saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_default_device_mode(mode: TorchFunctionMode) -> bool:
    """Torch insists that this mode is the outermost."""
    return type(mode).__module__ == "torch.utils._device"
