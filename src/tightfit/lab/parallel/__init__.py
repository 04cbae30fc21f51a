"""Applies `parallel=`: one engine for each way to spread a step over devices and processes."""
