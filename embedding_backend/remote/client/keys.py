"""The names of a version's keys, and the hash tags that put a key in a chosen slot."""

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

SLOTS = 16384
TAG_LETTERS = 4
CATALOG = b"ctrserve:versions"
SENTINEL = b"ok"  # a field that no id can be, since an id is 8 bytes

_COPIES = 8


@dataclass(frozen=True)
class StoredVersion:
    """Equal manifests under two names or numbers are two versions: their deltas may differ."""

    name: str
    number: str
    id: str

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"

    def lost(self, what: str) -> str:
        """A cause, for `Cluster.describe`."""
        return f"it has lost {what} of {self}; run `ctrserve push`"

    def key(self, rest: str) -> bytes:
        return f"ctrserve:{self.id}:{rest}".encode()

    def key_in(self, slot: int, name: str) -> bytes:
        return self.key(f"{{{tags()[slot].tobytes().decode()}}}{name}")

    def spread_keys(self, name: str) -> list[bytes]:
        """For copies of something small, so that one outlives the loss of any node."""
        return [self.key_in(slot, name) for slot in range(0, SLOTS, SLOTS // _COPIES)]


def version_of(folder: Path) -> StoredVersion:
    # Links are not followed: a server knows a model by the name that it has in the repository.
    path = Path(os.path.normpath(folder.absolute()))
    name, number = path.parent.name, path.name
    digest = hashlib.sha256(os.fsencode(f"{name}/{number}/") + (folder / MANIFEST).read_bytes())
    return StoredVersion(name, number, digest.hexdigest()[:16])


def slot_of(key: bytes) -> int:
    """The cluster's rule: CRC16 of the first {tag}, if there is one, or else of the whole key."""
    tag, closed, _ = key.partition(b"{")[2].partition(b"}")
    return binascii.crc_hqx(tag if tag and closed else key, 0) % SLOTS


@cache
def tags() -> Array:
    """uint8 [SLOTS, TAG_LETTERS]: for each slot, the first word, alphabetically, that is in it."""
    found: dict[int, bytes] = {}
    for letters in itertools.product(string.ascii_lowercase.encode(), repeat=TAG_LETTERS):
        found.setdefault(binascii.crc_hqx(bytes(letters), 0) % SLOTS, bytes(letters))
        if len(found) == SLOTS:
            break
    return np.frombuffer(b"".join(map(found.__getitem__, range(SLOTS))), f"({TAG_LETTERS},)u1")
