"""compacted.json: which version, and how many of its deltas, a compacted version was made from."""

import json
from pathlib import Path

from embedding_backend.base.errors import FormatError

LINEAGE = "compacted.json"


def write_lineage(folder: Path, version: Path, digest: bytes, deltas: int) -> None:
    """Record in `folder` that it was compacted from `version`, whose manifest has `digest`."""
    content = {"version": int(version.name), "manifest_sha256": digest.hex(), "deltas": deltas}
    (folder / LINEAGE).write_text(json.dumps(content, indent=1) + "\n")


def compacted_from(folder: Path) -> bytes | None:
    """Return the digest of the earlier version's manifest, or None if this one was converted."""
    path = folder / LINEAGE
    try:
        return bytes.fromhex(json.loads(path.read_bytes())["manifest_sha256"])
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise FormatError(f"{path} is damaged: {error}") from error
