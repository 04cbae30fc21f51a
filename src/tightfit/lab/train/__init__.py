"""Trains a model, or scores it. Start at `loop.py`.

The two kinds of job:

    loop.py           trains
    evaluation.py     only scores weights, as `evaluate=` asks

What a job builds:

    evaluator.py      the data, the model, the loss and the precision; it can compute a score
    trainer.py        adds checkpointing and an optimiser; it can run a backward and an update

What the loop calls:

    validation.py     scores the weights between steps, and keeps the best ones
    diagnosing.py     finds which rounding overflows, underflows or errs
    memory.py         measures the plain step, and the memory of an update
    memory_report.py  the `memory/` metrics
    display.py        the terminal
    summary_table.py  the table that ends a run, and its warnings
    signals.py        holds back Ctrl-C until there is a snapshot

The parts that these build are in `lab/parts`, and snapshots in `lab/state`. They use these words:

    saving       anything that `precision=` or `ckpt=` does to lower memory
    activations  the tensors that a forward keeps for its backward
    plain step   a forward and a backward with no saving
    step peak    the most that a forward and a backward hold, above what was there before
    trial        a run of the step to measure or check it, after which all state is put back
    share        the samples of a batch that one rank gets
    piece        what one forward gets: a share, cut into `train.accumulate` parts
"""
