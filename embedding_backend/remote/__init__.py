"""A version's rows and deltas in Valkey or Redis; docs/store.md gives the format."""
