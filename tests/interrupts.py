"""Presses Ctrl-C at a chosen line of a step."""

import sys

import torch


def run_traced(step, trace):
    """Runs `step` under a trace function. Returns the KeyboardInterrupt that it raised, or None.

    A trace function can raise between two instructions of an `except` block where no signal is
    ever delivered. Python then takes that block's exception as being handled for ever. A generator
    has its own record of the handled exception, so one keeps this from later tests.
    """

    def apart():
        sys.settrace(trace)
        try:
            step()
        except KeyboardInterrupt as interrupt:
            yield interrupt  # a notebook keeps it, with its frames
        finally:
            sys.settrace(None)

    with torch._C._EnableTorchFunction():  # a trace function can also skip a `with` block's exit
        outcome = [*apart()]
    return outcome[0] if outcome else None
