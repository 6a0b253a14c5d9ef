"""The reader of a log for a version folder, where no server can tell the model's columns."""

import logging
from collections.abc import Iterator
from pathlib import Path

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.store.manifest import read_manifest
from serving.logs.columns import LogColumns, from_parameters
from serving.logs.criteo import Log
from serving.logs.for_model import read_for_model
from serving.logs.ids import IdFormat
from serving.repository.config import parse_config, read_config
from serving.repository.layout import CONFIG, model_info

MAX_IDS = 50_000_000  # replayed from the start of a log; they are held in memory


def read_for_version(log: Path, folder: Path, id_format: IdFormat | None = None) -> Iterator[Log]:
    """Yield a log's chunks, by the column names in the version's manifest and config."""
    manifest = read_manifest(folder)
    config = folder.resolve().parent / CONFIG
    plain = LogColumns(tuple(feature.name for feature in manifest.schema.features))
    parameters = parse_config(read_config(config)).parameters if config.is_file() else {}
    listed = from_parameters({key: value.string_value for key, value in parameters.items()})
    candidates = [columns for columns in listed if columns.features == plain.features]
    if not candidates and not plain.are_criteo:
        candidates = [plain]
    return read_for_model(log, candidates, model_info(folder, manifest).dense_features, id_format)


def read_bags(path: Path, folder: Path, rows: int, id_format: IdFormat | None = None) -> list[Bags]:
    """Read the start of a log, up to about MAX_IDS ids, in batches of at most `rows` rows."""
    layout = FeatureLayout(read_manifest(folder).schema)
    batches = []
    ids = 0
    for chunk in read_for_version(path, folder, id_format):
        batches += [layout.bags(part.ids, part.lengths) for part in chunk.batches(rows)]
        ids += chunk.ids.size
        if ids >= MAX_IDS:
            logging.getLogger(__name__).info("Replaying only the log's first %s ids.", f"{ids:,}")
            break
    return batches
