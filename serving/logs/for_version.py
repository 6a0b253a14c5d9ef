"""The reader of a log for a version folder, where no server can tell the model's columns."""

from collections.abc import Iterator
from pathlib import Path

from embedding_backend.store.manifest import read_manifest
from serving.logs.columns import LogColumns, from_parameters
from serving.logs.criteo import Log
from serving.logs.for_model import read_for_model
from serving.logs.ids import IdFormat
from serving.repository.config import read_parameters
from serving.repository.layout import CONFIG, model_info
from serving.repository.named_info import NamedInfo


def read_for_version(log: Path, folder: Path, id_format: IdFormat | None = None) -> Iterator[Log]:
    """Yield a log's chunks, by the column names in the version's manifest and config."""
    manifest = read_manifest(folder)
    config = folder.resolve().parent / CONFIG
    plain = LogColumns(tuple(feature.name for feature in manifest.schema.features))
    parameters = read_parameters(config)
    listed = from_parameters(parameters)
    candidates = [columns for columns in listed if columns.features == plain.features]
    if not candidates and not plain.are_criteo:
        candidates = [plain]
    return read_for_model(log, candidates, model_info(folder, manifest).dense_features, id_format)


def named_info(folder: Path) -> NamedInfo | None:
    """Return what a version's manifest says of a named model, or None if it is packed."""
    return model_info(folder, read_manifest(folder)).named
