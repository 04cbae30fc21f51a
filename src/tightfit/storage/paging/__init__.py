"""Weights, gradients and state whose bytes wait elsewhere, and come to the device when used."""
