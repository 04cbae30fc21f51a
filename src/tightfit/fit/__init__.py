"""`fit`: follows a training loop that it does not run, and holds all of its memory to a budget.

The *guard* (`budget/guard/`) does the saving. It counts the device's real bytes, and when they near
the budget it evicts tensors that are saved for the backward: it drops one that a *tape* of the
forward's operators can compute again, or parks it on the host or on disk. This folder switches the
guard on at the right times, tells it the limit, and checks the result.

A *step* is the calls of the model and their backward. An *update* is `optimizer.step()`. The *plain
run* is the same loop without tightfit. The guard's timeline has four `Peaks`, in bytes:

    real       what the device did hold
    least      what it held with nothing left to evict, so the least budget that would work
    all_kept   what it would have held with nothing evicted, but with the logits in any tiles
    plain      what the plain run would have held

One iteration goes so:

1. The loop calls the model, or a part of it. An `Interceptor` hands the call to `FittedRun`, which
   has `StepTracker` begin a step. `Adviser` says from earlier steps what this one will need.
2. `OutermostCall` opens the guard's saved-tensor hooks around the call. If memory may be short, it
   also opens the tape, keeps a language model's logits in tiles (`heads.py`), and checkpoints the
   blocks that a tape cannot repeat (`regions.py`). `RunGuard` gives the limit in bytes.
3. The loop calls `backward`, and the guard brings each tensor back as it is read. That ends the
   step. `Judge` compares its peak with the budget, and raises a `BudgetError` (`refusal.py`) if
   it did not fit with everything evicted. That is before the step's update.
4. The loop's optimiser updates the weights. `Optimizers` has found it, has counted its state in
   advance, and has it work in pieces unless there is room and they would be slower.

`RunFigures` keeps the highest numbers that the timeline has shown, and `report.py` prints them. The
other files each serve one case:

    paging.py, paging_guard.py, resuming.py   `offload=`: weights, gradients and state leave too
    compiling.py                              `torch.compile`
    sharding.py                               FSDP2
    surroundings.py                           what a trainer has put around the model
    lingering_hooks.py                        a loop that calls only the model's parts
    lookups.py                                the gradient of an embedding table
    residents.py, tensors.py                  memory that is older than the count, or yet to come
"""
