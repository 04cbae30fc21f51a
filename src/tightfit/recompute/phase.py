"""Tells the user's code which of a region's passes it is running in."""

import threading


class _Phase(threading.local):
    recording = False
    replaying = False


phase = _Phase()


def is_recomputing() -> bool:
    """Whether the caller runs in a checkpoint's recomputation, where side effects would repeat.

    Example:
        >>> import torch, tightfit
        >>> log = []
        >>> def block(x):
        ...     if not tightfit.is_recomputing():
        ...         log.append("ran")
        ...     return x.sin().cos()
        >>> tightfit.checkpoint(block, torch.ones(3, requires_grad=True)).sum().backward()
        >>> log
        ['ran']
    """
    return phase.replaying


def is_first_forward() -> bool:
    """Whether the caller runs in the first forward of a checkpoint, and so may run again.

    Example:
        >>> import torch, tightfit
        >>> tightfit.is_first_forward(), tightfit.checkpoint(tightfit.is_first_forward)
        (False, True)
    """
    return phase.recording and not phase.replaying
