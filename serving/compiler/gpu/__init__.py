"""Plans as kernels for a GPU, in the Triton kernel language. Only `operations` needs no torch."""
