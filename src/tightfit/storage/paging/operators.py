"""Runs torch's operators on paged tensors, with as few of them on the device as each needs."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.core.nested import tensors_of
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.modes import no_function_modes, no_subclass_dispatch
from tightfit.core.torch_private.operators import is_composite, run_decomposed, schema_of
from tightfit.core.torch_private.subclasses import storage_of
from tightfit.core.views import UNDECLARED_VIEWS, View, bytes_of, is_paged, is_plain
from tightfit.storage.homes import Home, home_behind
from tightfit.storage.mappings import private_mappings
from tightfit.storage.paging.page import Page
from tightfit.storage.paging.pager import Pager
from tightfit.storage.paging.tensor import (
    adopt,
    fills_its_page,
    lend,
    mark_if_paged,
    page_of,
    replace_data,
    set_data,
    view_of,
)
from tightfit.storage.timeline import Role

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_OVERWRITING = frozenset({"copy_", "fill_", "zero_"})
# Each element is rounded once, so they give the same bits on any part of a tensor.
_DEFERRABLE = frozenset({"mul_", "div_", "clamp_", "clamp_min_", "clamp_max_"})
_FOR_EACH_OF_A_LIST = "_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"
_ONLY_READING_THE_LAYOUT = frozenset({"is_same_size", "is_set_to"})


class _Operator:
    def __init__(self, overload: Any):
        schema = schema_of(overload)
        space, _, rest = schema.name.partition("::")
        name = rest.partition(".")[0] if space == "aten" else schema.name
        self.overload, self.call, self.arguments = overload, schema.call, schema.arguments
        self.written = {schema.arguments[position] for position in schema.written}
        if space == "c10d":  # the collectives declare none of their writes
            self.written = set(schema.arguments)
        changes_layout = torch.Tag.inplace_view in overload.tags and not name.startswith("resize")
        self.is_view = schema.returns_views or name in UNDECLARED_VIEWS
        self.is_view |= changes_layout
        # In inference mode torch hands over such as `reshape`, which may or may not be a view.
        self.may_be_a_view = self.is_view and is_composite(overload)
        self.is_a_factory = name.endswith("_like") or name.startswith("new_")
        self.reads_no_values = self.is_a_factory or name in _ONLY_READING_THE_LAYOUT
        self.is_for_each = name.startswith(_FOR_EACH_OF_A_LIST)
        self.overwrites = name.removeprefix("_foreach_") in _OVERWRITING
        self.may_be_deferred = name.removeprefix("_foreach_") in _DEFERRABLE
        self.is_set = name == "set_"
        self.is_copy = name == "copy_"
        self.is_conversion = name == "_to_copy"
        self.asks_if_pinned = name == "is_pinned"


_operator_of = functools.cache(_Operator)


@left_uncompiled
def dispatch(overload: Any, args: Arguments, kwargs: Keywords) -> Any:
    operator = _operator_of(overload)
    if operator.may_be_a_view:
        return run_decomposed(overload, args, kwargs)
    if operator.asks_if_pinned:
        return False
    with no_function_modes():
        if operator.is_set:
            return _set(operator, *args)
        if operator.is_view:
            with no_subclass_dispatch():
                result = operator.call(*args, **kwargs)
            for view in tensors_of([result]):
                mark_if_paged(view)
            return result
        if operator.is_for_each and len(args[0]) > 1:
            return _one_at_a_time(operator, args, kwargs)
        return _run(operator, args, kwargs)


def _set(operator: _Operator, target: Tensor, *args: Any) -> Tensor:
    """Torch's own `set_` asks both storages for their addresses."""
    if not (args and is_paged(args[0])):
        values = operator.call(torch.empty(0, dtype=target.dtype, device=target.device), *args)
    elif len(args) == 1:
        values = args[0]
    else:
        source, offset, shape, strides = args
        values = source.as_strided(shape, strides, source.storage_offset() + offset)
    replace_data(target, values)
    return target


def _one_at_a_time(operator: _Operator, args: Arguments, kwargs: Keywords) -> list[Tensor] | None:
    """The same kernel for each item of its lists, so that they need not all be on the device."""
    count, results = len(args[0]), list[Tensor]()

    def item(name: str, value: Any, index: int) -> Any:
        is_per_item = isinstance(value, (list, tuple)) or name == "scalars"
        return value[index : index + 1] if is_per_item and len(value) == count else value

    for index in range(count):
        own = tuple(item(*named, index) for named in zip(operator.arguments, args, strict=False))
        result = _run(operator, own, {k: item(k, value, index) for k, value in kwargs.items()})
        results += result or []
    return results or None


def _run(operator: _Operator, args: Arguments, kwargs: Keywords) -> Any:
    paged = [tensor for tensor in tensors_of((*args, *kwargs.values())) if page_of(tensor)]
    if not paged:
        return _on_lent_memory(operator, args, kwargs)
    first = paged[0]
    page = page_of(first)
    assert page is not None
    if operator.may_be_deferred and not kwargs and _defer(operator, args):
        return None if operator.is_for_each else first
    if operator.is_copy and first is args[0] and _read_from_its_file(first, args[1]):
        return first
    if operator.is_conversion and (moved := _moved(operator, first, page, kwargs)) is not None:
        return moved
    pager = page.pager
    if account := pager.account_of(page.device):
        account.make_room(page.nbytes)  # for a result, such as the weight's gradient or its cast
    if operator.reads_no_values:
        with no_subclass_dispatch():
            result = operator.call(*args, **kwargs)
    else:
        result = _on_lent_memory(operator, args, kwargs)
    if pager.pages_results or _is_kept_for_long(operator, first, pager):
        for tensor in tensors_of([result]):
            if tensor.device == page.device and not any(tensor is each for each in args):
                adopt(pager, tensor, Role.SCRATCH)
    return result


def _is_kept_for_long(operator: _Operator, source: Tensor, pager: Pager) -> bool:
    """Such as autocast's copy of a trained weight, or the state that a new Adagrad makes."""
    if not isinstance(source, nn.Parameter):
        return False
    if pager.is_in_step:
        return operator.is_conversion and source.requires_grad
    return operator.is_conversion or operator.is_a_factory


class _Loan:
    """The plain aliases that stand for the paged arguments of one call."""

    def __init__(self, is_overwritten: bool):
        self._is_overwritten = is_overwritten
        self._originals: dict[int, Tensor] = {}  # by the identity of the alias
        self._written: list[tuple[Tensor, Tensor]] = []

    def alias_of(self, value: Any, is_written: bool) -> Any:
        if type(value) in (list, tuple):
            return [self.alias_of(item, is_written) for item in value]
        if not is_paged(value):
            return value
        is_replaced = is_written and self._is_overwritten and fills_its_page(value)
        alias = lend(value, is_written, needs_values=not is_replaced)
        self._originals[id(alias)] = value
        if is_written:
            self._written.append((value, alias))
        elif value.requires_grad and torch.is_inference_mode_enabled():
            alias.requires_grad_()  # `matmul` chooses its kernel by that
        return alias

    def follow_resizes(self) -> None:
        for tensor, alias in self._written:
            if not View.of(alias).describes(tensor):
                set_data(tensor, alias)

    def with_originals(self, result: Any) -> Any:
        if type(result) in (list, tuple):
            return type(result)(map(self.with_originals, result))
        return self._originals.get(id(result), result)


def _on_lent_memory(operator: _Operator, args: Arguments, kwargs: Keywords) -> Any:
    loan = _Loan(operator.overwrites and _is_sure_to_succeed(args))
    named = [*zip(operator.arguments, args, strict=False), *kwargs.items()]
    # What is read is lent first, since a tensor that is overwritten may be among that.
    named.sort(key=lambda pair: pair[0] in operator.written)
    given = {name: loan.alias_of(value, name in operator.written) for name, value in named}
    positional = [given.pop(name) for name in operator.arguments[: len(args)]]
    result = operator.call(*positional, **given)
    loan.follow_resizes()
    return loan.with_originals(result)


def _is_sure_to_succeed(args: Arguments) -> bool:
    """An overwrite that raised would leave the page with no values, so only plain ones skip it."""
    first, *others = tensors_of(args)
    return len(args) == 1 or (
        bool(others)
        and all(x.shape == first.shape and (is_paged(x) or is_plain(x)) for x in others)
    )


def _defer(operator: _Operator, args: Arguments) -> bool:
    """Clipping scales each gradient, which is then read just once more."""
    target = args[0][0] if operator.is_for_each else args[0]
    page, others = page_of(target), tensors_of(args[1:])
    if page is None or not (target.is_floating_point() and fills_its_page(target)):
        return False
    if not all(is_plain(other) and other.dim() == 0 for other in others):
        return False
    dtype = target.dtype
    with page.pager.working():
        rest = [_snapshot(argument) for argument in args[1:]]

        def change(bytes_: Tensor) -> None:
            values = bytes_.view(dtype)
            operator.call([values] if operator.is_for_each else values, *rest)

        change(torch.empty(0, dtype=torch.uint8, device=page.device))  # raises what it would later
        return page.defer(change)


def _snapshot(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_snapshot(item) for item in argument]
    return argument.clone() if isinstance(argument, Tensor) else argument


def _read_from_its_file(target: Tensor, source: Any) -> bool:
    """A checkpoint that is mapped into memory would stay resident, if it were read there."""
    page = page_of(target)
    if page is None or not isinstance(source, Tensor) or not is_plain(source):
        return False
    if not (View.of(source).describes(target) and fills_its_page(source)):
        return False
    if not fills_its_page(target) or not (
        home := home_behind(storage_of(source), private_mappings)
    ):
        return False
    with page.pager.working():
        lent = lend(target, will_write=True, needs_values=False)
        home.fetch(0, bytes_of(lent.untyped_storage()))()
    return True


def _moved(operator: _Operator, tensor: Tensor, page: Page, kwargs: Keywords) -> Tensor | None:
    """`model.to(device)` leaves the bytes in their place. None unless they leave the CPU."""
    device = kwargs.get("device") or tensor.device
    if page.device.type != "cpu" or device.type in ("cpu", "meta") or not fills_its_page(tensor):
        return None
    is_as_it_is = kwargs.get("dtype") in (None, tensor.dtype)
    is_as_it_is &= kwargs.get("memory_format") in (None, torch.preserve_format)
    with page.pager.working():
        if is_as_it_is and page.memory is None and not (page.owns_home or page.changes):
            return away_copy(page.pager, tensor, device, page.role, page.home)
        values = lend(tensor)
        if not is_as_it_is:
            values = operator.call(values, **{**kwargs, "device": values.device})
        return away_copy(page.pager, values, device, page.role)


def away_copy(
    pager: Pager, values: Tensor, device: torch.device, role: Role, home: Home | None = None
) -> Tensor:
    """A paged tensor on `device` with these values, which have not been there yet.

    They fill their storage. A `home` that holds them already is read, and never written.
    """
    if device.type != "cpu" and device.index is None:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    with pager.working():
        page = Page(pager, role, values.nbytes, device)
        page.home = home
        if home is None:
            page.home, page.owns_home = page.new_home(), True
            page.store_part(0, bytes_of(values.untyped_storage()))()
        pager.add(page)
        return view_of(page, View.of(values))
