"""`make gpu-check`, and the bundle with which it runs on a machine that has no network."""
