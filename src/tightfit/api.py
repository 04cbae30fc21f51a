"""The public names, which `tightfit` hands out."""

from tightfit.budget.amounts import BudgetError
from tightfit.budget.planner import plan
from tightfit.budget.plans import Plan
from tightfit.fit.fitting import Fit, fit
from tightfit.formats.custom import register_format
from tightfit.formats.packed import Packed
from tightfit.formats.quantize import pack, quantize
from tightfit.formats.rounder import Quantizer
from tightfit.optim.optimizers import SGD, AdamW
from tightfit.precision.accumulation import Accumulator
from tightfit.precision.diagnostics import Diagnostics, diagnose
from tightfit.precision.emulate import emulate
from tightfit.precision.recipe import BackwardProducts, Recipe
from tightfit.recompute.checkpoint import checkpoint
from tightfit.recompute.marking import checkpoint_modules
from tightfit.recompute.options import CheckpointError, CheckpointOptions
from tightfit.recompute.region import is_first_forward, is_recomputing
from tightfit.recompute.sequential import checkpoint_binomial, checkpoint_sequential
from tightfit.recompute.verify import Verification, verify
from tightfit.replay.random_streams import RandomStreams
from tightfit.replay.trial import is_trial
from tightfit.reversible.coupling import Coupling
from tightfit.reversible.stack import ReversibleSequential
from tightfit.storage.meter import Measurement, measure
from tightfit.wrapping import undo

__all__ = [
    "SGD",
    "Accumulator",
    "AdamW",
    "BackwardProducts",
    "BudgetError",
    "CheckpointError",
    "CheckpointOptions",
    "Coupling",
    "Diagnostics",
    "Fit",
    "Measurement",
    "Packed",
    "Plan",
    "Quantizer",
    "RandomStreams",
    "Recipe",
    "ReversibleSequential",
    "Verification",
    "checkpoint",
    "checkpoint_binomial",
    "checkpoint_modules",
    "checkpoint_sequential",
    "diagnose",
    "emulate",
    "fit",
    "is_first_forward",
    "is_recomputing",
    "is_trial",
    "measure",
    "pack",
    "plan",
    "quantize",
    "register_format",
    "undo",
    "verify",
]
