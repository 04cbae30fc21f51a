"""Data sets, held whole in memory and served in batches."""
