"""The section of the check that calls real Triton, and compares its replies with the CPU's."""
