"""Cache admission and eviction, which decide where a row is read from and never what it is."""
