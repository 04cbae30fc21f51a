"""Trains a model, or scores it. Start at `loop.py`.

    loop.py           the training loop
    trainer.py        a model with its savings and optimiser: one backward, and one update
    evaluator.py      the base of that: the data, the model, the loss and the precision
    evaluation.py     a run that only scores weights
    validation.py     validation during training, and the best weights
    diagnosing.py     which rounding overflows, underflows or errs
    memory.py         measures the plain step, and the memory of an update
    memory_report.py  the `memory/` metrics
    display.py        the terminal, with the last table in `closing.py`
    signals.py        holds back Ctrl-C until there is a snapshot

The parts that these build are in `lab/parts`, and snapshots in `lab/state`.
"""
