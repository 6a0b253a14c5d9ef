"""Readers of trained tables, one module per format. None needs its framework, and each streams.

`registry.read_tables` is the way in. To add a format:

1. Write a module here, named as `--from` will name it, that defines `FORMAT` (a `source.Format`).
   `sok.py` is a short example; `stored.py` and `parts.py` do the streaming and the checks.
2. Add the name to `kinds.py`. The registry and the commands' help take it from there.
3. Add a writer to `WRITERS` in tests/support/writers.py, which puts it under the contract tests.
"""
