"""The lookup on a CPU, and its kernels in numba."""
