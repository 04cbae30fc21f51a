"""Low-precision training: any model, rounded at every point, saving codes instead of floats."""
