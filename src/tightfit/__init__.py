"""Train networks in less memory and fewer bits.

A saving is exact, or lossy because you asked, or an error that names the cause.
"""

from tightfit.formats.quantize import Quantizer, pack, quantize
from tightfit.memory.meter import measure
from tightfit.precision.emulate import emulate
from tightfit.precision.recipe import Recipe
from tightfit.recompute.checkpoint import checkpoint
from tightfit.recompute.marking import checkpoint_modules
from tightfit.recompute.options import CheckpointError, CheckpointOptions
from tightfit.recompute.randomness import RandomStreams
from tightfit.recompute.region import is_first_forward, is_recomputing
from tightfit.recompute.sequential import checkpoint_binomial, checkpoint_sequential
from tightfit.recompute.verify import verify
from tightfit.wrapping import undo

__all__ = [
    "CheckpointError",
    "CheckpointOptions",
    "Quantizer",
    "RandomStreams",
    "Recipe",
    "checkpoint",
    "checkpoint_binomial",
    "checkpoint_modules",
    "checkpoint_sequential",
    "emulate",
    "is_first_forward",
    "is_recomputing",
    "measure",
    "pack",
    "quantize",
    "undo",
    "verify",
]
