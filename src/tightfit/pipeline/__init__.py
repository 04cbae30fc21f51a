"""A GPipe pipeline in one process, whose backward order is fixed by edges in the autograd graph."""

from tightfit.pipeline.module import Pipeline
from tightfit.pipeline.ordering import depend, fork, join
from tightfit.pipeline.portal import Portal
from tightfit.pipeline.skips import Pop, Stash

__all__ = ["Pipeline", "Pop", "Portal", "Stash", "depend", "fork", "join"]
