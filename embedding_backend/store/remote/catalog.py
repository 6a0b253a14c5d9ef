"""The versions in a store: one record each, which servers heed only once it says `complete`."""

import contextlib
import json
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from embedding_backend.errors import FormatError, StoreError
from embedding_backend.store.manifest import FileEntry
from embedding_backend.store.remote.cluster import Cluster, Refusal
from embedding_backend.store.remote.keys import CATALOG, SLOTS, Version, tag, version_of
from embedding_backend.store.remote.placement import Placement
from embedding_backend.store.remote.planner import Shard

FORMAT_VERSION = 1
_COPIES = 8
_SCANNED_AT_ONCE = 1000


@dataclass(frozen=True)
class Record:
    version: Version
    placement: Placement
    rows: int
    bytes: int  # of the nodes' memory, as the planner estimated it
    complete: bool = False
    files: dict[str, FileEntry] = field(default_factory=dict)


def read_record(cluster: Cluster, version: Version) -> Record | None:
    text = cluster.call("HGET", CATALOG, version.id)
    return None if text is None else _parse(cluster, text)


def complete_record(cluster: Cluster, folder: Path) -> Record:
    version = version_of(folder)
    record = read_record(cluster, version)
    if record is None:
        cause = f"it does not have {version}; run `ctrserve push`"
        if any(str(other.version) == str(version) for other in records(cluster)):
            cause = f"its {version} is another conversion than this one; run `ctrserve push`"
        raise StoreError(cluster.describe(cause))
    if not record.complete:
        raise StoreError(cluster.describe(f"`ctrserve push` has not finished {version}"))
    return record


def records(cluster: Cluster) -> list[Record]:
    """By name, and then oldest first."""
    found = (_parse(cluster, text) for text in cluster.call("HVALS", CATALOG))
    return sorted(found, key=lambda r: (r.version.name, len(r.version.number), r.version.number))


def earlier_plan(cluster: Cluster, version: Version) -> Record | None:
    """Its record, or a copy if that was lost: a new plan would strand the rows that are left."""
    if record := read_record(cluster, version):
        return record
    copies = cluster.call_each([("GET", key) for key in _copy_keys(version)])
    return next((_parse(cluster, text) for text in copies if text), None)


def claim(cluster: Cluster, record: Record) -> Record:
    """The record in force: of two pushes at once, both follow the first one's plan."""
    cluster.call("HSETNX", CATALOG, record.version.id, _text(replace(record, complete=False)))
    record = read_record(cluster, record.version) or record
    copy = _text(replace(record, complete=False))
    for key in _copy_keys(record.version):
        cluster.call("SET", key, copy)
    return record


def write_record(cluster: Cluster, record: Record) -> None:
    cluster.call("HSET", CATALOG, record.version.id, _text(record))


def client_name(version: Version) -> str:
    """What a server calls its connections, so that a version can be seen to be in use."""
    return f"ctrserve-{version.id}"


def readers(cluster: Cluster) -> Counter[str] | None:
    """How many connections have each name, on the primary with most; None if that is not told."""
    most: Counter[str] = Counter()
    with contextlib.suppress(Refusal):
        for node in cluster.primaries:
            words = cluster.ask(node, ("CLIENT", "LIST"))[0].decode(errors="replace").split()
            most |= Counter(w.removeprefix("name=") for w in words if w.startswith("name="))
        return most
    return None


def drop(cluster: Cluster, record: Record) -> int:
    """Hide a version, remove its keys, and then its record. Returns the number of keys."""
    write_record(cluster, replace(record, complete=False))
    removed = 0
    for node in cluster.primaries:
        cursor, options = b"0", ("MATCH", record.version.key("*"), "COUNT", _SCANNED_AT_ONCE)
        while True:
            ((cursor, keys),) = cluster.ask(node, ("SCAN", cursor, *options))
            removed += sum(cluster.call_each([("UNLINK", key) for key in keys]))
            if cursor == b"0":
                break
    cluster.call("HDEL", CATALOG, record.version.id)
    return removed


def _copy_keys(version: Version) -> list[bytes]:
    return [version.key(f"{{{tag(slot)}}}plan") for slot in range(0, SLOTS, SLOTS // _COPIES)]


def _text(record: Record) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}, separators=(",", ":"))


def _parse(cluster: Cluster, text: bytes) -> Record:
    try:
        content = json.loads(text)
        if (written := content["format_version"]) == FORMAT_VERSION:
            plan = content["placement"]
            return Record(
                Version(**content["version"]),
                Placement(plan["buckets"], plan["ranges"], [Shard(*s) for s in plan["shards"]]),
                *(content["rows"], content["bytes"], content["complete"]),
                {name: FileEntry(**entry) for name, entry in content["files"].items()},
            )
        cause = (
            f"a record has format version {written!r}, and this ctrserve reads version "
            f"{FORMAT_VERSION}; what a newer release pushed needs that release"
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"a record in {CATALOG.decode()} is damaged: {error!r}"
    raise FormatError(cluster.describe(cause))
