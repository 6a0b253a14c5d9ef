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
from embedding_backend.cache import policy
from embedding_backend.cache.geometry import Geometry, Group
from embedding_backend.cache.host_kernels import copy_rows, seat
from embedding_backend.cache.policy import ADAPTIVE, CUSTOM, Policy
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


def hot_set(slots: Slots, rules: Policy, now: int) -> HotSet:
    """What a cache holds now."""
    used = np.flatnonzero(slots.owners >= 0)
    heat = slots.counts[used].astype(np.float64)
    if rules.strategy == CUSTOM:
        heat += policy.PRIORITY_BIAS
    elif rules.strategy == ADAPTIVE:
        idle = (now - slots.stamps[used]) & policy.CLOCK_MASK
        heat = 1 / (policy.HORIZON * policy.ONE_USE / heat + idle)
    return HotSet(slots.owners[used].astype(np.int32), slots.keys[used], heat.astype(np.float32))


def save_hot_set(path: Path, store: BaseStore, hot: HotSet) -> None:
    names = np.array([table.name for table in store.schema.tables])
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        np.savez(file, format_version=HOT_SET_VERSION, names=names, **vars(hot))


def load_hot_set(path: Path, store: BaseStore) -> HotSet | None:
    """Matched to this version's tables by name. A file that cannot be used is only logged."""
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


def warm_slots(store: BaseStore, geometry: Geometry, rules: Policy, saved: HotSet | None) -> Slots:
    """A directory holding the saved ids first, and then the hottest by counts or scores."""
    slots = empty_slots(geometry)
    routes = geometry.routes([0] * len(geometry.groups))
    kind = PRIORITIES if rules.strategy == CUSTOM else COUNTS
    for group in geometry.groups:
        offers = []
        if saved is not None:
            own = saved[np.isin(saved.tables, group.tables)]
            offers.append(own[_known(store, own, group)])
        offers.append(hottest(store, group.tables, kind, int(OFFERED_PER_SLOT * group.slots)))
        for number, offer in enumerate(offers):
            hot = offer[np.argsort(-offer.heat.astype(np.float64), kind="stable")]
            if rules.strategy == CUSTOM:
                counts = store.priorities(hot.tables, hot.ids) - policy.PRIORITY_BIAS
            else:
                # Trained ids that only fill gaps in a saved set start as cold as can be.
                weight = 0 if number and len(offers[0].ids) else USES_PER_SLOT * group.slots
                counts = _starting_counts(hot.heat, weight, rules)
            seat(slots, routes, hot.tables, hot.ids, counts.astype(np.int32))
    return slots


def slot_rows(store: BaseStore, slots: Slots, group: Group) -> Iterator[tuple[int, Array]]:
    """A group's rows in pieces: a byte offset, and the bytes there. Empty pieces are left out."""
    step = max(1, _FILL_BYTES // group.row_bytes)
    for start in range(0, group.slots, step):
        owners = slots.owners[group.span][start : start + step]
        used = np.flatnonzero(owners >= 0)
        if len(used):
            piece = aligned_zeros(len(owners) * group.row_bytes, np.uint8)
            found = store.locate(
                owners[used].astype(np.int32), slots.keys[group.span][start + used]
            )
            sizes = np.full(len(used), group.row_bytes)
            copy_rows(found, piece.ctypes.data + used * group.row_bytes, sizes)
            yield start * group.row_bytes, piece


def _known(store: BaseStore, hot: HotSet, group: Group) -> Array:
    """In pieces, since a remote store fetches the rows to tell."""
    known, step = np.empty(len(hot.ids), bool), max(1, _FILL_BYTES // group.row_bytes)
    for start in range(0, len(known), step):
        part = slice(start, start + step)
        known[part] = store.locate(hot.tables[part], hot.ids[part]) != UNKNOWN
    return known


def hottest(store: BaseStore, tables: Iterable[int], kind: str, count: int) -> HotSet:
    """By `counts` or `priorities`, in memory proportional to `count`, however many ids go past."""
    kept = [HotSet(np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, np.uint32))]

    def merged() -> HotSet:
        columns = zip(*(vars(part).values() for part in kept), strict=True)
        both = HotSet(*map(np.concatenate, columns))
        return both[np.argpartition(both.heat, -count)[-count:]] if len(both.ids) > count else both

    for number in tables:
        for ids, heat in store.heat(number, kind):
            kept.append(HotSet(np.full(len(ids), number, np.int32), ids, heat)[heat > 0])
            if sum(len(part.ids) for part in kept) > 2 * count:
                kept = [merged()]
    return merged()


def _starting_counts(heat: Array, total_uses: int, rules: Policy) -> Array:
    step, most = policy.use_scale(rules.strategy)
    uses = heat * (total_uses / (heat.sum(dtype=np.float64) or 1))
    return np.clip(uses * step, step, most)
