"""The columns of the per-table counters, which are int64 [tables, COUNT].

Hits, misses and unknowns count every occurrence of an id, repeats included.
"""

NAMES = ("hits", "misses", "unknown", "admissions", "evictions", "cached_rows")
HITS, MISSES, UNKNOWNS, ADMISSIONS, EVICTIONS, CACHED_ROWS = range(len(NAMES))
COUNT = len(NAMES)
