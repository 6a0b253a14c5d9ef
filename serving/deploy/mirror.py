"""A local copy of a model repository in S3, which a server can follow while it is updated."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from embedding_backend.base.errors import Error, FormatError, InputError
from embedding_backend.base.files import atomic_write, sync
from embedding_backend.store.history import DELTAS
from embedding_backend.store.manifest import MANIFEST, TABLES, read_manifest
from serving.deploy.s3 import FileInfo, S3Folder, S3Repository
from serving.protocol.status import served_versions, status_folder
from serving.repository.layout import BACKEND_FILE, CONFIG, PIN, models, versions

KEPT_VERSIONS = 2  # the newest, and one for the server to fall back on
# Without tables a version is small, and the newest ones may not be in the store yet.
KEPT_VERSIONS_WITHOUT_TABLES = 10

_MARKER = ".fetched"  # in each model's folder; one without it is somebody's own, and is left alone
_VERSION_POLICY = re.compile(rb"^[^#\n]*\bversion_policy\b", re.MULTILINE)
_CURRENT = ""  # in place of a version's number: the pinned version, or else the newest ones
_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class _Damaged:
    """A version that is not fetched again for as long as its files stay as they are."""

    files: dict[str, FileInfo]
    reason: str


class Mirror:
    """A folder that each `update` brings into step with the repository at an S3 `url`.

    `keep` is how many of each model's newest versions to copy. If `only` has any entries, each NAME
    or NAME/<number>, nothing else is copied. Without `tables`, the rows are left out.
    """

    def __init__(
        self,
        url: str,
        repository: Path,
        endpoint: str | None = None,
        *,
        tables: bool = True,
        keep: int | None = None,
        only: Sequence[str] = (),
    ) -> None:
        self._source, self._repository = S3Repository(url, endpoint), repository
        self._tables = tables
        self._keep = keep or (KEPT_VERSIONS if tables else KEPT_VERSIONS_WITHOUT_TABLES)
        self._only: dict[str, set[str]] = {}  # each model's version numbers, or _CURRENT
        for path in only:
            name, _, number = path.partition("/")
            self._only.setdefault(name, set()).add(number or _CURRENT)
        self._damaged: dict[str, _Damaged] = {}  # by URL
        self._last_pass_lines: set[str] = set()
        self._this_pass_lines: set[str] = set()

    def update(self) -> list[Error]:
        """Make one pass, and return what went wrong. One model's fault does not hold up another."""
        self._last_pass_lines = self._this_pass_lines
        self._this_pass_lines = set()
        faults = []
        try:
            with self._source.copying_to(self._repository):
                found = self._models(self._source.listing())
                self._repository.mkdir(parents=True, exist_ok=True)
                for model in models(self._repository):
                    if model.name not in found and (model / _MARKER).exists():
                        _remove(model)
        except Error as error:
            return [error]
        for name, remote in found.items():
            try:
                with self._source.copying_to(self._repository):
                    self._update_model(remote, self._repository / name)
            except Error as error:
                faults.append(error)
        return faults

    def print_once(self, line: str) -> None:
        """Print a line, unless it was true on the last pass too."""
        if line not in self._last_pass_lines:
            print(line, flush=True)
        self._this_pass_lines.add(line)

    def _models(self, remote: S3Folder) -> dict[str, S3Folder]:
        """Find the models to copy in a listing of the repository."""
        if CONFIG in remote.files:
            raise InputError(f"{remote.url} is a model; name its repository, the folder above")
        found = {}
        for name, model in remote.folders().items():
            if any(MANIFEST in version.files for version in _versions(model).values()):
                found[name] = model
            else:
                self.print_once(f"skipped {model.url}: no version in it has a {MANIFEST}")
        if not found:
            raise InputError(f"{remote.url} holds no model (NAME/<number>/{MANIFEST})")
        if absent := sorted(self._only.keys() - found.keys()):
            raise InputError(f"{remote.url} holds no model {absent[0]!r}, only {', '.join(found)}")
        return {name: found[name] for name in self._only or found}

    def _update_model(self, model: S3Folder, target: Path) -> None:
        """Copy a model's config and wanted versions, and remove the versions no longer needed.

        The order never shows the server a version without its config, or a pin without its version.
        """
        if CONFIG not in model.files:
            raise FormatError(f"{model.url}/{CONFIG} is missing")
        config = model.read(CONFIG)
        available = _versions(model)
        if versions(target) and not (target / _MARKER).exists():
            raise InputError(f"{target} was not copied from a bucket, so it is left as it is")
        target.mkdir(exist_ok=True)
        (target / _MARKER).touch()
        _write_if_changed(target / CONFIG, config)
        wanted = self._only.get(target.name, {_CURRENT})
        kept = sorted(wanted - {_CURRENT})
        for number in kept:
            if number not in available:
                raise InputError(f"{model.url} has no version {number!r}")
            self._update_version(available[number], target / number)
        if _CURRENT in wanted:
            kept += self._update_current(model, target, config)
        served = served_versions(status_folder()) or {}
        for version in versions(target):
            if version.name in kept:
                continue
            # While the server is starting or the model is down, any of them may be about to load.
            needed = target.name not in served or int(version.name) in served[target.name]
            if needed and version.name in available:
                _update_deltas(available[version.name], version)
            else:
                _remove(version)

    def _update_current(self, model: S3Folder, target: Path, config: bytes) -> list[str]:
        """Mirror the pinned version, or else the newest ones, and return their numbers."""
        available = _versions(model)
        if PIN in model.files:
            pin = model.read(PIN)
            number = pin.decode(errors="replace").strip()
            if number not in available:
                raise FormatError(f"{model.url}/{PIN} names version {number!r}, which is not there")
            self._update_version(available[number], target / number)
            _write_if_changed(target / PIN, pin)
            return [number]
        most = len(available) if _VERSION_POLICY.search(config) else self._keep
        kept = self._update_newest(available, target, most)
        (target / PIN).unlink(missing_ok=True)
        return kept

    def _update_newest(self, available: dict[str, S3Folder], target: Path, most: int) -> list[str]:
        """Copy up to `most` of the newest complete versions, and return their numbers."""
        kept: list[str] = []
        faults = []
        for number, version in available.items():
            if len(kept) == most:
                break
            try:
                self._update_version(version, target / number)
                kept.append(number)
            except FormatError as fault:
                faults.append(fault)
        if not kept:
            raise FormatError(f"model {target.name} has no complete version: {faults[0]}")
        for each in faults:
            self.print_once(f"skipped a version: {each}")
        return kept

    def _update_version(self, version: S3Folder, target: Path) -> None:
        """Fetch a version, or only its deltas if the rest is here already."""
        if not self._tables:
            version = replace(version, files=_without_tables(version.files))
        manifest = _complete_manifest(version, tables=self._tables)
        same = (target / MANIFEST).is_file() and (target / MANIFEST).read_bytes() == manifest
        lacks_tables = TABLES.rstrip("/") in version.folders() and not (target / TABLES).is_dir()
        if same and not lacks_tables:
            _update_deltas(version, target)
            return
        damaged = self._damaged.get(version.url)
        if damaged and damaged.files == version.files:
            raise FormatError(damaged.reason)
        try:
            _fetch_version(version, target, tables=self._tables)
        except FormatError as error:
            self._damaged[version.url] = _Damaged(version.files, str(error))
            raise


def _versions(model: S3Folder) -> dict[str, S3Folder]:
    """Return a model's version folders by number, newest first."""
    folders = model.folders()
    numbers = [name for name in folders if name.isascii() and name.isdigit()]
    return {name: folders[name] for name in sorted(numbers, key=int, reverse=True)}


def _without_tables(files: dict[str, _Entry]) -> dict[str, _Entry]:
    return {path: entry for path, entry in files.items() if not path.startswith(TABLES)}


def _complete_manifest(version: S3Folder, *, tables: bool) -> bytes:
    """Read a version's manifest, and check that every file that it lists is there at full size."""
    for path in (MANIFEST, BACKEND_FILE):
        if path not in version.files:
            raise FormatError(f"{version.url}/{path} is missing")
    manifest = version.read(MANIFEST)
    try:
        listed = json.loads(manifest)["files"]
        expected = {path: int(entry["bytes"]) for path, entry in listed.items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FormatError(f"{version.url}/{MANIFEST} is damaged: {error}") from error
    for path, size in (expected if tables else _without_tables(expected)).items():
        if path not in version.files:
            raise FormatError(f"{version.url}/{path} is missing")
        if (actual := version.files[path].size) != size:
            raise FormatError(f"{version.url}/{path} has {actual:,} bytes and should have {size:,}")
    return manifest


def _fetch_version(version: S3Folder, target: Path, *, tables: bool) -> None:
    """Download a version to a hidden folder, verify its checksums, and rename it into place."""
    temporary = target.with_name(f".{target.name}.partial")
    shutil.rmtree(temporary, ignore_errors=True)
    try:
        digests = version.download(list(version.files), temporary)
        listed = read_manifest(temporary, tables=tables).files
        for path, entry in (listed if tables else _without_tables(listed)).items():
            if digests.get(path) != entry.sha256:
                raise FormatError(f"{version.url}/{path} is damaged: its checksum is wrong")
        if target.exists():  # its number was used again
            _remove(target)
        temporary.rename(target)
        sync(target.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    size = sum(info.size for info in version.files.values())
    print(f"fetched {version.url}: {size:,} bytes", flush=True)


def _update_deltas(version: S3Folder, target: Path) -> None:
    """Make a version's local deltas match those in S3.

    They are not checked here: the server does that, and reports one that is damaged or missing.
    """
    paths = {path for path in version.files if path.startswith(f"{DELTAS}/")}
    for path in sorted(paths, key=lambda path: (len(path), path)):  # by number
        if not version.is_copied(path, target):
            version.download([path], target)
            print(f"fetched {version.url}/{path}", flush=True)
    for local in (target / DELTAS).glob("*"):
        if local.is_file() and f"{DELTAS}/{local.name}" not in paths:
            local.unlink()


def _write_if_changed(path: Path, content: bytes) -> None:
    """Write a file if it differs. A new config makes the server retry a failed version."""
    if not path.is_file() or path.read_bytes() != content:
        with atomic_write(path) as temporary:
            temporary.write_bytes(content)


def _remove(folder: Path) -> None:
    """Remove a folder, hiding it first so that the server never sees part of it."""
    hidden = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    shutil.rmtree(folder.rename(hidden))
    print(f"removed {folder}", flush=True)
