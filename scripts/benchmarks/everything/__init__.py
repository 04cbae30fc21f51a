"""The rows of `scripts/time_everything.py`."""
