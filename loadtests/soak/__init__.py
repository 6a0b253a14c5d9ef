"""The soak and overload tests of a real server: `python -m loadtests.soak`."""
