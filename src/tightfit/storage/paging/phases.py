"""The parts of a training iteration."""

import enum


class LoopPhase(enum.Enum):
    """Each uses the pages in much the same order as it did in the last iteration."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    BETWEEN = enum.auto()  # as when gradients are clipped, or the model is saved
    UPDATE = enum.auto()
