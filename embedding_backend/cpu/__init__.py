"""The CPU kernels, in numba."""
