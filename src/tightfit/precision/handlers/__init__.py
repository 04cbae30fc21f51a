"""What `emulate` does with each kind of torch function. `../functions.py` chooses among these.

A handler takes the running `Scope`, the function and its arguments, and returns the result.
"""
