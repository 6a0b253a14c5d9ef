"""Compaction, which folds a version's deltas into a next version with identical scores.

Only the tables that changed are rewritten. The other files are hard links to the old version's, so
they take no more disk; where a link cannot be made, they are copied.
"""

import errno
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.bags import FeatureLayout
from embedding_backend.base.errors import Error, InputError
from embedding_backend.base.files import sync
from embedding_backend.cpu.pool import pool
from embedding_backend.store.delta_file import Mark
from embedding_backend.store.fold import fold_table
from embedding_backend.store.history import History
from embedding_backend.store.lineage import LINEAGE, Lineage, write_lineage
from embedding_backend.store.manifest import check_files, table_file
from embedding_backend.store.overlay import Overlay
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.sample import known_ids
from embedding_backend.store.schema import Feature, Schema
from embedding_backend.store.writer import seal
from serving.repository.config import read_config
from serving.repository.layout import CONFIG, find_version, pinned_version, versions
from serving.repository.new_version import NewVersion
from serving.updates.paths import numbered

_CHECKED_IDS = 256  # for each changed table: this many from its deltas, and from its files


@dataclass(frozen=True)
class Compacted:
    """What a compaction made, and from which version."""

    folder: Path
    base: Path
    folded: int  # deltas
    carried: int  # published meanwhile, and now the new version's first deltas
    now_hashed: tuple[str, ...]  # direct tables that got gaps


def compact(path: Path, report: Callable[[str], None] = lambda _: None) -> Compacted | None:
    """Compact a model's newest version. Returns None if it has no delta.

    On any failure the repository is left as it was.
    """
    named = numbered(find_version(path))
    model = named.parent.resolve()  # A link may be repointed while this runs.
    base = model / named.name
    if pinned := pinned_version(model):  # updates would go on to it, and miss the new version
        raise InputError(f"{pinned} is pinned; run `ctrserve rollback --release` first")
    if versions(model)[-1:] != [base] or not (model / CONFIG).is_file():
        raise InputError(f"{base} is not the newest version of a model; only that can be compacted")
    store = LocalStore(base.resolve())
    history = History(store.folder, store.schema)
    summaries = list(history.summaries())
    if not summaries:
        return None
    overlay = Overlay(store.schema).updated([history.changes(each) for each in summaries])
    report("Checking the files")
    check_files(store.folder)  # new checksums would otherwise vouch for old damage
    upto = summaries[-1].mark
    lineage = Lineage(
        int(base.name), history.start.checksum.hex(), upto.number, upto.checksum.hex()
    )
    with NewVersion(model.parent, model.name, read_config(model / CONFIG)) as version:
        write_lineage(version.folder, lineage)
        folded = _write(version.folder, store, overlay, report)
        _check(store, overlay, folded)
        with history.locked():
            last = _carry(history, upto, History(version.folder, folded.schema))
            target = _take_next_number(version.folder, base)
            if any(history.summaries(last)):  # only where folders cannot be locked
                raise Error(
                    f"{target} lacks the deltas of {base} after number {last.number}, which came "
                    "during the handover; publish them again"
                )
    pairs = zip(store.schema.tables, folded.schema.tables, strict=True)
    now_hashed = tuple(new.name for old, new in pairs if new.hashed and not old.hashed)
    return Compacted(target, base, len(summaries), last.number - len(summaries), now_hashed)


def _write(
    folder: Path, store: LocalStore, overlay: Overlay, report: Callable[[str], None]
) -> LocalStore:
    """Write and seal the new version's files in `folder`, and return them as a store."""
    rewritten = tuple(table_file(number, "") for number in overlay.patches)
    for name in store.manifest.files:
        if name != LINEAGE and not name.startswith(rewritten):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link((store.folder / name).resolve(), folder / name)
            except OSError:
                shutil.copyfile(store.folder / name, folder / name)
    tables = list(store.schema.tables)
    for number in sorted(overlay.patches):
        report(f"Writing {tables[number].name}")
        tables[number] = fold_table(folder, store, overlay, number)
    report("Syncing and checksumming")
    seal(folder, tables, store.schema.features, store.manifest.model, store.manifest.format_version)
    return LocalStore(folder)


def _check(store: LocalStore, overlay: Overlay, folded: LocalStore) -> None:
    """Compare a sample of each rewritten table's rows with those that the overlay gives."""
    rng = np.random.default_rng(0)
    for number, patch in overlay.patches.items():
        name = store.schema.tables[number].name
        layout = FeatureLayout(Schema(store.schema.tables, (Feature(name, name),)))
        changed = rng.choice(patch.entries()[0], _CHECKED_IDS)
        ids = np.concatenate([changed, known_ids(store, number, _CHECKED_IDS, rng)])
        bags = layout.bags(ids.reshape(-1, 1))
        before = pool(bags, overlay.locate(bags.tables, bags.ids, store.locate))
        if before.tobytes() != pool(bags, folded.locate(bags.tables, bags.ids)).tobytes():
            raise Error(f"the compacted table {name!r} gives other rows; nothing was published")


def _carry(old: History, after: Mark, new: History) -> Mark:
    """Publish in `new` what `old` has gained since `after`; returns the last of those."""
    if old.summary(after.number).mark != after:
        raise Error(f"{old.path(after.number)} was replaced meanwhile; nothing was published")
    mark = new.start
    for summary in old.summaries(after):
        mark, after = new.append(mark, old.changes(summary)), summary.mark
    return after


def _take_next_number(folder: Path, base: Path) -> Path:
    """Publish `folder` under the number after that of `base`, and return its new path.

    It must be exactly the next number, so that older weights can never overtake a conversion.
    """
    target = base.with_name(str(int(base.name) + 1))
    try:
        if versions(base.parent)[-1] == base:
            folder.rename(target)
            sync(base.parent)
            return target
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
    raise InputError(
        f"{versions(base.parent)[-1]} replaced {base} while it was compacted; nothing was published"
    )
