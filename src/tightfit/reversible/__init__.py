"""Blocks whose inputs are rebuilt from their outputs, so that none need be stored."""
