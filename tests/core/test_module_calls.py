"""Following module calls, and the features that observe a trial run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tightfit
from tightfit.core.module_calls import listen, observe
from tightfit.core.restoring import Restoring
from tightfit.recompute.balance import block_bytes
from tightfit.recompute.blocks import ModelBlocks


def in_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def three_blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))


class Entered(list):
    def enter_module(self, module):
        self.append(module)

    def leave_module(self, module):
        pass


def test_an_observer_sees_all_threads_and_a_listener_only_its_own():
    here, there, x = nn.ReLU(), nn.Tanh(), torch.ones(2)
    listener, before, after = Entered(), {}, {}
    with Restoring() as until, observe(before=before.__setitem__, after=after.__setitem__):
        listen(listener, until)
        here(x)
        y = in_another_thread(there, x)
    assert listener == [here]
    assert list(before) == list(after) == [here, there]
    assert before[there][0] is x
    assert after[there] is y


def test_a_forward_that_raises_ends_without_an_output_and_leaves_no_hook():
    layer, after = nn.Linear(4, 4), {}
    with pytest.raises(RuntimeError, match="shapes"), observe(after=after.__setitem__):
        layer(torch.ones(1, 3))
    assert after == {layer: None}
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks


def test_verify_compares_the_outputs_of_other_threads():
    model, x = three_blocks(), torch.ones(2, 4)
    threaded = tightfit.verify(model, lambda: in_another_thread(model, x).sum())
    assert threaded
    assert threaded.compared == tightfit.verify(model, lambda: model(x).sum()).compared


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_blocks_are_found_and_weighed_whether_or_not_the_model_is_compiled(is_compiled):
    model, x = three_blocks(), torch.ones(2, 4)
    run = torch.compile(model, backend="eager") if is_compiled else model
    blocks = ModelBlocks(run, lambda: run(x))
    assert blocks == [[block] for block in model]
    # Each Tanh saves its output, which the next Linear shares. The first also saves the input.
    assert block_bytes(blocks, lambda: run(x)) == [(32, 64), (32, 32), (32, 32)]
