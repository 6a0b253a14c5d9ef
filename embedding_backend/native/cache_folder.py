"""Where compiled kernels are kept on disk."""

from pathlib import Path
from typing import Any

from embedding_backend.native.jit import kernel


def cache_folder() -> Path | None:
    """Return the folder that numba chooses, or None if it can write to none."""
    compiled: Any = _nothing
    folder = compiled.stats.cache_path
    return Path(folder) if folder else None


@kernel
def _nothing() -> None:
    """Do nothing. It is never compiled."""
