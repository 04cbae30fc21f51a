"""What the dispatcher and autograd know of an operator, and quicker ways to call one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tightfit.core.torch_private.autocast import may_autocast_within, with_its_autocast
from tightfit.core.torch_private.binding import bind

_C: Any = torch._C
_unsafe_view = bind("ops.aten._unsafe_view.default._op")
_find_custom_op = bind("_library.custom_ops._maybe_get_opdef")

# Autograd's nodes, by name. The first keep each value, up to a cast, and its row-major place.
COPYING_NODES = {"ToCopyBackward0", "CloneBackward0", "UnsafeViewBackward0", "ViewBackward0"}
PADDING_NODES = {"ConstantPadNdBackward0"} | {
    f"{kind}Pad{n}DBackward0" for kind in ("Reflection", "Replication") for n in (1, 2, 3)
}


def is_operator(function: object) -> bool:
    """Whether it is from `torch.ops` or `torch.library`, whose classes are private."""
    kind = type(function)
    return kind.__module__.startswith("torch.") and "Op" in kind.__name__


def apply_function(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply(*args)`, without the Python that serves `torch.func` and `setup_context`."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def untracked_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a result that autograd does not take for a view."""
    return _unsafe_view(tensor, tensor.shape)  # type: ignore[no-any-return]


def makes_new_tensors(operator: Any) -> bool:
    """Whether an operator returns tensors that are neither views nor changed arguments."""
    schema = operator._schema
    return not schema.is_mutable and any(
        "Tensor" in str(result.type) and result.alias_info is None for result in schema.returns
    )


class Schema(NamedTuple):
    name: str  # as "aten::add.Tensor"
    call: Callable[..., Any]  # for `__torch_dispatch__`
    arguments: list[str]
    written: list[int]  # positions in `arguments`
    returns_views: bool
    may_autocast_within: bool = False


def schema_of(operator: Any) -> Schema:
    """What an operator declares. A higher-order one, such as `cond`, declares nothing."""
    if not isinstance(operator, torch._ops.OpOverload):
        return Schema(f"higher_order::{operator.name()}", operator, [], [], False)
    schema = operator._schema
    arguments, may_autocast = schema.arguments, may_autocast_within(operator.name())

    def call_with_autocast(*args: Any, **kwargs: Any) -> Any:
        return with_its_autocast(operator)(*args, **kwargs)

    return Schema(
        name=operator.name(),
        call=call_with_autocast if may_autocast else operator._op,
        arguments=[argument.name for argument in arguments],
        written=[at for at, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write],
        returns_views=any(r.alias_info and not r.alias_info.is_write for r in schema.returns),
        may_autocast_within=may_autocast,
    )


def is_a_custom_op(operator: Any) -> bool:
    """Whether `torch.library.custom_op` has made it from a Python function."""
    return _find_custom_op(operator) is not None


def is_composite(operator: Any) -> bool:
    """Whether torch splits an operator into others before a dispatch mode can see it."""
    name = operator.name()
    return not _C._dispatch_has_kernel(name) or bool(
        _C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
    )


def operator_names() -> set[str]:
    return {name.partition("::")[2].partition(".")[0] for name in _C._dispatch_get_all_op_names()}


def out_of_place(operator: Any) -> Any:
    """The overload that does what one such as `add_.Tensor` does, in a new tensor; or None."""
    space, _, name = operator._schema.name.partition("::")
    if space != "aten" or not name.endswith("_") or name.endswith("__"):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), operator._overloadname, None)


def run_decomposed(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that `is_composite` as the others that torch makes of it."""
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
