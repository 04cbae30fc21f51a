"""What is checked. The time limits include each process's start, and add up to under 10 minutes."""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    function: str
    """As "module:name". It takes the device and a `Journal`, in a process of its own."""
    seconds: float
    description: str = ""


CARD = Part("card", "gpu_check.card:describe", 30)
PARTS = {
    part.name: part
    for part in (
        Part(
            "tests",
            "gpu_check.marked_tests:run",
            140,
            "`pytest -m gpu --ignore tests/lab`. Only the tests that failed are listed.",
        ),
        Part(
            "checkpoints",
            "gpu_check.savings:checkpoints",
            55,
            "Every block is checkpointed, with the default checks.",
        ),
        Part(
            "plans",
            "gpu_check.savings:plans",
            85,
            "A plan fails if `measure` finds it more than 2% over its budget.",
        ),
        Part(
            "fit",
            "gpu_check.total:run",
            50,
            "Each at its least budget. A run fails if it is more than 2% over that.",
        ),
        Part(
            "trainer",
            "gpu_check.capped:run",
            50,
            "transformers' Trainer under autocast, on a card that is capped below the plain run.",
        ),
        Part(
            "paging",
            "gpu_check.paging:run",
            38,
            "AdamW with clipping, on a card that is capped below the weights alone.",
        ),
        Part("reversible", "gpu_check.savings:reversible", 35, "The couplings are exact."),
        Part(
            "emulate",
            "gpu_check.savings:emulate",
            40,
            "Rounding changes the gradients, so they only have to be finite.",
        ),
        Part(
            "formats",
            "gpu_check.kernels:run",
            50,
            "Time and peak memory of one call, as multiples of those of `x.clone()`.",
        ),
    )
}
