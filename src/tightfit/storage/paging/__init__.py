"""Weights, gradients and state whose bytes wait elsewhere, and come to the device when used."""

from tightfit.storage.paging.operators import dispatch
from tightfit.storage.paging.tensor import Pageable

Pageable.dispatch = staticmethod(dispatch)
