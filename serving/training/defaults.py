"""Training defaults that the command line shows without importing torch."""

MIN_COUNT = 2
