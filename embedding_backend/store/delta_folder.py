"""Which folder has a version's deltas, when the version may be made of links.

A version whose manifest links to another's is a *linked copy*: `cp -rs` makes one, and so does the
supervisor for Triton. It shows its original's deltas until it gets one of its own, and nothing is
ever written to the original. Links are followed one at a time and at each call, since any of them
may be repointed.
"""

import contextlib
import os
import re
from pathlib import Path

from embedding_backend.store.manifest import MANIFEST

DELTAS = "deltas"

_NAME = re.compile(r"([1-9][0-9]{0,8})\.delta")


def delta_name(number: int) -> str:
    return f"{number}.delta"


def delta_numbers(folder: Path) -> set[int]:
    """Return the numbers of the deltas in a folder, which need not exist."""
    try:
        names = [entry.name for entry in folder.iterdir()]
    except FileNotFoundError:
        return set()
    return {int(match[1]) for match in map(_NAME.fullmatch, names) if match}


def find_deltas(version: Path) -> Path:
    """Return the folder from which a version's deltas are read: its own, or its original's."""
    own = version / DELTAS
    if (linked := _linked_version(version)) is None:
        return own
    original = find_deltas(linked)
    if not os.path.lexists(own) or _shares_folder(version):
        return original
    # Each delta names the one before it, so the last shows whose they all are.
    if last := max(delta_numbers(own), default=0):
        inherited = _same_place(own / delta_name(last), original / delta_name(last))
        return original if inherited else own
    return own if is_dangling(own) else original


def inherit(version: Path, original: Path, count: int) -> None:
    """Give a linked copy its own folder, with links to the first `count` deltas in `original`."""
    own = version / DELTAS
    if _shares_folder(version):
        own.unlink()
    own.mkdir(exist_ok=True)
    present = delta_numbers(own)
    for number in present:
        link = own / delta_name(number)
        if number > count and link.is_symlink():  # The original has removed that delta.
            link.unlink()
    for number in sorted(set(range(1, count + 1)) - present):
        (own / delta_name(number)).symlink_to((original / delta_name(number)).resolve())


def is_dangling(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def _linked_version(version: Path) -> Path | None:
    """Return the version whose manifest this one's links to, if any."""
    manifest = version / MANIFEST
    if not manifest.is_symlink() or (target := manifest.readlink()).name != MANIFEST:
        return None
    with contextlib.suppress(FileNotFoundError):
        manifest.stat()  # This raises if the links form a loop.
    return (version / target).parent


def _shares_folder(version: Path) -> bool:
    """Say whether a version's `deltas` is only a link to that of a version which it copies."""
    own, linked = version / DELTAS, _linked_version(version)
    while own.is_symlink() and linked is not None:
        if _same_place(own, linked / DELTAS):
            return True
        linked = _linked_version(linked)
    return False


def _same_place(one: Path, other: Path) -> bool:
    """Say whether two paths lead to the same place, even if nothing is there."""
    return os.path.realpath(one) == os.path.realpath(other)
