"""Readers of trained tables, one module per format. None needs its framework, and each streams.

`registry.read_tables` is the way in. To add a format:

1. Write a module here, named as `--from` will name it, that defines `FORMAT` (a `source.Format`).
   `sok.py` is a short example; `stored.py` and `parts.py` do the streaming and the checks.
   Rows with no ids are `table_of(name, [TablePart(from_spans(...))])`.
2. In `kinds.py`, add the name to `FRAMEWORKS`, or to `CONTAINERS`, which detection tries second.
   The registry and the commands' help take it from there.
3. In tests/support/writers.py, add a writer to `WRITERS`, which puts it under the contract tests.
   Add it through `DIRECT` if the format has no ids, or `SHARDED` if a missing file must be noticed.
4. Describe it in docs/table-formats.md.
"""
