"""The check that a new version reads a request as the version that callers use does.

A request's tensors have no names inside them: a feature is a position. So two versions can have the
same tensors and still give one request different meanings.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base.errors import FormatError, InputError
from embedding_backend.formats.source import short_list
from embedding_backend.store.manifest import read_manifest
from embedding_backend.store.schema import Schema
from serving.logs.columns import from_parameters
from serving.repository.config import read_parameters
from serving.repository.conversion_notes import read_notes
from serving.repository.layout import CONFIG, ModelInfo, model_info, pinned_version, versions


@dataclass(frozen=True)
class Meaning:
    """All that decides how a version reads a request."""

    schema: Schema
    info: ModelInfo
    dense_columns: tuple[str, ...]


@dataclass(frozen=True)
class Difference:
    text: str
    breaks_callers: bool = True


def check_meaning(model: Path, new: Meaning, *, allow_changes: bool) -> list[str]:
    """Refuse a version that changes what requests mean, and return warnings of other differences.

    With `allow_changes`, every difference is a warning.
    """
    if (served := served_version(model)) is None:
        return []
    folder, old = served
    return judge(folder, list(dict.fromkeys(_differences(old, new))), allow_changes=allow_changes)


def judge(folder: Path, differences: Sequence[Difference], *, allow_changes: bool) -> list[str]:
    """Refuse differences from `folder` that would break its callers, or return all as warnings."""
    breaking = [difference.text for difference in differences if difference.breaks_callers]
    if breaking and not allow_changes:
        raise InputError(
            f"this version would give other scores to the callers of {folder}: "
            f"{'; '.join(breaking[:3])}. Mend the spec or the example, or give another --name. "
            "If the callers change too, or that version was wrong, give --allow-changed-inputs "
            "(allow_changed_inputs=True)"
        )
    return [f"warning: compared with {folder}, {difference.text}." for difference in differences]


def served_version(model: Path) -> tuple[Path, Meaning] | None:
    """Read the pinned version, or else the newest. A damaged one cannot be what callers use."""
    candidates = versions(model)
    with contextlib.suppress(FormatError):
        if candidates and (pinned := pinned_version(model)):
            candidates.append(pinned)
    for folder in reversed(candidates):
        with contextlib.suppress(FormatError):
            manifest = read_manifest(folder, tables=False)
            columns = _dense_columns(folder, manifest.schema)
            return folder, Meaning(manifest.schema, model_info(folder, manifest), columns)
    return None


def _dense_columns(folder: Path, schema: Schema) -> tuple[str, ...]:
    """Return a version's dense columns. Without notes, the config has them if it is unambiguous."""
    if (notes := read_notes(folder)) is not None:
        return notes.dense_columns
    config = folder.parent / CONFIG
    parameters = read_parameters(config)
    listed = from_parameters(parameters)
    features = tuple(feature.name for feature in schema.features)
    found = {columns.dense for columns in listed if columns.features == features and columns.dense}
    return found.pop() if len(found) == 1 else ()


def _differences(old: Meaning, new: Meaning) -> Iterator[Difference]:
    before, after = ([feature.name for feature in each.schema.features] for each in (old, new))
    if len(before) != len(after):  # Then the tensors differ, which no version may do.
        return
    features = list(_names("feature", before, after))
    yield from features
    if not any(difference.breaks_callers for difference in features):
        yield from _table_order(old.schema, new.schema)
        yield from _lookups(old, new)
    if len(old.dense_columns) == len(new.dense_columns):
        yield from _names("dense column", old.dense_columns, new.dense_columns)
    if old.info.transform != new.info.transform:
        # Either logarithm takes raw counts, but with none the callers may send anything.
        yield Difference(
            f"the dense values' transform is {new.info.transform}, not {old.info.transform}",
            "none" in (old.info.transform, new.info.transform),
        )
    shared_before, shared_after = old.info.shared_features, new.info.shared_features
    places = list(map(before.index, shared_before))
    if places and places != list(map(after.index, shared_after)):
        yield Difference(
            f"it shares {short_list(shared_before, 10)}, and callers rely on that, but this one "
            f"shares {short_list(shared_after, 10)}"
        )


def _names(kind: str, before: Sequence[str], after: Sequence[str]) -> Iterator[Difference]:
    """Compare two lists by position. A name that is in both has moved; any other is a rename."""
    changed = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
    if moved := [old for old, _ in changed if old in after]:
        places = (f"{n} from {before.index(n) + 1} to {after.index(n) + 1}" for n in moved)
        yield Difference(f"the {kind}s are in another order ({short_list(places)})")
    elif changed:
        renames = short_list(f"{old} to {new}" for old, new in changed)
        yield Difference(f"{kind}s are renamed ({renames}), which callers do not notice", False)


def _table_order(old: Schema, new: Schema) -> Iterator[Difference]:
    """Find features that have changed places, where their own names do not show it."""
    before, after = ([feature.table for feature in schema.features] for schema in (old, new))
    pairs = list(zip(before, after, strict=True))
    for place, (was, now) in enumerate(pairs, 1):
        has_left = was in after and (was, was) not in pairs
        if was != now and (has_left or (was in after and now in before)):
            yield Difference(f"feature {place} reads table {now}, not {was}")
            return
    # Some sources name their tables by position. The sizes of direct tables still tell them apart.
    sizes_before, sizes_after = (
        [0 if s.tables[number].hashed else s.tables[number].rows for number in s.feature_tables]
        for s in (old, new)
    )
    if sizes_before != sizes_after and sorted(sizes_before) == sorted(sizes_after):
        yield Difference("the features' tables have the same sizes in another order")


def _lookups(old: Meaning, new: Meaning) -> Iterator[Difference]:
    """Compare how the ids at each position are split into bags, looked up and pooled."""
    returns_vectors = not new.info.has_dense_part
    tables_before, tables_after = (
        [each.schema.tables[number] for number in each.schema.feature_tables] for each in (old, new)
    )
    for was, now in zip(old.schema.features, new.schema.features, strict=True):
        subject = f"feature {now.name}"
        if was.bag != now.bag:
            yield Difference(f"{subject} takes {now.bag} id(s) without `lengths`, not {was.bag}")
        if was.pooling != now.pooling:
            yield Difference(
                f"{subject} pools by {now.pooling}, not {was.pooling}", returns_vectors
            )
    for before, after in zip(tables_before, tables_after, strict=True):
        subject = f"table {after.name}"
        if before.padding_id != after.padding_id:
            yield Difference(
                f"{subject} has the padding id {after.padding_id}, not {before.padding_id}"
            )
        if before.modulo != after.modulo:  # Ids that were in range read the same rows with modulo.
            wraps = "wraps" if after.modulo else "does not wrap"
            yield Difference(f"{subject} {wraps} its ids (modulo)", before.modulo)
        if before.hashed != after.hashed:  # Its ids may be the row numbers, as after a compaction.
            kinds = "hashed, not direct" if after.hashed else "direct, not hashed"
            yield Difference(f"{subject} is {kinds}; check that its ids are the same", False)
        if returns_vectors and before.width != after.width:
            yield Difference(f"{subject} gives {after.width} columns, not {before.width}")
