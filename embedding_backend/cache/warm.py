"""Warm starts: filling a new cache from training counts, or from the hot set of an earlier run.

Both give only ids. Rows always come from the store, so a stale hot set can cost only speed.
"""

import logging
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.base.files import atomic_write
from embedding_backend.cache.geometry import Geometry, Group
from embedding_backend.cache.host_kernels import copy_rows, fill_empty_slots
from embedding_backend.cache.policy import (
    ADAPTIVE,
    CLOCK_MASK,
    CUSTOM,
    HORIZON,
    ONE_USE,
    PRIORITY_BIAS,
    Policy,
    use_scale,
)
from embedding_backend.cache.slots import Slots, empty_slots
from embedding_backend.native.memory import aligned_zeros
from embedding_backend.store.base import UNKNOWN, BaseStore
from embedding_backend.store.manifest import COUNTS, PRIORITIES

log = logging.getLogger(__name__)

HOT_SET_VERSION = 1
OFFERED_PER_SLOT = 1.5  # sets fill unevenly, so more ids are offered than there are slots
USES_PER_SLOT = 16  # heat is rescaled to this much history, so live traffic soon outweighs it
_FILL_BYTES = 32 << 20


@dataclass(frozen=True)
class HotSet:
    """Ids worth caching; `heat` is on any scale, and higher is hotter."""

    tables: Int32s
    ids: Int64s
    heat: Array

    def __getitem__(self, chosen: Array) -> "HotSet":
        return HotSet(self.tables[chosen], self.ids[chosen], self.heat[chosen])


def hot_set(slots: Slots, policy: Policy, now: int) -> HotSet:
    """Return the ids that a cache holds, each with a heat that follows from the policy's state."""
    used = np.flatnonzero(slots.slot_tables >= 0)
    heat = slots.counts[used].astype(np.float64)
    if policy.strategy == CUSTOM:
        heat += PRIORITY_BIAS
    elif policy.strategy == ADAPTIVE:
        idle = (now - slots.stamps[used]) & CLOCK_MASK
        heat = 1 / (HORIZON * ONE_USE / heat + idle)
    return HotSet(
        slots.slot_tables[used].astype(np.int32), slots.keys[used], heat.astype(np.float32)
    )


def save_hot_set(path: Path, store: BaseStore, hot: HotSet) -> None:
    names = np.array([table.name for table in store.schema.tables])
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        np.savez(file, format_version=HOT_SET_VERSION, names=names, **vars(hot))


def load_hot_set(path: Path, store: BaseStore) -> HotSet | None:
    """Read a hot set, and match it to this version's tables by name.

    A file that is absent or cannot be used is logged, and gives None.
    """
    if not path.exists():
        log.info("there is no hot set at %s yet", path)
        return None
    numbers = {table.name: number for number, table in enumerate(store.schema.tables)}
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
            if file["format_version"] != HOT_SET_VERSION:
                raise ValueError(f"it has format version {file['format_version']}")
            renumbered = np.array([numbers.get(name, -1) for name in file["names"]], np.int32)
            hot = HotSet(renumbered[file["tables"]], file["ids"].astype(np.int64), file["heat"])
            return hot[(hot.tables >= 0) & np.isfinite(hot.heat) & (hot.heat >= 0)]
    except (OSError, ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile) as error:
        log.warning("the hot set %s cannot be used, and is ignored: %s", path, error)
        return None


def warm_slots(store: BaseStore, geometry: Geometry, policy: Policy, saved: HotSet | None) -> Slots:
    """Return a directory filled with the saved ids first, and then with the model's hottest.

    Those go by training counts, or by priorities under the custom strategy.
    """
    slots = empty_slots(geometry)
    routes = geometry.routes([0] * len(geometry.groups))
    kind = PRIORITIES if policy.strategy == CUSTOM else COUNTS
    for group in geometry.groups:
        offers = []
        if saved is not None:
            in_group = saved[np.isin(saved.tables, group.tables)]
            offers.append(in_group[_has_row(store, in_group, group)])
        offers.append(hottest(store, group.tables, kind, int(OFFERED_PER_SLOT * group.slots)))
        for number, offer in enumerate(offers):
            hot = offer[np.argsort(-offer.heat.astype(np.float64), kind="stable")]
            if policy.strategy == CUSTOM:
                counts = store.priorities(hot.tables, hot.ids) - PRIORITY_BIAS
            else:
                # Trained ids that only fill gaps in a saved set start as cold as can be.
                fills_gaps = number > 0 and len(offers[0].ids) > 0
                total_uses = 0 if fills_gaps else USES_PER_SLOT * group.slots
                counts = _starting_counts(hot.heat, total_uses, policy)
            fill_empty_slots(slots, routes, hot.tables, hot.ids, counts.astype(np.int32))
    return slots


def slot_rows(store: BaseStore, slots: Slots, group: Group) -> Iterator[tuple[int, Array]]:
    """Yield the rows of a group's slots in pieces, each as a byte offset and the bytes there.

    A piece whose slots are all empty is left out.
    """
    step = max(1, _FILL_BYTES // group.row_bytes)
    for start in range(0, group.slots, step):
        slot_tables = slots.slot_tables[group.span][start : start + step]
        used = np.flatnonzero(slot_tables >= 0)
        if len(used):
            piece = aligned_zeros(len(slot_tables) * group.row_bytes, np.uint8)
            found = store.locate(
                slot_tables[used].astype(np.int32), slots.keys[group.span][start + used]
            )
            sizes = np.full(len(used), group.row_bytes)
            copy_rows(found, piece.ctypes.data + used * group.row_bytes, sizes)
            yield start * group.row_bytes, piece


def _has_row(store: BaseStore, hot: HotSet, group: Group) -> Array:
    """Return bool [n], which says which ids the store has a row for.

    It asks in pieces, since a remote store has to fetch the rows to tell.
    """
    known = np.empty(len(hot.ids), bool)
    step = max(1, _FILL_BYTES // group.row_bytes)
    for start in range(0, len(known), step):
        part = slice(start, start + step)
        known[part] = store.locate(hot.tables[part], hot.ids[part]) != UNKNOWN
    return known


def hottest(store: BaseStore, tables: Iterable[int], kind: str, count: int) -> HotSet:
    """Return the `count` hottest ids of some tables, by COUNTS or by PRIORITIES.

    Its memory is proportional to `count`, however many ids the tables have.
    """
    kept = [HotSet(np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, np.uint32))]

    def merged() -> HotSet:
        joined = HotSet(
            np.concatenate([part.tables for part in kept]),
            np.concatenate([part.ids for part in kept]),
            np.concatenate([part.heat for part in kept]),
        )
        if len(joined.ids) <= count:
            return joined
        return joined[np.argpartition(joined.heat, -count)[-count:]]

    for number in tables:
        for ids, heat in store.heat(number, kind):
            kept.append(HotSet(np.full(len(ids), number, np.int32), ids, heat)[heat > 0])
            if sum(len(part.ids) for part in kept) > 2 * count:
                kept = [merged()]
    return merged()


def _starting_counts(heat: Array, total_uses: int, policy: Policy) -> Array:
    """Turn heat into the policy's counts, by sharing out `total_uses` in proportion."""
    step, max_count = use_scale(policy.strategy)
    uses = heat * (total_uses / (heat.sum(dtype=np.float64) or 1))
    return np.clip(uses * step, step, max_count)
