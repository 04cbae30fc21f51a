"""Plain modules that know nothing of checkpointing or precision.

Each takes `input_shape` and `classes`, or for text `vocabulary` and `context`, and runs its
repeated part as a Sequential named `blocks`.
"""
