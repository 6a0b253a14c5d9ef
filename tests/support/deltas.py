"""Random deltas for a twin, and the twin that they lead to."""

from dataclasses import dataclass, replace

import numpy as np

from embedding_backend import open_tables
from embedding_backend.store import codecs
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.history import History
from embedding_backend.store.manifest import read_manifest
from serving.repository.layout import find_version
from serving.updates.publish import publish
from tests.support.dlrm import WIDTH, Dlrm
from tests.support.models import Twin, assert_same_bits, random_table


@dataclass(frozen=True)
class Edit:
    ids: np.ndarray
    rows: np.ndarray
    deleted: np.ndarray


def random_edits(twin, rng):
    """For every table: new values for some hot ids, new ids, and deletions."""
    edits = {}
    for name, data in twin.tables.items():
        table = data.table
        hot = rng.permutation(data.ids[:24])
        new = rng.integers(-(1 << 63), (1 << 63) - 1, 3)
        ids, deleted = np.concatenate([hot[3:12], new[:2]]), np.concatenate([hot[:3], new[2:]])
        if table.modulo:
            ids, deleted = hot[:9], hot[:0]
        rows = (0.3 * rng.standard_normal((len(ids), table.width))).astype(np.float32)
        edits[name] = Edit(ids, rows, deleted)
    return edits


def edited(twin, edits):
    """New ids come first, which is where a twin's requests look most."""
    tables = dict(twin.tables)
    for name, edit in edits.items():
        data = tables[name]
        kept = ~np.isin(data.ids, np.concatenate([edit.ids, edit.deleted]))
        ids, rows = (
            np.concatenate([edit.ids, data.ids[kept]]),
            np.vstack([edit.rows, data.rows[kept]]),
        )
        tables[name] = replace(data, ids=ids, rows=rows, counts=None, priorities=None)
    return Twin(tables.values(), twin.features)


def as_delta(twin, edits):
    return {
        number: Changes(edit.ids, codecs.encode(data.table.dtype, edit.rows), edit.deleted)
        for number, (name, data) in enumerate(twin.tables.items())
        if (edit := edits.get(name))
    }


def history_of(folder):
    return History(folder, read_manifest(folder).schema)


def append(folder, twin, edits):
    """Publish a delta with nothing above the store; returns the twin after it."""
    history = history_of(folder)
    marks = [history.start, *(summary.mark for summary in history.summaries())]
    history.append(marks[-1], as_delta(twin, edits))
    return edited(twin, edits)


def covering(twin, *all_edits):
    """`ids` and `lengths` of a request that has every edited id, four to a bag."""
    wanted = {name: [] for name in twin.tables}
    for edits in all_edits:
        for name, edit in edits.items():
            wanted[name] += [*edit.ids.tolist(), *edit.deleted.tolist()]
    wanted = {name: list(dict.fromkeys(ids)) for name, ids in wanted.items()}
    starts = range(0, max(map(len, wanted.values())), 4)
    bags = [[wanted[f.table][start : start + 4] for f in twin.features] for start in starts]
    ids = np.zeros((len(bags), 4 * len(twin.features)), np.int64)
    for row, own in zip(ids, bags, strict=True):
        flat = [key for bag in own for key in bag]
        row[: len(flat)] = flat
    return ids, np.array([list(map(len, own)) for own in bags], np.int32)


def varied(seed=0):
    """A small DLRM with every kind of table and row, and with counts and priorities."""
    model, rng = Dlrm(seed), np.random.default_rng(seed)
    tables = [
        random_table("user", 120, WIDTH, hashed=True, dtype="int8", default=(0.5,), seed=seed),
        random_table("item", 80, WIDTH, padding_id=0, seed=seed),
        random_table("tags", 12, WIDTH, dtype="fp16", modulo=True, seed=seed),
    ]
    for number, data in enumerate(tables):
        counts, priorities = rng.integers(1, 1 << 32, (2, len(data.ids)), dtype=np.uint32)
        tables[number] = replace(data, counts=counts, priorities=priorities)
    model.twin = Twin(tables, model.spec.features)
    return model


class Model:
    """REPO/NAME as `varied` wrote it, and what it should hold after the updates since."""

    def __init__(self, path, seed=0):
        self.path, self.dlrm = path, varied(seed)
        self.base, self.rng, self.edits = self.dlrm.twin, np.random.default_rng(seed), []

    def next_delta(self, edits=None):
        """A delta that the caller is to publish."""
        self.edits.append(edits or random_edits(self.base, self.rng))
        self.dlrm.twin = edited(self.dlrm.twin, self.edits[-1])
        return as_delta(self.base, self.edits[-1])

    def update(self, edits=None):
        return publish(self.path, find_version(self.path), self.next_delta(edits), 1 << 30)

    def open(self, **options):
        return open_tables(find_version(self.path), **options)

    def request(self):
        """Every id of the base, and every one that was edited."""
        whole = {n: Edit(data.ids, None, data.ids[:0]) for n, data in self.base.tables.items()}
        return covering(self.base, whole, *self.edits)

    def check(self, tables=None):
        request = self.request()
        assert_same_bits((tables or self.open()).pool(*request), self.dlrm.twin.pool(*request))
