"""The catalog of the versions in a store. Servers use only those whose record is complete."""

import contextlib
import json
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from embedding_backend.base.errors import FormatError, NotPushed
from embedding_backend.remote.client.cluster import Cluster, Refusal
from embedding_backend.remote.client.keys import CATALOG, StoredVersion, version_of
from embedding_backend.remote.layout.placement import Placement
from embedding_backend.store.manifest import FileEntry

FORMAT_VERSION = 1
_PLAN = "plan"
_CLIENT = re.compile(rb" name=ctrserve-(\w+)-(\w+)")
_SCANNED_AT_ONCE = 1000


@dataclass(frozen=True)
class Record:
    """A version's entry in the catalog. Its fields, in this order, are those of the stored JSON."""

    version: StoredVersion
    placement: Placement
    rows: int
    bytes: int  # of the nodes' memory, as the planner estimated it
    complete: bool
    files: dict[str, FileEntry]  # the sidecars, by name; empty until a push has finished


def read_record(cluster: Cluster, version: StoredVersion) -> Record | None:
    """Return a version's record, complete or not, or None if the catalog has none."""
    text = cluster.call("HGET", CATALOG, version.id)
    return None if text is None else _parse(cluster, text)


def complete_record(cluster: Cluster, folder: Path) -> Record:
    """Return the record of the version in a folder, or raise NotPushed if it is not complete."""
    version = version_of(folder)
    record = read_record(cluster, version)
    if record is None:
        cause = f"it does not have {version}; run `ctrserve push`"
        if any(str(other.version) == str(version) for other in _recorded(cluster)):
            cause = f"its {version} is another conversion than this one; run `ctrserve push`"
        raise NotPushed(cluster.describe(cause))
    if not record.complete:
        raise NotPushed(cluster.describe(f"`ctrserve push` has not finished {version}"))
    return record


def records(cluster: Cluster) -> list[Record]:
    """Return every version's record, by name and then oldest first.

    A version of which only the copies of its plan are left is listed as unfinished.
    """
    found = {record.version.id: record for record in _recorded(cluster)}
    for keys in _scan(cluster, b"ctrserve:*}" + _PLAN.encode()):
        unlisted = [key for key in keys if key.split(b":")[1].decode() not in found]
        for text in filter(None, cluster.call_each([("GET", key) for key in unlisted])):
            record = _parse(cluster, text)
            found[record.version.id] = record
    return sorted(found.values(), key=lambda record: record.version.order)


def complete_versions(cluster: Cluster, name: str) -> list[StoredVersion]:
    """Return the versions of one model that servers can use, oldest first."""
    found = []
    for text in cluster.call("HVALS", CATALOG):
        with contextlib.suppress(FormatError):  # An unreadable record must stop no other version.
            record = _parse(cluster, text)
            if record.complete and record.version.name == name:
                found.append(record.version)
    return sorted(found, key=lambda version: version.order)


def earlier_plan(cluster: Cluster, version: StoredVersion) -> Record | None:
    """Return the record of an earlier push, or a copy of it if the catalog's was lost.

    A later push must follow it, since a new plan would strand the rows that are left.
    """
    if record := read_record(cluster, version):
        return record
    copies = cluster.call_each([("GET", key) for key in version.spread_keys(_PLAN)])
    return next((_parse(cluster, text) for text in copies if text), None)


def claim(cluster: Cluster, record: Record) -> Record:
    """Enter a record unless the version has one, and return the one that is then in force.

    So of two pushes at once, both follow the first one's plan.
    """
    cluster.call("HSETNX", CATALOG, record.version.id, _to_json(replace(record, complete=False)))
    record = read_record(cluster, record.version) or record
    copy = _to_json(replace(record, complete=False))
    for key in record.version.spread_keys(_PLAN):
        cluster.call("SET", key, copy)
    return record


def write_record(cluster: Cluster, record: Record) -> None:
    cluster.call("HSET", CATALOG, record.version.id, _to_json(record))


def client_name(version: StoredVersion) -> str:
    """Make a name for one instance's connections, which shows that the version is in use."""
    return f"ctrserve-{version.id}-{secrets.token_hex(4)}"


def readers(cluster: Cluster) -> Counter[str] | None:
    """Count the instances that use each version, by its id. None if the nodes do not tell."""
    names = set()
    with contextlib.suppress(Refusal):
        for node in cluster.primaries:
            names.update(_CLIENT.findall(cluster.ask(node, ("CLIENT", "LIST"))[0]))
        return Counter(version.decode() for version, _ in names)
    return None


def drop(cluster: Cluster, version: StoredVersion) -> int:
    """Delete a version's keys, and return how many there were. A full node still allows this.

    The copies of the plan go last, so a drop that is interrupted leaves the version listed.
    """
    cluster.call("HDEL", CATALOG, version.id)
    copies, removed = version.spread_keys(_PLAN), 0
    for keys in _scan(cluster, version.key("*")):
        removed += sum(cluster.call_each([("UNLINK", key) for key in keys if key not in copies]))
    return removed + sum(cluster.call_each([("UNLINK", key) for key in copies]))


def _recorded(cluster: Cluster) -> list[Record]:
    return [_parse(cluster, text) for text in cluster.call("HVALS", CATALOG)]


def _scan(cluster: Cluster, pattern: bytes) -> Iterator[list[bytes]]:
    """Yield the keys that match a pattern, from every primary, a page at a time."""
    for node in cluster.primaries:
        cursor = None
        while cursor != b"0":
            command = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", _SCANNED_AT_ONCE)
            ((cursor, keys),) = cluster.ask(node, command)
            yield keys


def _to_json(record: Record) -> str:
    content = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(record)}
    return json.dumps(content, separators=(",", ":"))


def _parse(cluster: Cluster, text: bytes) -> Record:
    try:
        content = json.loads(text)
        written = content["format_version"]
        if written == FORMAT_VERSION:
            return msgspec.convert(content, Record)
        cause = (
            f"a record has format version {written!r}, and this ctrserve reads version "
            f"{FORMAT_VERSION}; what a newer release pushed needs that release"
        )
    except (ValueError, TypeError, KeyError, msgspec.ValidationError) as error:
        cause = f"a record in {CATALOG.decode()} is damaged: {error!r}"
    raise FormatError(cluster.describe(cause))
