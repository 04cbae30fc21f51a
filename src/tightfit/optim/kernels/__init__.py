"""The fused update: the reference, and the Numba and Triton kernels."""
