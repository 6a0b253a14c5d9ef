"""The step before a named model's graphs, in which callers' strings become ids."""

import contextlib
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.native.mapped_file import advise, map_file
from embedding_backend.strings.hashes import NotHexadecimal, hash_tokens
from embedding_backend.strings.tokens import Tokens
from embedding_backend.strings.vocabulary import Vocabulary
from serving.protocol.named import Tensors
from serving.protocol.signature import NUMPY_TYPES
from serving.protocol.values import WireText, as_text, at
from serving.repository.encodings import Encoding, StoredVocabulary, exact_ids
from serving.repository.named_info import NamedInfo
from serving.scoring.named_checks import NamedChecks


class Encoder:
    """The encoding of one input, ready to use."""

    def __init__(self, name: str, encoding: Encoding, vocabulary: Vocabulary | None) -> None:
        self._name, self._encoding, self._vocabulary = name, encoding, vocabulary
        self._dtype = NUMPY_TYPES[encoding.datatype]
        # Conversion has checked that any other encoding's ids fit.
        is_unbounded = vocabulary is None and encoding.buckets is None
        self._exact = exact_ids(encoding.datatype) if is_unbounded else None

    def encode(self, values: Any) -> tuple[Array, int]:
        """Return the ids of some strings, in their shape, and how many the vocabulary lacks."""
        tokens, shape = self._tokens(values)
        encoding, absent = self._encoding, 0
        if (number := tokens.first_not_utf8()) is not None:
            raise self._refusal(tokens, shape, number, "not UTF-8 text")
        if self._vocabulary is not None:
            ids, absent = self._vocabulary.look_up(tokens, encoding.oov)
        else:
            try:
                ids = hash_tokens(tokens, str(encoding.hash), encoding.buckets)
            except NotHexadecimal as error:
                cause = "not up to 16 hexadecimal digits"
                raise self._refusal(tokens, shape, error.number, cause) from None
        if self._exact and (beyond := ids.view(np.uint64) >= self._exact.stop).any():
            cause = f"an id that the model's {encoding.datatype} cannot hold"
            raise self._refusal(tokens, shape, int(beyond.argmax()), cause)
        return ids.astype(self._dtype, copy=False).reshape(shape), absent

    def _tokens(self, values: Any) -> tuple[Tokens, tuple[int, ...]]:
        if isinstance(values, WireText):
            try:
                return Tokens.from_prefixed(values.raw, math.prod(values.shape)), values.shape
            except ValueError as error:
                raise InputError(f"{self._name}: {error}") from error
        with contextlib.suppress(TypeError, ValueError):
            array = values if isinstance(values, np.ndarray) else np.array(values, object)
            return Tokens.of(array.ravel().tolist()), array.shape
        array = as_text(values, self._name)  # This takes str beside bytes, and names any fault.
        return Tokens.of(array.ravel().tolist()), array.shape

    def _refusal(
        self, tokens: Tokens, shape: tuple[int, ...], number: int, cause: str
    ) -> InputError:
        token: bytes | str = tokens[number]
        with contextlib.suppress(UnicodeError):
            token = tokens[number].decode()
        place = at(tuple(map(int, np.unravel_index(number, shape))))
        return InputError(f"{self._name}: {place} is {token!r:.50}, {cause}")


class StringInputs:
    """The inputs of one version that take strings. Opening it maps their vocabularies."""

    def __init__(self, folder: Path, info: NamedInfo) -> None:
        self._signature, self._checks = info.signature, NamedChecks(info.graph_signature)
        stored = {e.vocabulary.file: e.vocabulary for e in info.encodings.values() if e.vocabulary}
        mapped = {file: _open(folder, each) for file, each in stored.items()}
        self.encoders = {
            name: Encoder(name, each, mapped[each.vocabulary.file] if each.vocabulary else None)
            for name, each in info.encodings.items()
        }
        # By input, in the requests that have passed `check`.
        self.token_counts = dict.fromkeys(self.encoders, 0)
        self.oov_counts = dict.fromkeys(self.encoders, 0)
        for encoder in self.encoders.values():  # This loads the kernels before the first request.
            encoder.encode(WireText(np.zeros(4, np.uint8), (1,)))
            encoder.encode([""])

    def check(self, given: Mapping[str, Any]) -> Tensors:
        """Turn a caller's values into a checked request, in which these inputs hold ids."""
        self._signature.check_names(given)
        values, absent = dict(given), {}
        for name, encoder in self.encoders.items():
            values[name], absent[name] = encoder.encode(given[name])
        request = self._checks.check(values)
        for name, count in absent.items():
            self.token_counts[name] += request[name].size
            self.oov_counts[name] += count
        return request


def _open(folder: Path, stored: StoredVocabulary) -> Vocabulary:
    content = map_file(path := folder / stored.file)
    advise(content, mmap.MADV_RANDOM)  # Reading ahead makes a cold lookup ten times slower.
    return Vocabulary(content, stored.tokens, stored.digest, str(path))
