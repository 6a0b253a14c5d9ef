"""Compile the CPU kernels that a server starts with: python -m embedding_backend.precompile.

An image's build runs this, with NUMBA_CACHE_DIR and CTRSERVE_KERNELS both naming the folder that
keeps them. numba compiles a kernel for the types that it is called with, so this makes a server's
own calls, on tiny tables. Whatever it misses is compiled when a server first needs it.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from embedding_backend.remote.client import keys, resp
from embedding_backend.remote.layout.partitions import partition_routes, partitions_of
from embedding_backend.store.codecs import CODECS, RowType
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Feature, Schema, Table
from embedding_backend.store.writer import Chunk, seal, write_table
from embedding_backend.strings.hashes import hash_tokens
from embedding_backend.strings.tokens import Tokens
from embedding_backend.strings.vocabulary import Vocabulary
from embedding_backend.tables import open_tables

WIDTHS = (1, 4, 8, 10, 16, 32, 64, 128)  # Pooling has kernels for each width and row type.
_ROWS = 256


def compile_lookup(width: int, dtype: RowType) -> None:
    """Look up regular and ragged bags, with and without a cache, under deltas and from disk."""
    ids = np.arange(_ROWS)
    chunk = Chunk(np.ones((_ROWS, width), np.float32), ids, counts=ids, priorities=ids)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = write_table(folder, 0, Table("table", width, hashed=True, dtype=dtype), [chunk])
        seal(folder, [table], [Feature("feature", table.name)], {})
        for cache in (None, "50%"):
            tables = open_tables(folder, cache=cache)
            tables.expect_deltas()
            for ragged in (False, True):
                tables.pool(*tables.sample_request(8, seed=0, ragged=ragged))
        store = LocalStore(folder)
        store.expect_disk_reads()
        store.locate(np.zeros(1, np.int32), np.zeros(1, np.int64))


def compile_strings() -> None:
    """Turn a token into an id in every way."""
    Tokens.from_prefixed(np.zeros(4, np.uint8), 1)
    tokens = Tokens.of(["0"])
    for kind in ("farmhash64", "murmur3", "hex"):
        hash_tokens(tokens, kind, None)
    Vocabulary.build(tokens, np.zeros(1, np.int64)).look_up(tokens, 0)


def compile_remote_fetch() -> None:
    """Write the commands for no ids, and read the empty reply."""
    none = np.empty(0, np.int64)
    schema = Schema((Table("table", 1, hashed=True),), (Feature("feature", "table"),))
    partitions_of(partition_routes(schema, [1]), np.empty(0, np.int32), none)
    prefix, hash_slots = np.frombuffer(b"prefix", np.uint8), np.empty(0, np.uint16)
    resp.encode(prefix, keys.tags(), hash_slots, none, none, none, np.empty(0, bool))
    reply, state = np.empty(0, np.uint8), np.zeros(4, np.int64)
    resp.decode(reply, 0, state, none, none, none, np.empty(0, np.int8))


def precompile(widths: Sequence[int] = WIDTHS) -> None:
    for width in widths:
        for dtype in CODECS:
            compile_lookup(width, dtype)
    compile_strings()
    compile_remote_fetch()


if __name__ == "__main__":
    precompile()
