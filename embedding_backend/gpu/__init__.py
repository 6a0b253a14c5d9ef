"""The GPU kernels, in the Triton language. The only part of the package that imports torch."""
