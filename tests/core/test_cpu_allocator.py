"""The count of the CPU's allocator, beside torch's profiler."""

import gc
import threading
import time
import weakref

import pytest
import torch

import tightfit
from tightfit.core.cpu_allocator import KERNELS_THREADS, Tally


def test_its_peak_is_the_profilers_with_a_kernels_scratch():
    model, x = torch.nn.Conv2d(8, 8, 3), torch.randn(16, 8, 24, 24)
    tally = Tally(threading.get_ident())
    measured = tightfit.measure(lambda: model(x).sum().backward())
    assert tally.counts.peak == measured.peak_bytes
    assert tally.counts.live == model.weight.nbytes + model.bias.nbytes


def test_older_blocks_do_not_count_even_as_they_are_freed():
    first, older = Tally(), torch.empty(1000)
    second, newer = Tally(), torch.empty(10)
    assert second.has_counted(newer.untyped_storage())
    assert not second.has_counted(older.untyped_storage())
    del older
    assert (first.counts.live, first.counts.peak, second.counts.live) == (40, 4040, 40)


def test_other_threads_count_unless_they_are_left_out():
    tallies = Tally(), Tally(threading.get_ident())
    (thread := threading.Thread(target=torch.empty, args=[1000])).start()
    thread.join()
    assert [tally.counts.peak for tally in tallies] == [4000, 0]


def doubled(x):
    return x + x


def doubled_on_a_thread_of_torchs(x):
    return torch.jit.wait(torch.jit.fork(doubled, x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it starts the thread")
def test_threads_that_python_does_not_know_have_a_tally_of_their_own():
    tally, x = Tally(KERNELS_THREADS), torch.ones(1000)
    torch.jit.script(doubled)(x)
    assert tally.counts.peak == 0
    torch.jit.script(doubled_on_a_thread_of_torchs)(x)
    assert tally.counts.peak == x.nbytes


def test_a_listener_hears_of_an_allocation_first_and_may_refuse_it():
    gc.collect()  # every guard hears of a failed allocation, also one that an earlier test dropped

    class Listener:
        def hear(self, size, has_failed):
            heard.append((size, has_failed, tally.counts.live))
            return "too much" if size == 8000 else None

    tally, listener, heard = Tally(), Listener(), []
    tally.listener, tally.counts.alarm = weakref.WeakMethod(listener.hear), 1000
    torch.empty(250), torch.empty(251)
    with pytest.raises(RuntimeError, match="too much"):
        torch.empty(2000)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(2**58)
    assert heard == [(1004, False, 1000), (8000, False, 0), (2**60, False, 0), (2**60, True, 0)]


def test_ctrl_c_within_a_listener_reaches_the_code_that_allocates():
    class Listener:
        def hear(self, *_):
            calls.append(1)
            if len(calls) == 1:
                raise KeyboardInterrupt

    def allocate():
        torch.empty(1000)
        time.sleep(0.01)

    tally, listener, calls = Tally(), Listener(), []
    tally.listener, tally.counts.alarm = weakref.WeakMethod(listener.hear), 1000
    with pytest.raises(KeyboardInterrupt):
        allocate()
    assert len(calls) == 2
