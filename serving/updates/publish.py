"""Publishing a delta to the version that a path names, whatever else is being published.

Publishers of one version take turns, and a compaction takes a turn to hand over. So a delta lands
either before the handover, and is carried across, or after it, on the compacted version.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base.errors import FormatError, InputError
from embedding_backend.store.delta_file import ChangeCounts, Changes, Summary
from embedding_backend.store.history import History
from embedding_backend.store.lineage import read_lineage
from embedding_backend.store.manifest import read_manifest
from embedding_backend.store.overlay import overlay_bytes
from embedding_backend.store.schema import Schema
from serving.repository.layout import find_version, versions


@dataclass(frozen=True)
class Published:
    """A delta that has been published, and the version that got it."""

    path: Path
    version: Path
    number: int
    overlay_bytes: int  # the most that the version's deltas now take in memory


def publish(
    target: Path,
    version: Path,
    delta: Mapping[int, Changes],
    limit: int,
    real: Path | None = None,
    follows: int | None = None,
) -> Published:
    """Add a delta that was made for `version`, which is what `target` named at the time.

    `real` is where the links in `version` led then. No other folder gets the delta in its place.
    A delta that is a difference from the served rows `follows` just so many deltas, or is refused.
    """
    real = real or version.resolve()
    while True:
        schema = read_manifest(real).schema
        history = History(real, schema)
        with history.locked(), contextlib.suppress(FileExistsError):  # its number was taken
            if version.resolve() != real:
                raise _overtaken(real, version.resolve())
            if find_version(target) != version:
                version, folded = _successor(version, history)
                if follows is not None:  # One that was folded in after those makes it negative.
                    follows -= folded
                real = version.resolve()
                continue
            earlier = intact_summaries(history)
            if follows not in (None, len(earlier)):
                raise InputError(
                    f"the deltas of {version} changed while the checkpoint was compared with it; "
                    "nothing was published, so run the update again"
                )
            sizes = {
                table: ChangeCounts(len(changes.ids), len(changes.deleted))
                for table, changes in delta.items()
            }
            all_sizes = [sizes] + [summary.sizes for summary in earlier]
            total = sum(most_overlay_bytes(schema, each) for each in all_sizes)
            if total > limit:
                raise InputError(
                    f"the deltas of {version} would take up to {total:,} bytes of each server's "
                    f"memory, over the limit of {limit:,}; run `ctrserve compact`, or raise --limit"
                )
            number = history.append(earlier[-1].mark if earlier else history.start, delta).number
            if (named := find_version(target).resolve()) != real:
                raise _overtaken(real, named)
            return Published(history.path(number), version, number, total)


def most_overlay_bytes(schema: Schema, sizes: Mapping[int, ChangeCounts]) -> int:
    """Return the most memory that a delta can add to an overlay."""
    return sum(
        overlay_bytes(schema.tables[number], size.rows, size.deletions)
        for number, size in sizes.items()
    )


def intact_summaries(history: History) -> list[Summary]:
    """Return the summaries of a version's deltas, or refuse if one of them is broken.

    A delta after a broken one would never be applied. Only the last is read in full.
    """
    try:
        summaries = list(history.summaries())
        if summaries:
            history.changes(summaries[-1])
    except FormatError as error:
        raise FormatError(
            f"{error}, so no later delta would be applied; restore it, or remove it and the "
            "deltas after it"
        ) from error
    return summaries


def _successor(version: Path, history: History) -> tuple[Path, int]:
    """Return the version that was compacted from `version` and how many deltas it holds, or refuse.

    Rows belong with the dense weights that they were trained with, so no other version will do.
    """
    later = [other for other in versions(version.parent) if int(other.name) > int(version.name)]
    lineage = read_lineage(later[0]) if later else None
    if lineage and lineage.manifest_sha256 == history.start.checksum.hex():
        return later[0], lineage.deltas
    raise _overtaken(version, find_version(version.parent))


def _overtaken(old: Path, new: Path) -> InputError:
    return InputError(
        f"{new} replaced {old} while this update was made, and does not have it; run the update "
        "again if its rows belong with that version"
    )
