"""Columns of the per-table counters, int64 [tables, COUNT]. Lookups count occurrences."""

NAMES = ("hits", "misses", "unknown", "admissions", "evictions", "cached_rows")
HITS, MISSES, UNKNOWNS, ADMISSIONS, EVICTIONS, CACHED_ROWS = range(len(NAMES))
COUNT = len(NAMES)
