"""The description of a model to be written: its source and its spec, checked and put together."""

import logging
from collections.abc import Sequence

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import natural_key, short_list
from embedding_backend.store.schema import Feature, Schema, Table
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.repository.layout import ModelInfo

log = logging.getLogger(__name__)


def describe(source: Source, spec: Spec) -> tuple[Schema, ModelInfo]:
    """Return the model's schema and its other facts, and log whatever had to be assumed."""
    if spec.inputs:
        raise InputError(
            "[inputs.NAME] is for a named model, from an ONNX file or a module. This one is "
            "packed, and takes only ids"
        )
    tables = spec.apply([item.table for item in source.tables])
    features = spec.features or tuple(Feature(table.name, table.name) for table in tables)
    schema = Schema(tuple(tables), features)
    dense = source.weights or source.graph
    if dense is not None:
        if not (source.ordered or spec.features or len(tables) == 1):
            raise InputError(
                "the files do not record the order in which the model reads its tables, as sorted "
                "keys and shards lose it. List the features in a --spec file, or give the order "
                f"with --option tables=A,B,... The tables are {schema.listing}"
            )
        dense.check_against(schema)
    dense_features = 0 if dense is None else dense.dense_features
    _check_dense_section(source, spec, dense_features)
    if unused := [t.name for t in tables if all(f.table != t.name for f in features)]:
        raise InputError(f"no feature in the spec reads table {unused[0]!r}")
    if source.transform is None:
        _state_assumptions(spec, tables, dense_features)
    if source.weights and source.ordered and schema.feature_tables != sorted(schema.feature_tables):
        log.warning(
            "warning: the spec's features do not follow the checkpoint's tables (%s). Scores are "
            "right only if the spec has the order that the model was trained with.",
            schema.listing,
        )
    if source.weights and source.transform is None and not spec.features:
        _warn_of_text_order([table.name for table in tables])
    transform = (spec.transform or source.transform or "none") if dense_features else "none"
    if len(spec.shared_features) == len(features):
        raise InputError("every feature is shared; at least one must differ between candidates")
    if spec.shared_dense and not dense_features:
        raise InputError("[dense] is shared, but the model takes no dense values")
    return schema, ModelInfo(
        dense_features=dense_features,
        transform=transform,
        output="embeddings" if dense is None else "score",
        description=source.description,
        shared_features=spec.shared_features,
        shared_dense=spec.shared_dense,
    )


def _warn_of_text_order(names: list[str]) -> None:
    """Warn of an order such as 0, 1, 10, 2, which sorting gives more often than a model does."""
    if names == sorted(names) != sorted(names, key=natural_key):
        log.warning(
            "warning: the tables are in the order of their names as text (%s). If the model reads "
            "them by number, give that order with --option tables=A,B,...",
            short_list(names, 4),
        )


def _check_dense_section(source: Source, spec: Spec, dense_features: int) -> None:
    if source.transform is not None and spec.transform not in (None, source.transform):
        raise InputError(
            f"the spec says transform = {spec.transform!r}, but the checkpoint was trained with "
            f"{source.transform!r}"
        )
    if source.weights is not None and spec.output == "probability":
        raise InputError(
            "[dense] output describes a --dense graph; remove it, as this checkpoint's layers "
            "give a logit and its sigmoid is added"
        )
    if source.outputs == "embeddings" and spec.output is not None:
        log.warning("warning: the spec describes a dense part, but no --dense graph was given.")
    elif spec.dense_columns and len(spec.dense_columns) != dense_features:
        raise InputError(
            f"[dense] columns has {len(spec.dense_columns)} names, but the model takes "
            f"{dense_features} dense values"
        )


def _state_assumptions(spec: Spec, tables: Sequence[Table], dense_features: int) -> None:
    assumed = []
    if not spec.features:
        order = ", ".join(table.name for table in tables)
        assumed.append(
            f"one feature per table, with one id and sum pooling, in this order: {order}"
        )
    if spec.transform is None and dense_features:
        assumed.append('dense values go in as they are (transform = "none")')
    if not any(spec.tables.values()):
        if not all(table.hashed for table in tables):
            assumed.append("an id is a row number; one out of range is unknown and reads zeros")
        else:
            assumed.append("an id that has no row reads zeros")
    if assumed:
        log.info("Assumed, since the checkpoint does not say (a --spec file can):")
    for line in assumed:
        log.info("  - %s", line)
