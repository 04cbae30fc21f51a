"""Losses over a large vocabulary, in tiles of rows: in one copy of the logits, or in none."""
