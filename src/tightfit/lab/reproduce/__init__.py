"""`scripts/reproduce.py`: published tables, each beside our own measurement."""
