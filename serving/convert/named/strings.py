"""The inputs that take strings: by the spec, or because the graph held a vocabulary for them.

The rest of a conversion sees a graph, and an example, that take ids there.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error, InputError
from embedding_backend.base.validation import suggestion
from serving.convert.named.graph import EditedGraph, value_type
from serving.convert.named.lifting import lift_vocabularies
from serving.convert.named.vocabulary_file import SourceVocabulary, read_vocabulary, sample_below
from serving.convert.spec import Spec, TableLocation
from serving.convert.spec_tables import locate
from serving.protocol.named import NamedSignature, StoredValues, Tensors
from serving.protocol.signature import NUMPY_TYPES, TEXT
from serving.repository.encodings import (
    VOCABULARIES,
    Encoding,
    HashKind,
    StoredVocabulary,
    exact_ids,
)
from serving.scoring.named_strings import Encoder, StringInputs

_NUMBER_TYPES: dict[int, str] = {
    helper.np_dtype_to_tensor_dtype(dtype): name
    for name, dtype in NUMPY_TYPES.items()
    if dtype.kind in "iuf"
}
_HASH_VALUES = {"farmhash64": 1 << 64, "murmur3": 1 << 32, "hex": 1 << 64}
# Without `oov`, these stand in for a token that has no id. They are positive, so that a mask of
# padding keeps them; far beyond any table, with room for an offset; and still so as int32.
_STAND_INS = {
    **dict.fromkeys(("INT64", "UINT64"), 0x3A5F0C4B_6D19E601),
    **dict.fromkeys(("INT32", "UINT32"), 0x6D19E601),
    **dict.fromkeys(("FP32", "FP64"), 0x6D19E600),
    "FP16": 65504,
    "INT16": 32767,
    "UINT16": 65535,
    "INT8": 127,
    "UINT8": 255,
}


@dataclass(frozen=True)
class TextInput:
    """An input that takes strings, with a vocabulary or else a hash."""

    name: str
    vocabulary: SourceVocabulary | None
    oov: int | None
    hash: HashKind | None = None
    buckets: int | None = None
    datatype: str = "INT64"  # of the graph's input
    lifted: bool = False  # whether the vocabulary was in the graph

    @property
    def stand_in(self) -> int | None:
        """The id that has to be unknown, if a token can have none of its own."""
        return _STAND_INS[self.datatype] if self.vocabulary and self.oov is None else None

    @functools.cached_property
    def sample_ids(self) -> list[int]:
        """Some of the ids that its tokens have, in order, the lowest and the highest included."""
        if self.vocabulary:
            return list(self.vocabulary.sample.values())
        return sample_below(self.buckets or _HASH_VALUES[str(self.hash)])

    def encoding(self, file: str) -> Encoding:
        if self.vocabulary is None:
            return Encoding(self.datatype, hash=self.hash, buckets=self.buckets)
        built = self.vocabulary.built
        stored = StoredVocabulary(file, built.tokens, built.digest, self.vocabulary.origin)
        return Encoding(self.datatype, stored, self.stand_in or self.oov or 0, self.oov is None)

    def as_ids(self, values: Any) -> Any:
        """Encode an example's strings. Ids, and anything else that is not text, stay as they are.

        A token that would be unknown gets another's id, since the source would fail on it.
        """
        if not _is_text(values):
            return values
        known = replace(self, oov=self.sample_ids[0]) if self.stand_in else self
        built = self.vocabulary.built if self.vocabulary else None
        try:
            return Encoder(self.name, known.encoding(""), built).encode(values)[0]
        except InputError as error:
            raise InputError(f"the example does not suit the spec: {error}") from error


def spec_inputs(spec: Spec, source: Path) -> dict[str, TextInput]:
    """Read the vocabularies and hashes in a spec. Files may lie in the folder `source`."""
    read = functools.cache(read_vocabulary)
    inputs = {}
    for name, given in spec.inputs.items():
        if given.vocabulary is not None:
            vocabulary = read(locate(TableLocation(given.vocabulary), source, spec))
            inputs[name] = TextInput(name, vocabulary, given.oov)
        elif given.hash is not None:
            inputs[name] = TextInput(name, None, None, given.hash, given.buckets)
    return inputs


def require_inputs(spec: Spec, names: Collection[str]) -> None:
    """Refuse a spec that describes an input which the model lacks."""
    for name in spec.inputs:
        if name not in names:
            raise InputError(
                f"the spec has [inputs.{name}], but the model has no such input; "
                + suggestion(name, names)
            )


class Strings:
    """All of a graph's inputs that take strings. `graph` takes ids in their place."""

    def __init__(self, source: EditedGraph, given: Mapping[str, TextInput]) -> None:
        lifted = lift_vocabularies(source)
        self.graph = lifted.graph
        self.inputs: dict[str, TextInput] = {}
        for value in source.inputs:
            if value.name in given:
                self.inputs[value.name] = _typed(given[value.name], value_type(value).element)
            elif value.name in lifted.vocabularies:
                vocabulary, oov = lifted.vocabularies[value.name]
                self.inputs[value.name] = TextInput(value.name, vocabulary, oov, lifted=True)
        self.notes = list(dict.fromkeys([*lifted.left, *self._id_notes()]))
        files: dict[int, str] = {}  # by digest
        self.encodings = {}
        for name, each in self.inputs.items():
            file = f"{VOCABULARIES}{len(files)}.tokens"
            if each.vocabulary:
                file = files.setdefault(each.vocabulary.built.digest, file)
            self.encodings[name] = each.encoding(file)

    def as_ids(self, example: Mapping[str, Any] | None) -> dict[str, Any] | None:
        if example is None:
            return None
        return {n: self.inputs[n].as_ids(v) if n in self.inputs else v for n, v in example.items()}

    def for_callers(self, signature: NamedSignature) -> NamedSignature:
        """Return the signature with which a graph of this one is called."""
        return signature.retyped(dict.fromkeys(self.inputs, TEXT))

    def callers_example(self, example: Tensors) -> dict[str, StoredValues]:
        """Return a request in the shapes of an example, with tokens where that has ids."""
        request: dict[str, Array] = dict(example)
        for name, each in self.inputs.items():
            tokens = list(each.vocabulary.sample) if each.vocabulary else list("0123")
            request[name] = np.resize(np.array(tokens, object), example[name].shape)
        return {name: StoredValues.of(array) for name, array in request.items()}

    def write(self, folder: Path) -> None:
        """Write the vocabularies into a version's folder."""
        for name, each in self.inputs.items():
            stored = self.encodings[name].vocabulary
            if each.vocabulary and stored and not (folder / stored.file).exists():
                (folder / VOCABULARIES).mkdir(exist_ok=True)
                (folder / stored.file).write_bytes(each.vocabulary.built.content.data)

    def check_written(self, served: StringInputs | None) -> None:
        """Look some tokens up as a server would."""
        for name, each in self.inputs.items():
            if served and each.vocabulary:
                ids, _ = served.encoders[name].encode(list(each.vocabulary.sample))
                if ids.astype(np.int64).tolist() != each.sample_ids:
                    raise Error(f"the vocabulary of {name} does not read back as it was written")

    def _id_notes(self) -> Iterator[str]:
        """Show some tokens' ids, which reveal a file with a header or without its first line."""
        for name, each in self.inputs.items():
            if each.vocabulary is None or each.lifted:
                continue
            sample = list(each.vocabulary.sample.items())
            (first, lowest), (last, highest) = sample[0], sample[-1]
            yield (
                f"The ids in {each.vocabulary.origin} run from {lowest}, for {first!r:.50}, to "
                f"{highest}, for {last!r:.50}."
            )
            if tokens := [token for token, value in sample if value == each.oov]:
                yield f"The oov of {name}, {each.oov}, is also the id of {tokens[0]!r:.50}."


def _is_text(values: Any) -> bool:
    while isinstance(values, list | tuple) and values:
        values = values[0]
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "OSU"
    return isinstance(values, str | bytes)


def _typed(given: TextInput, element: int) -> TextInput:
    """Give an input its type in the graph, which must hold its ids."""
    where = f"[inputs.{given.name}]"
    if element not in _NUMBER_TYPES:
        kind = "text already" if element == TensorProto.STRING else "no numbers"
        raise InputError(
            f"{where}: a vocabulary or a hash is for an input that takes ids, and the graph's "
            f"takes {kind}"
        )
    typed = replace(given, datatype=_NUMBER_TYPES[element])
    exact = exact_ids(typed.datatype)
    is_unbounded = typed.hash is not None and typed.buckets is None
    # The server checks each hexadecimal id, since callers may send only small ones.
    ids = [] if is_unbounded and typed.hash == "hex" else [*typed.sample_ids, typed.oov or 0]
    if exact and (lost := [value for value in ids if value not in exact]):
        raise InputError(
            f"{where} gives the id {max(lost, key=abs)}, which the graph's {typed.datatype} cannot "
            f"hold exactly. {'Give buckets, or export' if is_unbounded else 'Export'} the model "
            "with int64 ids"
        )
    return typed
