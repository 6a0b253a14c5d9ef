"""What a manifest says of an input that takes strings: how each becomes the id that graphs take."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from serving.protocol.signature import NUMPY_TYPES

VOCABULARIES = "vocabularies/"  # in a version's folder

HashKind = Literal["farmhash64", "murmur3", "hex"]


@dataclass(frozen=True)
class StoredVocabulary:
    file: str  # within the version's folder; inputs with the same vocabulary share it
    tokens: int
    digest: int  # which the file's checksums include
    origin: str  # where conversion found it


@dataclass(frozen=True)
class Encoding:
    """A vocabulary, or else a hash."""

    datatype: str  # of the ids, as the graphs take them
    vocabulary: StoredVocabulary | None = None
    oov: int = 0  # the id of any token that the vocabulary lacks
    oov_is_unknown: bool = False  # whether conversion chose that id, as one that has no row
    hash: HashKind | None = None
    buckets: int | None = None

    def __str__(self) -> str:
        if self.vocabulary is None:
            return f"{self.hash} modulo {self.buckets:,}" if self.buckets else f"{self.hash}"
        other = "is unknown" if self.oov_is_unknown else f"has id {self.oov}"
        return f"{self.vocabulary.tokens:,} tokens from {self.vocabulary.origin}; any other {other}"


def exact_ids(datatype: str) -> range | None:
    """Return the ids that a type holds exactly, or None if it holds any 64 bits."""
    dtype = NUMPY_TYPES[datatype]
    if dtype.kind == "f":
        largest = 2 << np.finfo(dtype).nmant
        return range(-largest, largest + 1)
    return None if dtype.itemsize == 8 else range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
