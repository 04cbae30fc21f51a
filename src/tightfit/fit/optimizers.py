"""The optimisers that train a fitted model. A trainer may make its own, so they are also found."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tightfit.core.nested import tensors_in
from tightfit.core.views import is_paged
from tightfit.fit.paging import page_the_state, state_of
from tightfit.optim.needs import Needs, needs_of
from tightfit.optim.piecewise import Piecewise
from tightfit.optim.samples import is_elementwise
from tightfit.optim.spans import piece_size
from tightfit.replay.trial import is_trial
from tightfit.storage.gauge import Gauge
from tightfit.storage.paging.pager import Pager
from tightfit.storage.paging.tensor import bring_back, page_of
from tightfit.storage.timeline import storages_on

_SCRATCH_MARGIN = 2  # since an update's scratch is predicted from samples
_SMALL_SHARE = 1 / 4  # of the largest piece; weights that are smaller on average gain no speed

# One for each optimiser, though several fitted models may share it.
_pieces: weakref.WeakKeyDictionary[Optimizer, Piecewise] = weakref.WeakKeyDictionary()
_attached: weakref.WeakSet[Optimizers] = weakref.WeakSet()  # one for each fitted model


def innermost(optimizer: Any) -> Optimizer:
    """The optimiser within the wrappers of accelerate and Lightning."""
    while "param_groups" not in getattr(optimizer, "__dict__", ()):
        if not isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            break
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer takes a torch optimiser, not {type(optimizer).__name__}")
    return optimizer


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [
        weight for group in vars(optimizer).get("param_groups", ()) for weight in group["params"]
    ]


def trains(optimizer: Optimizer, model: nn.Module) -> bool:
    return not set(map(id, model.parameters())).isdisjoint(map(id, _weights_of(optimizer)))


def _expects_state(optimizer: Optimizer, weight: Tensor, after_a_backward: bool) -> bool:
    """For a weight that has none yet: whether the next update will make some."""
    if after_a_backward:
        return weight.grad is not None
    return not optimizer.state  # a weight that an update has passed over may be unused for good


class UpdateListener(Protocol):
    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...


def _listeners() -> list[UpdateListener]:
    if torch.compiler.is_compiling() or not _attached or is_trial():
        return []
    return [listener for each in list(_attached) if (listener := each.listener()) is not None]


def _before_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    for listener in _listeners():
        listener.before_update(optimizer, has_closure=closure is not None)


def _after_update(optimizer: Optimizer, *_: object) -> None:
    for listener in _listeners():
        listener.after_update(optimizer)


@functools.cache
def _listen_to_all_optimizers() -> None:
    """The hooks are never removed. A finaliser might do that while torch is looping over them."""
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)


class FutureState(NamedTuple):
    """The bytes of state that the next update will make."""

    total: int = 0
    on_device: int = 0  # the part that will not be paged


class Optimizers:
    """Knows their state and their scratch, and has torch's own ones update in pieces.

    It holds them weakly, since a trainer that starts again makes new ones.
    """

    def __init__(self, pager: Pager | None, given: Optimizer | None, listener: UpdateListener):
        """The `listener` hears of every optimiser in the process."""
        self._pager, self.listener = pager, weakref.ref(listener)
        self._given = None if given is None else weakref.ref(given)
        self._all: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Those of other models, each with how many weights it had when that was found.
        self._others: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.needs, self.future_state = Needs(), FutureState()
        self.is_paged = self.may_gain_state = False
        # `needs` and `future_state` are cached. Each holds for as long as its key stays equal.
        self._needs_key: object = None
        self._state_key: object = None

    def attach(self) -> None:
        """Until `release`."""
        if self._pager is not None:
            self._pager.before_updating_a_weight = weakref.WeakMethod(self._page_finished_state)
        _listen_to_all_optimizers()
        _attached.add(self)
        if self._given is not None and (given := self._given()) is not None:
            self._adopt(given)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(list(self._all))

    def __contains__(self, optimizer: object) -> bool:
        return optimizer in self._all

    def adopt_found(self, optimizers: Iterable[Optimizer]) -> None:
        if self._given is None:
            for optimizer in optimizers:
                self._adopt(optimizer)

    def adopt_if_it_trains(self, optimizer: Optimizer, model: nn.Module) -> bool:
        """For any optimiser that is about to step. Returns whether it trains the model."""
        if optimizer in self._all:
            return True
        count = sum(len(group["params"]) for group in vars(optimizer).get("param_groups", ()))
        if self._others.get(optimizer) == count:  # it has gained no weights, so it is another's
            return False
        if not trains(optimizer, model):
            self._others[optimizer] = count
            return False
        self._adopt(optimizer)
        return True

    def _adopt(self, optimizer: Optimizer) -> None:
        self._others.pop(optimizer, None)
        if self._pager is not None and optimizer in _pieces and _pieces[optimizer].pager is None:
            _pieces.pop(optimizer).remove()  # another model's, which would page no new state
        # A fused kernel takes no scratch, so only paging makes its pieces worth their time.
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        gains_by_pieces = self._pager is not None or not is_fused
        if gains_by_pieces and is_elementwise(optimizer) and optimizer not in _pieces:
            _pieces[optimizer] = Piecewise(optimizer, self._pager)
        self._all.add(optimizer)
        self.page_new_state()

    def choose_whole_or_pieces(self, optimizer: Optimizer, room: int, device: torch.device) -> None:
        """Just before its update, which may add `room` bytes. Both ways give the same bits.

        Pieces stay in a CPU's caches, which speeds up large weights. For small ones they take up to
        twice as long.
        """
        if (pieces := _pieces.get(optimizer)) is None or pieces.pager is not None:
            return
        is_known = self.needs.is_predicted and not self.future_state.total
        has_one_budget = sum(optimizer in each for each in _attached) == 1
        sizes = [weight.numel() for weight in _weights_of(optimizer) if weight.requires_grad]
        are_small = sum(sizes) <= len(sizes) * _SMALL_SHARE * piece_size(device)
        has_room = _SCRATCH_MARGIN * self.needs.plain_scratch <= room
        pieces.runs_the_next_whole = is_known and has_one_budget and are_small and has_room

    def page_new_state(self) -> None:
        if self._pager is not None:
            page_the_state(self._pager, self.state_tensors())

    def _page_finished_state(self) -> None:
        """The pager calls this whenever an update turns to the next weight.

        A first update may make each weight's state with `torch.zeros`, which the pager does not
        see. All of the state would then pile up on the device before the update ended.
        """
        assert self._pager is not None
        if self.needs.is_predicted and not self.future_state.total:
            return
        for optimizer in self:
            # `state` is in the order of making. Its newest entry may be in use, and all but the two
            # before that one have been paged by earlier calls.
            newest_first = reversed(optimizer.state.values())
            finished = list(itertools.islice(newest_first, 1, 3))
            page_the_state(self._pager, tensors_in(finished))

    def weights(self) -> list[Tensor]:
        return [weight for optimizer in self for weight in _weights_of(optimizer)]

    def count_again(
        self, device: torch.device, trained: int, make_room: Callable[[], object]
    ) -> bool:
        """Brings `needs` and `future_state` up to date. Returns whether anything had changed.

        `trained` is how many of the model's weights need a gradient. It calls `make_room` before
        it tries the optimisers on samples.
        """
        groups = {id(each): [len(g["params"]) for g in each.param_groups] for each in self}
        needs_key = device, trained, groups
        state_key = needs_key, {id(each): (id(each.state), len(each.state)) for each in self}
        if state_key == self._state_key and self.needs.is_predicted:
            return False
        if needs_key != self._needs_key or not self.needs.is_predicted:
            make_room()
            each = (needs_of(optimizer, device) for optimizer in self)
            self.needs = functools.reduce(operator.or_, each, Needs())
        self._needs_key, self._state_key = needs_key, state_key
        self.count_state(device)
        return True

    def count_state(self, device: torch.device, after_a_backward: bool = False) -> None:
        self.is_paged = self._pager is not None and self._pager.place.takes_from(device)
        stateless = self._stateless_share(device, after_a_backward)
        self.may_gain_state = stateless > 0 or not after_a_backward
        on_the_device = self.needs.state_that_stays if self.is_paged else self.needs.state
        self.future_state = FutureState(
            total=int(stateless * self.needs.state), on_device=int(stateless * on_the_device)
        )

    def _stateless_share(self, device: torch.device, after_a_backward: bool) -> float:
        """Of the trained weights' elements, the share whose state the next update will make."""
        trained = stateless = 0
        for optimizer in self:
            for weight in _weights_of(optimizer):
                has_state = bool(optimizer.state.get(weight))
                if weight.device != device or not (weight.requires_grad or has_state):
                    continue
                trained += weight.numel()
                if not has_state and _expects_state(optimizer, weight, after_a_backward):
                    stateless += weight.numel()
        return stateless / max(trained, 1)

    def state_tensors(self) -> list[Tensor]:
        return [tensor for optimizer in self for tensor in state_of(optimizer)]

    def other_models_bytes(self, gauge: Gauge) -> int:
        """The gradients and the state of the other models that the process trains."""
        tensors: list[Tensor] = []
        for optimizer in list(self._others):
            tensors += [w.grad for w in _weights_of(optimizer) if w.grad is not None]
            tensors += state_of(optimizer)
            tensors += filter(is_paged, _weights_of(optimizer))
        storages = storages_on(gauge.device, tensors)
        pages = (page for page in map(page_of, tensors) if page and page.device == gauge.device)
        storages |= {page.memory for page in pages if page.memory is not None}
        return sum(storage.nbytes() for storage in storages if not gauge.has_missed(storage))

    @property
    def update_in_pieces(self) -> bool:
        return any(optimizer in _pieces for optimizer in self)

    @property
    def has_packed_state(self) -> bool:
        groups = (group for optimizer in self for group in optimizer.param_groups)
        return any(group.get("state_format") is not None for group in groups)

    @property
    def scratch(self) -> int:
        return self.needs.scratch_with_offload if self.is_paged else self.needs.scratch

    def release(self, keeps_pages: bool) -> None:
        """Another fitted model that shares an optimiser keeps its pieces and its pages."""
        _attached.discard(self)
        for optimizer in self:
            if (pieces := _pieces.pop(optimizer, None)) is not None:
                pieces.remove()
            if not keeps_pages:
                for tensor in state_of(optimizer):
                    if (page := page_of(tensor)) is None or page.pager is self._pager:
                        bring_back(tensor)
            for sharer in list(_attached):
                if optimizer in sharer:
                    sharer._adopt(optimizer)
        self._all.clear()
        self._needs_key = self._state_key = None
