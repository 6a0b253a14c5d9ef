"""A named model's outputs for the rows of a log, and the files that hold them."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TextIO

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import short_list
from serving.logs.archive import array_names, is_archive, read_array
from serving.logs.layout import SCORE_NAMES
from serving.logs.named_cells import TensorColumns, find_columns, size_of
from serving.logs.tabular import Batch, TabularFile
from serving.protocol.named import NamedSignature, NamedTensor
from serving.protocol.signature import ANY_SIZE, TEXT


@dataclass(frozen=True)
class RowValues:
    """One output for some rows, which need not all have as many values."""

    values: Array  # flat, row after row
    sizes: Int64s  # [rows]

    @classmethod
    def of(cls, array: Array, rows: int) -> Self:
        return cls(array.reshape(-1), np.full(rows, array.size // max(1, rows)))

    @classmethod
    def joined(cls, parts: Sequence["RowValues"]) -> Self:
        values = np.concatenate([part.values for part in parts])
        return cls(values, np.concatenate([part.sizes for part in parts]))

    def sorted_by(self, numbers: Int64s) -> "RowValues":
        """Put the rows in the order of their numbers."""
        order = np.argsort(np.repeat(numbers, self.sizes), kind="stable")
        return RowValues(self.values[order], self.sizes[np.argsort(numbers)])

    def row_of(self, place: int) -> int:
        """Return the row that holds one of the values."""
        return int(np.searchsorted(self.sizes.cumsum(), place, side="right"))


Outputs = dict[str, RowValues]


class OutputWriter:
    """A writer of CSV, with a column for each value of an output, or one of lists if they vary."""

    def __init__(self, file: TextIO, signature: NamedSignature) -> None:
        self._writer = csv.writer(file, lineterminator="\n")
        self._batched = signature.batched
        self._widths = {
            tensor.name: size_of(tensor.shape[1:]) if signature.batched else None
            for tensor in signature.outputs
        }
        self._has_header = False

    def write(self, outputs: Outputs) -> None:
        if not self._has_header:
            self._has_header = True
            self._writer.writerow(
                name if width in (None, 1) else f"{name}[{number}]"
                for name, width in self._widths.items()
                for number in range(1 if width is None else width)
            )
        columns = [self._cells(outputs[name], width) for name, width in self._widths.items()]
        self._writer.writerows(itertools.chain(*row) for row in zip(*columns, strict=True))

    def _cells(self, output: RowValues, width: int | None) -> Iterator[list[str]]:
        """Yield each row's cells. An unbatched model's single number needs no list."""
        form = "{:.9g}" if output.values.dtype in (np.float16, np.float32) else "{}"
        texts = map(form.format, output.values.tolist())
        is_text = output.values.dtype == object
        for size in output.sizes.tolist():
            row = list(itertools.islice(texts, size))
            if width is not None or (size == 1 and not self._batched and not is_text):
                yield row
            elif is_text:
                yield [json.dumps(row, ensure_ascii=False)]
            else:
                yield [f"[{', '.join(row)}]"]


def read_outputs(path: Path, signature: NamedSignature) -> Outputs:
    """Read those of a model's outputs that a file names. An only output needs no name."""
    if path.suffix.lower() == ".npy":
        arrays = _npy(path, signature)
    elif is_archive(path):
        arrays = _npz(path, signature)
    else:
        return _columns(path, signature)
    for tensor in signature.outputs:
        array = arrays.get(tensor.name)
        kinds = "U" if tensor.datatype == TEXT else "biuf"
        if array is not None and array.dtype.kind not in kinds:
            raise InputError(f"{path} holds {array.dtype} values for the output {tensor}")
    return {name: RowValues.of(a, len(np.atleast_1d(a))) for name, a in arrays.items()}


def _unnamed(path: Path, signature: NamedSignature, kind: str) -> InputError:
    names = short_list([tensor.name for tensor in signature.outputs], 30)
    return InputError(f"{path} needs {kind} named after an output of the model: {names}")


def _npy(path: Path, signature: NamedSignature) -> dict[str, Array]:
    if len(signature.outputs) > 1:
        raise _unnamed(path, signature, "to be an .npz file, with each array")
    try:
        return {signature.outputs[0].name: np.asarray(np.load(path, allow_pickle=False))}
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated, or not an array of numbers: {error}") from error


def _npz(path: Path, signature: NamedSignature) -> dict[str, Array]:
    names = array_names(path)
    found = {tensor.name: tensor.name for tensor in signature.outputs if tensor.name in names}
    others = [name for name in names if all(name != tensor.name for tensor in signature.inputs)]
    if not found:
        if len(signature.outputs) > 1 or len(others) != 1:
            raise _unnamed(path, signature, "an array")
        found = {signature.outputs[0].name: others[0]}
    return {output: read_array(path, name) for output, name in found.items()}


def _columns(path: Path, signature: NamedSignature) -> Outputs:
    taken = {tensor.name.strip().lower() for tensor in signature.outputs}
    if len(taken) < len(signature.outputs):
        raise InputError("the model has outputs whose names differ only in case; use an .npz file")

    def positions(header: list[str]) -> dict[NamedTensor, list[int]]:
        found = {t: find_columns(t.name, None, header, taken) for t in signature.outputs}
        if len(found) == 1 and not any(found.values()):
            usual = (find_columns(name, None, header, ()) for name in SCORE_NAMES)
            found = {signature.outputs[0]: next(filter(None, usual), [])}
        return {tensor: columns for tensor, columns in found.items() if columns}

    file = TabularFile(path, lambda header: bool(positions(header)))
    if file.header is None:
        if len(signature.outputs) > 1:
            raise _unnamed(path, signature, "a column")
        found = {signature.outputs[0]: [0]}
        batches: Iterable[Batch] = ({0: cells} for cells in file.only_column())
    else:
        found = positions(file.header)
        text = [n for tensor, columns in found.items() if tensor.datatype == TEXT for n in columns]
        read = [n for columns in found.values() for n in columns]
        # Empty text is a value.
        batches = file.batches(read, text=text, empty_lines="rows" if text else "gaps")
    readers = {}
    for tensor, columns in found.items():
        shape = tensor.shape[signature.batched :]
        if not signature.batched:  # Its lines may be requests or rows.
            shape = (ANY_SIZE,) * max(1, len(shape))
        datatype = "FP64" if tensor.datatype.startswith("FP") else tensor.datatype
        readers[tensor.name] = TensorColumns(columns, datatype, shape)
    parts = [{name: reader.read(batch) for name, reader in readers.items()} for batch in batches]
    if not parts:
        raise InputError(f"{path} has no rows")
    return {
        name: RowValues.joined([RowValues(part[name].values, part[name].sizes) for part in parts])
        for name in readers
    }
