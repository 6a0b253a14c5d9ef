"""The tools that CPU kernels are written with: numba's set-up, intrinsics, alignment, hashing."""
