"""Runs a small layer as one autograd Function, with all that can be decided once for its shapes.

The general way, in `../layers.py` and `../products.py`, gives the same bits. But on a small layer
its Functions and their Python take several times as long as the kernels.

- `calls.py` says which calls are small.
- `layers.py` and `products.py` have the Functions, like their namesakes.
- `points.py` rounds with loops that were chosen in advance.
- `tiny.py` rounds all of a tiny layer's factors in one call, into scratch.
- `stand_ins.py` lets a second derivative reach an operand that was saved as codes.
"""
