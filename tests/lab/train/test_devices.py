"""Which device a run gets, and which devices its clocks wait for. The accelerator is a mock."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tightfit.core import devices
from tightfit.lab import timing
from tightfit.lab.errors import UsageError, say_once
from tightfit.lab.parallel.choices import Replicated
from tightfit.lab.parts import device as choice
from tightfit.lab.parts.device import choose_device
from tightfit.pipeline import balance
from tightfit.pipeline.stage import cut_into_stages

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
NO_KERNELS = RuntimeError("CUDA error: no kernel image is available\nSearch for it in the manual")


class Card:
    """Two of them. Their tensors are the CPU's, and `errors` says which functions fail on them."""

    def __init__(self):
        self.errors, self.tried, self.current = {}, set(), None

    def few_floats(self, device):
        errors = self.errors

        class OnCard(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function.__name__ in errors:
                    raise errors[function.__name__]
                if function.__name__ == "record_stream":
                    return None
                return super().__torch_function__(function, types, args, kwargs)

        self.tried.add(str(device))
        return torch.arange(4.0).as_subclass(OnCard)


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(choice, "_few_floats", card.few_floats)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: CUDA)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "current_stream", torch.Stream)
    monkeypatch.setattr(
        torch.accelerator, "set_device_index", lambda n: setattr(card, "current", n)
    )
    say_once.cache_clear()
    return card


def test_an_accelerator_that_works_is_chosen_in_silence(card, capsys):
    random_state = torch.get_rng_state()
    assert choose_device("auto") == CUDA
    assert (choose_device("cuda:1"), card.current) == (torch.device("cuda:1"), 1)
    assert card.tried == {"cuda", "cuda:1"}
    assert capsys.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_card_that_torch_has_no_kernels_for(card, capsys):
    card.errors["add"] = NO_KERNELS
    assert choose_device("auto") == choose_device("auto") == CPU
    (line,) = capsys.readouterr().err.splitlines()
    assert "using the CPU" in line
    assert "no kernel image is available" in line
    with pytest.raises(UsageError, match=r"'cuda:1' cannot run torch .*no kernel image.*=cpu"):
        choose_device("cuda:1")


def test_an_accelerator_that_lacks_operators_is_used_only_if_it_is_named(card, capsys):
    card.errors |= {"frexp": NotImplementedError(), "double": TypeError("no float64")}
    assert choose_device("auto") == CPU
    assert choose_device("cuda") == CUDA
    notice, warning = capsys.readouterr().err.splitlines()
    assert "using the CPU, because cuda lacks frexp, float64;" in notice
    assert warning.startswith("warning: cuda lacks frexp, float64,")


def test_a_full_card_is_no_reason_to_train_on_the_cpu(card):
    card.errors["add"] = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
    with pytest.raises(UsageError, match="cuda is out of memory"):
        choose_device("auto")


@pytest.mark.usefixtures("card")
def test_the_trials_pass_under_deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        assert choose_device("auto") == CUDA
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_rank_tries_only_its_own_card_and_never_falls_back(card, monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    card.errors["add"] = NO_KERNELS
    with pytest.raises(UsageError, match="'cuda:1' cannot run"):
        Replicated().join("auto")
    assert card.tried == {"cuda:1"}


def test_each_clock_waits_for_the_devices_of_its_work(trainer_of, monkeypatch):
    trainer = trainer_of("model=convnet")
    events, (first, second) = [], (torch.device("cuda", index) for index in (1, 2))
    monkeypatch.setattr(devices, "accelerator_type", lambda: "cuda")
    monkeypatch.setattr(torch.accelerator, "synchronize", events.append)

    timing.seconds(lambda: events.append("work"), second)
    assert events == [second, "work", second]

    events.clear()
    trainer.device, trainer.engine.devices = first, [second, second]
    trainer.clock()
    assert sorted(events, key=str) == [first, second]

    events.clear()
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    (stage,) = cut_into_stages([("layer", nn.Identity())], [1], [second])
    balance.COSTS["time"](stage, (None, {}))
    assert set(events) == {second}
