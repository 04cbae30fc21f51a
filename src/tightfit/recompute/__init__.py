"""Checkpointing: running part of the forward again in the backward, instead of storing it."""
