"""The names of a version's keys, and the hash tags that put a key in a chosen hash slot."""

import binascii
import hashlib
import itertools
import os
import string
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.store.manifest import MANIFEST

HASH_SLOTS = 16384
TAG_LETTERS = 4
MOST_ARGUMENTS = 3999  # of a command, its name included: the limit of ElastiCache Serverless
CATALOG = b"ctrserve:versions"
SENTINEL = b"ok"  # a field that no id can be, since an id is 8 bytes

_COPIES = 8


@dataclass(frozen=True)
class StoredVersion:
    """A model version as a store knows it. Every key of the version has its `id`.

    Equal manifests under two names or numbers are two versions, since their deltas may differ.
    """

    name: str
    number: str
    id: str

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"

    @property
    def order(self) -> tuple[str, str]:
        """What sorts versions by name, and then oldest first."""
        return self.name, self.number.zfill(20)

    def lost(self, what: str) -> str:
        """Say that the store has lost `what` of this version, as a cause for `Cluster.describe`."""
        return f"it has lost {what} of {self}; run `ctrserve push`"

    def key(self, rest: str) -> bytes:
        return f"ctrserve:{self.id}:{rest}".encode()

    def key_in(self, hash_slot: int, name: str) -> bytes:
        """Return a key of this version that lies in the given hash slot."""
        tag = tags()[hash_slot].tobytes().decode()
        return self.key(f"{{{tag}}}{name}")

    def spread_keys(self, name: str) -> list[bytes]:
        """Return keys for copies of something small, so that one outlives the loss of any node."""
        hash_slots = range(0, HASH_SLOTS, HASH_SLOTS // _COPIES)
        return [self.key_in(hash_slot, name) for hash_slot in hash_slots]


def version_of(folder: Path) -> StoredVersion:
    """Return the identity in a store of the version in a folder."""
    # Links are not followed: a server knows a model by the name that it has in the repository.
    path = Path(os.path.normpath(folder.absolute()))
    name, number = path.parent.name, path.name
    digest = hashlib.sha256(os.fsencode(f"{name}/{number}/") + (folder / MANIFEST).read_bytes())
    return StoredVersion(name, number, digest.hexdigest()[:16])


def hash_slot_of(key: bytes) -> int:
    """Return a key's hash slot, from the CRC16 of its first {tag}, or else of the whole key."""
    tag, closed, _ = key.partition(b"{")[2].partition(b"}")
    return binascii.crc_hqx(tag if tag and closed else key, 0) % HASH_SLOTS


@cache
def tags() -> Array:
    """Return the hash tag of each hash slot, as uint8 [HASH_SLOTS, TAG_LETTERS].

    A tag is the first word, alphabetically, that hashes there.
    """
    found: dict[int, bytes] = {}
    for letters in itertools.product(string.ascii_lowercase.encode(), repeat=TAG_LETTERS):
        found.setdefault(binascii.crc_hqx(bytes(letters), 0) % HASH_SLOTS, bytes(letters))
        if len(found) == HASH_SLOTS:
            break
    joined = b"".join(found[hash_slot] for hash_slot in range(HASH_SLOTS))
    return np.frombuffer(joined, f"({TAG_LETTERS},)u1")
