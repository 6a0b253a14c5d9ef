"""Strings in, ids out: hashes and vocabularies, with no Python object for each string."""
