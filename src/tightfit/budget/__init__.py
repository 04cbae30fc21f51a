"""A memory budget in, the fastest plan out."""
