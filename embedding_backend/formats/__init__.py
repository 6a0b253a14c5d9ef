"""Readers of trained tables, one per format. None needs its framework, and each streams.

`registry.read_tables` is the way in.
"""
